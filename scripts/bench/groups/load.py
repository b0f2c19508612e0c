"""The service when it is not alone: busy writers, and the slowest calls."""

import time

from contestants import local, served
from crowd import NAME, crowd_of
from timing import latencies

LEARNER_STEP = 0.001  # seconds


def measure(job):
    for workload in job.workloads("control", "prioritized"):
        name = f"load/{workload.name}"
        with served.holding(workload, name=NAME) as replay:
            _reads(job, f"{name}/alone", replay, workload)
            with crowd_of(2, replay, workload, reads=False) as crowd, crowd.working() as shift:
                _reads(job, f"{name}/two-writers", replay, workload)
            job.record(f"{name}/two-writers/written", shift.rows_a_second, "rows/s")
            if not workload.prioritized:
                _adds(job, replay)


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


def _record_latencies(job, name, run, between=None):
    times = latencies(run, 2 * job.seconds, between)
    for cut in ("p50", "p99"):
        job.record(f"{name}/{cut}", times[cut], "us", calls=times["calls"])


def _learn():
    """A learner that waits on its GPU between batches, which leaves time to prefetch."""
    time.sleep(LEARNER_STEP)
