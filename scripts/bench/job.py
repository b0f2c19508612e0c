"""One part of a run, in a process and an environment of its own. `launch.py` starts it."""

import importlib
import json
import statistics
import sys
import warnings
from dataclasses import dataclass

from timing import window_times
from workloads import WORKLOADS


@dataclass(frozen=True)
class Job:
    """What to measure, and where to put the figures. `function(job)` does the measuring."""

    function: str  # "module:name"
    arguments: dict
    seconds: float  # a window's
    scale: float  # of the rows held
    path: str

    def workload(self, name):
        return WORKLOADS[name].holding(WORKLOADS[name].held * self.scale)

    def record(self, name, value, unit, **details):
        """Appends at once, so that a later failure loses nothing."""
        with open(self.path, "a") as file:
            print(json.dumps({name: {"value": value, "unit": unit, **details}}), file=file)

    def time(self, name, run, finish=None, **details):
        windows = window_times(run, self.seconds, finish=finish)
        self.record(name, statistics.median(windows), "us", windows=windows, **details)
        return statistics.median(windows)

    def time_operation(self, name, workload, operation):
        if workload.batch and operation.contestant != "ray-call":
            workload.check(operation.run())
        self.time(name, operation.run, operation.finish, note=operation.note)


def main(job):
    # Torch only warns of a tensor over read-only memory, which would not be the caller's own.
    warnings.filterwarnings("error", "The given NumPy array is not writable", module="workloads")
    module, name = job.function.split(":")
    getattr(importlib.import_module(module), name)(job)


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
