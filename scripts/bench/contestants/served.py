"""raybuffer on Ray, with its defaults, and an empty call on the same Ray."""

import os
from unittest import mock

import ray
from workloads import Operation

import raybuffer as rb
from contestants import local
from raybuffer.service import private_ray


@ray.remote(num_cpus=0)
class Idle:
    def nothing(self):
        pass


def operations(workload, wanted):
    if wanted - {"ray-call"}:
        with serve(local.spec_of(workload)) as replay:
            yield from operations_on(local.filled(replay, workload), workload, wanted)
    if "ray-call" in wanted and workload.name == "control":
        start_ray()
        idle = Idle.remote()
        yield Operation("ray-call", lambda: ray.get(idle.nothing.remote()))
        ray.kill(idle)


def operations_on(replay, workload, wanted):
    if "raybuffer" in wanted:
        yield from local.streamed("raybuffer", replay, workload)
    if "raybuffer-calls" in wanted and workload.batch:
        with mock.patch.dict(os.environ, RAYBUFFER_SHARED_MEMORY="0"):
            yield from local.streamed("raybuffer-calls", replay, workload)
    if "raybuffer-awaited-call" in wanted and workload.name == "control":
        with mock.patch.dict(os.environ, RAYBUFFER_SHARED_MEMORY="0"):
            yield Operation("raybuffer-awaited-call", local.sampler(replay, workload))
    if "raybuffer-awaited" in wanted and workload.batch:
        read = local.sampler(replay, workload)
        yield Operation("raybuffer-awaited", read, local.settle(replay, workload))
    elif "raybuffer-awaited" in wanted:
        row = workload.rows(1)
        yield Operation("raybuffer-awaited", lambda: ray.get(replay.store(row)))


def start_ray():
    if not ray.is_initialized():
        private_ray.start()


def serve(spec, shards=1):
    start_ray()
    return rb.serve(spec, rb.Placement(shards=shards))
