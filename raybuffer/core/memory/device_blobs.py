"""Reading many blobs from a device's memory, in a number of calls that does not grow with them."""

import math
from collections.abc import Callable

import numpy as np
import torch

from raybuffer.core.rows.chunk import aligned
from raybuffer.core.transfers import uploaded

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DeviceBlobs:
    """Two tensors of bytes, addressed as if `overflow` followed `base`. No blob lies in both.

    Each is a whole number of words long. A torn reference reads wrong bytes, but none outside them.
    """

    def __init__(self, base: torch.Tensor, overflow: torch.Tensor | None = None) -> None:
        self.base, self.overflow = base, base[:0] if overflow is None else overflow
        self.device, self.wall = base.device, len(base)
        self._nbytes = self.wall + len(self.overflow)

    def __len__(self) -> int:
        return self._nbytes

    def span(self, start: int, nbytes: int) -> torch.Tensor:
        """A view of bytes that lie on one side of the wall."""
        memory = self.base[start:] if start < self.wall else self.overflow[start - self.wall :]
        return memory[:nbytes]

    def take(self, offsets: np.ndarray, size: int) -> torch.Tensor:
        """uint8[offsets, size]."""
        (index,) = uploaded([offsets.ravel()], self.device)
        return self.at(index, size, offsets)

    def runs(self, offsets: np.ndarray, counts: np.ndarray, size: int) -> torch.Tensor:
        """uint8[sum of counts, size]: from each offset, that many pieces which lie end to end."""
        return self.at(self._index(offsets, counts, size), size, offsets)

    def scattering(
        self, joined: torch.Tensor, sizes: np.ndarray, offsets: np.ndarray
    ) -> Callable[["DeviceBlobs"], None]:
        """A function that undoes `joined`, on one side of the wall, and that takes no memory."""
        is_beyond, room = offsets[0] >= self.wall, aligned(sizes)
        offsets = offsets - self.wall * is_beyond
        size = int(np.gcd.reduce(np.concatenate([room, offsets])))
        index = self._index(offsets // size, room // size, 1)
        pieces = joined.view(torch.int64).view(-1, size // 8)

        def write(blobs: DeviceBlobs) -> None:
            memory = blobs.overflow if is_beyond else blobs.base
            places = memory[: len(memory) // size * size].view(torch.int64).view(-1, size // 8)
            places.index_copy_(0, index, pieces)

        return write

    def _index(self, offsets: np.ndarray, counts: np.ndarray, size: int) -> torch.Tensor:
        total, before = int(counts.sum()), np.cumsum(counts) - counts
        shifts, repeats = uploaded([offsets - before * size, counts], self.device)
        index = shifts.repeat_interleave(repeats, output_size=total)
        return index + torch.arange(total, device=self.device) * size

    def joined(self, offsets: np.ndarray, sizes: np.ndarray) -> torch.Tensor:
        """These blobs as `end_to_end` lays them."""
        room = aligned(sizes)
        size = int(np.gcd.reduce(room)) or 1
        return self.runs(offsets, room // size, size).view(-1)

    def at(self, index: torch.Tensor, size: int, blobs: np.ndarray) -> torch.Tensor:
        """uint8[index, size], from offsets on the device.

        Each lies some multiple of `size` into one of the blobs that start at the offsets `blobs`.
        """
        word = math.gcd(size, 8, int(np.bitwise_or.reduce(blobs, axis=None)))
        found = None
        if 0 < size <= self.wall:
            found = _windows(self.base, index, size, word)
        if 0 < size <= self._nbytes - self.wall and blobs.max(initial=0) >= self.wall:
            beyond = _windows(self.overflow, index - self.wall, size, word)
            found = beyond if found is None else found.where(index[:, None] < self.wall, beyond)
        return self.base.new_zeros((len(index), size)) if found is None else found.view(torch.uint8)


def _windows(memory: torch.Tensor, index: torch.Tensor, size: int, word: int) -> torch.Tensor:
    """A kernel moves one word at a time, so the widest is the quickest."""
    windows = memory.view(_WORDS[word]).unfold(0, size // word, 1)
    return windows[(index // word).clamp_(0, len(windows) - 1)].contiguous()
