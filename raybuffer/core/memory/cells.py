"""Finding room for mutable values, which come and go in any order.

A *cell* holds one value. Cells of one size are cut from whole blocks of the arena, and one that is
given back waits for the next value of its size, or until all its block is free.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from raybuffer.core.memory.arena import BLOCK
from raybuffer.core.rows.chunk import aligned

Array = np.ndarray

# What is cut at a time, at least, so that little is lost at the end of a block.
_LEAST_CELLS, _LEAST_BYTES = 16, 1 << 20


def cell_sizes(sizes: Array, varies: Array) -> Array:
    """Sizes that vary are rounded up, by at most an eighth, so that there are few of them."""
    sizes = aligned(sizes)
    if not varies.any():
        return sizes
    grain = np.where(varies, 1 << np.maximum(np.frexp(sizes)[1].astype(np.int64) - 4, 0), 1)
    return -(-sizes // grain) * grain


class Cells:
    def __init__(self, reserve: Callable[[int, int], Array]) -> None:
        """`reserve` gives the offsets and sizes of room for a number of cells of a size."""
        self._reserve = reserve
        self._free: dict[int, array[int]] = defaultdict(lambda: array("q"))

    @property
    def free_bytes(self) -> int:
        return sum(size * len(free) for size, free in self._free.items())

    def lacks(self, sizes: Array) -> bool:
        return any(count > len(self._free[size]) for size, _, count in _by_size(sizes))

    def take(self, sizes: Array) -> Array:
        """The offset of a free cell of each size."""
        offsets = np.empty(len(sizes), np.int64)
        for size, where, count in _by_size(sizes):
            free = self._free[size]
            if count > len(free):
                cells = max(count - len(free), min(_LEAST_CELLS, _LEAST_BYTES // size))
                starts, room = self._reserve(cells, size).T
                self._give_runs(starts, room // size, np.full(len(starts), size))
            offsets[where] = np.frombuffer(free[-count:], np.int64)
            del free[-count:]
        return offsets

    def give(self, offsets: Array, sizes: Array) -> None:
        for size, where, _ in _by_size(sizes):
            self._free[size].frombytes(offsets[where].tobytes())

    def find_gaps(self, offsets: Array, sizes: Array) -> None:
        """Given every cell in use, frees the rest of their blocks, as cells like their own."""
        order = np.argsort(offsets)
        starts, sizes = offsets[order], sizes[order]
        stops = starts + sizes
        limits = np.minimum(-(-stops // BLOCK) * BLOCK, np.append(starts[1:], 2**62))
        after = (limits - stops) // sizes
        floors = np.maximum(starts // BLOCK * BLOCK, np.insert(limits[:-1], 0, 0))
        before = (starts - floors) // sizes
        self._give_runs(stops, after, sizes)
        self._give_runs(starts - before * sizes, before, sizes)

    def _give_runs(self, starts: Array, counts: Array, sizes: Array) -> None:
        steps = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        sizes = np.repeat(sizes, counts)
        self.give(np.repeat(starts, counts) + steps * sizes, sizes)


def _by_size(sizes: Array) -> Iterator[tuple[int, Array | slice, int]]:
    if len(sizes) and sizes.min() == sizes.max():
        yield sizes.item(0), slice(None), len(sizes)
        return
    for size, count in zip(*np.unique(sizes, return_counts=True), strict=True):
        yield int(size), sizes == size, int(count)
