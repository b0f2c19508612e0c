"""Small rows on the shard's machine, in turns with peers that each have a process of their own."""

from contextlib import ExitStack, closing

from contestants import served
from rival import Rival


def measure(job):
    with ExitStack() as stack:
        rivals = {
            name: stack.enter_context(closing(Rival(name, python)))
            for name, python in job.arguments["rivals"].items()
        }
        for workload in job.workloads("control", "prioritized", "add"):
            # No target sets adding against TorchRL, whose actor is slow to start.
            chosen = {name: r for name, r in rivals.items() if workload.batch or name == "cpprb"}
            with served.holding(workload) as replay:
                _compare(job, replay, workload, chosen)


def _compare(job, replay, workload, rivals):
    with served.streamed("raybuffer", replay, workload) as ours, ExitStack() as stack:
        sides = {"raybuffer": job.side(ours, workload)}
        for name, rival in rivals.items():
            sides[name] = stack.enter_context(rival.side(job, workload))
        job.compare(f"peers/{workload.name}", sides)
