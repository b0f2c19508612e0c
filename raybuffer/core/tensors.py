"""The small bridge between NumPy and torch."""

import os
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from raybuffer.core.checks import shown
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import dtype_of, is_bfloat16

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@lru_cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


@lru_cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return dtype_of(dtype)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory where torch can, and copies it where that is read-only."""
    if not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(np.uint64) if array.dtype.char == "Q" else array)


def signed(tensor: torch.Tensor) -> torch.Tensor:
    """torch indexes few of its unsigned dtypes, but the same bits are as good."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def parse_device(device: Any) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError, ValueError):
        raise ConfigError(f"device must name a torch device, not {shown(device)}.") from None


def usable_device(device: Any) -> torch.device:
    """The device, if this process has it. "cuda" is this thread's current GPU."""
    found = parse_device(device)
    if found.type != "cuda":
        return found
    if (found.index or 0) >= (count := torch.cuda.device_count()):
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if hidden is None else f", and CUDA_VISIBLE_DEVICES is {hidden!r}"
        raise ConfigError(
            f'"{found}" needs a CUDA GPU, but this process sees {count} ({_build()}{hidden}).'
        )
    try:
        torch.cuda.init()  # GPUs are counted without it, even under a driver that is too old
    except RuntimeError as error:
        raise unusable(found, error) from None
    return torch.device("cuda", torch.cuda.current_device()) if found.index is None else found


def unusable(device: torch.device, error: RuntimeError) -> ConfigError:
    return ConfigError(
        f'"{device}" cannot be used: {error} ({_build()}. If the NVIDIA driver or the GPU does not '
        f"suit that, update the driver, or install another build of torch.)"
    )


def _build() -> str:
    cuda = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    return f"torch {torch.__version__} {cuda}"


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Host to GPU goes through pinned memory, so that the caller need not wait for the copy."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
