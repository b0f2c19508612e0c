"""The values of mutable fields. Each lies in a cell of its own, and is never edited there.

An update writes new cells, stamps its rows with its number, and then points them at those cells.
A reader of shared memory copies first, and does so again if it then finds a stamp newer than the
last committed update. A recovery points such rows back at their `former` cells.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.memory.arena import Arena
from raybuffer.core.memory.cells import Cells, cell_size
from raybuffer.core.memory.storage import Storage
from raybuffer.core.native import barrier, kernel
from raybuffer.core.rows.chunk import aligned
from raybuffer.core.rows.layout import Layout, references_of

Array = np.ndarray

_LEAST_TO_SWEEP = 1 << 20


def undo_bytes(layout: Layout) -> int:
    """What a row's stamp and its former references take."""
    return 8 + 16 * len(layout.mutable_references) if layout.mutable else 0


class _Values(NamedTuple):
    """The values of some references, without those that are unfilled or empty."""

    filled: Array  # which they are, as flat indices
    offsets: Array
    stored: Array
    sizes: Array  # of their cells
    nbytes: int  # that they count for


class Mutables:
    def __init__(self, storage: Storage, arena: Arena, state: Any) -> None:
        self._storage, self._arena, self._state = storage, arena, state
        self._stamps, self._former = storage.arrays["revised"], storage.arrays["former"]
        self._cells, self._nbytes = Cells(self._reserve), 0
        self._least_free = 0  # the bytes of free cells, at their fewest since the last sweep
        self._released: int = state.tail  # the position before which rows have no cells
        self._kept: Array | None = None  # the cells that a checkpoint may still read
        self._retired: list[tuple[Array, Array]] = []  # those of them that no row uses

    def nbytes(self, tail: int) -> int:
        """What the values of the rows from `tail` on take."""
        self.release(self._state.tail)
        if tail <= self._released:
            return self._nbytes
        return self._nbytes - self._held(self._released, tail).nbytes

    def release(self, tail: int) -> None:
        """Frees the cells of the rows before `tail`. Raise the floor before writing to any."""
        if tail > self._released and self._nbytes:
            values = self._held(self._released, tail)
            self._cells.give(values.offsets, values.sizes)
            self._nbytes -= values.nbytes
        self._released = max(self._released, tail)

    def place(self, refs: Array, blobs: Any, layout: Layout) -> tuple[Array, Callable[[], None]]:
        """Finds cells for the values of `layout`'s mutable fields. If it fails, call `rebuild`.

        Gives their new references, and a function that copies them there.
        """
        parts = refs.take(layout.mutable_parts, axis=1)
        filled, offsets, stored, sizes, nbytes = _values(parts, layout)
        if not nbytes:
            return parts, lambda: None
        if self._has_much_free() and self._cells.lacks(sizes):
            self._sweep()
        parts.reshape(-1, 2)[filled, 0] = cells = self._cells.take(sizes)
        self._nbytes += nbytes
        self._storage.touch_blobs(cells, stored)
        return parts, self._storage.ready_cells(blobs, offsets, stored, cells)

    def revise(self, slots: Array, given: Layout, refs: Array, blobs: Any, is_shared: bool) -> None:
        """Gives these rows, each named once, the values of some fields. `refs` is changed."""
        storage, layout = self._storage, self._storage.layout
        refs[:, given.mutable_parts], write = self.place(refs, blobs, given)
        write()
        if is_shared:
            storage.settle()
        targets = references_of(given, layout)
        old = storage.refs[slots[:, None], targets[given.mutable_parts]]
        storage.touch(slots, "former", "revised", "refs")
        self._former[slots] = storage.refs[slots[:, None], layout.mutable_references]
        self._stamps[slots] = self._state.revisions + 1
        barrier()
        storage.refs[slots[:, None], targets] = refs
        self._state.revisions += 1

        _, offsets, _, sizes, nbytes = _values(old, given)
        self._nbytes -= nbytes
        if self._kept is not None and len(self._kept):
            is_kept = _is_among(offsets, self._kept)
            self._retired.append((offsets[is_kept], sizes[is_kept]))
            offsets, sizes = offsets[~is_kept], sizes[~is_kept]
        self._cells.give(offsets, sizes)

    def keep(self) -> None:
        """Leaves today's values in their cells until `let_go`, for a checkpoint to read."""
        self._kept = np.sort(self._held(self._state.tail, self._state.head).offsets, kind="stable")

    def let_go(self) -> None:
        self._kept = None
        while self._retired:
            self._cells.give(*self._retired.pop())

    def undo(self) -> None:
        """Takes back an update that was never committed."""
        if len(slots := np.flatnonzero(self._stamps > self._state.revisions)):
            references = self._storage.layout.mutable_references
            self._storage.touch(slots, "refs")
            self._storage.refs[slots[:, None], references] = self._former[slots]
            self._state.revisions += 1  # so that a reader who saw its values still copies again

    def rebuild(self) -> None:
        """Finds the cells in use, after the arena was rebuilt."""
        self._released, self._kept, self._retired = self._state.tail, None, []
        self._sweep()

    def _has_much_free(self) -> bool:
        """More than the last sweep left, by enough to pay for the next."""
        free = self._cells.free_bytes
        self._least_free = min(self._least_free, free)
        return free - self._least_free > max(self._nbytes // 4, _LEAST_TO_SWEEP)

    def _sweep(self) -> None:
        """Gives the arena every block that holds no value, since sizes may drift for good."""
        _, offsets, _, sizes, nbytes = self._held(self._released, self._state.head)
        offsets, sizes = map(np.concatenate, zip((offsets, sizes), *self._retired, strict=True))
        self._arena.free_kept()
        self._arena.keep_for_ever(np.stack([offsets, sizes], axis=1))
        self._cells = Cells(self._reserve)
        self._cells.find_gaps(offsets, sizes)
        self._nbytes, self._least_free = nbytes, self._cells.free_bytes

    def _reserve(self, count: int, size: int) -> Array:
        gaps = self._arena.gaps_for(count, size, self._state.tail)
        start, nbytes = gaps[-1].tolist()
        self._storage.grow_arena(self._arena.size_for(start + nbytes))
        self._arena.keep_for_ever(gaps)
        if self._storage.arena is not None:
            self._storage.arena.will_write(start, start + nbytes)
        return gaps

    def _held(self, start: int, stop: int) -> _Values:
        slots, layout = np.arange(start, stop) % self._storage.slots, self._storage.layout
        return _values(self._storage.refs[slots[:, None], layout.mutable_parts], layout)


def _values(parts: Array, layout: Layout) -> _Values:
    """`parts` has a reference for each row and each of the layout's mutable fields."""
    return _Values(*_measure(parts.reshape(-1), _varies(layout)))


@lru_cache(maxsize=64)
def _varies(layout: Layout) -> Array:
    return np.array([bool(column.axes) or column.compressed for column in layout.mutable])


@kernel
def _measure(words: Array, varies: Array) -> tuple[Array, Array, Array, Array, int]:
    found, count, nbytes = np.empty((4, len(words) // 2), np.int64), 0, 0
    for at in range(len(words) // 2):
        offset, stored = words[2 * at], words[2 * at + 1]
        if stored > 0:
            found[0, count], found[1, count], found[2, count] = at, offset, stored
            found[3, count] = cell_size(stored, varies[at % len(varies)])
            count, nbytes = count + 1, nbytes + aligned(stored)
    return found[0, :count], found[1, :count], found[2, :count], found[3, :count], nbytes


def _is_among(values: Array, rising: Array) -> Array:
    return rising.take(rising.searchsorted(values), mode="clip") == values
