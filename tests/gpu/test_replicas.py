"""Rows on a GPU have their replica in host memory, and so survive their shard's process."""

import contextlib
import os
import signal

import pytest
import ray

import raybuffer as rb
from tests.cluster.nodes import cluster_of, eventually
from tests.gpu.stand_in import installed
from tests.gpu.steps import SHARING, assert_whole, filled

NODE = {"num_cpus": 0, "num_gpus": 1}


def kill_the_shard_twice(is_real):
    with contextlib.nullcontext() if is_real else installed():
        spec = rb.Spec(2048, SHARING, storage="cuda")
        with rb.serve(spec, rb.Placement(gpus=1, replicas=2)) as replay:
            for _ in range(2):
                filled(replay, 256).close()
                ids, (shard,) = ray.get(replay.ids()), ray.get(replay.stats()).shards
                assert shard.survives_crash and shard.replicas == 2
                os.kill(shard.pid, signal.SIGKILL)
                assert eventually(lambda: ray.get(replay.stats()).shards[0].pid != shard.pid)  # noqa: B023
                assert ray.get(replay.ids()).equal(ids) and len(ids) >= 256
                assert_whole(ray.get(replay.get(ids, device="cuda")))
                assert eventually(lambda: ray.get(replay.stats()).shards[0].replicas == 2)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_a_killed_shard_gets_its_rows_back_from_its_replica(is_real):
    """Both nodes are on this machine, so they may offer the same GPU."""
    with cluster_of({"RAY_worker_niceness": "0"}, one=NODE, two=NODE) as cluster:
        cluster.job(kill_the_shard_twice, is_real)
