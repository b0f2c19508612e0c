"""A prioritized reader beside two processes that add steps as fast as they can, and alone."""

import statistics

from contestants import served
from crowd import NAME, crowd_of


def measure(job):
    workload, written = job.workload("prioritized"), []
    with (
        served.holding(workload, name=NAME) as replay,
        crowd_of(2, replay, workload, reads=False) as crowd,
        served.streamed("raybuffer", replay, workload) as operation,
    ):
        # Long windows: beside writers, the reader stalls for tens of milliseconds at a time.
        alone = job.side(operation, workload, length=2)

        def beside_writers():
            with crowd.working() as shift:
                measures = alone()
            written.append(shift.rows_a_second)
            return measures

        job.compare("contended/prioritized", {"two-writers": beside_writers, "alone": alone})
    job.record("contended/written", statistics.median(written), "rows/s", rounds=written)
