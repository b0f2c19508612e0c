"""One, two and four shards: the caller's time, and the processor time that the shards spend.

From these, `estimate.py` works out what would limit a far larger service.
"""

import time

import psutil
import ray
from contestants import local, served
from estimate import MANY_ROWS, SHARD_COUNTS, STEPS_A_SECOND, WRITERS_A_SHARD

from groups import clients


def measure(job):
    control, add = job.workload("control"), job.workload("add")
    for shards in SHARD_COUNTS:
        for workload in (control, job.workload("prioritized")):
            with served.serve(local.spec_of(workload), shards) as replay:
                _fill_evenly(replay, workload)
                meter = Meter(job, replay, f"shards/{shards}")
                wanted = (
                    {"raybuffer"} if workload.prioritized else {"raybuffer", "raybuffer-awaited"}
                )
                for operation in served.operations_on(replay, workload, wanted):
                    workload.check(operation.run())
                    name = f"{workload.name}/{operation.contestant}"
                    meter.time(name, operation.run, operation.finish)
                if workload is control:
                    for operation in local.streamed("raybuffer", replay, add):
                        meter.time("add/raybuffer", operation.run, operation.finish)
                    if shards == 1:
                        _unit_costs(job, replay, control)


class Meter:
    """Times an operation, and charges it with what the shards' processes spent meanwhile."""

    def __init__(self, job, replay, prefix):
        self.job, self.prefix = job, prefix
        self.shards = [psutil.Process(shard.pid) for shard in ray.get(replay.stats()).shards]

    def time(self, name, run, finish=None):
        busy = self.busy_share()
        cost = self.job.time(f"{self.prefix}/{name}", run, finish)
        self.job.record(f"{self.prefix}/{name}/shard-cpu", cost * busy(), "us")

    def busy_share(self):
        """Gives a function that says how many cores the shards have kept busy since now."""
        spent, start = self._spent(), time.perf_counter()
        return lambda: (self._spent() - spent) / (time.perf_counter() - start)

    def _spent(self):
        return sum(sum(shard.cpu_times()[:2]) for shard in self.shards)


def _fill_evenly(replay, workload):
    local.filled(replay, workload)
    sizes = [shard.size for shard in ray.get(replay.stats()).shards]
    if not all(sizes):
        raise RuntimeError(f"Filling left a shard empty: {sizes}.")


def _unit_costs(job, replay, workload):
    """One row a call and many rows a call, which between them give a call's cost and a row's."""
    meter = Meter(job, replay, "costs")
    for count in (1, MANY_ROWS):
        rows = workload.rows(count)
        meter.time(f"write-{count}", lambda rows=rows: ray.get(replay.store(rows)))
        meter.time(f"read-{count}", lambda count=count: ray.get(replay.sample(count)).data)
    pace = {"steps_a_turn": 1, "turns_a_second": STEPS_A_SECOND}
    process = clients.Clients.remote()
    with clients.running([process], replay, workload, writers=WRITERS_A_SHARD, **pace) as rates:
        busy = meter.busy_share()
        time.sleep(4 * job.seconds)
        job.record("costs/paced-writers/shard-cpu", busy(), "cores")
    job.record("costs/paced-writers/written", rates["rows"], "rows/s")
    ray.kill(process)
