"""raybuffer on Ray, with its defaults, and an empty call on the same Ray."""

import dataclasses
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import ray
from workloads import Operation

import raybuffer as rb
from contestants import local
from raybuffer.service.cluster import private_ray

RAMP_BYTES = 32 << 20


class Idle:
    """Made an actor late, or on an older Ray a crowd's forked clients draw the same ids."""

    def nothing(self):
        pass


def operations(workload, wanted):
    if wanted - {"ray-call"}:
        with holding(workload) as replay:
            yield from operations_on(replay, workload, wanted)
    if "ray-call" in wanted and workload.name == "control":
        with empty_call() as operation:
            yield operation


def operations_on(replay, workload, wanted):
    for contestant in sorted({"raybuffer", "raybuffer-oldest"} & wanted):
        with streamed(contestant, replay, workload) as operation:
            yield operation
    if "raybuffer-calls" in wanted and workload.batch:
        with streamed("raybuffer-calls", replay, workload, shared=False) as operation:
            yield operation
    if "raybuffer-awaited-call" in wanted and workload.name == "control":
        yield awaited("raybuffer-awaited-call", replay, workload)
    if "raybuffer-awaited" in wanted:
        yield awaited("raybuffer-awaited", replay, workload)


@contextmanager
def streamed(contestant, replay, workload, shared=True):
    """The operation through `batches()` or `writer()`. A read must go the way `shared` says."""
    with closing(local.streamed(contestant, replay, workload)) as operations:
        operation = next(operations)
        yield at_full_speed(operation, replay, workload, shared) if workload.batch else operation


def at_full_speed(operation, replay, workload, shared=True):
    """After a pause a reader takes its learner for slow, and draws few batches at a time."""
    verify = partial(verify_sharing, replay, shared)
    return dataclasses.replace(operation, verify=verify, ramp=RAMP_BYTES // workload.batch_bytes)


def awaited(contestant, replay, workload):
    if workload.batch:
        read = local.sampler(replay, workload)
        return Operation(contestant, read, local.settle(replay, workload))
    row = workload.rows(1)
    return Operation(contestant, lambda: ray.get(replay.store(row)))


@contextmanager
def empty_call(resources=None):
    start_ray()
    idle = ray.remote(Idle).options(num_cpus=0, resources=resources).remote()
    yield Operation("ray-call", lambda: ray.get(idle.nothing.remote()))
    ray.kill(idle)


def shard_pids(replay):
    return [shard.pid for shard in ray.get(replay.stats()).shards]


def verify_sharing(replay, shared):
    """Asks the kernel too, since `shares_memory` is also true when no reader has tried to map."""
    ours = _memory_files("self")
    for shard in ray.get(replay.stats()).shards:
        # A shard on another host has no process here, but then this one maps no such file.
        is_mapped = bool(ours and ours & _memory_files(shard.pid))
        if shared and not (is_mapped and shard.shares_memory):
            raise RuntimeError(f"The reader did not read shared memory. {' '.join(shard.notices)}")
        if is_mapped and not shared:
            raise RuntimeError("The reader mapped a shard's memory, and was meant not to.")


def _memory_files(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:raybuffer" in line}


def start_ray():
    if not ray.is_initialized():
        private_ray.start()


def serve(spec, shards=1, resources=None, name=None):
    start_ray()
    return rb.serve(spec, rb.Placement(shards=shards, resources=resources), name=name)


@contextmanager
def holding(workload, **where):
    """A service that is filled with the workload's rows."""
    with serve(local.spec_of(workload), **where) as replay:
        yield local.filled(replay, workload)
