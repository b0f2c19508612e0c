"""Groups in a queue, with or without consumers: a straggler holds up no other group."""

import threading

import pytest
import ray

import raybuffer as rb
from tests.contract.holders import BRIEFLY, BUFFERS, HANDLES, PATIENCE, SHARDED, UNSHARDED, held_by
from tests.contract.rollouts import (
    ALONE,
    HOUR,
    PAIRS,
    ROLLOUT,
    begin_read,
    numbers,
    pairs,
    rollouts,
    why_write_waits,
)
from tests.contract.rows import held

pytestmark = pytest.mark.parametrize("queue", [rb.Queue(), ALONE], ids=["plain", "consumed"])


def as_reader(buffer):
    return {"consumer": "train"} if buffer.spec.sampler.consumers else {}


def take(buffer, n=1):
    """Reads so that the samples leave."""
    batch = buffer.sample(n, **as_reader(buffer))
    if batch.consumer:
        buffer.ack(batch)
    return batch["obs"].tolist()


@held_by(*UNSHARDED)
def test_whole_groups_leave_in_the_order_of_their_first_rows(make, queue):
    buffer = make(16, ROLLOUT, view=PAIRS, sampler=queue)
    buffer.store(rollouts(10, 20, 30, 40, 41, 21))
    assert take(buffer) == [[20, 21]]
    buffer.store(rollouts(11))
    assert take(buffer, 2) == [[10, 11], [40, 41]]
    assert held(buffer) == [30]


def test_a_straggler_holds_up_no_other_group_however_often_the_queue_turns(make, queue):
    buffer = make(6 * make.shards, ROLLOUT, view=PAIRS, sampler=queue)
    first = buffer.store(rollouts(10)).item()
    for prompt in range(2, 42, 2):
        buffer.store(pairs(prompt, prompt + 1))
        assert sorted(take(buffer, 2)) == [[n, n + 1] for n in (10 * prompt, 10 * prompt + 10)]

    last = buffer.store(rollouts(11)).item()

    batch = buffer.sample(1, **as_reader(buffer))
    assert (numbers(batch), batch.row_ids.tolist()) == ([[10, 11]], [[first, last]])
    assert [each.tolist() for each in batch["tokens"][0]] == [[10, 10], [11, 11, 11]]


@held_by(*UNSHARDED)
def test_a_queue_full_of_incomplete_groups_still_takes_the_rows_that_they_await(make, queue):
    buffer = make(4, ROLLOUT, view=PAIRS, sampler=queue)
    buffer.store(rollouts(10, 20, 30, 40))

    message = why_write_waits(buffer, rollouts(50))

    assert all(f"prompt={prompt} has 1 of 2 rows" in message for prompt in (1, 2, 3))
    assert "and 1 more" in message and "wait=" in message
    for first in range(10, 50, 10):
        buffer.store(rollouts(first + 1))
        assert take(buffer) == [[first, first + 1]]
    assert len(buffer) == 0


@held_by(*UNSHARDED)
def test_awaited_rows_take_at_most_twice_the_capacity(make, queue):
    buffer = make(4, ROLLOUT, view=rb.Group(4, "prompt"), sampler=queue)
    for rows in (rollouts(10, 20, 30, 40), rollouts(11, 21, 31), rollouts(12)):
        buffer.store(rows)
    assert "prompt=1 has 3 of 4 rows" in why_write_waits(buffer, rollouts(22))
    assert len(buffer) == 8


@held_by(*UNSHARDED)
def test_a_full_queue_that_can_be_read_takes_no_more(make, queue):
    buffer = make(4, ROLLOUT, view=PAIRS, sampler=queue)
    buffer.store(rollouts(10, 11, 20, 30))
    assert "holds 4 rows of 4" in why_write_waits(buffer, rollouts(21))
    assert take(buffer) == [[10, 11]]
    buffer.store(rollouts(21))


@held_by(*UNSHARDED)
def test_with_a_wait_a_full_queue_takes_writes_that_only_add_to_incomplete_groups(make, queue):
    buffer = make(4, ROLLOUT, view=rb.Group(2, "prompt", HOUR), sampler=queue)
    buffer.store(rollouts(10, 11, 20, 30))
    assert "holds 4 rows of 4" in why_write_waits(buffer, rollouts(21, 40))
    buffer.store(rollouts(21, 31))
    assert take(buffer, 3) == [[10, 11], [20, 21], [30, 31]]


@held_by(*UNSHARDED)
def test_a_full_queue_takes_more_for_a_reader_that_waits_for_more(make, queue):
    buffer = make(4, ROLLOUT, view=PAIRS, sampler=queue)
    buffer.store(rollouts(10, 11, 20, 30))
    end_read = begin_read(buffer, 2, **as_reader(buffer))
    buffer.store(rollouts(21))
    assert numbers(end_read()) == [[10, 11], [20, 21]]


@held_by(*UNSHARDED)
def test_for_a_waiting_reader_new_groups_may_take_half_as_much_again(make, queue):
    buffer = make(4, ROLLOUT, view=PAIRS, sampler=queue)
    buffer.store(rollouts(10, 20, 30, 40))
    end_read = begin_read(buffer, **as_reader(buffer))
    buffer.store(rollouts(50, 60))
    assert "holds 6 rows of 4" in why_write_waits(buffer, rollouts(70))
    buffer.store(rollouts(61))
    assert numbers(end_read()) == [[60, 61]]


@held_by(*SHARDED)
def test_groups_that_all_fall_to_one_shard_may_use_the_whole_capacity(make, queue):
    buffer = make(8, ROLLOUT, view=PAIRS, sampler=queue)
    for first in range(10, 18, 2):
        buffer.store(rollouts(first, first + 1))
    assert sorted(shard.size for shard in buffer.stats().shards) == [0, 8]
    assert "holds 8 rows of 8" in why_write_waits(buffer, rollouts(18))
    assert take(buffer, 4) == [[n, n + 1] for n in range(10, 18, 2)]


@held_by(*BUFFERS)
def test_with_a_wait_a_full_queue_of_stragglers_empties(make, queue, pass_time):
    buffer = make(4, ROLLOUT, view=rb.Group(2, "prompt", HOUR), sampler=queue)
    buffer.store(rollouts(10, 20, 30, 40))
    assert "prompt=1 has 1 of 2 rows" in why_write_waits(buffer, rollouts(50))

    pass_time(HOUR)

    assert take(buffer, 3) == [[10, 0], [20, 0], [30, 0]]
    buffer.store(rollouts(50, 11, 12))
    assert take(buffer, 2) == [[40, 0], [11, 12]]


@held_by(*HANDLES)
def test_with_a_wait_writers_of_nothing_but_stragglers_are_never_wedged(make, queue):
    buffer = make(4 * make.shards, ROLLOUT, view=rb.Group(2, "prompt", BRIEFLY), sampler=queue)
    stores = [buffer.raw.store(rollouts(n)) for n in range(10, 250, 10)]
    read = [group for _ in range(12) for group in take(buffer, 2)]
    assert sorted(read) == [[n, 0] for n in range(10, 250, 10)]
    assert len(ray.get(stores, timeout=PATIENCE)) == 24


@held_by(*HANDLES, "three_shards")
def test_generators_that_outrun_the_reader_lose_no_group(make, queue):
    buffer = make(8 * make.shards, ROLLOUT, view=PAIRS, sampler=queue)

    def generate(first):
        for prompt in range(first, first + 20, 2):
            for member in (0, 1):
                buffer.store(rollouts(10 * prompt + member, 10 * prompt + 10 + member))

    generators = [threading.Thread(target=generate, args=(n,), daemon=True) for n in (0, 20)]
    for generator in generators:
        generator.start()
    read = [group for _ in range(10) for group in take(buffer, 4)]
    for generator in generators:
        generator.join()
    assert sorted(read) == [[n, n + 1] for n in range(0, 400, 10)]


def test_a_stale_incomplete_group_expires_once_it_is_whole(make, queue):
    buffer = make(16, ROLLOUT, view=PAIRS, sampler=queue, limit=rb.Limit(max_lag=0))
    buffer.store(rollouts(10, 20, 21))
    buffer.set_version(1)
    assert (held(buffer), buffer.stats().expired) == ([10], 1)

    buffer.store(rollouts(11, 12, 13, policy=1))

    assert (take(buffer), buffer.stats().expired, len(buffer)) == ([[12, 13]], 2, 0)


def test_the_stale_rows_of_a_dead_generator_spoil_no_whole_group_of_their_prompt(make, queue):
    buffer = make(16, ROLLOUT, view=PAIRS, sampler=queue, limit=rb.Limit(max_lag=0))
    buffer.store(rollouts(10))
    buffer.set_version(1)

    buffer.store(rollouts(11, 12, policy=1))

    assert (take(buffer), buffer.stats().expired, len(buffer)) == ([[11, 12]], 1, 0)


def test_a_stale_incomplete_group_expires_at_the_next_version(make, queue):
    buffer = make(16, ROLLOUT, view=PAIRS, sampler=queue, limit=rb.Limit(max_lag=0))
    buffer.store(rollouts(10))
    buffer.set_version(1)
    buffer.set_version(2)

    for number in (11, 12):
        buffer.store(rollouts(number, policy=2))

    assert (take(buffer), buffer.stats().expired, len(buffer)) == ([[11, 12]], 1, 0)


@held_by(*BUFFERS)
def test_a_stale_incomplete_group_expires_once_it_is_short(make, queue, pass_time):
    view = rb.Group(2, "prompt", HOUR)
    buffer = make(16, ROLLOUT, view=view, sampler=queue, limit=rb.Limit(max_lag=0))
    buffer.store(rollouts(10, 20, policy=[0, 1]))
    buffer.set_version(1)
    pass_time(HOUR)
    assert (held(buffer), buffer.stats().expired) == ([20], 1)


@held_by(*UNSHARDED)
def test_a_stale_incomplete_group_expires_when_a_write_lacks_room(make, queue):
    buffer = make(4, ROLLOUT, view=PAIRS, sampler=queue, limit=rb.Limit(max_lag=0))
    buffer.store(rollouts(10, 20, 30, 40, policy=[0, 1, 0, 0]))
    buffer.set_version(1)

    buffer.store(rollouts(50, 51, policy=1))

    assert (held(buffer), buffer.stats().expired) == ([20, 50, 51], 3)


def test_more_groups_than_the_queue_can_ever_hold_are_refused(make, queue):
    buffer = make(8, ROLLOUT, view=PAIRS, sampler=queue)
    with pytest.raises(rb.ConfigError, match="cannot fill a batch of 5"):
        take(buffer, 5)
    with pytest.raises(rb.SchemaError, match="can never fit"):
        buffer.store(pairs(*range(5)))
