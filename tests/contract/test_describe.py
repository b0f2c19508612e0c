"""`describe` agrees with NumPy on the rows held, and finds the episodes that are whole."""

import pickle
import subprocess
import sys
import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest

import raybuffer as rb
from raybuffer.core.describing import survey as surveying
from raybuffer.core.describing.description import described
from tests.contract.holders import BOTH, held_by
from tests.contract.rows import STEP, steps

TOGETHER = rb.NStep(1, 0.99)  # a view that keeps each episode in one shard
VIEWS = rb.Rows(), rb.Window(2, True), rb.Episodes(), rb.Hindsight("next_obs", ["obs"])
NAN, INF = np.nan, np.inf


@pytest.fixture
def small_pieces(monkeypatch):
    """In this process, so for a Buffer."""
    monkeypatch.setattr(surveying, "PIECE_ROWS", 4)


def assert_like_numpy(field, values):
    wide = values.astype(np.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for name in ("min", "max", "mean", "std"):
            figure = getattr(field, name)
            assert type(figure) is np.ndarray and figure.shape == values.shape[1:]
            np.testing.assert_allclose(figure, getattr(np, f"nan{name}")(wide, axis=0), 1e-9, 1e-12)
            assert field.overall()[name] == pytest.approx(
                getattr(np, f"nan{name}")(wide), nan_ok=True
            )
    assert (field.nans, field.infinities) == (np.isnan(wide).sum(), np.isinf(wide).sum())


def episodes(found):
    return sorted(zip(found.lengths.tolist(), found.returns.tolist(), strict=True))


def episode(first, length):
    """Each step's reward is its number."""
    values = range(first, first + length)
    return steps(values, terminated=[values[-1]], reward=values)


def test_every_field_has_the_figures_of_the_rows_held(make, small_pieces):
    rng = np.random.default_rng(0)
    rows = {
        "arm": rng.normal(size=(90, 2, 3)).astype(np.float32),
        "half": rng.normal(size=90).astype(np.float16),
        "brain": rng.normal(size=(90, 2)).astype(ml_dtypes.bfloat16),
        "wide": rng.integers(256, size=(90, 600), dtype=np.uint8),
        "action": rng.integers(-9, 9, size=90),
        "flag": rng.random((90, 2)) < [0.3, 0],
    }
    rows["arm"][rng.random((90, 2, 3)) < 0.4] = rows["arm"][:, 1, 2] = rows["brain"][70, 0] = NAN
    buffer = make(64)
    ids = buffer.store({"obs": rows}).tolist()
    held = [ids.index(each) for each in buffer.ids().tolist()]
    found = buffer.describe()
    assert found.rows == len(held) == 64
    assert list(found.fields) == [f"obs/{name}" for name in rows]
    for name, values in rows.items():
        assert_like_numpy(found.fields[f"obs/{name}"], values[held])
    assert found.fields["obs/flag"].max.dtype == bool
    assert buffer.stats().sampled == 0


def test_shared_compressed_and_varying_values_count_as_they_are_read(make, small_pieces):
    rng, lz4 = np.random.default_rng(1), None if make.holder.storage == "cuda" else "lz4"
    film = rng.integers(256, size=(24, 5, 6), dtype=np.uint8)
    stacks = np.stack([film[at : at + 4] for at in range(21)])
    points = [rng.normal(size=(3, size)).astype(np.float32) for size in rng.integers(4, size=20)]
    schema = {
        "obs": rb.Field((4, 5, 6), "uint8", frames=4, compress=lz4),
        "next_obs": rb.Field((4, 5, 6), "uint8", next_of="obs"),
        "last": rb.Field((5, 6, 4), "uint8", frames=4),
        "points": rb.Field((3, None), "float32", pad="zero", compress=lz4),
        "none": rb.Field((None,), "float32"),
        "text": rb.Field((), "str"),
    }
    fixed = {"obs": stacks[:-1], "next_obs": stacks[1:], "last": np.moveaxis(stacks[1:], 1, -1)}
    buffer = make(64, schema)
    buffer.store(fixed | {"points": points, "none": [np.zeros(0, "f")] * 20, "text": ["a"] * 20})
    fields = buffer.describe().fields
    for name, values in (fixed | {"points": np.concatenate(points, axis=1).T}).items():
        assert_like_numpy(fields[name], values)
    for name in ("none", "text"):
        assert (fields[name].min, fields[name].mean, fields[name].nans) == (None, None, 0)


@held_by("buffer", "shards")
def test_awkward_numbers_keep_their_figures(make, small_pieces):
    counts = np.arange(12)
    rows = {
        "clock": 2**62 + counts,
        "ends": np.where(counts % 2, 2**63 - 1, -(2**63)),
        "far": 1e9 + counts / 8,
        "infinite": np.array([[INF, -INF, INF, INF]] + [[1, 1, -INF, INF]] * 11),
        "complex": np.where(counts < 11, counts * (1 - 2j), complex(1e6, NAN)),
    }
    buffer = make(64)
    buffer.store(rows)
    clock, ends, far, infinite, both = buffer.describe().fields.values()
    assert (clock.min.item(), clock.max.item()) == (2**62, 2**62 + 11)
    assert (clock.mean, clock.std) == pytest.approx((2.0**62, counts.std()))
    assert (ends.min.item(), ends.max.item(), ends.std) == (-(2**63), 2**63 - 1, 2.0**63)
    assert far.std == pytest.approx(counts.std() / 8)
    assert_like_numpy(infinite, rows["infinite"])
    assert (both.min, both.max, both.nans) == (None, None, 1)
    assert (both.mean, both.std) == pytest.approx((5 - 10j, rows["complex"][:11].std()))


def test_interleaved_streams_give_their_whole_episodes(make, small_pieces):
    buffer = make(128, STEP, view=TOGETHER)
    with buffer.writer(streams=2) as writer:
        for at in range(10):
            pair = [at, 100 + at]
            writer.add(steps(pair, terminated=[2, 3, 106], truncated=[8], reward=pair))
    found = buffer.describe()
    assert episodes(found) == [(1, 3), (3, 3), (5, 30), (7, 721)]
    assert (found.reward, found.partial_episodes, found.notices) == ("reward", 0, ())


def test_unfilled_values_are_counted_and_left_out(make):
    schema = {
        "reward": rb.Field((), "float32", mutable=True),
        "tokens": rb.Field((None,), "int32", mutable=True),
        "done": rb.Field((), "bool"),
    }
    buffer = make(16, schema, view=rb.Window(1))
    ids = buffer.store({"done": [False, False, True]})
    reward = buffer.describe().fields["reward"]
    assert (reward.unfilled, reward.min) == (3, None)
    buffer.update(ids[:2], {"reward": [9.0, 5.0]})
    buffer.update(ids[:1], {"reward": [3.0], "tokens": [np.array([4, 8], np.int32)]})
    found = buffer.describe()
    assert_like_numpy(found.fields["reward"], np.array([3, 5]))
    assert_like_numpy(found.fields["tokens"], np.array([4, 8]))
    assert [field.unfilled for field in found.fields.values()] == [1, 2, 0]
    assert episodes(found) == [(3, 8)]


@held_by(*BOTH)
@pytest.mark.parametrize("view", VIEWS, ids=lambda view: type(view).__name__)
def test_an_episode_that_lost_its_start_or_was_cut_is_left_out(make, view):
    buffer = make(9, STEP, view=view)
    buffer.store(episode(0, 4))
    buffer.store(steps([50, 51]), stream=1)
    buffer.cut(1)
    buffer.store(episode(10, 3), stream=1)
    buffer.store(episode(20, 2))
    found = buffer.describe()
    assert (found.lengths.tolist(), found.returns.tolist()) == ([3, 2], [33, 41])
    assert found.partial_episodes == 1


@held_by(*BOTH)
def test_a_queue_leaves_out_the_rows_and_episodes_that_it_has_given_or_dropped(make):
    buffer = make(32, STEP, view=rb.Window(2), sampler=rb.Queue())
    buffer.store(steps([90]), stream=1)  # it waits, so the others leave holes behind it
    for first, length in ((0, 4), (10, 3), (20, 2)):
        buffer.store(episode(first, length), stream=2)
    buffer.sample(1)
    found = buffer.describe()
    assert_like_numpy(found.fields["obs"], np.array([90, 2, 3, 10, 11, 20, 21]))
    assert episodes(found) == [(2, 41)]


@held_by("buffer")
@pytest.mark.parametrize(
    ("name", "rewards", "view", "returns"),
    [
        ("rewards", [[1], [2], [4]], rb.Rows(), [3, 4]),
        ("reward", [[1, 10], [2, 20], [4, 40]], rb.Rows(), [[3, 30], [4, 40]]),
        ("gain", [1, 2, NAN], rb.NStep(2, 0.5, ("gain",), ()), [3, NAN]),
    ],
)
def test_a_return_has_the_shape_of_the_reward(make, name, rewards, view, returns):
    buffer = make(view=view)
    buffer.store({name: np.array(rewards, np.float32), "done": [False, True, True]})
    found = buffer.describe()
    assert found.reward == name and found.returns.shape == np.shape(returns)
    np.testing.assert_equal(found.returns, returns)


@held_by("buffer", "shards")
def test_what_cannot_be_known_is_none(make):
    buffer = make()
    assert (buffer.describe().rows, buffer.describe().fields) == (0, {})
    buffer.store({"reward": [1.0, 2.0]})
    found = buffer.describe()
    assert (found.returns, found.lengths, found.priorities) == (None, None, None)
    assert "no field marks their ends" in repr(found)

    buffer = make(view=rb.Window(1), sampler=rb.Prioritized())
    buffer.store({"done": [False, True]})
    found = buffer.describe()
    assert (found.returns, found.lengths.tolist()) == (None, [2])
    assert "Returns are not known" in repr(found)
    buffer.clear()
    found = buffer.describe()
    assert (found.rows, found.fields["done"].max, found.lengths, found.priorities) == (
        (0, None, None, None)
    )


@held_by("shards")
def test_episodes_that_are_scattered_over_shards_are_not_guessed_at(make):
    buffer = make(64, STEP)
    buffer.store(steps(range(8), terminated=[0, 7]))
    found = buffer.describe()
    assert (found.returns, found.lengths) == (None, None)
    assert "over 2 shards" in found.notices[0] and "NStep(1" in found.notices[0]


def test_priorities_have_numpys_quantiles(make, small_pieces):
    buffer, priorities = make(64, sampler=rb.Prioritized()), np.arange(40.0) // 3 * 0.37
    ids = buffer.store({"x": np.arange(40)}, priorities)
    buffer.update_priorities(ids[-1:], [7.3])
    priorities[-1] = 7.3
    found = buffer.describe().priorities
    assert {0, 0.5, 1} < set(found)
    assert list(found.values()) == pytest.approx(np.quantile(priorities, list(found)), 1e-12)


@held_by("buffer", "shards")
def test_many_priorities_have_quantiles_within_a_thousandth(make):
    priorities = np.random.default_rng(2).lognormal(0, 3, 60_000)
    priorities[:1000] = 0
    buffer = make(70_000, sampler=rb.Prioritized())
    buffer.store({"x": np.zeros(60_000, np.uint8)}, priorities)
    assert len(buffer) == len(priorities)
    found = buffer.describe().priorities
    assert list(found.values()) == pytest.approx(np.quantile(priorities, list(found)), 1e-3)
    assert (found[0], found[1]) == (0, priorities.max())


@held_by("buffer")
def test_a_name_with_a_slash_does_not_hide_a_nested_one(make):
    buffer = make()
    buffer.store({"a": {"b": [1]}, "a/b": [2]})
    found = pickle.loads(pickle.dumps(buffer.describe()))
    assert {name: each.max for name, each in found.fields.items()} == {("a", "b"): 1, "a/b": 2}
    assert "'a/b': <int64[], min 2, max 2, mean 2, std 0>" in repr(found)


def interrupted(buffer, change):
    """Describes a Buffer of steps, which changes once its first piece has been read."""
    work = surveying.survey(buffer._ring)
    next(work)
    change()
    try:
        while True:
            next(work)
    except StopIteration as end:
        return described(buffer.spec, [end.value])


@pytest.mark.parametrize(
    ("change", "values", "whole"),
    [
        (lambda buffer: buffer.store(episode(50, 4)), range(12), [(4, 38), (8, 28)]),
        (lambda buffer: buffer.store(episode(50, 10)), [0, 1, 2, 3, *range(6, 12)], [(4, 38)]),
        (lambda buffer: (buffer.clear(), buffer.store(episode(50, 9))), range(4), []),
    ],
    ids=["appended", "evicted", "cleared"],
)
def test_rows_may_come_and_go_between_pieces(small_pieces, change, values, whole):
    buffer = rb.Buffer(rb.Spec(16, STEP))
    buffer.store(steps(range(12), terminated=[7, 11], reward=range(12)))
    found = interrupted(buffer, lambda: change(buffer))
    assert_like_numpy(found.fields["obs"], np.array(values))
    assert episodes(found) == whole


def test_a_queue_may_move_its_rows_between_pieces(small_pieces):
    buffer = rb.Buffer(rb.Spec(12, STEP, rb.Window(2), rb.Queue()))
    buffer.store(steps([90]), stream=1)
    for _ in range(16):
        buffer.store(episode(70, 2))
        buffer.sample(1)
    buffer.store(episode(0, 6))
    tail = buffer._ring.state.tail
    found = interrupted(buffer, lambda: buffer.store(episode(50, 2)))
    assert buffer._ring.state.tail > tail + 30
    assert_like_numpy(found.fields["obs"], np.array([90, *range(6)]))
    assert episodes(found) == [(6, 15)]


@pytest.mark.parametrize("shape", [(50_000,), (None,)], ids=str)
def test_memory_does_not_grow_with_what_the_rows_expand_to(shape):
    buffer = rb.Buffer(rb.Spec(1000, {"x": rb.Field(shape, "uint8", compress="lz4")}))
    buffer.store({"x": np.zeros((1, 50_000), np.uint8)})
    buffer.describe()  # which loads its kernels
    buffer.store({"x": np.ones((999, 50_000), np.uint8)})
    tracemalloc.start()
    try:
        mean, peak = buffer.describe().fields["x"].mean, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert mean == pytest.approx(0.999) and peak < 16e6


def test_a_shard_needs_no_torch_for_it():
    modules = "raybuffer.core.describing.survey, raybuffer.core.describing.description"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
