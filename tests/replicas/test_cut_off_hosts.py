"""Hosts fall silent and come back. Ray may call one dead while its shard still runs."""

import contextlib
import time

import pytest

from tests.replicas.cluster import There
from tests.replicas.traffic import Guest, Trajectories


def mute(cluster, shard, replica):
    shard.lose_packets_to(cluster.head, replica)


def cut_off_from_the_head(cluster, shard, replica):
    """It still reaches its replica and its guest, and hears nothing of Ray's verdict."""
    cluster.head.lose_packets_to(shard)


def freeze(cluster, shard, replica):
    """It will wake some seconds before it can hear of Ray's verdict."""
    shard.freeze()
    cluster.head.lose_packets_to(shard)


@pytest.mark.parametrize("fault", [mute, cut_off_from_the_head, freeze])
def test_a_shard_that_was_replaced_acknowledges_nothing(cluster, start, tmp_path, fault):
    """A guest on the old shard's own host goes on writing to it."""
    traffic, tally = start(Trajectories, name="replay"), tmp_path / "tally"
    shard, replica = cluster.holders(traffic)
    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(contextlib.closing(cluster.driver_on(shard)))
        stack.callback(cluster.head.mend)
        stack.callback(cluster.power_off, shard)
        There(driver, Guest, "replay", tally)

        fault(cluster, shard, replica)
        traffic.first_write_after(cluster.verdict_on(shard))
        assert cluster.host_of(traffic.wait_for_copies(1).shards[0].node_id) is replica
        before = int(tally.read_text())
        shard.thaw()
        time.sleep(3)
        # An acknowledgement may have been on its way to the guest when their host froze.
        assert int(tally.read_text()) <= before + Guest.STEPS * (fault is freeze)

        shard.mend()
        cluster.head.mend()
        time.sleep(3)
        traffic.go_on()

    traffic.expect_of_guest(int(tally.read_text()))
    assert traffic.faults() == {}
    assert cluster.host_of(traffic.stats().shards[0].node_id) is replica


def test_faults_that_end_before_any_verdict_lose_nothing_and_leave_two_copies(cluster, start):
    traffic = start(Trajectories)
    shard, replica = cluster.holders(traffic)

    for host in (shard, replica):
        host.freeze()
        time.sleep(2)
        host.thaw()
        traffic.go_on()

    # Ray sees nothing of these, so they can outlast a shard's lease.
    for host, other in ((shard, replica), (replica, shard)):
        host.lose_packets_to(other)
        time.sleep(6)
        host.mend()
        traffic.go_on()
        assert cluster.holders(traffic) == (shard, replica)

    cluster.power_off(shard)  # which shows what the replica holds
    traffic.first_write_after(cluster.verdict_on(shard))
    assert traffic.faults() == {}
