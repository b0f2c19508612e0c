"""TorchRL's ReplayBuffer, in process and as a RayReplayBuffer.

The settings are the fastest found. `TensorDictReplayBuffer`, `prefetch` and `compilable` are no
faster. `transport="distributed"` is slower for all but the largest batches, where it matches
Ray's zero-copy tensors, and it listens on every interface.
"""

from functools import partial

import ray
import torch
from tensordict import TensorDict
from torchrl import data
from workloads import ALPHA, BETA, Operation, tensors


def operations(workload, wanted):
    if "torchrl-local" in wanted:
        buffer = filled(data.ReplayBuffer, workload)
        yield Operation("torchrl-local", operation(buffer, workload))
        del buffer
    for name in wanted & {"torchrl-ray", "torchrl-ray-default"}:
        if not ray.is_initialized():
            ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
        buffer = filled(partial(data.RayReplayBuffer, remote_config={"num_cpus": 1}), workload)
        run = operation(buffer, workload)
        # Zero-copy tensors lie in the object store, and must not be written to.
        must_copy = name == "torchrl-ray" and workload.batch
        yield Operation(name, partial(_copied, run, workload) if must_copy else run)
        buffer.close()


def filled(make, workload, device="cpu"):
    buffer = make(
        storage=partial(data.LazyTensorStorage, workload.held, device=device),
        sampler=_sampler(workload),
        batch_size=max(1, workload.batch) * max(1, workload.window),
    )
    # A dict of tensors samples faster than a TensorDict, but adds slower and has no slices.
    wrap = dict if workload.batch and not workload.window else _tensordict
    for block in workload.blocks():
        buffer.extend(wrap({name: each.to(device) for name, each in tensors(block).items()}))
    return buffer


def operation(buffer, workload, device="cpu"):
    priorities = torch.from_numpy(workload.priorities()).to(device)

    def cycle():
        batch, drawn = buffer.sample(return_info=True)
        buffer.update_priority(drawn["index"], priorities)
        return batch

    if workload.prioritized:
        return cycle
    if workload.window:
        return lambda: buffer.sample().reshape(workload.batch_shape)
    if workload.batch:
        return buffer.sample
    return partial(buffer.add, _tensordict(tensors(workload.rows(1)))[0])


def _sampler(workload):
    if workload.prioritized:
        return partial(data.PrioritizedSampler, workload.held, ALPHA, BETA)
    if workload.window:
        slices = {"slice_len": workload.window, "end_key": "done", "cache_values": True}
        return partial(data.SliceSampler, **slices, truncated_key=None, init_key=None)
    return data.RandomSampler


def _tensordict(columns):
    return TensorDict(columns, [len(columns["done"])])


def _copied(run, workload):
    batch = run()
    return {name: batch[name].clone() for name in workload.fields}
