"""64 steps every 2 ms, from 64 writers of one handle in turns with one writer.

"cpu" is the processor time that the client and the shard spend on 64 steps. "time" is the wall
time, which stays at 2 ms for as long as they keep up.
"""

import os
import time
from contextlib import ExitStack
from functools import partial

from contestants import served
from workloads import Operation

STEPS = 64
PERIOD = 0.002  # seconds


def measure(job):
    workload = job.workload("add")
    with served.holding(workload) as replay:
        sides = {n: partial(_window, job, replay, workload.step(), n) for n in (STEPS, 1)}
        job.compare(f"writers/{STEPS}-steps", sides)


def _window(job, replay, step, count):
    """Opens its own writers, so that the other side's idle ones are not charged to it."""
    with ExitStack() as stack:
        writers = [stack.enter_context(replay.writer()) for _ in range(count)]
        adds, due = [writer.add for writer in writers] * (STEPS // count), time.perf_counter()

        def run():
            nonlocal due
            for add in adds:
                add(step)
            due = max(due + PERIOD, time.perf_counter())  # a late turn is not made up for
            time.sleep(max(0, due - time.perf_counter()))

        def flush():
            for writer in writers:
                writer.flush()

        # Long windows, so that the flushes at the end are a small part.
        pids = [os.getpid(), *served.shard_pids(replay)]
        return job.side(Operation("raybuffer", run, flush), pids=pids, length=2.5)()
