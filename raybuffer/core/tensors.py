"""The small bridge between NumPy and torch."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from raybuffer.core.checks import shown
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import is_bfloat16


@lru_cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory where torch can, and copies it where that is read-only."""
    if not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(np.uint64) if array.dtype.char == "Q" else array)


def signed(tensor: torch.Tensor) -> torch.Tensor:
    """torch indexes few of its unsigned dtypes, but the same bits are as good."""
    twins = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return tensor.view(twins[tensor.dtype]) if tensor.dtype in twins else tensor


def parse_device(device: Any) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError, ValueError):
        raise ConfigError(f"device must name a torch device, not {shown(device)}.") from None


def usable_device(device: Any) -> torch.device:
    """The device, if this process has it."""
    found = parse_device(device)
    if found.type != "cuda":
        return found
    build = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    if (found.index or 0) >= (count := torch.cuda.device_count()):
        build = build if torch.version.cuda else f"torch {torch.__version__} has no CUDA"
        raise ConfigError(f'"{found}" needs a CUDA GPU, but this process sees {count} ({build}).')
    try:
        torch.cuda.init()  # GPUs are counted without it, even under a driver that is too old
    except RuntimeError as error:
        raise ConfigError(
            f'"{found}" cannot be used: {error} ({build}. If the NVIDIA driver is older than '
            f"that, update it, or install a torch for an older CUDA.)"
        ) from None
    return found


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Host to GPU goes through pinned memory, so that the caller need not wait for the copy."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
