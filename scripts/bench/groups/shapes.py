"""Shapes that strain the links between rows: long windows, and thousands of streams."""

import dataclasses

from contestants import bare, local, served

CASES = {"long-windows": (16, 1024), "many-streams": (4096, 16)}  # streams, window length


def measure(job):
    control = job.workload("control")
    for case, (streams, length) in CASES.items():
        workload = dataclasses.replace(control, batch=16, window=length)
        workload = workload.holding(max(control.held, 4 * streams * length))
        step = {name: column[0] for name, column in workload.vector_steps(1, streams).items()}
        with served.serve(local.spec_of(workload)) as replay, replay.writer(streams) as writer:
            local.fill_streams(writer, workload, streams, workload.held)
            name = f"shapes/{case}/add-{streams}-streams"
            cost = job.time(name, lambda step=step: writer.add(step), writer.flush)
            job.record(f"{name}/a-row", cost / streams, "us")
            name = f"shapes/{case}/sample-16x{length}"
            for operation in local.streamed("raybuffer", replay, workload):
                job.time_operation(f"{name}/raybuffer", workload, operation)
        # The bare limit's windows are contiguous, where raybuffer's were written interleaved.
        job.time(f"{name}/numpy", bare.reader(workload, bare.filled_columns(workload)))
