"""Copies between the host and a device. Each is one copy, however many arrays it carries.

They go through pinned memory, which the device reads and writes by itself. So the caller waits only
where it needs the bytes on the host.
"""

from collections.abc import Sequence

import numpy as np
import torch

from raybuffer.core.rows.chunk import aligned
from raybuffer.core.tensors import moved, numpy_dtype, torch_dtype

# torch keeps pinned memory for good, so a larger copy does without, and waits.
MOST_PINNED_BYTES = 256 << 20


def staging(nbytes: int, device: torch.device) -> torch.Tensor:
    """Host bytes for a copy to or from that device."""
    is_pinned = device.type == "cuda" and 0 < nbytes <= MOST_PINNED_BYTES
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # `view(-1)` would keep any stride of a lone entry, which a change of dtype refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def uploaded(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """A copy of each array on the device."""
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + aligned(array.nbytes))
    staged = staging(starts[-1], device)
    memory = staged.numpy()
    for array, start in zip(arrays, starts, strict=False):
        np.ndarray(array.shape, array.dtype, memory, start)[...] = array
    whole = staged.to(device, non_blocking=True)
    return [
        whole[start : start + array.nbytes].view(torch_dtype(array.dtype)).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


class Download:
    """A copy of some tensors, as they are now, on its way to the host."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        device = tensors[0].device
        self._forms = [(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in tensors]
        pieces = [as_bytes(moved(tensor, device)) for tensor in tensors]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        self._staged = staging(len(whole), device).copy_(whole, non_blocking=True)
        self._end = None
        if device.type == "cuda":
            self._end = torch.cuda.current_stream(device).record_event()

    def has_arrived(self) -> bool:
        return self._end is None or self._end.query()

    def arrays(self) -> list[np.ndarray]:
        """Waits for it."""
        if self._end is not None:
            self._end.synchronize()
        memory, start, arrays = self._staged.numpy(), 0, []
        for shape, dtype in self._forms:
            arrays.append(np.ndarray(shape, dtype, memory, start))
            start += arrays[-1].nbytes
        return arrays


def downloaded(tensor: torch.Tensor) -> np.ndarray:
    return Download([tensor]).arrays()[0]
