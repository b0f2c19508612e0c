"""What holds for every kind."""

import copy
import os
import pickle
import signal
import subprocess
import sys

import pytest
import ray
import torch

import raybuffer as rb
from raybuffer import kinds
from tests.kinds.uses import drawn, every_kind


@every_kind
def test_a_seed_fixes_the_samples_whatever_the_storage(use, tmp_path):
    expected = drawn(use, seed=1)
    for storage in ("cpu", "torch:cpu", rb.Disk(tmp_path)):
        assert use.kind(*use.arguments("cpu"), storage=storage).buffer.spec.storage == storage
        assert torch.equal(drawn(use, seed=1, storage=storage), expected)
    assert not torch.equal(drawn(use, seed=2), expected)


@every_kind
def test_a_local_copy_has_its_own_rows(use):
    buffer = use.kind(*use.arguments("cpu"))
    use.fill(buffer, range(8))
    for twin in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        use.fill(twin, [8])
        assert (len(twin), len(buffer)) == (9, 8)


@every_kind
def test_an_unknown_or_absent_device_is_refused_at_construction(use):
    with pytest.raises(rb.ConfigError, match="device"):
        use.kind(*use.arguments("gpu"))
    with pytest.raises(rb.Error, match="CUDA"):
        use.kind(*use.arguments(f"cuda:{torch.cuda.device_count()}"))


@every_kind
def test_samples_arrive_on_the_gpu(any_gpu, use):
    on_gpu = drawn(use, "cuda", seed=1)
    assert on_gpu.is_cuda
    assert torch.equal(on_gpu.cpu(), drawn(use, seed=1))


@every_kind
def test_a_served_sample_waits_for_the_writers(remote, use):
    buffer = remote.make(use.kind, *use.arguments("cpu"))
    waiting = use.sample(buffer)
    assert not ray.wait([waiting], timeout=0.05)[0]
    use.fill(pickle.loads(pickle.dumps(buffer)), [7] * 8)
    assert use.numbers(remote.get(waiting)).flatten().tolist() == [7] * 8


@pytest.fixture(scope="module")
def victims(ray_session):
    """Serves specs on one service for each storage, since starting one takes seconds."""
    handles = {}

    def launch(spec):
        if spec.storage not in handles:
            handles[spec.storage] = rb.serve(spec)
        ray.get(handles[spec.storage]._reset(spec))
        return handles[spec.storage]

    yield launch
    for handle in handles.values():
        handle.shutdown()


@every_kind
def test_rows_outlive_a_killed_shard(victims, use):
    buffer = use.kind._served_by(victims, 60, *use.arguments("cpu"), seed=0)
    ray.get(use.fill(buffer, range(4)))
    (before,) = ray.get(buffer.buffer.stats()).shards
    os.kill(before.pid, signal.SIGKILL)
    ray.get(use.fill(buffer, range(4, 8)), timeout=120)
    seen = [use.numbers(ray.get(use.sample(buffer))).flatten() for _ in range(30)]
    assert set(torch.cat(seen).tolist()) == set(range(8))
    (after,) = ray.get(buffer.buffer.stats()).shards
    assert (after.size, after.restarts) == (8, before.restarts + 1)


@every_kind
def test_a_blocking_loop_runs_on_through_a_killed_shard(victims, use):
    buffer = use.kind._served_by(victims, 60, *use.arguments("cpu"), storage="cpu", blocking=True)
    (before,) = ray.get(buffer.buffer.stats()).shards
    use.fill(buffer, range(4))  # which may be unacknowledged when the shard dies
    os.kill(before.pid, signal.SIGKILL)
    use.fill(buffer, range(4, 8))
    seen = [use.numbers(use.sample(buffer)).flatten() for _ in range(30)]
    assert set(torch.cat(seen).tolist()) == set(range(8))
    (after,) = ray.get(buffer.buffer.stats()).shards
    assert (after.size, after.restarts) == (8, before.restarts + 1)


def test_remote_takes_the_arguments_of_serve_and_works_in_a_task(ray_session, tmp_path):
    @ray.remote(num_cpus=0)
    def add_one_more(ring, batch):
        ray.get(ring.store({"n": batch["n"] + 1}))

    local = kinds.RingBuffer(8, "cpu")
    local.store({"n": torch.tensor([1])})
    local.buffer.save(tmp_path / "saved")
    options = {"placement": rb.Placement(shards=2), "name": "amp", "restore": tmp_path / "saved"}
    ring = kinds.RingBuffer.remote(8, device="cpu", seed=0, **options)
    try:
        ray.get(add_one_more.remote(ring, ring.sample(1)))
        assert set(ray.get(ring.sample(100))["n"].tolist()) == {1, 2}
        assert len(ray.get(rb.connect("amp").stats()).shards) == 2
    finally:
        ring.shutdown()
    with pytest.raises(rb.ConfigError):
        rb.connect("amp")


def test_local_kinds_and_a_refused_remote_start_no_ray():
    program = """
import sys, torch
from raybuffer.kinds import RingBuffer
with RingBuffer(4, "cpu") as ring:
    ring.store({"n": torch.ones(2)})
    ring.sample(1)
assert "ray" not in sys.modules
try:
    RingBuffer.remote(0, "cpu")
except ValueError as error:
    print(error)
assert "ray" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "buffer_size" in done.stdout
