"""A checkpoint keeps groups as they were, and each consumer's place."""

import copy
import pickle

import pytest

import raybuffer as rb
from tests.contract.holders import BOTH, BUFFERS, UNSHARDED, held_by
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
)
from tests.contract.rows import STEP, first_batch, held, served, steps

MOVES = pytest.mark.parametrize(
    ("source", "target"),
    [
        ("buffer", "buffer"),
        ("buffer", "three_shards"),
        ("buffer_stand_in", "buffer_disk"),
        ("buffer_disk", "handle_stand_in"),
        ("handle", "handle"),
        ("shards", "buffer"),
        ("shards", "shards"),
        ("shards", "three_shards"),
    ],
)


@pytest.fixture
def reborn(tmp_path):
    def save_and_restore(buffer, make, **changes):
        spec = buffer.spec
        buffer.save(tmp_path / "saved")
        return make.restore(tmp_path / "saved", spec, **changes)

    return save_and_restore


def at_every_stage(make):
    """Prompt 1 has left, 2 is with the trainer, 3 is scored, 4 is with the scorer, 5 is whole."""
    buffer = make(60, SCORED, view=PAIRS, sampler=PIPELINE)
    buffer.store(rollouts(60, 70, 80))
    for prompt in range(1, 6):
        buffer.store(pairs(prompt))
    score(buffer, 3)
    buffer.ack(buffer.sample(1, consumer="train"))
    return buffer, [buffer.sample(1, consumer=name) for name in STAGES]


def assert_finishes(buffer):
    """`buffer` is a copy of one at every stage."""
    assert counts(buffer, "score") == {"ready": 2, "acknowledged": 3}
    assert counts(buffer, "train") == {"ready": 2, "unfilled": 2, "acknowledged": 1}
    assert buffer.stats().incomplete == 3
    buffer.store(rollouts(81, 71, 61))
    assert numbers(score(buffer, 5)) == [[n, n + 1] for n in range(40, 90, 10)]
    batch = buffer.sample(7, consumer="train")
    assert sorted((-batch["score"]).tolist()) == [[n, n + 1] for n in range(20, 90, 10)]
    assert (buffer.ack(batch), len(buffer)) == (7, 0)


@MOVES
def test_each_consumer_goes_on_from_its_place(make_as, reborn, source, target):
    buffer, _ = at_every_stage(make_as(source))
    assert_finishes(reborn(buffer, make_as(target)))


@held_by(*BUFFERS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_buffer_goes_on_by_itself(make, clone):
    buffer, _ = at_every_stage(make)
    assert_finishes(type(buffer)(clone(buffer.raw)))
    assert counts(buffer, "score") == {"ready": 1, "leased": 1, "acknowledged": 3}


def test_batches_from_before_a_restore_acknowledge_nothing(make, reborn):
    buffer, leased = at_every_stage(make)
    restored = reborn(buffer, make)
    assert [restored.ack(batch, keep=[False]) for batch in leased] == [0, 0]
    assert_finishes(restored)


def test_a_sample_that_was_scored_but_not_acknowledged_keeps_its_scores(make, reborn):
    buffer = make(8, SCORED, view=PAIRS, sampler=PIPELINE)
    buffer.store(pairs(1))
    fill(buffer, buffer.sample(1, consumer="score"))
    restored = reborn(buffer, make)
    assert restored.sample(1, consumer="train")["score"].tolist() == [[-10, -11]]
    assert drain(restored, "score") == [[10, 11]]


@pytest.mark.parametrize(("attempts", "left"), [(2, 1), (4, 2)])
def test_attempts_are_kept_but_a_last_lease_is_given_once_more(make, reborn, attempts, left):
    buffer = make(8, ROLLOUT, sampler=rb.Queue({"train": None}, attempts=attempts))
    buffer.store(rollouts(1))
    first_batch(buffer, 1, consumer="train")
    buffer.sample(1, consumer="train")

    restored = reborn(buffer, make)

    assert [numbers(first_batch(restored, 1, consumer="train")) for _ in range(left)] == [
        [1]
    ] * left
    assert counts(restored, "train") == {"redelivered": 1 + left, "dropped": 1}


@pytest.mark.parametrize("view", [rb.Rows(), rb.Window(2, pad=True), rb.Episodes()], ids=repr)
@pytest.mark.parametrize(("source", "target"), [("buffer", "shards"), ("shards", "buffer")])
def test_other_views_keep_their_places_too(make_as, reborn, source, target, view):
    buffer = make_as(source)(64, STEP, view=view, sampler=SIDE_BY_SIDE)
    with buffer.writer(streams=2) as writer:
        writer.extend(steps([[n, 10 + n] for n in range(1, 7)], terminated=[3, 6, 11, 15, 16]))
    left = buffer.sample(buffer.stats().drawable, consumer="left")
    buffer.ack(left, keep=left.ids != left.ids[1])
    buffer.ack(buffer.sample(2, consumer="right"))
    expected = numbers(buffer.sample(len(left) - 3, consumer="right"))

    restored = reborn(buffer, make_as(target))

    assert drain(restored, "left") == []
    assert drain(restored, "right") == expected
    assert len(restored) == 0


@held_by(*BOTH, "shards")
def test_consumers_are_matched_by_name_and_a_new_one_gets_all_that_is_held(make, reborn):
    buffer, _ = at_every_stage(make)
    queue = rb.Queue({"audit": ["obs"], "train": None, "score": ["obs"]})
    restored = reborn(buffer, make, sampler=queue)
    assert drain(restored, "audit") == [[20, 21], [30, 31], [40, 41], [50, 51]]
    assert counts(restored, "score") == {"ready": 2, "acknowledged": 3}
    assert numbers(score(restored, 2)) == [[40, 41], [50, 51]]
    assert (len(drain(restored, "train")), sorted(held(restored))) == (4, [60, 70, 80])


@held_by(*BOTH, "shards")
def test_samples_that_waited_only_for_a_consumer_that_is_gone_leave(make, reborn):
    buffer, _ = at_every_stage(make)
    restored = reborn(buffer, make, sampler=rb.Queue({"score": ["obs"]}))
    assert sorted(held(restored)) == [40, 41, 50, 51, 60, 70, 80]
    assert list(restored.stats().consumers) == ["score"]
    assert drain(restored, "score") == [[40, 41], [50, 51]]


@held_by(*BOTH)
def test_a_queue_may_gain_its_first_consumer_or_lose_its_last(make, reborn):
    buffer = make(8, ROLLOUT, view=PAIRS, sampler=rb.Queue())
    buffer.store(rollouts(10, 20, 21, 30, 31, 40, 41))
    buffer.sample(1)
    consumed = reborn(buffer, make, sampler=ALONE)
    consumed.ack(consumed.sample(1, consumer="train"))
    consumed.sample(1, consumer="train")
    plain = reborn(consumed, make, sampler=rb.Queue())
    assert (numbers(plain.sample(1)), held(plain)) == ([[40, 41]], [10])


@held_by("buffer")
def test_places_do_not_carry_over_to_samples_of_another_view(make, reborn):
    buffer = make(8, ROLLOUT, view=PAIRS, sampler=SIDE_BY_SIDE)
    buffer.store(pairs(1))
    drain(buffer, "left")
    with pytest.warns(UserWarning, match="acknowledged will be given again"):
        restored = reborn(buffer, make, view=rb.Rows())
    assert drain(restored, "left") == [10, 11]


@held_by(*UNSHARDED)
def test_a_queue_that_is_beyond_its_bounds_restores_whole(make, reborn):
    buffer = make(4, ROLLOUT, view=rb.Group(4, "prompt"), sampler=ALONE, max_bytes=42_000)
    for given in ([10, 20, 30, 40], [11, 21, 31]):
        buffer.store(rollouts(*given, length=2_500))
    assert held(reborn(buffer, make)) == [10, 20, 30, 40, 11, 21, 31]


@MOVES
def test_incomplete_groups_are_where_their_next_rows_go(make_as, reborn, source, target):
    schema = {"obs": rb.Field((), "int64"), "task": rb.Field((), "str")}
    buffer, tasks = make_as(source)(120, schema, view=rb.Group(2, "task")), list("abcdefgh")
    for start in (0, 10, 20):
        buffer.store({"obs": list(range(start, start + 8)), "task": tasks})
    restored = reborn(buffer, make_as(target))
    restored.store({"obs": list(range(30, 38)), "task": tasks})
    assert served(restored) == [[n, n + 10] for n in (*range(8), *range(20, 28))]


@MOVES
def test_a_short_group_stays_short_and_apart_from_the_next(make_as, reborn, source, target):
    buffer = make_as(source)(60, ROLLOUT, view=rb.Group(3, "prompt", wait=0.01))
    for count, rows in enumerate((rollouts(10, 11), rollouts(12), rollouts(13, 14, 15)), 1):
        buffer.store(rows)
        until(lambda count=count: buffer.stats().drawable == count)
    restored = reborn(buffer, make_as(target), view=rb.Group(3, "prompt", wait=HOUR))
    restored.store(rollouts(16))
    assert served(restored) == [[10, 11, 0], [12, 0, 0], [13, 14, 15]]


@held_by(*BUFFERS)
def test_an_open_group_still_has_a_wait_after_a_restore(make, reborn, pass_time):
    buffer = make(8, ROLLOUT, view=rb.Group(3, "prompt", wait=HOUR))
    buffer.store(rollouts(10))
    restored = reborn(buffer, make)
    restored.store(rollouts(11))
    assert served(restored) == []
    pass_time(HOUR)
    assert served(restored) == [[10, 11, 0]]


@held_by(*UNSHARDED)
def test_the_remains_of_a_group_join_no_other_after_a_restore(make, reborn):
    buffer = make(6, ROLLOUT, view=rb.Group(3, "prompt"))
    for rows in (rollouts(10, 11, 12, 13, 14, 15), rollouts(16)):
        buffer.store(rows)
    restored = reborn(buffer, make)
    assert (served(restored), restored.stats().incomplete) == ([[13, 14, 15]], 1)


@held_by(*BOTH, "shards")
@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (rb.Group(3, "prompt"), [[10, 11, 12], [20, 21, 22]]),
        (rb.Group(4, "policy"), [[10, 11, 12, 13], [20, 21, 22, 23]]),
        (rb.Rows(), [10, 11, 12, 13, 20, 21, 22, 23]),
    ],
    ids=["size", "by", "rows"],
)
def test_another_view_groups_the_rows_anew(make, reborn, view, expected):
    buffer = make(64, ROLLOUT, view=PAIRS)
    buffer.store(rollouts(10, 20, 11, 21, 12, 22, 13, 23, policy=[0, 4] * 4))
    restored = reborn(buffer, make, view=view)
    assert served(restored) == expected


@held_by(*BOTH, "shards")
def test_rows_that_were_saved_ungrouped_can_be_grouped(make, reborn):
    buffer = make(128, ROLLOUT)
    for number in range(12):
        buffer.store(rollouts(10 * (number // 3) + number % 3))
    restored = reborn(buffer, make, view=rb.Group(4, "prompt"))
    restored.store(rollouts(3, 13, 23, 33))
    assert sorted(map(sorted, served(restored))) == [[*range(n, n + 4)] for n in range(0, 40, 10)]


@held_by(*BOTH)
def test_short_groups_fill_up_when_they_are_restored_without_a_wait(make, reborn):
    buffer = make(8, ROLLOUT, view=rb.Group(2, "prompt", wait=0.01))
    buffer.store(rollouts(10))
    until(lambda: buffer.stats().drawable)
    restored = reborn(buffer, make, view=PAIRS)
    restored.store(rollouts(11))
    assert served(restored) == [[10, 11]]
