"""A sample that is not acknowledged is given again, until its attempts are used up."""

import logging

import pytest
import ray

import raybuffer as rb
from tests.contract.holders import BRIEFLY, BUFFERS, HANDLES, held_by
from tests.contract.rollouts import (
    ALONE,
    HOUR,
    PAIRS,
    PIPELINE,
    ROLLOUT,
    SCORED,
    SIDE_BY_SIDE,
    STAGES,
    counts,
    drain,
    fill,
    numbers,
    pairs,
    rollouts,
    score,
    until,
    why_read_waits,
)
from tests.contract.rows import first_batch, held

ONE_ATTEMPT = rb.Queue({"train": None}, attempts=1)


def test_closing_an_iterator_returns_just_what_it_left_unacknowledged(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=ALONE)
    for prompt in range(1, 6):
        buffer.store(pairs(prompt))
    with buffer.batches(1, consumer="train") as staying:
        next(staying)
        buffer.sample(1, consumer="train")
        with buffer.batches(1, consumer="train") as closing:
            buffer.ack(next(closing))
            assert numbers(next(closing)) == [[40, 41]]

        assert counts(buffer, "train") == {"ready": 2, "leased": 2, "acknowledged": 1}
        assert [numbers(next(staying)) for _ in range(2)] == [[[40, 41]], [[50, 51]]]
        assert counts(buffer, "train") == {"leased": 4, "acknowledged": 1, "redelivered": 1}
    assert buffer.stats().sampled == 6


def test_a_sample_that_is_given_again_has_the_same_ids_and_reaches_the_trainer_once(make):
    buffer = make(64, SCORED, view=PAIRS, sampler=PIPELINE)
    buffer.store(pairs(1))
    lost = first_batch(buffer, 1, consumer="score")
    fill(buffer, lost)
    assert drain(buffer, "train") == [[10, 11]]
    assert score(buffer, 1).row_ids.tolist() == lost.row_ids.tolist()
    assert (counts(buffer, "train"), len(buffer)) == ({"acknowledged": 1}, 0)


@pytest.mark.parametrize("is_given_again", [False, True], ids=["returned", "given_again"])
def test_a_late_acknowledgement_counts_while_the_sample_is_held(make, is_given_again):
    buffer = make(64, ROLLOUT, sampler=SIDE_BY_SIDE)
    buffer.store(rollouts(1))
    late = first_batch(buffer, 1, consumer="left")
    again = buffer.sample(1, consumer="left") if is_given_again else late
    assert [buffer.ack(late), buffer.ack(again)] == [1, 0]
    left = buffer.stats().consumers["left"]
    assert (left.ready, left.leased, left.acknowledged) == (0, 0, 1)


def test_a_lease_runs_out_by_itself(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=rb.Queue({"train": None}, BRIEFLY, 99))
    buffer.store(pairs(1))
    buffer.sample(1, consumer="train")
    if not make.is_handle:  # whose read must wake with no other call
        until(lambda: buffer.stats().consumers["train"].ready)
    assert numbers(buffer.sample(1, consumer="train")) == [[10, 11]]
    assert buffer.stats().consumers["train"].redelivered == 1


@held_by(*BUFFERS)
def test_each_lease_counts_from_its_own_delivery(make, pass_time):
    buffer = make(64, ROLLOUT, sampler=rb.Queue({"train": None}, lease=3 * HOUR))
    buffer.store(rollouts(1, 2))
    given = []
    for _ in range(5):
        given.append(numbers(buffer.sample(1, consumer="train")))
        pass_time(2 * HOUR)
    assert given == [[1], [2], [1], [2], [1]]
    assert counts(buffer, "train") == {"ready": 1, "leased": 1, "redelivered": 3}


@held_by(*BUFFERS)
def test_closing_an_iterator_leaves_a_sample_with_the_reader_that_has_it_now(make, pass_time):
    buffer = make(64, ROLLOUT, sampler=ALONE)
    buffer.store(rollouts(1))
    with buffer.batches(1, consumer="train") as slow:
        next(slow)
        pass_time(HOUR)
        buffer.sample(1, consumer="train")
    assert counts(buffer, "train") == {"leased": 1, "redelivered": 1}


def test_a_sample_that_uses_up_its_attempts_is_dropped_for_every_consumer(make):
    buffer = make(64, SCORED, view=PAIRS, sampler=rb.Queue(STAGES, attempts=2))
    buffer.store(pairs(1))
    buffer.store(pairs(4))

    failed = [first_batch(buffer, 1, consumer="score") for _ in range(2)]

    assert [numbers(batch) for batch in failed] == [[[10, 11]]] * 2
    assert counts(buffer, "score") == {"ready": 1, "redelivered": 1, "dropped": 1}
    assert (counts(buffer, "train"), held(buffer)) == ({"unfilled": 1}, [40, 41])
    assert buffer.ack(failed[1]) == 0


def test_each_consumer_has_its_own_attempts_and_the_last_may_succeed(make):
    buffer = make(64, ROLLOUT, sampler=rb.Queue(SIDE_BY_SIDE.consumers, attempts=2))
    buffer.store(rollouts(1))
    for name in ("left", "right"):
        first_batch(buffer, 1, consumer=name)
    for name in ("left", "right"):
        with buffer.batches(1, consumer=name) as batches:
            assert buffer.ack(next(batches)) == 1
        assert counts(buffer, name) == {"acknowledged": 1, "redelivered": 1}


@held_by("buffer")
def test_a_drop_is_logged_with_the_consumer_and_an_id(make, caplog, pass_time):
    buffer = make(64, ROLLOUT, sampler=ONE_ATTEMPT)
    buffer.store(rollouts(1))
    batch = buffer.sample(1, consumer="train")
    pass_time(HOUR)
    with caplog.at_level(logging.WARNING, "raybuffer"):
        assert counts(buffer, "train") == {"dropped": 1}
    (message,) = caplog.messages
    assert all(part in message for part in ("'train'", f"id {batch.ids.item()}", "ack()"))


@held_by(*HANDLES)
def test_samples_that_were_only_drawn_ahead_use_no_attempt(make):
    buffer = make(64, ROLLOUT, sampler=ONE_ATTEMPT)
    buffer.store(rollouts(*range(8)))
    with buffer.batches(2, consumer="train", prefetch=2) as batches:
        first = next(batches)
        buffer.ack(first)
        until(lambda: buffer.stats().consumers["train"].leased)

    until(lambda: not buffer.stats().consumers["train"].leased)
    assert (counts(buffer, "train"), buffer.stats().sampled) == ({"ready": 6, "acknowledged": 2}, 2)
    assert sorted(numbers(first) + drain(buffer, "train")) == [*range(8)]


@held_by(*HANDLES)
def test_a_cancelled_read_uses_no_attempt(make):
    buffer = make(64, ROLLOUT, sampler=ONE_ATTEMPT)
    waiting = buffer.raw.sample(1, consumer="train")
    assert ray.wait([waiting], timeout=5 * BRIEFLY)[0] == []
    ray.cancel(waiting)
    with pytest.raises(ray.exceptions.RayError):
        ray.get(waiting)

    buffer.store(rollouts(1))

    assert numbers(buffer.sample(1, consumer="train")) == [1]
    assert counts(buffer, "train") == {"leased": 1}


@held_by("buffer", "handle", "shards")
def test_a_read_that_fails_uses_no_attempt(make):
    buffer = make(sampler=ONE_ATTEMPT)
    with pytest.raises(rb.Error):
        buffer.sample(1, consumer="train", fields=["absent"], timeout=BRIEFLY)
    buffer.store({"obs": [1]})
    with pytest.raises(rb.Error, match="absent"):
        buffer.sample(1, consumer="train", fields=["absent"])
    until(lambda: counts(buffer, "train") == {"ready": 1})
    assert drain(buffer, "train") == [1]


def test_stale_samples_expire_whether_they_are_ready_unfilled_or_on_lease(make):
    buffer = make(64, SCORED, view=PAIRS, sampler=PIPELINE, limit=rb.Limit(max_lag=1))
    buffer.store(pairs(1, 4))
    score(buffer, 2)
    buffer.store(rollouts(20, 21, 30, 31, policy=[1, 0, 0, 1]))
    leased = [buffer.sample(1, consumer=name) for name in STAGES]
    buffer.store(pairs(5, policy=1))

    buffer.set_version(2)

    assert (held(buffer), buffer.stats().expired) == ([50, 51], 4)
    assert [buffer.ack(batch) for batch in leased] == [0, 0]
    assert counts(buffer, "score") == {"ready": 1, "acknowledged": 2}
    assert counts(buffer, "train") == {"unfilled": 1}


def test_a_group_that_arrives_stale_reaches_no_consumer(make):
    buffer = make(64, SCORED, view=PAIRS, sampler=PIPELINE, limit=rb.Limit(max_lag=0))
    buffer.set_version(1)
    buffer.store(pairs(1))
    why_read_waits(buffer, consumer="score")
    assert (len(buffer), buffer.stats().expired, counts(buffer, "train")) == (0, 1, {})


@held_by(*HANDLES)
def test_samples_that_were_drawn_ahead_come_after_set_version_only_if_fresh(make):
    buffer = make(64, ROLLOUT, sampler=ONE_ATTEMPT, limit=rb.Limit(max_lag=0))
    buffer.store(rollouts(100, 101, policy=1))
    buffer.store(rollouts(*range(16), policy=[1, 0] * 8))
    with buffer.batches(2, consumer="train", prefetch=4) as batches:
        buffer.ack(next(batches))
        until(lambda: buffer.stats().consumers["train"].leased)
        buffer.raw.set_version(1)
        late = [next(batches) for _ in range(4)]
        assert [buffer.ack(batch) for batch in late] == [2] * 4
    assert sorted(number for batch in late for number in numbers(batch)) == [*range(0, 16, 2)]
    assert (counts(buffer, "train"), buffer.stats().expired) == ({"acknowledged": 10}, 8)
