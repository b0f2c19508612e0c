"""A GPU that is missing, unusable or full is named as the cause, and costs no row."""

import gc
from unittest import mock

import pytest
import torch

import raybuffer as rb
from raybuffer.core.memory.device import DeviceStorage
from tests.contract.rows import first_batch
from tests.gpu.steps import PLAIN, SHARING, assert_whole, filled, step


def test_what_the_footprint_says_fits_does_fit(stand_in):
    frame = rb.Field((4, 84, 84), "uint8", frames=4)
    schema = {"obs": frame, "next_obs": rb.Field(frame.shape, "uint8", next_of="obs")}
    spec = rb.Spec(8000, schema, storage="cuda")
    stand_in.room = 1.1 * rb.footprint(spec).expected
    buffer = rb.Buffer(spec)
    with buffer.writer(streams=8) as writer:
        for t in range(1500):
            frames = (torch.arange(t, t + 5, device="cuda") % 251).to(torch.uint8)
            frames = frames.view(1, 5, 1, 1).expand(8, 5, 84, 84)
            writer.add({"obs": frames[:, :4], "next_obs": frames[:, 1:]})
            if t % 200 == 0:
                writer.cut()
    assert len(buffer) == 8000


@pytest.mark.parametrize("rows", [3000, 6000, 10_000])
def test_large_writes_fill_the_memory_that_was_taken_before_they_take_more(stand_in, rows):
    schema = {
        "obs": rb.Field((256,), "int32"),
        "next_obs": rb.Field((256,), "int32", next_of="obs"),
    }
    spec = rb.Spec(10_000, schema, storage="cuda")
    buffer = rb.Buffer(spec)
    for start in range(0, 9 * rows, rows):
        obs = torch.arange(start, start + rows, device="cuda")[:, None].expand(-1, 256)
        buffer.store({"obs": obs, "next_obs": obs + 1})
        held = buffer.get(buffer.ids()).to("cpu")
        assert (torch.arange(start + rows)[-10_000:] == held["obs"].T).all()
        assert torch.equal(held["next_obs"], held["obs"] + 1)
    del obs
    assert stand_in.taken < 1.03 * rb.footprint(spec).expected


def test_a_buffer_that_nothing_uses_frees_its_memory_at_once(stand_in):
    gc.disable()
    try:
        filled(rb.Buffer(rb.Spec(1000, PLAIN, storage="cuda")), 4)
        assert stand_in.taken < 10_000
    finally:
        gc.enable()


def test_a_write_that_fails_at_its_last_allocation_leaves_no_trap(stand_in):
    def store(start, count):
        rows = torch.arange(start, start + count, device="cuda")[:, None].expand(-1, 750)
        buffer.store({"x": rows})

    for count in (7, 9, 11, 13):
        buffer = rb.Buffer(
            rb.Spec(64, {"x": rb.Field((None,), "int64", pad="edge")}, storage="cuda")
        )
        for start in range(200):
            store(start, 1)
        failing = mock.patch.object(
            DeviceStorage, "ready_blobs", side_effect=torch.OutOfMemoryError
        )
        with failing, pytest.raises(torch.OutOfMemoryError):
            store(200, count)
        store(200, 1)
        assert (torch.arange(137, 201) == buffer.get(buffer.ids())["x"].cpu().T).all()


def test_a_buffer_that_cannot_fit_is_refused_at_once(any_gpu):
    schema = {"x": rb.Field((2, 1 << 24), "uint8", frames=2)}
    with pytest.raises(rb.PlacementError, match=r"needs 1\d.* T.*B on cuda:0.*out of memory"):
        rb.Buffer(rb.Spec(1_000_000, schema, storage="cuda"))


def test_an_unusable_gpu_is_not_taken_for_a_full_one(stand_in):
    stand_in.failure = "CUDA error: no kernel image is available for execution on the device"
    with pytest.raises(rb.ConfigError, match=r"cannot be used: .*no kernel image"):
        rb.Buffer(rb.Spec(8, PLAIN, storage="cuda"))


def test_a_hidden_gpu_is_said_to_be_hidden(stand_in, monkeypatch):
    stand_in.count = 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(rb.ConfigError, match=r"sees 0 .*CUDA_VISIBLE_DEVICES is ''"):
        rb.Buffer(rb.Spec(8, storage="cuda"))


def test_a_write_that_runs_out_of_memory_anywhere_changes_no_row(stand_in):
    buffer = rb.Buffer(rb.Spec(4096, SHARING, storage="cuda"))
    writer, rows, refusals = filled(buffer, 1024, steps=4), step(1024, 77), 0
    ids = buffer.ids()
    for spare in range(0, 4 << 20, 32 << 10):
        stand_in.room = stand_in.taken + spare
        try:
            writer.add(rows)
            break
        except (torch.OutOfMemoryError, rb.PlacementError):
            refusals += 1
        finally:
            stand_in.room = 1 << 40
        assert torch.equal(buffer.ids(), ids)
        assert_whole(buffer.get(ids))
    assert refusals > 10 and buffer.stats().stored == 5 * 1024
    assert_whole(buffer.get(buffer.ids()))


@pytest.mark.parametrize("view", [rb.Rows(), rb.NStep(2, 0.5), rb.Window(2)], ids=str)
@pytest.mark.parametrize("storage", ["cpu", "cuda"])
def test_a_read_that_runs_out_of_memory_leaves_its_rows_in_the_queue(stand_in, storage, view):
    spec = rb.Spec(64, PLAIN, view, rb.Queue(), storage=storage)
    buffer, twin = rb.Buffer(spec), rb.Buffer(spec)
    writers = [filled(each, 4) for each in (buffer, twin)]
    for each in (buffer, twin):
        each.sample(3)
    stand_in.room = stand_in.taken
    for read in (buffer.sample, lambda n, device: first_batch(buffer, n, device=device)):
        with pytest.raises(torch.OutOfMemoryError):
            read(4, device="cuda")
    stand_in.room = 1 << 40
    for writer in writers:
        writer.add(step(4, 12))
    assert buffer.stats().sampled == 3
    left = twin.stats().drawable
    assert buffer.stats().drawable == left
    assert buffer.sample(left)["reward"].tolist() == twin.sample(left)["reward"].tolist()
