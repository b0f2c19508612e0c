"""A queue with consumers: each gets each sample, which leaves when all have acknowledged it."""

import pickle
import threading

import numpy as np
import pytest
import ray
import torch

import raybuffer as rb
from tests.contract.holders import (
    BOTH,
    EVERY,
    HANDLES,
    PATIENCE,
    SHARDED_ON_GPU,
    UNSHARDED,
    held_by,
)
from tests.contract.rollouts import (
    ALONE,
    PAIRS,
    PIPELINE,
    ROLLOUT,
    SCORED,
    SIDE_BY_SIDE,
    counts,
    drain,
    fill,
    numbers,
    pairs,
    rollouts,
    score,
    tokens_of,
    until,
    why_read_waits,
)
from tests.contract.rows import STEP, held, steps

SCORED_STEP = STEP | {"score": SCORED["score"]}
STEP_STAGES = rb.Queue({"score": ["obs"], "train": None})


@held_by(*EVERY, *SHARDED_ON_GPU, "shards_calls", "unseeded", "unseeded_shards")
def test_a_group_passes_from_its_scorer_to_its_trainer_and_then_leaves(make):
    buffer = make(64, SCORED, view=PAIRS, sampler=PIPELINE)
    buffer.store(rollouts(10, 40, 30, 41, 11))
    assert (counts(buffer, "score"), counts(buffer, "train")) == ({"ready": 2}, {"unfilled": 2})

    scoring = buffer.sample(2, consumer="score")
    assert (scoring.consumer, numbers(scoring)) == ("score", [[10, 11], [40, 41]])
    assert [name in scoring for name in SCORED] == [True, False, True, False, False]
    assert (fill(buffer, scoring), counts(buffer, "score")) == (4, {"leased": 2})
    assert (buffer.ack(scoring), counts(buffer, "train")) == (2, {"ready": 2})

    training = buffer.sample(2, consumer="train")
    assert (training.consumer, numbers(training)) == ("train", [[10, 11], [40, 41]])
    assert torch.equal(training["score"], -training["obs"].float())
    tokens = [[each.tolist() for each in group] for group in training["tokens"]]
    assert tokens == [list(map(tokens_of, group)) for group in training["obs"].tolist()]
    assert (len(buffer), buffer.ack(training), held(buffer)) == (5, 2, [30])
    assert counts(buffer, "score") == counts(buffer, "train") == {"acknowledged": 2}
    assert buffer.stats().sampled == 4


def test_each_consumer_goes_through_the_samples_oldest_first_at_its_own_pace(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=SIDE_BY_SIDE)
    for prompt in range(8):
        buffer.store(pairs(prompt))
    for start in (0, 20, 40):
        batch = buffer.sample(2, consumer="left")
        assert numbers(batch) == [[start, start + 1], [start + 10, start + 11]]
        buffer.ack(batch)
    assert len(buffer) == 16

    batch = buffer.sample(1, consumer="right")

    assert (numbers(batch), buffer.ack(batch), len(buffer)) == ([[0, 1]], 1, 14)


def test_a_sample_that_is_unfilled_holds_up_no_later_one(make):
    buffer = make(64, SCORED, sampler=PIPELINE)
    buffer.store(rollouts(1))
    slow = buffer.sample(1, consumer="score")
    buffer.store(rollouts(2, 3))
    score(buffer, 2)
    assert drain(buffer, "train") == [2, 3]
    fill(buffer, slow)
    assert drain(buffer, "train") == [1]
    assert (held(buffer), buffer.ack(slow), len(buffer)) == ([1], 1, 0)


def test_a_consumer_waits_only_for_its_own_fields_but_for_those_of_every_row(make):
    schema = SCORED | {"notes": {"why": rb.Field((), "str", mutable=True)}}
    queue = rb.Queue({"rank": ["obs", "score"], "read": ["obs", "notes"], "train": None})
    buffer = make(64, schema, view=PAIRS, sampler=queue)
    ids = buffer.store(pairs(1))

    buffer.update(ids, {"score": [1.0, 2.0]})
    buffer.update(ids[:1], {"notes": {"why": ["short"]}})

    assert [each.ready for each in buffer.stats().consumers.values()] == [1, 0, 0]
    assert buffer.sample(1, consumer="rank")["score"].tolist() == [[1, 2]]
    buffer.update(ids[1:], {"notes": {"why": ["wrong"]}})
    assert buffer.sample(1, consumer="read")["notes/why"] == [["short", "wrong"]]
    assert drain(buffer, "train") == [[10, 11]]


def test_a_field_may_be_filled_before_its_group_is_whole(make):
    buffer = make(64, SCORED, view=PAIRS, sampler=PIPELINE)
    buffer.update(buffer.store(rollouts(10)), {"score": [5.0]})
    assert counts(buffer, "score") == counts(buffer, "train") == {}
    buffer.store(rollouts(11) | {"score": [6.0]})
    assert buffer.sample(1, consumer="train")["score"].tolist() == [[5, 6]]


def test_a_short_group_needs_only_the_rows_that_it_has_to_be_filled(make):
    buffer = make(64, SCORED, view=rb.Group(3, "prompt", wait=0.01), sampler=PIPELINE)
    buffer.store(pairs(1))
    until(lambda: counts(buffer, "score"))
    score(buffer, 1)
    batch = buffer.sample(1, consumer="train")
    assert (batch["score"].tolist(), batch.mask.tolist()) == (
        [[-10, -11, 0]],
        [[True, True, False]],
    )
    assert (buffer.ack(batch), len(buffer), buffer.stats().stale_updates) == (1, 0, 0)


def test_fields_narrows_what_a_consumer_gets_but_not_what_it_waits_for(make):
    buffer = make(64, SCORED, sampler=PIPELINE)
    buffer.store(rollouts(1, 2))
    assert '"score"' in why_read_waits(buffer, consumer="train", fields=["obs"])
    with buffer.batches(1, consumer="score", fields=["obs"]) as batches:
        for batch in (next(batches), buffer.sample(1, consumer="score", fields=["obs"])):
            assert [name for name in SCORED if name in batch] == ["obs"]


@held_by(*BOTH)
def test_the_schema_may_come_with_the_first_write(make):
    buffer = make(view=PAIRS, sampler=rb.Queue({"count": ["obs"], "train": None}))
    assert counts(buffer, "count") == {}
    why_read_waits(buffer, consumer="count")
    buffer.store({"obs": [1, 2], "prompt": ["a", "a"]})
    assert drain(buffer, "count") == drain(buffer, "train") == [[1, 2]]


@pytest.mark.parametrize("view", [rb.Window(2), rb.Window(2, pad=True), rb.Episodes()], ids=repr)
def test_windows_and_episodes_pass_through_consumers(make, view):
    expected = {
        rb.Window(2): [[1, 2], [11, 12], [13, 14]],
        rb.Window(2, pad=True): [[1, 2], [3, 0], [4, 0], [11, 12], [13, 14]],
        rb.Episodes(): [[1, 2, 3, 0], [4, 0, 0, 0], [11, 12, 13, 14]],
    }[view]
    buffer = make(64, SCORED_STEP, view=view, sampler=STEP_STAGES)
    with buffer.writer(streams=2) as writer:
        writer.extend(steps([[n, 10 + n] for n in range(1, 5)], terminated=[3, 4, 14]))

    assert numbers(score(buffer, len(expected))) == expected

    batch = buffer.sample(len(expected), consumer="train")
    assert numbers(batch) == expected and torch.equal(batch["score"], -batch["obs"])
    assert (buffer.ack(batch), len(buffer), buffer.stats().bytes) == (len(expected), 0, 0)


@held_by(*UNSHARDED)
def test_a_window_that_leaves_early_joins_no_rows_either_side_of_it(make):
    buffer = make(8, STEP, view=rb.Window(2), sampler=ALONE)
    buffer.store(steps(range(5)), stream="only")
    slow, quick = (buffer.sample(1, consumer="train") for _ in range(2))
    buffer.ack(quick)
    for start in range(5, 45, 2):
        buffer.store(steps([start, start + 1]), stream="only")
        assert drain(buffer, "train") == [[start - 1, start]]
    assert (held(buffer), buffer.ack(slow), held(buffer)) == ([0, 1, 44], 1, [44])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_samples_that_are_not_kept_leave_at_once_and_reach_no_later_consumer(make, kind):
    buffer = make(64, SCORED, view=PAIRS, sampler=PIPELINE)
    buffer.store(pairs(1, 2, 4, 5))
    batch = buffer.sample(4, consumer="score")
    keep = batch["obs"][:, 0] % 20 == 0
    buffer.update(batch.row_ids.where(keep[:, None], torch.tensor(-1)), {"score": torch.ones(4, 2)})

    assert buffer.ack(batch, keep=kind(keep.tolist())) == 4

    assert sorted(held(buffer)) == [20, 21, 40, 41]
    assert counts(buffer, "score") == {"acknowledged": 4, "filtered": 2}
    assert counts(buffer, "train") == {"ready": 2}
    assert drain(buffer, "train") == [[20, 21], [40, 41]]


def test_a_sample_may_be_filtered_while_another_consumer_has_it(make):
    buffer = make(64, ROLLOUT, sampler=SIDE_BY_SIDE)
    buffer.store(rollouts(1, 2))
    left, right = (buffer.sample(2, consumer=name) for name in ("left", "right"))
    buffer.ack(left, keep=left["obs"] == 2)
    assert (counts(buffer, "right"), buffer.ack(right), len(buffer)) == ({"leased": 1}, 1, 0)


def test_the_first_acknowledgement_wins(make):
    buffer = make(64, ROLLOUT, sampler=SIDE_BY_SIDE)
    buffer.store(rollouts(1, 2))
    batch = buffer.sample(2, consumer="left")
    assert [buffer.ack(batch), buffer.ack(batch, keep=[False, False])] == [2, 0]
    assert (counts(buffer, "left"), drain(buffer, "right")) == ({"acknowledged": 2}, [1, 2])


def test_acknowledging_samples_that_left_touches_none_that_took_their_room(make):
    buffer = make(4, ROLLOUT, sampler=ALONE)
    buffer.store(rollouts(0))
    first = buffer.sample(1, consumer="train")
    buffer.ack(first)
    for number in range(1, 20):
        buffer.store(rollouts(number))
        batch = buffer.sample(1, consumer="train")
        assert [buffer.ack(first), buffer.ack(batch)] == [0, 1]
    assert counts(buffer, "train") == {"acknowledged": 20}


@held_by(*BOTH, "shards")
def test_a_pickled_batch_can_be_acknowledged(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=SIDE_BY_SIDE)
    buffer.store(pairs(1, 4))
    copy = pickle.loads(pickle.dumps(buffer.sample(2, consumer="right")))
    assert (copy.consumer, buffer.ack(copy)) == ("right", 2)
    assert (counts(buffer, "left"), counts(buffer, "right")) == ({"ready": 2}, {"acknowledged": 2})


@held_by("handle", "shards")
def test_another_process_may_acknowledge_a_batch(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=ALONE)
    buffer.store(pairs(1, 4))
    acknowledge = ray.remote(lambda handle, batch: ray.get(handle.ack(batch)))
    done = acknowledge.remote(buffer.raw, buffer.raw.sample(2, consumer="train"))
    assert (ray.get(done, timeout=3 * PATIENCE), len(buffer)) == (2, 0)


def test_readers_of_one_consumer_get_disjoint_batches(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=ALONE)
    buffer.store(pairs(*range(12)))
    with buffer.batches(2, consumer="train") as one, buffer.batches(2, consumer="train") as other:
        reads = one.__next__, other.__next__, lambda: buffer.sample(2, consumer="train")
        groups = [group for read in reads * 2 for group in numbers(read())]
        assert counts(buffer, "train") == {"leased": 12}
    assert sorted(groups) == [[n, n + 1] for n in range(0, 120, 10)]


@held_by(*HANDLES, "three_shards")
def test_scorers_and_ranks_that_race_share_out_every_group_with_its_own_scores(make):
    buffer = make(8 * make.shards, SCORED, view=PAIRS, sampler=PIPELINE)
    scored, trained = [], []

    def work(consumer, done):
        with buffer.batches(2, consumer=consumer) as batches:
            for _ in range(10):
                batch = next(batches)
                if consumer == "score":
                    fill(buffer, batch)
                done += (batch["obs"] if consumer == "score" else -batch["score"]).tolist()
                buffer.ack(batch)

    jobs = [("score", scored), ("train", trained)] * 2
    workers = [threading.Thread(target=work, args=job, daemon=True) for job in jobs]
    for worker in workers:
        worker.start()
    for prompt in range(40):
        buffer.store(pairs(prompt))
    for worker in workers:
        worker.join()
    assert sorted(scored) == sorted(trained) == [[n, n + 1] for n in range(0, 400, 10)]
    assert counts(buffer, "score") == counts(buffer, "train") == {"acknowledged": 40}


def test_a_read_waits_for_all_it_asks_for_and_leases_nothing_if_it_times_out(make):
    buffer = make(64, ROLLOUT, sampler=ALONE)
    buffer.store(rollouts(1, 2, 3))
    assert "3 of the 4 samples" in why_read_waits(buffer, 4, consumer="train")
    assert (counts(buffer, "train"), buffer.stats().sampled) == ({"ready": 3}, 0)


@held_by(*HANDLES)
def test_a_consumer_that_waits_holds_up_no_other_and_wakes_when_its_field_is_filled(make):
    buffer = make(64, SCORED, sampler=PIPELINE)
    waiting = buffer.raw.sample(2, consumer="train", timeout=PATIENCE)
    buffer.store(rollouts(1, 2))
    score(buffer, 2)
    assert sorted(ray.get(waiting)["score"].tolist()) == [-2, -1]


def test_a_waiting_read_names_just_the_fields_that_it_lacks(make):
    schema = SCORED | dict.fromkeys(("logp", "value"), SCORED["score"])
    buffer = make(64, schema, sampler=rb.Queue({"train": ["score", "logp"], "all": None}))
    buffer.store(rollouts(1) | {"logp": [0.0]})
    message = why_read_waits(buffer, consumer="train")
    assert '"score"' in message and "unfilled" in message and "train" in message
    assert "logp" not in message and "value" not in message


def test_a_waiting_read_tells_of_short_groups_and_of_samples_on_lease(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=ALONE)
    buffer.store(rollouts(10, 11, 170))
    buffer.sample(1, consumer="train")
    message = why_read_waits(buffer, consumer="train")
    assert "prompt=17 has 1 of 2 rows" in message and "lease" in message


def test_get_epochs_and_describe_lease_and_remove_nothing(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=ALONE)
    ids = buffer.store(pairs(1, 4))
    (batch,) = buffer.epoch_batches(9)
    assert (numbers(batch), batch.consumer) == ([[10, 11], [40, 41]], None)
    assert (numbers(buffer.get(ids)), buffer.describe().rows) == ([10, 11, 40, 41], 4)
    assert counts(buffer, "train") == {"ready": 2}


def test_clear_ends_every_lease_and_keeps_the_totals(make):
    buffer = make(64, SCORED, view=PAIRS, sampler=PIPELINE)
    buffer.store(rollouts(10, 11, 20, 21, 30, 31, 40))
    score(buffer, 1)
    before = buffer.sample(1, consumer="score")

    buffer.clear()

    assert (counts(buffer, "score"), counts(buffer, "train")) == ({"acknowledged": 1}, {})
    buffer.store(rollouts(41, 42))
    assert (fill(buffer, before), buffer.ack(before)) == (0, 0)
    assert numbers(score(buffer, 1)) == drain(buffer, "train") == [[41, 42]]
