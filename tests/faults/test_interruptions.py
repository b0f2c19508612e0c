"""Real signals, real pauses and real forks. The simulation tries far more of them, sooner."""

import asyncio
import contextlib
import multiprocessing
import pickle
import random
import signal
import subprocess
import sys
import time

import pytest
import ray

import raybuffer as rb
from raybuffer.service.cluster import private_ray
from tests.cluster.jobs import ROOT, Job, environment
from tests.cluster.nodes import cluster_of
from tests.faults.kills import eventually, kill, process_of, restarts, shard_of, with_memory
from tests.faults.rows import PATIENCE, get, held, numbers, rows, schema


@contextlib.contextmanager
def ctrl_c_after(seconds):
    """Processor time, since pytest's own timeout has the clock's signal."""
    report = sys.unraisablehook

    def press_again(dropped):
        """Python drops an exception that is raised in a finalizer, even this one."""
        if dropped.exc_type is KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_PROF, 0.05)
        else:
            report(dropped)

    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    sys.unraisablehook = press_again
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
        sys.unraisablehook = report


def test_a_ctrl_c_that_python_drops_is_pressed_again():
    class SlowToFinalize:
        def __del__(self):
            spin()

    def spin():
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            pass

    with ctrl_c_after(0.01):
        SlowToFinalize()
        spin()


def test_ctrl_c_among_adds_keeps_every_step_that_was_taken_once(pooled):
    words, chance = 1 << 14, random.Random(0)  # so that every few steps fill a chunk
    replay = pooled(rb.Spec(2000, schema(words)))
    for _ in range(30):
        writer, taken = replay.writer(), [0]
        with ctrl_c_after(chance.uniform(0.001, 0.01)):
            while True:
                writer.add(rows(taken[0], words))
                taken[0] += 1
        writer.close()
        stored = list(held(replay).values())
        assert stored in (list(range(taken[0])), list(range(taken[0] + 1)))
        replay.clear()


def test_a_store_after_ctrl_c_in_another_is_stored_under_its_own_ids(pooled):
    replay, chance = pooled(rb.Spec(100_000, schema())), random.Random(0)
    for trial in range(30):
        with ctrl_c_after(chance.uniform(0.001, 0.01)):
            while True:
                replay.store(rows([-1]))
        assert numbers(get(replay.get(get(replay.store(rows([trial])))))) == [trial]


@pytest.mark.parametrize("shards", [1, 2])
def test_cancelled_waits_for_a_queue_lose_no_row(pooled, shards):
    replay = pooled(rb.Spec(3000, schema(), sampler=rb.Queue()), shards)
    get(replay.store(rows(range(3000))))

    async def read_impatiently():
        chance, read, cancelled = random.Random(0), [], 0
        deadline = time.monotonic() + PATIENCE
        while len(read) < 3000 and time.monotonic() < deadline:
            with replay.batches(10) as batches:  # which may be closed with a read under way
                for _ in range(5):
                    try:
                        read += numbers(
                            await asyncio.wait_for(anext(batches), 10 ** chance.uniform(-5, -1))
                        )
                    except asyncio.TimeoutError:
                        cancelled += 1
        return read, cancelled

    read, cancelled = asyncio.run(read_impatiently())
    assert cancelled > 10
    assert (read if shards == 1 else sorted(read)) == list(range(3000))


def test_a_stopped_shard_ends_a_read_at_its_timeout_and_is_not_called_down(pooled, monkeypatch):
    monkeypatch.setenv("RAYBUFFER_SHARED_MEMORY", "0")
    replay = pooled(rb.Spec(100, schema()), 2)
    get(replay.store(rows(range(100))))
    monkeypatch.setattr(replay._client, "lead", lambda: 0)  # nothing can fail a stopped one's ref
    stopped = process_of(shard_of(replay, 1))
    stopped.suspend()
    try:
        with pytest.raises(rb.NotReady, match=r"Shard 1 is running, but .* compiling .* 2 s"):
            get(replay.sample(50, timeout=2))
        with replay.batches(50, timeout=1) as batches:
            with pytest.raises(rb.NotReady, match="Shard 1 is running"):
                next(batches)
            stopped.resume()
            assert len(next(batches)) == 50
    finally:
        stopped.resume()


def test_a_shard_whose_disk_is_unusable_tries_again_while_the_other_serves(serve, tmp_path):
    disk = tmp_path / "disk"
    replay = serve(rb.Spec(100, schema(), storage=rb.Disk(disk)), rb.Placement(2))
    get(replay.store(rows(range(100))))
    get(replay.save(tmp_path / "saved"))
    before = held(replay)
    disk.rmdir()
    disk.touch()

    kill(*with_memory(replay, 1))

    assert eventually(lambda: len(replay) == 50)
    assert set(numbers(get(replay.sample(200)))) <= set(held(replay).values())
    eventually(lambda: "Cannot keep rows in" in replay._client.why_silent())
    disk.unlink()
    with pytest.raises(rb.DataLost, match=r"Shard 1 .* restored from"):
        eventually(lambda: len(replay) is None)
    assert restarts(replay) == [0, 1] and held(replay) == before


def use_in_child(handle, outcomes):
    try:
        replay = pickle.loads(handle) if isinstance(handle, bytes) else handle
        outcomes.put(numbers(get(replay.sample(1))))
    except rb.Error as error:
        outcomes.put(str(error))


def outcomes_in_children():
    with rb.serve(rb.Spec(10, schema())) as replay:
        get(replay.store(rows([7])))
        found = []
        for method, handle in ("fork", replay), ("fork", pickle.dumps(replay)), ("spawn", replay):
            context = multiprocessing.get_context(method)
            outcomes = context.Queue()
            child = context.Process(target=use_in_child, args=(handle, outcomes), daemon=True)
            child.start()
            found.append(outcomes.get(timeout=PATIENCE))
            child.kill()
        return found, pickle.dumps(replay), len(replay)


def use_elsewhere(handle, starts_ray):
    if starts_ray:
        private_ray.start(num_cpus=0, object_store_memory=100_000_000)
    with pytest.raises(rb.Error) as raised:
        len(pickle.loads(handle))
    return str(raised.value), ray.is_initialized()


def close_after_ray():
    replay = rb.serve(rb.Spec(10, schema()))
    writer, batches = replay.writer(), replay.batches(1)
    writer.add(rows(0))
    client, ref = replay._client, ray.put(0)

    def stay_inside_ray():
        for _ in range(100):
            client.link.ready([ref])
        if ray.is_initialized():
            client.background.soon(stay_inside_ray)

    def drop_refs(refs):
        if not ray.is_initialized():
            refs.pop()
        if refs:
            client.background.loop.call_later(0.001, drop_refs, refs)

    client.background.soon(drop_refs, [ray.put(0) for _ in range(1000)])
    client.background.soon(stay_inside_ray)
    ray.shutdown()
    for call in (writer.close, replay.stats, lambda: len(replay), lambda: next(batches)):
        with pytest.raises(rb.Error, match="Ray was shut down"):
            call()
    batches.close()
    replay.shutdown()
    return ray.is_initialized()


def use_after_another_init():
    ray.init(address="auto")
    replay = rb.serve(rb.Spec(10, schema()))
    assert len(replay) == 0
    replay._client.background.soon(replay._client._chores.cancel)  # as when it has been idle
    ray.shutdown()
    ray.init(address="auto")
    with pytest.raises(rb.Error, match="Ray was shut down"):
        replay.store(rows([0]))


def test_a_handle_works_in_another_process_or_says_why_not(tmp_path):
    with cluster_of(head={"num_cpus": 0}) as cluster, cluster.another_job() as driver:
        (forked, unpickled, spawned), handle, size = driver(outcomes_in_children)
        assert "was forked" in forked and "was forked" in unpickled
        assert (spawned, size) == ([7], 1)
        assert driver(close_after_ray) is False
        driver(use_after_another_init)
    with contextlib.closing(Job(environment(tmp_path, RAY_ADDRESS="local"))) as alone:
        text, has_started_ray = alone(use_elsewhere, handle, False)
        assert "finds no Ray cluster" in text and not has_started_ray
        assert "on another Ray cluster" in alone(use_elsewhere, handle, True)[0]


DRAW_IDS_IN_CHILDREN = """
import os, ray, raybuffer.service.cluster.launch, chaos, crowd
for _ in range(2):
    if not os.fork():
        print(ray.ObjectRef.from_random().hex(), flush=True)
        os._exit(0)
    os.wait()
"""


def test_children_forked_after_the_imports_draw_different_ids(tmp_path):
    """Two that draw the same, and join Ray together, abort."""
    variables = environment(tmp_path, PYTHONPATH=f"{ROOT}:{ROOT / 'scripts/bench'}")
    command = [sys.executable, "-c", DRAW_IDS_IN_CHILDREN]
    first, second = subprocess.check_output(command, env=variables).split()
    assert first != second
