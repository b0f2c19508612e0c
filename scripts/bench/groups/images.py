"""Images through shared memory, in turns with `numpy.take` from arrays of the same size."""

from contestants import bare, served


def measure(job):
    for workload in job.workloads("atari", "dreamer"):
        with (
            served.holding(workload) as replay,
            served.streamed("raybuffer", replay, workload) as ours,
        ):
            operations = (ours, *bare.operations(workload, {"numpy"}))
            sides = {each.contestant: job.side(each, workload) for each in operations}
            job.compare(f"images/{workload.name}", sides)
            del operations, sides  # or both workloads' arrays would be held at once
