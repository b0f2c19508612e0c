"""Named buffers, as several jobs on one cluster see them."""

import os
import signal

import numpy as np
import psutil
import pytest
import ray

import raybuffer as rb
from raybuffer.service.cluster.launch import names
from tests.cluster.nodes import eventually
from tests.faults.kills import keeper_of


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_detached_buffer_outlives_its_job_until_another_job_stops_it(nodes, job):
    with nodes.another_job() as first:

        @first
        def driver():
            spec = rb.Spec(100)
            kept = rb.serve(spec, rb.Placement(2, gpus=0.5), name="kept", detached=True)
            ray.get(kept.store({"step": np.arange(40)}))
            rb.serve(spec, name="mortal")
            return os.getpid()

        assert job(names) == ["kept", "mortal"]
        with pytest.raises(AssertionError, match="'kept' is already running"):
            job(rb.serve, rb.Spec(5), name="kept")
        os.kill(driver, signal.SIGKILL)

    @job
    def _():
        assert eventually(lambda: names() == ["kept"])
        replay = rb.connect("kept")
        # A shard can restart although the job that made it is gone.
        os.kill(ray.get(replay.stats()).shards[0].pid, signal.SIGKILL)
        assert eventually(lambda: ray.get(replay.stats()).restarts == 1)
        rows = ray.get(replay.get(ray.get(replay.ids())))
        assert sorted(rows["step"].tolist()) == list(range(40))

        pids = [shard.pid for shard in ray.get(replay.stats()).shards]
        pids += [keeper_of(replay, index).pid for index in range(2)]
        replay.shutdown()
        assert eventually(lambda: all(map(has_ended, pids)))
        with pytest.raises(rb.ConfigError, match="no buffer named 'kept'"):
            rb.connect("kept")
