"""What is special to `blocking=True`. The other files run each kind's own tests on it too."""

import contextlib
import copy
import os
import pickle
import signal
import threading

import pytest
import ray
import torch
from tensordict import TensorDict

import raybuffer as rb
from raybuffer import kinds
from raybuffer.core.errors import StorageFull
from tests.kinds.uses import every_kind


def rows(**fields):
    return TensorDict({name: torch.tensor(values) for name, values in fields.items()}, [2])


@contextlib.contextmanager
def paused(way, kind):
    """Stops the kind's shards, and gives the function that lets them go on."""
    pids = [shard.pid for shard in way.stats(kind).shards]

    def send(number=signal.SIGCONT):
        for pid in pids:
            os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield send
    finally:
        send()


def outdated(way):
    """A kind whose next write of `x` passes its own checks, and is refused by the shard."""
    memory = way.make(kinds.TensorDictBuffer, "cpu", "cpu", 8)
    memory.add_batch(rows(x=[1, 2]))
    other = copy.deepcopy(memory)
    other.reset()
    other.add_batch(rows(y=[3, 4]))
    other.flush()
    return memory


@every_kind
def test_a_copy_blocks_too_and_sees_the_writes_before_it(blocking, use):
    buffer = blocking.make(use.kind, *use.arguments("cpu"))
    assert use.fill(buffer, [7] * 4) == [None] * 4
    twin = pickle.loads(pickle.dumps(buffer))
    assert len(twin) == 4
    assert use.fill(twin, [7] * 4) == [None] * 4
    assert use.numbers(use.sample(twin)).flatten().tolist() == [7] * 8


def test_a_write_copies_its_input_and_returns_before_the_shard_answers(blocking):
    ring, numbers = blocking.make(kinds.RingBuffer, 8, "cpu"), torch.tensor([1, 1])
    ring.store({"n": numbers})
    with paused(blocking, ring):
        ring.store({"n": numbers.add_(1)})
        numbers.zero_()
    assert set(ring.sample(200)["n"].tolist()) == {1, 2}


@pytest.mark.parametrize("wait", [kinds.RingBuffer.flush, pickle.dumps, ray.put])
def test_flushing_and_copying_wait_for_the_writes(blocking, wait):
    ring, resumed = blocking.make(kinds.RingBuffer, 8, "cpu"), threading.Event()
    ring.store({"n": [1, 1]})
    with paused(blocking, ring) as resume:
        ring.store({"n": [2, 2]})
        threading.Timer(0.2, lambda: (resumed.set(), resume())).start()
        wait(ring)
        assert resumed.is_set()


@pytest.mark.parametrize(
    "call",
    [
        len,
        lambda memory: memory.flush(),
        lambda memory: memory.sample_batch(1),
        lambda memory: memory.sample_all(),
        lambda memory: memory.create_epoch_iterator(1),
        lambda memory: memory.reset(),
        lambda memory: memory.__exit__(None, None, None),
    ],
    ids=["len", "flush", "sample", "sample_all", "iterator", "reset", "exit"],
)
def test_failed_writes_are_raised_once_by_the_next_call_that_is_no_write(blocking, call):
    memory = outdated(blocking)
    with paused(blocking, memory):
        memory.add_batch(rows(x=[5, 6]))
        memory.add_batch(rows(x=[7, 8]))
    with pytest.raises(rb.SchemaError, match=r'2 earlier writes failed.*field "x"'):
        call(memory)
    assert sorted(memory.sample_all()["y"].tolist()) == [3, 4]


def test_a_loop_that_only_writes_hears_of_a_failure_too(blocking):
    memory = outdated(blocking)
    with pytest.raises(rb.SchemaError, match="earlier write"):
        for _ in range(5000):  # more than may be unacknowledged
            memory.add_batch(rows(x=[5, 6]))


def test_a_failed_write_does_not_hide_the_error_that_ends_a_block(blocking):
    with pytest.raises(ZeroDivisionError), outdated(blocking) as memory:
        memory.add_batch(rows(x=[5, 6]))
        raise ZeroDivisionError


def test_a_shards_full_disk_is_raised_and_not_retried_away(blocking, monkeypatch):
    @ray.remote(num_cpus=0, max_retries=0)
    def refuse():
        raise StorageFull("The disk is full.")

    memory, refusal = blocking.make(kinds.TensorDictBuffer, "cpu", "cpu", 8), refuse.remote()
    with monkeypatch.context() as patch:
        patch.setattr(memory.buffer, "_append", lambda *_, **__: refusal)
        memory.add_batch(rows(x=[1, 2]))
    ray.wait([refusal])
    with pytest.raises(StorageFull, match="earlier write"):
        for _ in range(5000):
            memory.add_batch(rows(x=[3, 4]))


def test_a_task_writes_and_reads_values_and_shutdown_reports_the_last_write(ray_session):
    @ray.remote(num_cpus=0)
    def start_again(memory):
        total = memory.sample_all()["x"].sum().item()
        memory.reset()
        with memory:  # on a copy, this only waits for the writes
            memory.add_batch(rows(y=[total, total]))

    memory = kinds.TensorDictBuffer.remote("cpu", "cpu", 8, name="blocking", blocking=True)
    try:
        memory.add_batch(rows(x=[1, 2]))
        ray.get(start_again.remote(memory))
        assert memory.sample_all()["y"].tolist() == [3, 3]
        memory.add_batch(rows(x=[1, 2]))
        with pytest.raises(rb.SchemaError, match="An earlier write failed"):
            memory.shutdown()
        with pytest.raises(rb.ConfigError):
            rb.connect("blocking")
    finally:
        memory.buffer.shutdown()


def test_blocking_must_be_true_or_false():
    with pytest.raises(rb.ConfigError, match="blocking"):
        kinds.RingBuffer.remote(8, "cpu", blocking="no")
