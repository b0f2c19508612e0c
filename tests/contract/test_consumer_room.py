"""When a queue with consumers has room, in rows and in bytes."""

import numpy as np
import pytest
import ray

import raybuffer as rb
from tests.contract.holders import BRIEFLY, HANDLES, PATIENCE, UNSHARDED, held_by
from tests.contract.rollouts import (
    ALONE,
    PAIRS,
    PIPELINE,
    ROLLOUT,
    SCORED,
    SIDE_BY_SIDE,
    begin_read,
    drain,
    numbers,
    pairs,
    rollouts,
    score,
    why_write_waits,
)
from tests.contract.rows import first_batch, held

LONG = 2_500  # tokens, which take 10,000 bytes
FOUR_LONG_ROWS = 42_000
ONE_SHARD_HANDLES = [name for name in HANDLES if name in UNSHARDED]


@held_by(*UNSHARDED)
def test_a_sample_keeps_its_room_until_the_slowest_consumer_is_done(make):
    buffer = make(2, ROLLOUT, sampler=SIDE_BY_SIDE)
    buffer.store(rollouts(1, 2))
    drain(buffer, "left")
    assert "right" in why_write_waits(buffer, rollouts(3))
    batch = buffer.sample(2, consumer="right")
    assert "ack" in why_write_waits(buffer, rollouts(3))
    buffer.ack(batch)
    buffer.store(rollouts(3, 4))
    assert held(buffer) == [3, 4]


@held_by(*UNSHARDED)
@pytest.mark.parametrize("bound", [{"capacity": 4}, {"max_bytes": FOUR_LONG_ROWS}], ids=str)
def test_a_filtered_group_frees_its_room_at_once_even_behind_one_that_stays(make, bound):
    buffer = make(schema=SCORED, view=PAIRS, sampler=PIPELINE, **bound)
    buffer.store(pairs(1, length=LONG))
    score(buffer, 1)
    one_group = buffer.stats().bytes
    for prompt in range(2, 20):
        buffer.store(pairs(prompt, length=LONG))
        buffer.ack(buffer.sample(1, consumer="score"), keep=[False])
        assert (len(buffer), buffer.stats().bytes) == (2, one_group)

    batch = buffer.sample(1, consumer="train")

    assert batch["score"].tolist() == [[-10, -11]]
    assert [each.tolist() for each in batch["tokens"][0]] == [[10] * LONG, [11] * LONG]


@held_by(*ONE_SHARD_HANDLES)
@pytest.mark.parametrize("way", ["acknowledged", "filtered", "dropped", "expired", "cleared"])
def test_a_waiting_write_lands_as_soon_as_a_sample_leaves(make, way):
    queue = rb.Queue({"train": None}, attempts=1)
    buffer = make(64, ROLLOUT, sampler=queue, limit=rb.Limit(max_lag=0), max_bytes=FOUR_LONG_ROWS)
    buffer.store(rollouts(1, 2, 3, 4, length=LONG))
    with buffer.batches(1, consumer="train") as batches:
        batch = next(batches)
        waiting = buffer.raw.store(rollouts(5, length=LONG, policy=1))
        assert ray.wait([waiting], timeout=BRIEFLY)[0] == []
        {
            "acknowledged": lambda: buffer.ack(batch),
            "filtered": lambda: buffer.ack(batch, keep=[False]),
            "dropped": batches.close,
            "expired": lambda: buffer.set_version(1),
            "cleared": buffer.clear,
        }[way]()
        assert buffer.get(ray.get(waiting, timeout=PATIENCE))["obs"].tolist() == [5]


def test_leases_and_attempts_stay_with_their_samples_however_often_the_queue_turns(make):
    buffer = make(8 * make.shards, ROLLOUT, sampler=rb.Queue(SIDE_BY_SIDE.consumers, attempts=2))
    buffer.store(rollouts(1))
    drain(buffer, "left")
    first_batch(buffer, 1, consumer="right")
    with buffer.batches(1, consumer="right") as last_attempt:
        next(last_attempt)
        for start in range(10, 130, 4):
            buffer.store(rollouts(*range(start, start + 4)))
            assert drain(buffer, "left") == drain(buffer, "right") == [*range(start, start + 4)]
        assert held(buffer) == [1]
    assert (len(buffer), buffer.stats().consumers["right"].dropped) == (0, 1)


def test_a_slow_sample_keeps_its_values_while_many_megabytes_pass_it(make):
    schema = ROLLOUT | {"logp": rb.Field((None,), "float32", mutable=True)}
    buffer = make(1000, schema, view=PAIRS, sampler=ALONE, max_bytes=2_000_000)

    def written(*numbers):
        ids = buffer.store(rollouts(*numbers, length=20 * LONG))
        buffer.update(ids, {"logp": [np.full(n, -n, np.float32) for n in numbers]})

    written(10)
    one_row = buffer.stats().bytes
    for first in range(20, 320, 10):
        written(first, first + 1)
        assert (drain(buffer, "train"), buffer.stats().bytes) == ([[first, first + 1]], one_row)
    written(11)

    batch = buffer.sample(1, consumer="train")
    assert [each.tolist() for each in batch["tokens"][0]] == [[n] * 20 * LONG for n in (10, 11)]
    assert [each.tolist() for each in batch["logp"][0]] == [[-10] * 10, [-11] * 11]


@held_by(*UNSHARDED)
def test_max_bytes_holds_writers_back_by_size_and_evicts_nothing(make):
    buffer = make(1000, ROLLOUT, sampler=ALONE, max_bytes=FOUR_LONG_ROWS)
    buffer.store(rollouts(1, 2, 3, length=LONG))

    assert "max_bytes" in why_write_waits(buffer, rollouts(4, length=2 * LONG))

    buffer.store(rollouts(*range(10, 30)))
    assert (len(buffer), buffer.stats().bytes < FOUR_LONG_ROWS) == (23, True)
    buffer.ack(buffer.sample(2, consumer="train"))
    buffer.store(rollouts(4, length=2 * LONG))
    assert drain(buffer, "train") == [3, 4, *range(10, 30)]


@held_by(*UNSHARDED)
def test_an_update_may_pass_max_bytes_and_evicts_nothing(make):
    schema = ROLLOUT | {"logp": rb.Field((None,), "float32", mutable=True)}
    buffer = make(64, schema, sampler=ALONE, max_bytes=FOUR_LONG_ROWS)
    ids = buffer.store(rollouts(1, 2, 3, 4, length=LONG))

    assert buffer.update(ids, {"logp": list(np.ones((4, LONG), np.float32))}) == 4

    assert buffer.stats().bytes > 80_000
    why_write_waits(buffer, rollouts(5))
    assert (drain(buffer, "train"), buffer.stats().bytes) == ([1, 2, 3, 4], 0)


@held_by(*UNSHARDED)
def test_incomplete_groups_that_fill_max_bytes_still_get_their_rows(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=ALONE, max_bytes=FOUR_LONG_ROWS)
    buffer.store(rollouts(10, 20, 30, 40, length=LONG))
    message = why_write_waits(buffer, rollouts(50, length=LONG))
    assert "prompt=1 has 1 of 2 rows" in message and "so raise max_bytes" in message
    buffer.store(rollouts(21, length=LONG))
    assert drain(buffer, "train") == [[20, 21]]


@held_by(*UNSHARDED)
def test_a_batch_that_is_larger_than_max_bytes_can_still_fill(make):
    buffer = make(64, ROLLOUT, sampler=ALONE, max_bytes=FOUR_LONG_ROWS)
    buffer.store(rollouts(1, 2, 3, 4, length=LONG))
    end_read = begin_read(buffer, 5, consumer="train")
    buffer.store(rollouts(5, length=LONG))
    assert numbers(end_read()) == [1, 2, 3, 4, 5]


def test_a_write_that_can_never_fit_max_bytes_is_refused(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=ALONE, max_bytes=FOUR_LONG_ROWS)
    for rows in (rollouts(10, length=5 * LONG), rollouts(10, 11, 12, 13, 14, length=LONG)):
        with pytest.raises(rb.SchemaError, match=r"max_bytes.* Nothing was stored"):
            buffer.store(rows, timeout=1)
    assert len(buffer) == 0


@held_by(*HANDLES)
def test_rollouts_that_vary_a_hundredfold_flow_through_a_bound_in_bytes(make):
    most = 2 * FOUR_LONG_ROWS * make.shards
    buffer = make(1000, SCORED, view=PAIRS, sampler=PIPELINE, max_bytes=most)
    lengths = [LONG // 100 if prompt % 3 else LONG for prompt in range(30)]
    stores = [buffer.raw.store(pairs(prompt, length=n)) for prompt, n in enumerate(lengths)]
    read = []
    for _ in lengths:
        score(buffer, 1)
        assert buffer.stats().bytes <= 2 * most
        read += drain(buffer, "train")
    assert sorted(read) == [[n, n + 1] for n in range(0, 300, 10)]
    assert len(ray.get(stores, timeout=PATIENCE)) == 30
