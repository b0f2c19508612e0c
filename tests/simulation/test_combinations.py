"""Versions and episodes, where they meet an interrupt, a cancelled ref or a write that fails."""

import contextlib

import pytest

import raybuffer as rb
from tests.simulation.cluster import served
from tests.simulation.history import columns, row, schema
from tests.simulation.network import Cancelled
from tests.simulation.test_cases import QUEUE, at_every_point, rows, serials_of
from tests.simulation.workloads import drain

EXPIRING = rb.Spec(64, schema(has_version=True), sampler=QUEUE, limit=rb.Limit(max_lag=0))


def made_by(versions):
    return columns([row(serial) | {"version": each} for serial, each in enumerate(versions)])


def test_ctrl_c_after_set_version_loses_no_fresh_sample_that_was_drawn_ahead():
    def trial(interruption):
        with served(EXPIRING) as cluster:
            handle = cluster.program().handle
            cluster.get(handle.store(made_by([1] * 6)))
            batches = handle.batches(1, prefetch=4, timeout=0.01)
            seen = [next(batches) for _ in range(2)]
            handle.set_version(1)
            with interruption:
                seen.append(next(batches))
            with contextlib.suppress(rb.NotReady):
                seen.extend(batches)
            batches.close()
        assert [batch["serial"].item() for batch in seen] == list(range(6))

    at_every_point(trial)


def test_stale_samples_that_a_cancelled_read_gives_back_reach_no_later_one():
    for head_start in range(12):  # so that they come back at each step of the later read
        with served(EXPIRING) as cluster:
            handle = cluster.program().handle
            cluster.get(handle.store(made_by([0, 0, 1, 1])))
            cluster.network.latency = lambda seconds=1e-4: 0.01 if seconds == 1e-4 else 0.5
            early = handle.sample(2)
            cluster.world.sleep(0.1)
            handle.set_version(1)
            early.call.cancel()
            cluster.world.sleep(0.5 - head_start * 0.01)
            assert cluster.get(handle.sample(2))["serial"].tolist() == [2, 3]
            with pytest.raises(Cancelled):
                cluster.get(early)


def test_a_store_that_fails_late_does_not_unsettle_the_episodes_after_it():
    with served(rb.Spec(4, schema(), rb.Episodes(), QUEUE)) as cluster:
        handle = cluster.program().handle
        handle.store(columns([row(0), row(1), row(2, terminated=True)]))
        cluster.get(handle.store(rows([3]), stream="a"))
        failing = handle.store(rows([4]), stream="a", timeout=0.1)
        ending = handle.store(columns([row(5, terminated=True)]), stream="a")
        with pytest.raises(rb.NotReady):
            cluster.get(failing)
        cluster.get(handle.sample(1))
        cluster.get(ending)
        cluster.get(handle.store(columns([row(6), row(7, terminated=True)]), stream="a"))
        assert serials_of(drain(cluster, handle)) == [[6, 7]]
