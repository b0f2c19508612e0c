"""Reverb, with its server in a process of its own: in the client's, it would skip gRPC.

Reads go through `TrajectoryDataset` and writes through `StructuredWriter`, its fastest ways.
"""

import subprocess
import sys

import portpicker
import reverb
import tensorflow as tf
from reverb import structured_writer
from workloads import ALPHA, EPISODE, WORKLOADS, Operation, tensors

MOST_ROWS = 10_000  # it takes one row a call, so a million would take minutes to fill
TABLE = "replay"


def operations(workload, wanted):
    note = f"holds {MOST_ROWS:,} rows" if workload.held > MOST_ROWS else ""
    workload = workload.holding(min(workload.held, MOST_ROWS))
    port = portpicker.pick_unused_port()
    command = [sys.executable, "-m", __name__, workload.name, str(workload.held), str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        client = reverb.Client(f"127.0.0.1:{port}")
        writer = _filled(client, workload)
        if workload.batch:
            yield Operation("reverb", _reader(client, workload), note=note)
        else:
            step = {name: column[0] for name, column in workload.rows(1).items()}
            yield Operation("reverb", lambda: writer.append(step), writer.flush, note)
        server.kill()


def _filled(client, workload):
    step = structured_writer.create_reference_step(dict.fromkeys(workload.fields))
    span = slice(-workload.window, None) if workload.window else -1
    pattern = {name: column[span] for name, column in step.items()}
    writer = client.structured_writer([structured_writer.create_config(pattern, TABLE)])
    written = 0
    for block in workload.blocks():
        for i in range(len(block["done"])):
            writer.append({name: column[i] for name, column in block.items()})
            written += 1
            if written % EPISODE == 0:
                writer.end_episode()
    return writer


def _reader(client, workload):
    dataset = reverb.TrajectoryDataset.from_table_signature(
        client.server_address, TABLE, max_in_flight_samples_per_worker=2 * workload.batch
    )
    batches = iter(dataset.batch(workload.batch, drop_remainder=True).prefetch(2))
    priorities = workload.priorities().tolist()

    def read():
        sample = next(batches)
        if workload.prioritized:
            keys = sample.info.key.numpy().tolist()
            client.mutate_priorities(TABLE, dict(zip(keys, priorities, strict=True)))
        return tensors({name: column.numpy() for name, column in sample.data.items()})

    return read


def _serve(workload, port):
    time_axis = (workload.window,) if workload.window else ()
    selectors = reverb.selectors
    table = reverb.Table(
        TABLE,
        sampler=selectors.Prioritized(ALPHA) if workload.prioritized else selectors.Uniform(),
        remover=selectors.Fifo(),
        max_size=workload.held,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature={
            name: tf.TensorSpec((*time_axis, *shape), dtype)
            for name, (shape, dtype) in workload.fields.items()
        },
    )
    server = reverb.Server([table], port)
    print("ready", flush=True)
    sys.stdin.read()  # ends when the client does, however it ends
    server.stop()


if __name__ == "__main__":
    _serve(WORKLOADS[sys.argv[1]].holding(int(sys.argv[2])), int(sys.argv[3]))
