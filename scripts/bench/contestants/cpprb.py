"""cpprb, in process. It has no windows."""

import cpprb
from workloads import ALPHA, BETA, Operation, tensors


def operations(workload, wanted):
    if workload.window:
        return
    columns = {
        name: {"shape": shape or 1, "dtype": dtype}
        for name, (shape, dtype) in workload.fields.items()
    }
    if workload.prioritized:
        buffer = cpprb.PrioritizedReplayBuffer(workload.held, columns, alpha=ALPHA)
    else:
        buffer = cpprb.ReplayBuffer(workload.held, columns)
    for block in workload.blocks():
        buffer.add(**block)
    step, priorities = workload.step(), workload.priorities()

    def cycle():
        batch = buffer.sample(workload.batch, beta=BETA)
        buffer.update_priorities(batch.pop("indexes"), priorities)
        return tensors(batch)

    if workload.prioritized:
        yield Operation("cpprb", cycle)
    elif workload.batch:
        yield Operation("cpprb", lambda: tensors(buffer.sample(workload.batch)))
    else:
        yield Operation("cpprb", lambda: buffer.add(**step))
