"""Counts the messages and bytes of 64 shards and 1,000 writers, in the simulation.

The client and shard code are real, and the clock and the network are not: nothing here is a time.
A call and its reply are two messages. The opening of a connection is not counted.
"""

import argparse
import gc
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from workloads import WORKLOADS

import raybuffer as rb
from tests.simulation.cluster import served

CONTROL = WORKLOADS["control"]
STEPS_A_SECOND = 1000  # of each writer
STEPS_A_CALL = 10  # which only spares the simulation events: chunks leave as they would by `add`
READERS = 2  # of each kind
LEARNING_SECONDS = 0.001  # between a reader's batches
WARM_SECONDS = 0.4

WRITES = "Writes, a second for each shard"
BATCHES = "A batch from `batches()`"
CYCLE = "A prioritized cycle"
SAMPLE = "An awaited `sample`"


def count(shards, writers, seconds, sampler, reads):
    """The messages and bytes of each kind of work, while all of them go on."""
    gc.collect()  # the last count's thousand writers
    spec = rb.Spec(CONTROL.held, rb.schema_of(CONTROL.step()), sampler=sampler)
    with served(spec, shards, most_events=10**9) as cluster:
        world, network, done = cluster.world, cluster.network, dict.fromkeys(reads, 0)
        rows = CONTROL.rows(STEPS_A_CALL)
        for writer, process in [_open_writer(cluster) for _ in range(writers)]:
            process.after(world.rng.uniform(0, 0.05), _write, process, writer, rows)
        for kind in READERS * reads:
            program = cluster.program(kind, is_near=False)
            program.start(_read, cluster, program.handle, kind, done)
        world.sleep(WARM_SECONDS)
        network.messages.clear()
        network.bytes.clear()
        done |= dict.fromkeys(reads, 0)
        world.sleep(seconds)
    for counter in (network.messages, network.bytes):  # shards call only to lead a `sample`
        counter[SAMPLE] += sum(counter[f"shard {index}"] for index in range(shards))
    units = done | {WRITES: seconds * shards}
    return {k: (network.messages[k] / n, network.bytes[k] / n) for k, n in units.items()}


def _open_writer(cluster):
    program = cluster.program(WRITES)
    return program.handle.writer(), program.process


def _write(process, writer, rows):
    writer.extend(rows)
    process.after(STEPS_A_CALL / STEPS_A_SECOND + 1e-6, _write, process, writer, rows)


def _read(cluster, handle, kind, done):
    batches, priorities = handle.batches(CONTROL.batch), CONTROL.priorities()
    while True:
        batch = cluster.get(handle.sample(CONTROL.batch)) if kind == SAMPLE else next(batches)
        done[kind] += 1
        cluster.world.sleep(LEARNING_SECONDS)
        if kind == CYCLE:
            handle.update_priorities(batch.ids, priorities)


def table(shard_counts, writers, seconds):
    columns = [
        count(shards, writers, seconds / 2, rb.Prioritized(), [CYCLE])
        | count(shards, writers, seconds, rb.Uniform(), [BATCHES, SAMPLE])
        for shards in shard_counts
    ]
    titles = [f"{shards} shard{'s' * (shards > 1)}" for shards in shard_counts]
    yield f"| Messages; KB | {' | '.join(titles)} |"
    yield "|---|" + "--:|" * len(columns)
    for kind in (WRITES, BATCHES, CYCLE, SAMPLE):
        cells = [f"{_short(own[kind][0])}; {_short(own[kind][1] / 1000)}" for own in columns]
        yield f"| {kind} | {' | '.join(cells)} |"


def _short(number):
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--writers", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=1, help="that are simulated and counted")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(*table(options.shards, options.writers, options.seconds), sep="\n")
