"""Letting a reader on a shard's own GPU reach its tensors, with no trip through the host."""

import inspect
from typing import Any

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor


def identity(device: torch.device) -> str | None:
    """Names a GPU in every process, each of which may know it by another index."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def export(tensor: torch.Tensor) -> Any:
    return reduce_tensor(tensor)[1] if tensor.numel() else None


def attach(exported: Any, device: torch.device) -> torch.Tensor:
    if exported is None:
        return torch.empty(0, dtype=torch.uint8, device=device)
    call = inspect.signature(rebuild_cuda_tensor).bind(*exported)
    call.arguments["storage_device"] = device.index
    try:
        return rebuild_cuda_tensor(*call.args)
    except RuntimeError as error:  # as between containers that share no IPC namespace
        raise OSError(str(error)) from error
