"""The values of mutable fields. Each lies in a cell of its own, and is never edited there.

An update writes new cells, stamps its rows with its number, and then points them at those cells.
A reader of shared memory copies first, and does so again if it then finds a stamp newer than the
last committed update. A recovery points such rows back at their `former` cells.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from raybuffer.core.memory.arena import Arena
from raybuffer.core.memory.cells import Cells, cell_sizes
from raybuffer.core.memory.storage import Storage
from raybuffer.core.native import barrier
from raybuffer.core.rows.chunk import aligned
from raybuffer.core.rows.layout import Column, Layout, references_of

Array = np.ndarray

_LEAST_TO_SWEEP = 1 << 20


def undo_bytes(layout: Layout) -> int:
    """What a row's stamp and its former references take."""
    return 8 + 16 * len(layout.mutable_references) if layout.mutable else 0


class Mutables:
    def __init__(self, storage: Storage, arena: Arena, state: Any) -> None:
        self._storage, self._arena, self._state = storage, arena, state
        self._columns = storage.layout.mutable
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
        return self._nbytes - int(aligned(self._parts(self._released, tail)[..., 1]).sum())

    def release(self, tail: int) -> None:
        """Frees the cells of the rows before `tail`. Raise the floor before writing to any."""
        if tail > self._released and self._nbytes:
            parts = self._parts(self._released, tail)
            filled, sizes = self._sizes(parts, self._columns)
            self._cells.give(parts[filled, 0], sizes)
            self._nbytes -= int(aligned(parts[..., 1]).sum())
        self._released = max(self._released, tail)

    def place(self, refs: Array, blobs: Any, layout: Layout) -> tuple[Array, Callable[[], None]]:
        """Finds cells for the values of `layout`'s mutable fields. If it fails, call `rebuild`.

        Gives their new references, and a function that copies them there.
        """
        parts = refs[:, layout.mutable_parts]
        filled, sizes = self._sizes(parts, layout.mutable)
        if self._has_much_free() and self._cells.lacks(sizes):
            self._sweep()
        (offsets, stored), cells = parts[filled].T.copy(), self._cells.take(sizes)
        parts[filled, 0] = cells
        self._nbytes += int(aligned(stored).sum())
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
        self._former[slots] = storage.refs[slots[:, None], layout.mutable_references]
        self._stamps[slots] = self._state.revisions + 1
        barrier()
        storage.refs[slots[:, None], targets] = refs
        self._state.revisions += 1

        filled, sizes = self._sizes(old, given.columns)
        self._nbytes -= int(aligned(old[..., 1]).sum())
        offsets = old[filled, 0]
        if self._kept is not None:
            is_kept = _is_among(offsets, self._kept)
            self._retired.append((offsets[is_kept], sizes[is_kept]))
            offsets, sizes = offsets[~is_kept], sizes[~is_kept]
        self._cells.give(offsets, sizes)

    def keep(self) -> None:
        """Leaves today's values in their cells until `let_go`, for a checkpoint to read."""
        offsets = self._parts(self._state.tail, self._state.head)[..., 0]
        self._kept = np.sort(offsets, axis=None, kind="stable")

    def let_go(self) -> None:
        self._kept = None
        while self._retired:
            self._cells.give(*self._retired.pop())

    def undo(self) -> None:
        """Takes back an update that was never committed."""
        if len(slots := np.flatnonzero(self._stamps > self._state.revisions)):
            references = self._storage.layout.mutable_references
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
        parts = self._parts(self._released, self._state.head)
        filled, sizes = self._sizes(parts, self._columns)
        offsets, sizes = map(
            np.concatenate, zip((parts[filled, 0], sizes), *self._retired, strict=True)
        )
        self._arena.free_kept()
        self._arena.keep_for_ever(np.stack([offsets, sizes], axis=1))
        self._cells = Cells(self._reserve)
        self._cells.find_gaps(offsets, sizes)
        self._nbytes, self._least_free = int(aligned(parts[..., 1]).sum()), self._cells.free_bytes

    def _reserve(self, count: int, size: int) -> Array:
        gaps = self._arena.gaps_for(count, size, self._state.tail)
        start, nbytes = gaps[-1].tolist()
        self._storage.grow_arena(self._arena.size_for(start + nbytes))
        self._arena.keep_for_ever(gaps)
        if self._storage.arena is not None:
            self._storage.arena.will_write(start, start + nbytes)
        return gaps

    def _parts(self, start: int, stop: int) -> Array:
        slots = np.arange(start, stop) % self._storage.slots
        return self._storage.refs[slots[:, None], self._storage.layout.mutable_parts]

    def _sizes(self, parts: Array, columns: list[Column]) -> tuple[Array, Array]:
        """Which of the values take any room, and the size of each one's cell."""
        varies = np.array([bool(column.axes) or column.compressed for column in columns])
        filled = parts[..., 1] > 0
        return filled, cell_sizes(parts[..., 1], varies)[filled]


def _is_among(values: Array, rising: Array) -> Array:
    return rising.take(rising.searchsorted(values), mode="clip") == values
