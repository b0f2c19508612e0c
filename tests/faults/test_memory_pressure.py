"""Another process runs the node short of memory, under Ray's own memory monitor."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray._private.utils import get_used_memory

import raybuffer as rb
from raybuffer.core.memory.machine import room_for_rows
from tests.cluster.nodes import cluster_of
from tests.faults.kills import eventually, is_gone, keeper_of, kill, process_of, shard_of
from tests.faults.rows import PATIENCE, get, held, rows, schema

GIB = 1 << 30
HEADROOM = 3 * GIB  # between the memory in use at the start and Ray's threshold
# It follows the machine's use, which other tests change, up to 6 GiB and for a limited time.
HOG = """
import sys, time
from ray._private.utils import get_used_memory
held, deadline = [], time.monotonic() + 200
while time.monotonic() < deadline:
    if get_used_memory() < int(sys.argv[1]) and len(held) < 24:
        held.append(b"x" * (1 << 28))
    time.sleep(0.02)
"""


@contextlib.contextmanager
def memory_held_above(threshold):
    """By a process that Ray knows nothing of."""
    with subprocess.Popen([sys.executable, "-c", HOG, str(threshold + GIB)]) as hog:
        try:
            yield
        finally:
            hog.kill()


def outlast_pressure(threshold):
    with rb.serve(rb.Spec(200_000, schema())) as replay:
        get(replay.store(rows(range(100_000))))
        shard, keeper = process_of(shard_of(replay)), keeper_of(replay)
        actor = shard_of(replay)._actor_id.hex()
        writer = replay.writer(timeout=PATIENCE)

        with memory_held_above(threshold):
            eventually(lambda: is_gone(shard))
            writer.extend(rows(range(100_000, 101_000)))
            # Ray goes on killing, so the shard also dies as it starts or recovers.
            eventually(lambda: ray._private.state.actors(actor)["NumRestarts"] >= 3)

        writer.close()
        assert list(held(replay).values()) == list(range(101_000))
        assert keeper_of(replay) == keeper
    eventually(lambda: is_gone(keeper))
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    return "Memory on the node" in (logs / "raylet.out").read_text()


def test_every_row_outlasts_rays_killing_for_memory():
    total = room_for_rows().limit or room_for_rows().nbytes
    threshold = get_used_memory() + HEADROOM
    assert threshold + 2 * GIB < total, "this test needs 5 GiB of free memory"
    monitor = {"RAY_memory_usage_threshold": str(threshold / total)}
    with cluster_of(monitor, head={"num_cpus": 0}) as cluster:
        assert cluster.job(outlast_pressure, threshold), "it was not Ray's monitor that killed"


def test_the_kernel_would_kill_a_keeper_no_sooner_than_ray_itself(serve):
    replay = serve(rb.Spec(10))
    shard, keeper = process_of(shard_of(replay)), keeper_of(replay)
    raylet = shard.parent()

    scores = [
        int(Path(f"/proc/{it.pid}/oom_score_adj").read_text()) for it in (raylet, keeper, shard)
    ]
    assert scores[0] == scores[1] < scores[2]
    assert keeper.memory_info().rss < 32 << 20


@pytest.mark.parametrize("how", ["kill -9", "ray.kill"])
def test_a_keeper_waits_for_as_long_as_ray_restarts_its_shard(serve, how):
    replay = serve(rb.Spec(100, schema()))
    get(replay.store(rows(range(50))))
    shard, keeper = process_of(shard_of(replay)), keeper_of(replay)

    if how == "ray.kill":  # with which Ray also kills the worker's children
        ray.kill(shard_of(replay), no_restart=False)
        eventually(lambda: is_gone(shard))
    else:
        kill(shard)

    assert list(held(replay).values()) == list(range(50))
    assert keeper_of(replay) == keeper
    eventually(lambda: not keeper.children())  # it has stopped asking after the shard
