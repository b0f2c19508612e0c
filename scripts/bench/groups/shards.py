"""Eight shards in turns with one, holding the same rows: the caller's time, and the processor time
of the caller and the shards together. The group `shards-unshared` does it without shared memory."""

import os
from contextlib import ExitStack

import ray
from contestants import served

HELD = 400_000
SHARD_COUNTS = (8, 1)


def measure(job):
    asked = job.arguments["workloads"]
    for held, names in (("control", ("control", "add")), ("prioritized", ("prioritized",))):
        if not set(names) & set(asked):
            continue
        workload = job.workload(held).holding(HELD * job.scale)
        with ExitStack() as stack:
            services = [
                stack.enter_context(served.holding(workload, shards=n)) for n in SHARD_COUNTS
            ]
            _verify_spread(services[0])
            if held == "control" and held in asked:
                awaited = [served.awaited("raybuffer", replay, workload) for replay in services]
                _compare(job, "awaited", workload, services, awaited)
            for each in job.workloads(*names):
                _compare_streamed(job, each, services)


def _compare_streamed(job, workload, services):
    shared = job.arguments["group"] == "shards"
    with ExitStack() as stack:
        operations = [
            stack.enter_context(served.streamed("raybuffer", replay, workload, shared))
            for replay in services
        ]
        _compare(job, workload.name, workload, services, operations)


def _compare(job, case, workload, services, operations):
    sides = {
        count: job.side(operation, workload, [os.getpid(), *served.shard_pids(replay)])
        for count, replay, operation in zip(SHARD_COUNTS, services, operations, strict=True)
    }
    job.compare(f"{job.arguments['group']}/{case}", sides)


def _verify_spread(replay):
    sizes = [shard.size for shard in ray.get(replay.stats()).shards]
    if min(sizes) < max(sizes) / 2:
        raise RuntimeError(f"Filling left the shards uneven: {sizes}.")
