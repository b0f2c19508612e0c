"""raybuffer's `Buffer`, in process. Also what is done alike to a `Buffer` and to a `Handle`."""

from contextlib import closing

import torch
from workloads import ALPHA, BETA, Operation

import raybuffer as rb


def operations(workload, wanted):
    buffer = filled(rb.Buffer(spec_of(workload)), workload)
    if workload.batch:
        yield Operation("raybuffer-local", sampler(buffer, workload))
    else:
        yield from streamed("raybuffer-local", buffer, workload)


def spec_of(workload, **changes):
    parts = {
        "schema": {name: rb.Field(*field) for name, field in workload.fields.items()},
        "view": rb.Window(workload.window) if workload.window else rb.Rows(),
        "sampler": rb.Prioritized(ALPHA, BETA) if workload.prioritized else rb.Uniform(),
    }
    return rb.Spec(workload.held, **parts | changes)


def resolve(replay, result):
    """The value of what a `Buffer` or a `Handle` returned."""
    if isinstance(replay, rb.Buffer):
        return result
    import ray

    return ray.get(result)


def filled(replay, workload):
    for stored in [replay.store(block) for block in workload.blocks()]:
        resolve(replay, stored)
    return replay


def fill_streams(writer, workload, streams, rows):
    """Writes about that many rows, in interleaved streams."""
    steps = workload.vector_steps(max(1, min(2**14, rows // 8) // streams), streams)
    for _ in range(rows // steps["done"].size):
        writer.extend(steps)
    writer.flush()


def sampler(replay, workload, device=None):
    """One `sample` at a time, awaited."""
    if isinstance(replay, rb.Buffer):
        return reader(
            replay, workload, lambda: replay.sample(workload.batch, device=device), device
        )
    import ray

    return reader(replay, workload, lambda: ray.get(replay.sample(workload.batch)))


def reader(replay, workload, next_batch, device=None):
    priorities = torch.from_numpy(workload.priorities()).to(device)

    def cycle():
        batch = next_batch()
        data, _weights = batch.data, batch.weights
        replay.update_priorities(batch.ids, priorities)
        return data

    return cycle if workload.prioritized else lambda: next_batch().data


def settle(replay, workload):
    """What ends a window of reads: `stats` answers only once earlier priority updates are in."""
    return (lambda: resolve(replay, replay.stats())) if workload.prioritized else None


def streamed(contestant, replay, workload, device=None):
    """Yields the workload's operation through `batches()` or `writer()`."""
    if workload.batch:
        with closing(replay.batches(workload.batch, device=device)) as batches:
            read = reader(replay, workload, batches.__next__, device)
            yield Operation(contestant, read, settle(replay, workload))
    else:
        step = workload.step()
        with replay.writer() as writer:
            yield Operation(contestant, lambda: writer.add(step), writer.flush)
