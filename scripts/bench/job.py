"""One part of a run, in a process and an environment of its own. `launch.py` starts it."""

import importlib
import json
import statistics
import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from timing import in_turns, one_window, single_calls, window_times
from workloads import WORKLOADS

ROUNDS = 7  # odd, so that a ratio's median is the inverse of its inverse's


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

    def workloads(self, *names):
        """Those of them that were asked for."""
        return [self.workload(name) for name in names if name in self.arguments["workloads"]]

    def record(self, name, value, unit, **details):
        """Appends at once, so that a later failure loses nothing."""
        with open(self.path, "a") as file:
            print(json.dumps({name: {"value": value, "unit": unit, **details}}), file=file)

    def time(self, name, run, finish=None, verify=None, **details):
        windows = window_times(run, self.seconds, finish=finish)
        if verify:
            verify()
        self.record(name, statistics.median(windows), "us", windows=windows, **details)
        return statistics.median(windows)

    def time_operation(self, name, workload, operation):
        if workload.batch and operation.contestant != "ray-call":
            workload.check(operation.run())
        self.time(name, operation.run, operation.finish, operation.verify, note=operation.note)

    def side(self, operation, workload=None, pids=(), length=0.5):
        """A function that times a window of `length` times `seconds`, for `compare`.

        A workload checks one read first. The processes of `pids` have their processor time taken.
        """
        if operation.after_each:
            return partial(single_calls, operation.run, operation.after_each, length * self.seconds)
        if workload and workload.batch:
            workload.check(operation.run())

        def window():
            seconds = length * self.seconds
            measures = one_window(operation.run, seconds, operation.finish, pids, operation.ramp)
            if operation.verify:
                operation.verify()
            return measures

        return window

    def compare(self, name, sides, rounds=ROUNDS):
        """Lets the sides take turns. Each gives microseconds by measure, such as "time".

        Records each side's median as NAME/MEASURE/SIDE, and the median of the rounds' ratios of
        the first side to each other as NAME/MEASURE/FIRST:OTHER.
        """
        results = in_turns(sides, rounds)
        first, *others = sides
        for measure in results[first][0]:
            costs = {side: [each[measure] for each in results[side]] for side in sides}
            for side, each in costs.items():
                self.record(f"{name}/{measure}/{side}", statistics.median(each), "us", rounds=each)
            for other in others:
                each = [a / b for a, b in zip(costs[first], costs[other], strict=True)]
                ratio = f"{name}/{measure}/{first}:{other}"
                self.record(ratio, statistics.median(each), "x", rounds=each)


def main(job):
    # Torch only warns of a tensor over read-only memory, which would not be the caller's own.
    warnings.filterwarnings("error", "The given NumPy array is not writable", module="workloads")
    module, name = job.function.split(":")
    with ExitStack() as stack:
        if job.arguments.get("stand_in"):
            stack.enter_context(importlib.import_module("tests.gpu.stand_in").installed())
        getattr(importlib.import_module(module), name)(job)


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
