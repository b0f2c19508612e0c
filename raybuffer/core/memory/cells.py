"""Finding room for mutable values, which come and go in any order.

A *cell* holds one value. Cells of one size are cut from whole blocks of the arena, and one that is
given back waits for the next value of its size, or until all its block is free.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from raybuffer.core.memory.arena import BLOCK
from raybuffer.core.native import kernel
from raybuffer.core.rows.chunk import aligned

Array = np.ndarray

# What is cut at a time, at least, so that little is lost at the end of a block.
_LEAST_CELLS, _LEAST_BYTES = 16, 1 << 20


@kernel
def cell_size(stored: int, varies: bool) -> int:
    """Sizes that vary are rounded up, by at most an eighth, so that there are few of them."""
    size, grain = aligned(stored), 1
    while varies and 16 * grain <= size:
        grain *= 2
    return -(-size // grain) * grain


class Cells:
    def __init__(self, reserve: Callable[[int, int], Array]) -> None:
        """`reserve` gives the offsets and sizes of room for a number of cells of a size."""
        self._reserve = reserve
        self._free: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self.free_bytes = 0

    def lacks(self, sizes: Array) -> bool:
        return any(count > len(self._free[size]) for size, count in _by_size(sizes)[1])

    def take(self, sizes: Array) -> Array:
        """The offset of a free cell of each size."""
        (order, runs), taken = _by_size(sizes), array("q")
        for size, count in runs:
            free = self._free[size]
            if count > len(free):
                cells = max(count - len(free), min(_LEAST_CELLS, _LEAST_BYTES // size))
                starts, room = self._reserve(cells, size).T
                self._give_runs(starts, room // size, np.full(len(starts), size))
            taken += free[-count:]
            del free[-count:]
            self.free_bytes -= size * count
        offsets = np.empty(len(sizes), np.int64)
        offsets[order] = np.frombuffer(taken, np.int64)
        return offsets

    def give(self, offsets: Array, sizes: Array) -> None:
        order, runs = _by_size(sizes)
        given, start = array("q", offsets[order].tobytes()), 0
        for size, count in runs:
            self._free[size] += given[start : (start := start + count)]
            self.free_bytes += size * count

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


def _by_size(sizes: Array) -> tuple[Array, list[list[int]]]:
    """The order that sorts them, and each distinct size with its count."""
    order = sizes.argsort(kind="stable")
    return order, _runs(sizes, order).tolist()


@kernel
def _runs(sizes: Array, order: Array) -> Array:
    runs, count = np.empty((len(sizes), 2), np.int64), 0
    for at in order:
        if not count or runs[count - 1, 0] != sizes[at]:
            runs[count, 0], runs[count, 1], count = sizes[at], 0, count + 1
        runs[count - 1, 1] += 1
    return runs[:count]
