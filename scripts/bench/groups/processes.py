"""64 client processes in turns with 8 of them. Each adds 16 steps for every batch that it reads.

A time is the inverse of their joint rate, from the end of a warm-up until all is acknowledged.
"""

import time
from functools import partial

from contestants import served
from crowd import NAME, crowd_of


def measure(job):
    workload, (few, many) = job.workload("control"), job.arguments["processes"]
    with (
        served.holding(workload, name=NAME) as replay,
        crowd_of(many, replay, workload, reads=True) as crowd,
    ):

        def window(count):
            with crowd.working(count) as shift:
                time.sleep(2.5 * job.seconds)
                shift.count_from_now()
                time.sleep(5 * job.seconds)  # long enough for each to get many time slices
            return {"time": 1e6 / shift.turns_a_second}

        job.compare("processes/turn", {n: partial(window, n) for n in (many, few)}, rounds=5)
