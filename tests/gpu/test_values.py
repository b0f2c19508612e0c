"""Rows that stay on a GPU are checked, converted and shared just as the host does it."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import raybuffer as rb
from raybuffer.core.field import DTYPES
from tests.contract.rows import assert_same
from tests.contract.through_gpu import on_gpu
from tests.gpu.steps import SHARING, assert_whole, filled, step

INTEGERS = [0, 1, 2, -1, 257, 2049, 2**24 + 1, 2**31, 2**53 + 1, 2**60, 2**63 - 1]
FLOATS = [0.0, 1.0, 0.5, -1.0, 300.0, 7e4, 2.0**31, 2.0**63, 1e39, np.inf, np.nan]


def outcome(storage, dtype, value):
    buffer = rb.Buffer(rb.Spec(1, {"x": rb.Field((), dtype)}, storage=storage))
    try:
        return buffer.get(buffer.store({"x": value}))["x"].cpu()
    except rb.SchemaError as error:
        assert (len(buffer), buffer.stats().rejected_writes) == (0, 1)
        return str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("given", DTYPES)
def test_a_conversion_gives_the_hosts_value_or_its_refusal(any_gpu, given):
    source = getattr(torch, given)
    numbers = FLOATS if source.is_floating_point or source.is_complex else INTEGERS
    values = torch.from_numpy(np.array(numbers)).to(source).split(1)
    for dtype, value in itertools.product(DTYPES, values):
        expected, got = outcome("cpu", dtype, value), outcome("cuda", dtype, value.to("cuda"))
        assert repr(got) == repr(expected), (dtype, value)


FIELDS = {
    "first": rb.Field((3, 5), "uint8", frames=3),
    "next_first": rb.Field((3, 5), "uint8", next_of="first"),
    "last": rb.Field((3, 4, 2), "uint16", frames=2),
    "edge": rb.Field((None, 3), "uint16", pad="edge"),
    "zero": rb.Field((2, None, None), "int8", pad="zero"),
    "list": rb.Field((None, None), "float64"),
    "text": rb.Field((), "str"),
}


def random_step(rng, t, streams):
    """Stacks mostly overlap."""
    frames = t + np.arange(4) + 50 * np.arange(streams)[:, None]
    frames += rng.random(frames.shape) < 0.1

    def varying(field):
        shapes = [[n or rng.integers(4) for n in field.shape] for _ in range(streams)]
        return [rng.integers(1, 99, shape).astype(field.dtype) for shape in shapes]

    stacks = np.repeat(frames[..., None], 5, axis=2).astype(np.uint8)
    return {name: varying(FIELDS[name]) for name in ("edge", "zero", "list")} | {
        "first": stacks[:, :3],
        "next_first": stacks[:, 1:],
        "last": np.broadcast_to(frames[:, None, None, :2], (streams, 3, 4, 2)).astype(np.uint16),
        "text": ["é" * rng.integers(3) for _ in range(streams)],
    }


@pytest.mark.filterwarnings("ignore:.*saves no memory")
@settings(
    max_examples=10,
    phases=[Phase.generate],
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(seed=st.integers(0, 2**32), streams=st.integers(1, 4), capacity=st.integers(16, 40))
def test_any_history_holds_the_same_rows_in_the_same_bytes(any_gpu, seed, streams, capacity):
    rng, view = np.random.default_rng(seed), rb.Window(2, pad=True)
    buffers = [rb.Buffer(rb.Spec(capacity, FIELDS, view, storage=s)) for s in ("cpu", "cuda")]
    writers = [buffer.writer(streams) for buffer in buffers]
    for t in range(0, 36, 2):
        steps = [random_step(rng, t + i, streams) for i in range(2)]
        mask, cut = rng.random((2, streams)) < [[0.9], [0.1]]
        for writer, place in zip(writers, (lambda rows: rows, on_gpu), strict=True):
            if t % 4:
                writer.extend(place({name: _stacked(steps, name) for name in FIELDS}))
            else:
                writer.add(place(steps[0]), mask=mask)
                writer.flush()  # what is shared depends a little on where chunks end
                writer.add(place(steps[1]))
            writer.cut(cut)
            writer.flush()
    assert buffers[1].stats().bytes == buffers[0].stats().bytes
    expected, got = (next(iter(buffer.epochs(capacity))) for buffer in buffers)
    for name in ("first", "next_first", "last", "edge", "zero"):
        assert_same(got[name], expected[name])
    assert_same(got.lengths["zero"], expected.lengths["zero"])
    assert got["text"] == expected["text"]
    for mine, theirs in zip(*(sum(batch["list"], []) for batch in (got, expected)), strict=True):  # noqa: RUF017
        assert_same(mine, theirs)


def _stacked(steps, name):
    values = [each[name] for each in steps]
    return values if type(values[0]) is list else np.stack(values)


def test_frames_are_whole_on_both_sides_of_the_memory_that_was_taken_at_first(any_gpu):
    buffer = rb.Buffer(rb.Spec(8192, SHARING, storage="cuda"))
    filled(buffer, 512, steps=40)
    assert len(buffer._ring.table.storage.blobs.overflow)
    assert_whole(buffer.get(buffer.ids()))


@pytest.mark.parametrize("seed", range(3))
def test_writes_of_any_size_that_are_cut_into_runs_overwrite_no_live_frame(any_gpu, seed):
    rng, frame = np.random.default_rng(seed), rb.Field((2, 2501), "int32", frames=2)
    buffer, times = rb.Buffer(rb.Spec(60, {"obs": frame}, storage="cuda")), [0, 10_000, 20_000]
    expected = []
    for _ in range(60):
        stream, count = int(rng.integers(3)), int(rng.choice([1, 5, 25, 59, 70]))
        frames = times[stream] + torch.arange(count)[:, None] + torch.arange(2)
        times[stream] += count + (rng.random() < 0.3)
        rows = {"obs": frames[..., None].expand(-1, 2, 2501).int()}
        buffer.store(on_gpu(rows) if rng.random() < 0.7 else rows, stream=stream)
        expected = [*expected, *frames.tolist()][-60:]
        assert (buffer.get(buffer.ids())["obs"].cpu() == torch.tensor(expected)[..., None]).all()


def test_rows_come_from_any_gpu_and_cuda_means_the_current_one(stand_in):
    stand_in.set_device(1)
    buffer = rb.Buffer(rb.Spec(4, storage="cuda"))
    buffer.store({"x": torch.ones(1, device="cuda:0"), "done": torch.ones(1, device="cuda:1")})
    assert buffer.sample(1)["x"].device == torch.device("cuda", 1)
    stand_in.set_device(0)
    assert buffer.sample(1, device="cuda")["x"].device == torch.device("cuda", 0)


def test_a_queue_that_moves_its_rows_during_a_write_shares_no_wrong_frame(any_gpu):
    field = rb.Field((), "float32")
    schema = {"obs": field, "next_obs": rb.Field((), "float32", next_of="obs"), "done": field}
    for short_episodes in range(52, 62):  # too short for a window, they leave holes to be closed
        buffer = rb.Buffer(rb.Spec(16, schema, rb.Window(3), rb.Queue(), storage="cuda"))
        writer, ends = buffer.writer(), [0, 0, 1, *[1] * short_episodes, 0, 0, 1]
        for t, done in enumerate(ends):
            obs = torch.full((), float(t), device="cuda")
            writer.add({"obs": obs, "next_obs": obs + 1, "done": done})
        assert buffer.sample(2)["obs"].tolist() == [[0, 1, 2], [t - 2, t - 1, t]]


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.device("meta")],
    ids=["inference", "default device"],
)
def test_a_buffer_works_in_and_out_of_torchs_modes(any_gpu, mode):
    buffer, rows = rb.Buffer(rb.Spec(64, view=rb.NStep(1, 0.5), storage="cuda")), step(4, 0)
    writer = buffer.writer(4)
    for context in (mode, nullcontext, mode):
        with context():
            writer.add(rows)
            batch = buffer.sample(8)
        assert_whole(batch)
