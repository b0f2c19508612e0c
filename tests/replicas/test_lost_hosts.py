"""Hosts lose their power, with all that is in their memory."""

import time

import pytest

import raybuffer as rb
from tests.faults.kills import eventually
from tests.replicas.traffic import (
    Checkpointed,
    OpenRefs,
    Queued,
    Revisions,
    Trajectories,
)

SLOW_LINK = 8  # megabits a second, at which a copy of these buffers takes half a minute


@pytest.mark.timeout(600)  # it starts about thirty of Ray's workers
def test_buffers_of_every_kind_outlive_both_hosts_that_they_began_on(cluster, start, tmp_path):
    """Wherever Ray put a shard, it loses its host at least once."""
    refs = start(OpenRefs)
    refs.open()
    busy = {
        "two shards, found by name": start(Trajectories, shards=2, name="named"),
        "on disk": start(Trajectories, storage=rb.Disk(tmp_path)),
        "updates and priorities": start(Revisions),
        "a queue": start(Queued),
        "a queue with a consumer": start(Queued, consumer="train"),
    }

    def lose(host, survivor):
        refs.let_wait(11)
        for kind, traffic in busy.items():
            assert traffic.faults() == {}, kind
        # From here on, whatever a shard on that host acknowledged would be lost.
        host.lose_packets_to(survivor)
        time.sleep(1)
        cluster.power_off(host)
        cluster.verdict_on(host)
        for kind, traffic in busy.items():
            traffic.go_on()
            shards = traffic.wait_for_copies(1).shards
            assert {cluster.host_of(shard.node_id) for shard in shards} == {survivor}, kind
            assert traffic.faults() == {}, kind
        refs.check()

    first, second = cluster.workers
    lose(first, second)

    refs.open()
    (third,) = cluster.boot()
    for served in (refs, *busy.values()):
        assert cluster.holders(served) == (second, third)
    lose(second, third)


def test_with_a_host_to_spare_two_copies_return_by_themselves(cluster, start):
    cluster.boot()
    traffic = start(Trajectories)
    shard, replica = cluster.holders(traffic)
    # The replica gets these writes and the writers no answer, so they send them again.
    shard.lose_packets_to(cluster.head)
    time.sleep(0.5)
    cluster.power_off(shard)

    traffic.first_write_after(cluster.verdict_on(shard))
    assert set(cluster.holders(traffic)) == set(cluster.workers) > {replica}
    assert traffic.faults() == {}


def test_without_its_replica_a_shard_goes_on_and_warns_until_it_has_another(cluster, start):
    traffic = start(Trajectories, filled=Trajectories.CAPACITY)
    shard, replica = cluster.holders(traffic)
    assert not any("one copy" in line for line in (*traffic.stats().notices, *traffic.logged()))

    cluster.power_off(replica)
    traffic.first_write_after(cluster.verdict_on(replica))
    stats = traffic.wait_for_copies(1)
    assert stats.shards[0].replica_node_id is None
    assert sum("one copy" in notice for notice in stats.notices) == 1
    eventually(lambda: any("one copy" in line for line in traffic.logged()), "the warning")
    assert traffic.faults() == {}
    assert sum("one copy" in line for line in traffic.logged()) == 1

    # The next replica is lost before it has caught up.
    doomed = begin_to_catch_up(cluster, traffic)
    cluster.power_off(doomed)
    traffic.first_write_after(cluster.verdict_on(doomed))
    assert traffic.faults() == {}

    (fresh,) = cluster.boot()
    assert cluster.holders(traffic) == (shard, fresh)
    stats = traffic.stats()
    assert stats.restarts == 0 and not any("one copy" in notice for notice in stats.notices)
    assert traffic.faults() == {}


def test_a_replica_that_has_not_caught_up_is_no_copy(cluster, start, tmp_path):
    buffer = start(Checkpointed, tmp_path / "saved")
    shard, replica = cluster.holders(buffer)
    cluster.stop(replica)
    buffer.wait_for_copies(1)
    slow = begin_to_catch_up(cluster, buffer)

    cluster.power_off(shard)
    cluster.network.throttle(slow, None)
    cluster.verdict_on(shard)
    buffer.check_that_it_went_back()


def test_with_both_copies_lost_a_shard_goes_back_to_its_checkpoint(cluster, start, tmp_path):
    buffer = start(Checkpointed, tmp_path / "saved")
    holders = cluster.holders(buffer)
    cluster.power_off(*holders)
    cluster.boot(2)
    for host in holders:
        cluster.verdict_on(host)

    buffer.check_that_it_went_back()
    assert set(cluster.holders(buffer)) == set(cluster.workers)


def begin_to_catch_up(cluster, served):
    """Gives a new host, once it has a part of the only copy."""
    (host,) = cluster.boot(megabits=SLOW_LINK)
    eventually(lambda: host.bytes_received() > 3_000_000, "a new replica's first rows")
    assert served.stats().shards[0].replicas == 1
    return host
