"""A write and a read with ten times the rows held, for every view and sampler.

It goes from the control workload's million rows to ten million, so that neither fits in a cache.
"""

import dataclasses
import itertools
from contextlib import ExitStack, closing, contextmanager, nullcontext

from contestants import local, served
from timing import timed_together

import raybuffer as rb

STREAMS = LENGTH = 16
VIEWS = {"rows": rb.Rows(), "nstep": rb.NStep(3, 0.99), "window": rb.Window(LENGTH)}
SAMPLERS = {
    "uniform": rb.Uniform(),
    "no-replacement": rb.Uniform(replace=False),
    "prioritized": rb.Prioritized(),
    "queue": rb.Queue(),
}


def measure(job):
    small = job.workload("control")
    sizes = {"1x": small, "10x": small.holding(10 * small.held)}
    for contestant in job.arguments["contestants"]:
        hold = served.serve if contestant == "raybuffer" else _in_process
        for view, sampler in itertools.product(VIEWS, SAMPLERS):
            name = f"growth/{view}-{sampler}/{contestant}"
            if job.arguments["only"] not in name:
                continue
            with ExitStack() as stack:
                cycles = {
                    size: stack.enter_context(_cycle(hold, workload, view, sampler))
                    for size, workload in sizes.items()
                }
                for size, time in timed_together(cycles, job.seconds / 3, windows=3).items():
                    job.record(f"{name}/{size}", time, "us")
                del cycles


@contextmanager
def _cycle(hold, workload, view, sampler):
    """Writes a step of each stream, then reads 256 rows. A queue is written as fast as read."""
    is_queue = sampler == "queue"
    workload = dataclasses.replace(
        workload,
        batch=workload.batch // LENGTH if view == "window" else workload.batch,
        prioritized=sampler == "prioritized",
    )
    steps = workload.vector_steps(LENGTH if is_queue else 1, STREAMS)
    spec = local.spec_of(workload, view=VIEWS[view], sampler=SAMPLERS[sampler])
    with hold(spec) as replay, replay.writer(STREAMS) as writer:
        # A queue needs room to be written. The others are filled until they evict.
        local.fill_streams(
            writer, workload, STREAMS, int(workload.held * (0.8 if is_queue else 1.02))
        )
        with closing(replay.batches(workload.batch)) as batches:
            read = local.reader(replay, workload, batches.__next__)

            def cycle():
                writer.extend(steps)
                return read()

            yield cycle


def _in_process(spec):
    return nullcontext(rb.Buffer(spec))
