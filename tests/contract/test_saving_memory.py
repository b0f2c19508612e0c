"""`next_of`, `frames` and `compress` save memory, and never change what is read."""

import dataclasses

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import IN_HOST_MEMORY, held_by
from tests.contract.rows import assert_same, both_reads

SHAPE = (4, 32, 32)
FRAME_BYTES = 32 * 32
OPTIONS = {
    "next_of": ({}, {"next_of": "obs"}),
    "frames": ({"frames": 4}, {"frames": 4}),
    "frames+next_of": ({"frames": 4}, {"frames": 4, "next_of": "obs"}),
    "lz4": ({"compress": "lz4"}, {"compress": "lz4"}),
    "all": ({"frames": 4, "compress": "lz4"}, {"frames": 4, "compress": "lz4", "next_of": "obs"}),
}


def schema(make, option):
    first, second = OPTIONS[option]
    if "compress" in first and make.holder.storage not in ("cpu", "disk"):
        pytest.skip("compress needs storage in host memory")
    return {
        "obs": rb.Field(SHAPE, "uint8", **first),
        "next_obs": rb.Field(SHAPE, "uint8", **second),
        "step": rb.Field((), "int64"),
        "truncated": rb.Field((), "bool"),
    }


def play(n, episode=1000, overlap=True):
    """Steps as a frame-stacking environment gives them: a reset fills the stack with one frame."""
    rng, pairs = np.random.default_rng(0), []

    def frames(count):
        return rng.integers(256, size=(count, 32, 1), dtype=np.uint8).repeat(32, axis=2)

    for step in range(n):
        stack = frames(1).repeat(4, axis=0) if step % episode == 0 else pairs[-1][1]
        following = np.concatenate([stack[1:], frames(1)])
        pairs.append((stack, following) if overlap else (frames(4), frames(4)))
    obs, next_obs = map(np.stack, zip(*pairs, strict=True))
    step = np.arange(n)
    return {"obs": obs, "next_obs": next_obs, "step": step, "truncated": (step + 1) % episode == 0}


def part(rows, index):
    return {name: values[index] for name, values in rows.items()}


def assert_as_written(buffer, rows):
    for batch in (buffer.get(buffer.ids()), *both_reads(buffer, 16)):
        for name, values in part(rows, batch["step"].cpu().numpy()).items():
            assert_same(batch[name], values)


@pytest.mark.filterwarnings("ignore:.*saves no memory")
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("overlap", [True, False], ids=["stacked", "unrelated"])
def test_rows_read_as_written_through_resets_cuts_and_eviction(make, option, overlap):
    buffer, rows = make(10, schema(make, option)), play(60, episode=7, overlap=overlap)
    with buffer.writer() as writer:
        for step in range(60):
            writer.add(part(rows, step))
            if step % 11 == 10:
                writer.cut()
            if step % 4 == 0:
                writer.flush()
            if step % 12 == 0:
                assert_as_written(buffer, rows)
    assert_as_written(buffer, rows)


@pytest.mark.parametrize("option", ["frames+next_of", "all"])
def test_interleaved_streams_and_a_stalled_one_read_as_written(make, option):
    buffer, rows = make(16, schema(make, option), view=rb.Window(2)), play(90, episode=30)
    with buffer.writer(streams=2) as pair, buffer.writer() as stalled:
        for step in range(30):
            pair.add(part(rows, [step, 30 + step]))
            pair.flush()
            if step % 12 in (0, 1):
                stalled.add(part(rows, 60 + step // 12 * 2 + step % 12))
                stalled.flush()
            if step % 12 == 1:
                assert_as_written(buffer, rows)
    assert_as_written(buffer, rows)


@pytest.mark.parametrize("option", ["next_of", "frames", "all"])
def test_a_difference_of_one_bit_is_kept(make, option):
    rows = play(8)
    rows["next_obs"][2, 0, 0, 0] ^= 1
    rows["obs"][5, -1, -1, -1] ^= 128
    buffer = make(16, schema(make, option))
    buffer.store(rows)
    assert_as_written(buffer, rows)


def test_values_are_compared_by_their_bits(make):
    obs = torch.tensor([[1.0, 1], [-0.0, 0.0], [torch.nan, torch.nan]])
    next_obs = torch.tensor([[0.0, 0.0], [torch.nan, -torch.nan], [0.0, -0.0]])
    follower = rb.Field((2,), "float32", frames=2, next_of="obs")
    buffer = make(schema={"obs": rb.Field((2,), "float32", frames=2), "next_obs": follower})
    batch = buffer.get(buffer.store({"obs": obs, "next_obs": next_obs}))
    assert_same(batch["obs"], obs)
    assert_same(batch["next_obs"], next_obs)


@pytest.mark.parametrize("option", ["frames+next_of", "all"])
def test_a_frame_that_never_changes_outlives_the_row_that_brought_it(make, option):
    rows = play(600)
    rows["obs"][:, 0] = rows["next_obs"][:, 0] = rows["obs"][0, 0]
    rows["obs"][:300] = rows["next_obs"][:300] = rows["obs"][0]
    buffer = make(8, schema(make, option))
    for start in range(0, 600, 4):
        buffer.store(part(rows, slice(start, start + 4)), stream="only")
        if start % 148 == 0:
            assert_as_written(buffer, rows)
    assert buffer.stats().bytes <= 8 * 9 * FRAME_BYTES


@pytest.mark.parametrize("option", ["next_of", "all"])
def test_n_step_takes_its_next_observation_from_the_last_step(make, option):
    rows = play(6, episode=4)
    buffer = make(16, schema(make, option), view=rb.NStep(3, 0.9, sums=()))
    buffer.store(rows)
    (batch,) = buffer.epoch_batches(6)
    assert_same(batch["obs"], rows["obs"][batch["step"].cpu()])
    last_steps = np.array([2, 3, 3, 3, 5, 5])[batch["step"].cpu()]
    assert_same(batch["next_obs"], rows["next_obs"][last_steps])


@pytest.mark.parametrize(
    ("option", "frames_a_step"),
    [("next_of", 4), ("frames", 2), ("frames+next_of", 1), ("lz4", 2), ("all", 0.25)],
)
@pytest.mark.parametrize("flush_every", [1, 100])
def test_each_option_saves_the_bytes_that_it_should(make, option, frames_a_step, flush_every):
    """Stored plainly a step takes 8 frames. The allowance is for links and each stream's start."""
    # Streams move between tiny shards every few rows, and each move repeats a stack.
    buffer, rows = make(2048, schema(make, option)), play(100, episode=50)
    with buffer.writer(streams=2) as writer:
        for step in range(50):
            writer.add(part(rows, [step, 50 + step]))
            if step % flush_every == 0:
                writer.flush()
    assert buffer.stats().bytes / 100 <= (frames_a_step + 0.3) * FRAME_BYTES
    assert_as_written(buffer, rows)


@held_by(*IN_HOST_MEMORY)
def test_compress_takes_noise_empty_values_scalars_and_varying_sizes(make):
    noise = [np.random.default_rng(0).integers(256, size=n, dtype=np.uint8) for n in (0, 1, 70_000)]
    shapes = {"noise": (None,), "scalar": (), "nothing": (0,)}
    buffer = make(schema={k: rb.Field(v, "uint8", compress="lz4") for k, v in shapes.items()})
    ids = buffer.store({"noise": noise, "scalar": [0, 1, 2], "nothing": np.zeros((3, 0))})
    for batch in (buffer.get(ids), *both_reads(buffer, 8)):
        assert batch["nothing"].shape == (len(batch), 0)
        for index, value in zip(batch["scalar"], batch["noise"], strict=True):
            assert_same(value, noise[index])


def last_axis(rows, channels, dtype):
    """The same stacks as Stable-Baselines3 and Dopamine keep them: [height, width, frames]."""
    shades = np.arange(channels, dtype=dtype)

    def moved(stacks):
        return (np.moveaxis(stacks, 1, -1)[..., None] + shades).reshape(len(stacks), 32, 32, -1)

    return rows | {name: moved(rows[name]) for name in ("obs", "next_obs")}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("option", ["frames+next_of", "all"])
@pytest.mark.parametrize(("channels", "dtype"), [(1, "uint8"), (3, "uint8"), (1, "float32")])
def test_a_stack_on_the_last_axis_is_shared_too(make, option, channels, dtype, tmp_path):
    rows, fields = last_axis(play(100, episode=50), channels, dtype), schema(make, option)
    for name in ("obs", "next_obs"):
        fields[name] = dataclasses.replace(fields[name], shape=(32, 32, 4 * channels), dtype=dtype)
    buffer = make(200, fields)
    with buffer.writer() as writer:
        for step in range(100):
            writer.add(part(rows, step))
            if step % 9 == 0:
                writer.flush()
    assert_as_written(buffer, rows)
    slack = 1.05 if make.shards == 1 else 1.5  # each shard's piece begins with a whole stack
    assert buffer.stats().bytes / 100 < slack * rb.footprint(buffer.spec).expected / 200
    buffer.save(tmp_path)
    windows = make.restore(tmp_path, buffer.spec, view=rb.Window(2, pad=True)).sample(200)
    real = windows.mask.cpu()
    assert_same(windows["obs"].cpu()[real], rows["obs"][windows["step"].cpu()[real]])
    assert not windows["obs"].cpu()[~real].any()


@pytest.mark.parametrize(
    ("frame", "axis"),
    [((1, 256, 4), 0), ((16, 12, 12), 0), ((4, 20, 8), 0), ((40, 40, 4), -1), ((40, 40, 2), -1)],
)
def test_the_stacks_axis_is_told_by_the_shape(frame, axis):
    frames = np.random.default_rng(0).integers(256, size=(103, *frame), dtype=np.uint8)
    stacks = np.stack([np.concatenate(frames[t : t + 4], axis) for t in range(100)])
    buffer = rb.Buffer(rb.Spec(100, {"obs": rb.Field(stacks.shape[1:], "uint8", frames=4)}))
    assert_same(buffer.get(buffer.store({"obs": stacks}))["obs"], stacks)
    assert buffer.stats().bytes / 100 < 1.2 * frames[0].nbytes


STACKS = {
    "unrelated": lambda: play(12, overlap=False),
    "newest first": lambda: play(12) | {"obs": play(12)["obs"][:, ::-1]},
}


@held_by("buffer", "handle")
@pytest.mark.parametrize("stacks", STACKS)
@pytest.mark.parametrize("path", ["store", "steps", "writer"])
def test_frames_that_do_not_overlap_are_warned_of_once(make, stacks, path):
    buffer, rows = make(64, schema(make, "frames+next_of")), STACKS[stacks]()
    with pytest.warns(UserWarning, match='"obs": frames=4 saves no memory') as caught:
        if path == "store":
            buffer.store(rows)
        with buffer.writer() as writer:
            for step in range(12 * (path != "store")):
                if path == "steps":
                    buffer.store(part(rows, [step]), stream="env")
                else:
                    writer.add(part(rows, step))
    assert len(caught) == 1 and len(buffer) == 12


def test_steps_that_are_stored_as_pieces_of_their_own_are_warned_of(recwarn):
    buffer, rows = rb.Buffer(rb.Spec(64, {"obs": rb.Field(SHAPE, "uint8", frames=4)})), play(12)
    for obs in rows["obs"]:
        buffer.store({"obs": obs[None]})
    assert "stream=" in str(recwarn.pop().message)
