"""raybuffer on Ray, with its defaults, and an empty call on the same Ray."""

import os
from contextlib import closing
from unittest import mock

import ray
from workloads import Operation

import raybuffer as rb
from contestants import local
from raybuffer.service.cluster import private_ray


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
    for contestant in sorted({"raybuffer", "raybuffer-oldest"} & wanted):
        streamed = from_shared_memory if workload.batch else local.streamed
        yield from streamed(contestant, replay, workload)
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


def from_shared_memory(contestant, replay, workload):
    """Yields reading through `batches()`. A window of it that ends in reading by calls fails."""
    with closing(replay.batches(workload.batch)) as batches:
        read = local.reader(replay, workload, batches.__next__)
        settle = local.settle(replay, workload)
        read()  # the first batch always comes by a call

        def finish():
            if not batches._block.is_mapped:
                raise RuntimeError(f"{workload.name}: {contestant} did not read shared memory.")
            if settle:
                settle()

        yield Operation(contestant, read, finish)


def start_ray():
    if not ray.is_initialized():
        private_ray.start()


def serve(spec, shards=1):
    start_ray()
    return rb.serve(spec, rb.Placement(shards=shards))
