"""A handle on its shard's machine draws plain rows itself, with the results that a call gives."""

import pickle
import threading
import time

import numpy as np
import pytest
import ray
from scipy.stats import chisquare

import raybuffer as rb
from tests.contract.rows import is_direct


def rows(start, stop):
    return {"x": np.arange(start, stop).repeat(64).reshape(-1, 64)}


def warmed(replay):
    deadline = time.monotonic() + 20
    while not is_direct(ref := replay.sample(1)):
        ray.get(ref)
        assert time.monotonic() < deadline
    return replay


def test_direct_draws_are_uniform_counted_and_name_their_rows(pooled):
    replay = pooled(rb.Spec(10))
    ids = ray.get(replay.store(rows(0, 14)))
    before = ray.get(warmed(replay).stats()).sampled
    refs = [replay.sample(200) for _ in range(10)]
    batches = ray.get(refs)
    assert any(map(is_direct, refs))
    drawn = np.concatenate([batch["x"][:, 0] for batch in batches])
    assert drawn.min() == 4 and chisquare(np.bincount(drawn - 4)).pvalue > 1e-9
    for batch in batches:
        assert (batch.ids == ids[batch["x"][:, 0]]).all()
        assert batch.probabilities.tolist() == pytest.approx([0.1] * 200)
    assert ray.get(replay.stats()).sampled == before + 2000


def test_a_direct_draw_sees_its_own_stores_and_other_handles_clears(pooled):
    replay = pooled(rb.Spec(4))
    replay.store(rows(0, 4))
    warmed(replay).store(rows(4, 8))
    assert ray.get(replay.sample(64))["x"].min() >= 4
    warmed(replay)
    ray.get(pickle.loads(pickle.dumps(replay)).clear())
    with pytest.raises(rb.NotReady):
        ray.get(replay.sample(1, timeout=0))


def test_no_direct_draw_is_torn_by_writes_to_a_tiny_ring(pooled):
    replay = pooled(rb.Spec(8))
    first = ray.get(replay.store(rows(0, 8)))[0]
    other, done = pickle.loads(pickle.dumps(warmed(replay))), threading.Event()

    def write():
        start = 8
        while not done.is_set():
            ray.get([other.store(rows(start + i, start + i + 5)) for i in range(0, 50, 5)])
            start += 50

    writer = threading.Thread(target=write)
    writer.start()
    try:
        refs = [replay.sample(64) for _ in range(500)]
    finally:
        done.set()
        writer.join()
    assert any(map(is_direct, refs))
    for batch in ray.get(refs):
        assert (batch["x"] == (batch.ids - first)[:, None]).all()


def test_a_seeded_buffer_keeps_its_draws_in_the_shard(pooled):
    replay = pooled(rb.Spec(4, seed=0))
    ray.get(replay.store(rows(0, 4)))
    for _ in range(20):
        ref = replay.sample(1)
        assert not is_direct(ref)
        ray.get(ref)
