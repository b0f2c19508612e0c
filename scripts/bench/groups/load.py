"""The service when it is not alone: busy writers, many clients, and the slowest calls."""

import time

from contestants import local, served
from timing import latencies

from groups import clients

PROCESSES = 4  # 64 would measure only the machine's memory and scheduler
LEARNER_STEP = 0.001  # seconds


def measure(job):
    served.start_ray()
    processes = [clients.Clients.remote() for _ in range(PROCESSES)]
    for workload in map(job.workload, ("control", "prioritized")):
        with served.serve(local.spec_of(workload)) as replay:
            local.filled(replay, workload)
            _reads(job, f"load/{workload.name}/alone", replay, workload)
            with clients.running(processes[:2], replay, workload, writers=1) as rates:
                _reads(job, f"load/{workload.name}/two-writers", replay, workload)
            job.record(f"load/{workload.name}/two-writers/written", rates["rows"], "rows/s")
            if not workload.prioritized:
                _adds(job, replay)
                _many_clients(job, processes, replay, workload)


def _reads(job, name, replay, workload):
    for operation in served.operations_on(replay, workload, {"raybuffer", "raybuffer-awaited"}):
        prefix = f"{name}/{operation.contestant}"
        job.time_operation(f"{prefix}/mean", workload, operation)
        _record_latencies(job, prefix, operation.run)
        if operation.contestant == "raybuffer":
            _record_latencies(job, f"{prefix}/paced", operation.run, _learn)


def _adds(job, replay):
    for operation in local.streamed("raybuffer", replay, job.workload("add")):
        _record_latencies(job, "load/add/alone/raybuffer", operation.run)


def _many_clients(job, processes, replay, workload):
    """Half read and half write, 16 steps for each batch, in the same few processes."""
    for count in (8, 64):
        each = count // (2 * len(processes))
        with clients.running(processes, replay, workload, writers=each, readers=each) as rates:
            time.sleep(4 * job.seconds)
        job.record(f"load/{count}-clients/written", rates["rows"], "rows/s")
        job.record(f"load/{count}-clients/read", rates["batches"], "batches/s")


def _record_latencies(job, name, run, between=None):
    times = latencies(run, 2 * job.seconds, between)
    for cut in ("p50", "p99"):
        job.record(f"{name}/{cut}", times[cut], "us", calls=times["calls"])


def _learn():
    """A learner that waits on its GPU between batches, which leaves time to prefetch."""
    time.sleep(LEARNER_STEP)
