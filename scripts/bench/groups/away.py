"""A client without shared memory. Its reads take turns with a bare socket that carries the same
bytes, and an acknowledged step with an empty call to a synchronous actor."""

from contestants import bare_socket, served
from workloads import Operation


def measure(job, host="127.0.0.1", resources=None):
    """The shard, the socket's sender and the actor go to the node with those `resources`."""
    for workload in job.workloads("control", "atari", "dreamer"):
        with (
            served.holding(workload, resources=resources) as replay,
            served.streamed("raybuffer", replay, workload, shared=False) as ours,
            bare_socket.exchange(workload, host, resources) as limit,
        ):
            _compare(job, workload, ours, limit)
    for workload in job.workloads("add"):
        with (
            served.holding(workload, resources=resources) as replay,
            replay.writer() as writer,
            served.empty_call(resources) as limit,
        ):
            _compare(job, workload, _acknowledged(writer, workload.step()), limit)


def _acknowledged(writer, step):
    def run():
        writer.add(step)
        writer.flush()

    return Operation("raybuffer", run)


def _compare(job, workload, ours, limit):
    # A window should hold many more of the largest batches than a reader prefetches.
    length = 1 if workload.window else 0.5
    sides = {
        "raybuffer": job.side(ours, workload, length=length),
        limit.contestant: job.side(limit, length=length),
    }
    job.compare(f"{job.arguments['group']}/{workload.name}", sides)
