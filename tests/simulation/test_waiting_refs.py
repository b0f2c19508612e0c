"""Refs that wait at a limit: when they wake, in which order, and what cancelling one does."""

import pytest

import raybuffer as rb
from raybuffer.service.client import remote
from tests.simulation.cluster import served
from tests.simulation.history import schema
from tests.simulation.network import Cancelled
from tests.simulation.test_cases import QUEUE, held, rows
from tests.simulation.workloads import drain

AT_ONCE = 0.2  # seconds


def queue(capacity=16):
    return served(rb.Spec(capacity, schema(), sampler=QUEUE))


def serials(cluster, ref):
    return cluster.get(ref)["serial"].tolist()


@pytest.mark.parametrize("gap", [0.001, 0.01, 0.03, 0.1])
def test_a_waiting_sample_wakes_at_its_own_processs_stores(gap):
    with queue() as cluster:
        handle = cluster.program().handle
        ref = handle.sample(8)
        cluster.world.sleep(1)
        cluster.get(handle.store(rows(range(4))))
        cluster.world.sleep(gap)
        cluster.get(handle.store(rows(range(4, 8))))
        stored = cluster.world.now
        assert serials(cluster, ref) == list(range(8))
        assert cluster.world.now - stored < AT_ONCE


def test_waiting_samples_of_one_size_are_served_oldest_first():
    with queue(400) as cluster:
        handle, writer = cluster.program().handle, cluster.program().handle
        refs = [handle.sample(2, timeout=[None, 60][index % 2]) for index in range(50)]
        for serial in range(100):
            writer.store(rows([serial]))
            cluster.world.sleep(cluster.world.rng.choice([0, 0.001, 0.02]))
        assert [each for ref in refs for each in serials(cluster, ref)] == list(range(100))


def test_a_waiting_sample_holds_up_no_other_size_and_no_timeout():
    with queue() as cluster:
        handle = cluster.program().handle
        waiting = handle.sample(8)
        cluster.get(handle.store(rows(range(4))))
        assert serials(cluster, handle.sample(2)) == [0, 1]
        began = cluster.world.now
        with pytest.raises(rb.NotReady, match="2 of the 8"):
            cluster.get(handle.sample(8, timeout=1))
        assert 1 <= cluster.world.now - began < 1 + AT_ONCE
        handle.store(rows(range(4, 10)))
        assert serials(cluster, waiting) == list(range(2, 10))


@pytest.mark.parametrize("delay", [step / 5000 for step in range(15)])
def test_a_cancelled_sample_loses_no_row(delay):
    with queue() as cluster:
        handle = cluster.program().handle
        cluster.get(handle.store(rows(range(2))))
        ref, later, seen = handle.sample(2), handle.sample(2, timeout=1), []
        began = cluster.world.now
        cluster.world.sleep(delay)
        ref.call.cancel()
        for each in (ref, later):
            try:
                seen += serials(cluster, each)
                assert cluster.world.now - began < AT_ONCE
            except (Cancelled, rb.NotReady):
                pass
        assert seen == [0, 1]


def test_a_cancelled_sample_costs_no_credit():
    """A cancel takes time to arrive, so a late one loses its race with the reply."""
    cancelled = 0
    for step in range(15):
        with served(rb.Spec(16, schema(), limit=rb.Limit(1, 1))) as cluster:
            handle = cluster.program().handle
            cluster.get(handle.store(rows(range(8))))
            ref = handle.sample(4)
            cluster.world.sleep(step / 10_000)
            ref.call.cancel()
            try:
                given = len(cluster.get(ref))
            except Cancelled:
                given, cancelled = 0, cancelled + 1
            cluster.world.sleep(AT_ONCE)
            assert cluster.get(handle.stats()).sampled == given
    assert cancelled >= 3


@pytest.mark.parametrize("cancelled", [0, 1], ids=["the oldest", "one behind it"])
def test_a_held_store_that_is_cancelled_never_lands(cancelled):
    with queue(4) as cluster:
        handle = cluster.program().handle
        cluster.get(handle.store(rows(range(4))))
        refs = [handle.store(rows([serial])) for serial in (4, 5, 6)]
        cluster.world.sleep(1)
        refs[cancelled].call.cancel()
        cluster.world.sleep(0.01)
        seen = [each.serial for each in drain(cluster, handle)]
        assert seen == [serial for serial in range(7) if serial != 4 + cancelled]


def test_only_the_oldest_held_store_says_why_it_waits():
    with queue(4) as cluster:
        program = cluster.program()
        for serial in range(50):
            program.handle.store(rows([serial]))
        cluster.world.sleep(15)
        assert ["waits for readers" in line for line in program.process.log] == [True]


def test_samples_that_wait_for_rows_do_not_hold_up_their_store(monkeypatch):
    monkeypatch.setattr(remote, "MOST_UNACKNOWLEDGED_CALLS", 8)
    with served(rb.Spec(16, schema(), sampler=rb.Prioritized(), limit=rb.Limit(4))) as cluster:
        handle, refs = cluster.program().handle, []
        ids = cluster.get(handle.store(rows([0])))
        for _ in range(20):
            handle.update_priorities(ids, [1.0])
            refs.append(handle.sample(2))
        cluster.world.sleep(1)
        handle.store(rows(range(1, 4)), timeout=1)
        assert [len(cluster.get(ref)) for ref in refs] == [2] * 20


def test_a_ref_whose_value_went_with_its_node_says_so():
    with queue() as cluster:
        handle, shard = cluster.program().handle, cluster.shards[0]
        cluster.get(handle.store(rows(range(4))))
        cluster.get(ref := handle.sample(2))
        cluster.world.sleep(1)
        shard.node = "another"
        shard.kill()
        cluster.world.sleep(2)
        ref.call.lose_value()
        with pytest.raises(rb.DataLost, match="lost with shard 0's node"):
            cluster.get(ref)
        assert held(cluster, handle) == [2, 3]
        waiting = handle.sample(4)
        shard.kill()  # on the same node, which fails no ref
        cluster.world.sleep(30)
        handle.store(rows([4, 5]))
        assert serials(cluster, waiting) == [2, 3, 4, 5]
