"""Samples that expire as the policy moves on."""

import numpy as np
import pytest

import raybuffer as rb
from tests.contract.holders import BOTH, BRIEFLY, EVERY, HANDLES, UNSEEDED, held_by
from tests.contract.rows import STEP, assert_not_ready, served, steps

SCHEMA = STEP | {"policy": rb.Field((), "int64", role="version")}


def made_by(versions, start=0, **arguments):
    values = range(start, start + len(versions))
    return steps(values, **arguments) | {"policy": np.array(versions)}


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()], ids=str)
def test_rows_that_lag_too_far_are_held_but_not_drawn(make, sampler):
    buffer = make(16, SCHEMA, sampler=sampler, limit=rb.Limit(max_lag=1))
    buffer.store(made_by([0, 2, 1, 3]))
    assert served(buffer) == [0, 1, 2, 3]

    buffer.set_version(3)
    buffer.store(made_by([1, 4], start=4))
    buffer.set_version(0)  # which never goes back

    assert served(buffer) == [1, 3, 5]
    stats = buffer.stats()
    assert (stats.size, stats.drawable, stats.expired) == (6, 3, 3)
    buffer.set_version(9)
    with pytest.raises(rb.NotReady, match="6 samples are older than max_lag=1 allows"):
        buffer.sample(1, timeout=BRIEFLY)


def test_one_old_row_expires_every_sample_that_has_it(make):
    buffer = make(32, SCHEMA, view=rb.Window(2), limit=rb.Limit(max_lag=0))
    buffer.store(made_by([1, 1, 0, 1, 1, 1]))
    buffer.set_version(1)
    assert served(buffer) == [[0, 1], [3, 4], [4, 5]]
    assert set(buffer.sample(50, view=rb.Window(3))["obs"][:, 0].tolist()) == {3}


@held_by(*EVERY, *UNSEEDED)
def test_no_stale_batch_comes_after_the_call_even_if_it_was_drawn_ahead(make):
    buffer = make(64, SCHEMA, limit=rb.Limit(max_lag=0))
    buffer.store(made_by(np.arange(40) // 4))
    with buffer.batches(16) as batches:
        for version in range(10):
            buffer.raw.set_version(version)
            assert min(next(batches)["policy"].min() for _ in range(20)) == version


def test_a_queue_drops_what_is_stale_and_so_has_room(make):
    buffer = make(8, SCHEMA, sampler=rb.Queue(), limit=rb.Limit(max_lag=0))
    for version in range(20):
        buffer.store(made_by([version] * 4))
        buffer.set_version(version)
        assert buffer.sample(1)["policy"].tolist() == [version]
    assert (len(buffer), buffer.stats().expired) == (3, 19 * 3)


@held_by(*HANDLES)
def test_a_queues_prefetched_samples_are_kept_if_they_are_fresh(make):
    buffer = make(64, SCHEMA, sampler=rb.Queue(), limit=rb.Limit(max_lag=0))
    buffer.store(made_by([1, 0] * 10))
    with buffer.batches(1, prefetch=8) as batches:
        early = [next(batches) for _ in range(4)]
        buffer.raw.set_version(1)
        left = sorted({*range(0, 20, 2)} - {batch["obs"].item() for batch in early})
        late = [next(batches)["obs"].item() for _ in left]
    assert (sorted(late) if make.shards > 1 else late) == left
    assert_not_ready(buffer)
    assert buffer.stats().expired == 20 - len(early) - len(late)


def test_a_queue_drops_a_stale_episode_whole(make):
    buffer = make(32, SCHEMA, view=rb.Episodes(), sampler=rb.Queue(), limit=rb.Limit(max_lag=0))
    buffer.store(made_by([0, 1, 1, 1], terminated=[1, 3]))
    buffer.set_version(1)
    assert (len(buffer), buffer.sample(1)["obs"].tolist()) == (2, [[2, 3]])


def test_a_checkpoint_keeps_the_version(make, tmp_path):
    buffer = make(16, SCHEMA, limit=rb.Limit(max_lag=0))
    buffer.store(made_by([0, 1]))
    buffer.set_version(1)
    buffer.save(tmp_path)

    restored = make.restore(tmp_path, buffer.spec)
    restored.store(made_by([0], start=2))
    assert (served(restored), restored.stats().expired) == ([1], 2)


@held_by(*BOTH)
def test_an_inferred_schema_has_its_version_by_name(make):
    buffer = make(8, limit=rb.Limit(max_lag=0))
    buffer.set_version(1)
    with pytest.raises(rb.SchemaError, match="max_lag needs each row's version"):
        buffer.store(steps([0]))
    buffer.store(steps([0, 1]) | {"version": [0, 1]})
    assert served(buffer) == [1]


def test_what_cannot_be_a_version_is_refused():
    with pytest.raises(rb.ConfigError, match="needs an integer"):
        rb.Field((), "float32", role="version")
    with pytest.raises(rb.ConfigError, match="max_lag must be at least 0"):
        rb.Limit(max_lag=-1)
    buffer = rb.Buffer(rb.Spec(8, SCHEMA))
    with pytest.raises(rb.ConfigError, match="version must be a whole number"):
        buffer.set_version(0.5)
    with pytest.warns(UserWarning, match="expires nothing without"):
        buffer.set_version(1)
