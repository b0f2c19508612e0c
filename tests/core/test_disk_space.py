"""A small, real file system that fills up, under checkpoints and under Disk storage."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import raybuffer as rb
from tests.contract.holders import Resolved

MIB = 2**20
BLOBS = {"step": rb.Field((), "int64"), "blob": rb.Field((None,), "uint8")}
MOUNT = 'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && read -r _'


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 16 MiB, mounted in a child's own namespace so that it goes with the child."""
    if not shutil.which("unshare"):
        pytest.skip("needs unshare, to mount a small file system")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as child:
        if (said := child.stdout.readline().strip()) != "mounted":
            pytest.skip(f"cannot mount a small file system here: {said}")
        yield Path(f"/proc/{child.pid}/root{tmp_path}")


@pytest.fixture(params=["buffer", "handle"])
def hold(request):
    return lambda spec: Resolved(
        rb.Buffer(spec) if request.param == "buffer" else request.getfixturevalue("pooled")(spec)
    )


def store(buffer, step, size=MIB):
    buffer.store({"step": [step], "blob": [np.full(size, step % 256, np.uint8)]})


def steps_in(buffer):
    batch = buffer.get(buffer.ids())
    assert all((b == s % 256).all() for s, b in zip(batch["step"], batch["blob"], strict=True))
    return batch["step"].tolist()


def used(disk):
    return shutil.disk_usage(disk).used


def test_a_save_that_fills_the_disk_leaves_the_previous_checkpoint_whole(small_disk, hold):
    buffer, path = hold(rb.Spec(100, BLOBS)), small_disk / "saved"
    store(buffer, 0)
    buffer.save(path)
    before = used(small_disk)
    for step in range(1, 20):
        store(buffer, step)
    for target in (path, small_disk / "new"):
        with pytest.raises(rb.CheckpointError, match="No space left"):
            buffer.save(target)
    assert steps_in(rb.Buffer.load(path)) == [0]
    assert (used(small_disk), list(small_disk.iterdir())) == (before, [path])
    store(buffer, 20)
    assert steps_in(buffer) == list(range(21))


def test_disk_storage_that_cannot_fit_is_refused_at_construction(small_disk):
    spec = rb.Spec(100, {"x": rb.Field((MIB,), "uint8")}, storage=rb.Disk(small_disk))
    with pytest.raises(rb.Error, match="free") as raised:
        rb.Buffer(spec)
    assert isinstance(raised.value, OSError)
    assert str(small_disk) in str(raised.value)
    assert used(small_disk) == 0


def test_a_first_write_whose_schema_cannot_fit_leaves_the_buffer_usable(small_disk, hold):
    buffer = hold(rb.Spec(100, storage=rb.Disk(small_disk)))
    with pytest.raises(rb.Error, match="free"):
        buffer.store({"x": np.zeros((1, MIB), np.uint8)})
    buffer.store({"y": [1]})
    assert len(buffer) == 1


def test_a_write_that_fills_the_disk_stores_nothing_and_loses_nothing(small_disk, hold):
    buffer = hold(rb.Spec(100, BLOBS, storage=rb.Disk(small_disk)))
    with pytest.raises(rb.Error, match="free"):
        for step in range(17):
            store(buffer, step)
    assert step >= 8
    assert steps_in(buffer) == list(range(step))
    store(buffer, step, size=1)
    assert len(buffer) == step + 1


def test_rows_keep_their_space_when_something_else_fills_the_disk(small_disk):
    buffer = rb.Buffer(rb.Spec(4, {"x": rb.Field((MIB,), "uint8")}, storage=rb.Disk(small_disk)))
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(16 * MIB))
    buffer.store({"x": np.ones((4, MIB), np.uint8)})
    assert buffer.get(buffer.ids())["x"].all()


def test_disk_storage_goes_with_its_buffer(small_disk):
    buffer = rb.Buffer(rb.Spec(4, BLOBS, storage=rb.Disk(small_disk)))
    store(buffer, 0)
    assert used(small_disk) >= MIB
    del buffer
    assert (used(small_disk), list(small_disk.iterdir())) == (0, [])


def test_rows_of_varying_size_reuse_the_space_of_evicted_ones(small_disk):
    buffer = rb.Buffer(rb.Spec(1000, BLOBS, storage=rb.Disk(small_disk), max_bytes=6 * MIB))
    for step, size in enumerate(np.random.default_rng(0).integers(MIB // 2, size=600)):
        store(buffer, step, size)
    assert steps_in(buffer)[-1] == 599


def test_a_frame_that_stays_in_use_does_not_keep_its_neighbours(small_disk):
    """One stream stands still while another writes 100 MiB through a ring that holds 2."""
    schema = {"obs": rb.Field((2, MIB // 16), "uint8", frames=2)}
    buffer, rng = (
        rb.Buffer(rb.Spec(16, schema, storage=rb.Disk(small_disk))),
        np.random.default_rng(0),
    )
    still = {"obs": np.ones((1, 2, MIB // 16), np.uint8)}
    for _ in range(800):
        buffer.store(still, stream="still")
        buffer.store({"obs": rng.integers(256, size=(1, 2, MIB // 16), dtype=np.uint8)})
    assert (buffer.get(buffer.ids()[::2])["obs"] == 1).all()
