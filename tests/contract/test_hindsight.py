"""Goals that are replaced by what an episode achieved."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

import raybuffer as rb
from tests.contract.holders import EVERY, SHARDED_ON_GPU, UNSHARDED, held_by
from tests.contract.rows import STEP, assert_not_ready, both_reads, steps

WISH = -1
SCHEMA = STEP | {"goal": rb.Field((), "float32"), "next_goal": rb.Field((), "float32")}


def view(**arguments):
    return rb.Hindsight("next_obs", ("goal", "next_goal"), **arguments)


def wishing(values, **arguments):
    rows = steps(values, **arguments)
    return rows | dict.fromkeys(["goal", "next_goal"], np.full_like(rows["obs"], WISH))


def pairs(batch):
    """Each relabelled sample's step, and the step whose outcome is its goal."""
    assert (batch["goal"] == batch["next_goal"]).all()
    assert ((batch["goal"] != WISH) == batch.relabelled).all()
    assert (batch["next_obs"] == batch["obs"] + 1).all()
    own, goals = (batch[name][batch.relabelled].tolist() for name in ("obs", "goal"))
    return [(step, goal - 1) for step, goal in zip(own, goals, strict=True)]


CHOICES = {
    "future": lambda episode, step: [each for each in episode if each >= step],
    "final": lambda episode, step: episode[-1:],
    "episode": lambda episode, step: episode,
}


@held_by(*EVERY, *SHARDED_ON_GPU, "unseeded_shards_calls")
@pytest.mark.parametrize("strategy", CHOICES)
def test_goals_come_evenly_from_the_same_episode(make, strategy):
    buffer = make(64, SCHEMA, view=view(strategy=strategy))
    writer = buffer.writer(streams=2)
    writer.extend(wishing([[0, 10], [1, 11], [2, 12], [3, 13]], terminated=[2]))
    writer.cut([False, True])
    writer.flush()
    chances = _chances(strategy, [0, 1, 2], [10, 11, 12, 13])

    for batch in both_reads(buffer, 4000):
        assert batch.relabelled.float().mean() == pytest.approx(0.8, abs=0.04)  # 6 deviations
        counts = Counter(pairs(batch))
        assert counts.keys() == chances.keys()
        expected = [chances[pair] * counts.total() for pair in counts]
        assert chisquare(list(counts.values()), expected).pvalue > 1e-7


def _chances(strategy, *episodes):
    chances, rows = {}, sum(map(len, episodes))
    for episode in episodes:
        for step in episode:
            goals = CHOICES[strategy](episode, step)
            chances |= {(step, goal): 1 / rows / len(goals) for goal in goals}
    return chances


@held_by(*UNSHARDED)
def test_an_episode_that_is_partly_evicted_gives_only_goals_that_are_held(make):
    buffer = make(4, SCHEMA, view=view(strategy="episode", share=1))
    for start in range(0, 40, 3):
        buffer.store(wishing(range(start, start + 3)))
    for batch in both_reads(buffer, 500):
        assert set(pairs(batch)) == _chances("episode", [38], [39, 40, 41]).keys()


def test_rows_wait_until_their_stream_is_cut_and_get_gives_them_as_stored(make):
    buffer = make(16, SCHEMA, view=view(strategy="final", share=1))
    ids = buffer.store(wishing([0, 1]), stream="robot")
    buffer.store(wishing([2]), stream="robot")
    assert_not_ready(buffer)

    buffer.cut("robot")
    assert sorted(pairs(buffer.epoch_batches(9)[0])) == [(0, 2), (1, 2), (2, 2)]
    assert buffer.get(ids)["goal"].tolist() == [WISH, WISH]
    assert list(buffer.sample(1, fields="goal").data.items()) == [("goal", 3)]


def test_a_queue_relabels_each_row_once(make):
    buffer = make(16, SCHEMA, view=view(strategy="final", share=1), sampler=rb.Queue())
    buffer.store(wishing([0, 1, 2]))
    assert [pairs(buffer.sample(1)) for _ in range(3)] == [[(0, 2)], [(1, 2)], [(2, 2)]]


def test_groups_and_shared_parts_are_goals_too(make):
    def place(**options):
        return {"xy": rb.Field(2, "uint16", **options), "on": rb.Field((), "bool")}

    schema = {"at": place(), "then": place(next_of="at/xy"), "goal": place()}
    buffer = make(16, schema, view=rb.Hindsight("then", "goal", 1, "final"))
    path = np.arange(8, dtype=np.uint16).reshape(4, 2)
    rows = [{"xy": xy, "on": xy[:, 0] > 4} for xy in (path[:3], path[1:], 0 * path[1:])]
    buffer.store(dict(zip(schema, rows, strict=True)))

    for batch in both_reads(buffer, 20):
        assert batch["goal/xy"].tolist() == [[6, 7]] * 20 and batch["goal/on"].all()


def test_a_row_waits_for_the_later_achievements_that_are_unfilled(make):
    schema = SCHEMA | {"next_obs": rb.Field((), "float32", mutable=True)}
    buffer, rows = make(16, schema, view=view(share=1)), wishing([0, 1, 2])
    outcomes = rows.pop("next_obs")
    ids = buffer.store(rows)
    buffer.update(ids[[0, 2]], {"next_obs": outcomes[[0, 2]]})
    for batch in both_reads(buffer, 50):
        assert set(pairs(batch)) == {(2, 2)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"goal": rb.Field(2, "float32")}, r'goal "goal" is float32\[2\], but .* float32\[\]'),
        ({"goal": rb.Field((), "int64")}, "same shape and dtype"),
        ({"next_obs": rb.Field((None,), "float32")}, "needs a fixed size"),
    ],
    ids=["shape", "dtype", "varying"],
)
def test_a_goal_must_be_like_what_is_achieved(changes, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        rb.Spec(8, SCHEMA | changes, view())


def test_a_first_write_that_lacks_the_goals_is_refused():
    buffer = rb.Buffer(rb.Spec(8, view=view()))
    with pytest.raises(rb.SchemaError, match='Hindsight goals names "goal"'):
        buffer.store(steps([0, 1]))
    assert buffer.spec.schema is None
