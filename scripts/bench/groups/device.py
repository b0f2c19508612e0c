"""The jobs of `gpu.py`. A read ends with its tensors on the device, and the device idle."""

import dataclasses

import torch
from workloads import Operation


def raybuffer(job):
    from contestants import local, served

    import raybuffer as rb

    device = job.arguments["device"]
    storages = {"device": "cuda" if device == "cuda" else "torch:cpu", "host": "cpu"}
    for workload in map(job.workload, job.arguments["workloads"]):
        for place, storage in storages.items():
            spec = local.spec_of(workload, storage=storage)
            buffer, name = local.filled(rb.Buffer(spec), workload), f"raybuffer-local/{place}-rows"
            if workload.batch:
                _time(job, workload, Operation(name, local.sampler(buffer, workload, device)))
            for operation in local.streamed(f"{name}/streamed", buffer, workload, device):
                _time(job, workload, operation)
            del buffer, operation
            served.start_ray()
            with rb.serve(spec, rb.Placement(gpus=int(storage == "cuda"))) as replay:
                local.filled(replay, workload)
                for operation in local.streamed(
                    f"raybuffer/{place}-rows", replay, workload, device
                ):
                    _time(job, workload, operation)


def torchrl(job):
    from contestants import torchrl

    device = job.arguments["device"]
    for workload in map(job.workload, job.arguments["workloads"]):
        for place, storage in {"device": device, "host": "cpu"}.items():
            buffer = torchrl.filled(torchrl.data.ReplayBuffer, workload, storage)
            run = torchrl.operation(buffer, workload, storage)
            if workload.batch and place == "host":
                run = _delivering(run, workload, device)
            _time(job, workload, Operation(f"torchrl-local/{place}-rows", run))
            del buffer, run


def _delivering(run, workload, device):
    def read():
        batch = run()
        columns = {name: batch[name] for name in workload.fields}
        if device == "cuda":
            columns = {name: column.pin_memory() for name, column in columns.items()}
        return {name: column.to(device, non_blocking=True) for name, column in columns.items()}

    return read


def _time(job, workload, operation):
    device = job.arguments["device"]
    if workload.batch and (found := operation.run()["obs"].device.type) != device:
        raise ValueError(f"{operation.contestant} delivered to {found}, not {device}.")

    def finish():
        if operation.finish:
            operation.finish()
        torch.get_device_module(device).synchronize()

    name = f"device/{workload.name}/{operation.contestant}"
    job.time_operation(name, workload, dataclasses.replace(operation, finish=finish))
