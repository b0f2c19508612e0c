"""A ring whose rows leave when they are read, rather than when newer ones arrive."""

from collections.abc import Iterable

import numpy as np

from raybuffer.core.native import kernel
from raybuffer.core.ring.eligibility import ELIGIBLE, GONE
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import CUT, Chunk
from raybuffer.core.spec import View
from raybuffer.core.views.selection import Selection

Array = np.ndarray


class QueueRing(Ring):
    """With interleaved streams, rows leave out of order: the tail waits for the slowest."""

    def append(self, chunk: Chunk) -> int:
        state, table = self.state, self.table
        # There must always be room to copy every held row to the head.
        if self.eligibility and state.head - state.tail + self.size + 2 * len(chunk) > table.slots:
            self._compact()
        table.taken[table.slots_of(state.head, state.head + len(chunk))] = 0
        first = super().append(chunk)
        self._skip_gone()
        return first

    def cut(self, keys: Iterable[int]) -> None:
        super().cut(keys)
        self._skip_gone()

    def set_version(self, version: int) -> None:
        super().set_version(version)
        self._skip_gone()

    def draw(self, n: int, view: View, rng: Array, newest: int | None = None) -> Selection:
        state, table = self.state, self.table
        if self.eligibility is None:
            selection = self.select(table.slots_of(state.tail, state.tail + n), 1.0, view, rng)
            state.tail += n
            return selection
        starts = _oldest_eligible(self.eligibility.status, state.tail, n)
        selection = self.select(starts, 1.0, view, rng)
        if self.gate and self.spec.limit.max_lag is not None:  # they may expire in a reader's hands
            selection = selection.labelled(_versions=self.gate.oldest[starts])
        self._remove(selection.rows, n)
        self._skip_gone()
        return selection

    def _withdraw(self, slots: Array) -> None:
        assert self.gate is not None
        if len(slots):
            view, self.gate.expired = self.spec.view, 0
            self._remove(view.rows_of(self.eligibility, slots) if view.shape else slots, 0)

    def _remove(self, rows: Array, eligible: int) -> None:
        assert self.eligibility is not None
        rows = rows[rows >= 0]
        self.state.takes += 1
        self.table.taken[rows] = self.state.takes
        self.eligibility.take(rows, eligible)

    def put_back(self, tail: int, takes: int) -> None:
        self.state.tail, self.state.takes = tail, takes
        self._rebuild()

    def flags_of(self, slots: Array) -> Array:
        """A copy lacks the rows that were too few for a window, and with them the end's flag."""
        flags = super().flags_of(slots)
        if self.eligibility:
            after = self.eligibility.rows_of(slots, 2)[:, -1]
            flags[(after >= 0) & (self.eligibility.status[after] == GONE)] |= CUT
        return flags

    def _rebuild(self) -> None:
        self.table.taken[self.table.taken > self.state.takes] = 0  # a read that never finished
        super()._rebuild()
        self._skip_gone()

    def _skip_gone(self) -> None:
        if self.eligibility and self.eligibility.gone:
            self._evict(_first_held(self.eligibility.status, self.state.tail, self.state.head))

    def _compact(self) -> None:
        """Closes the holes behind a slow stream's rows by moving all rows, ids and all."""
        state, table, slots = self.state, self.table, self.held()
        chunk = table.export(slots, self.flags_of(slots), None)
        last = np.full(len(chunk.keys), -1)
        table.write(chunk, last, table.arrivals(chunk, last), state.tail)
        state.tail, state.head = state.head, state.head + len(chunk)
        table.taken[table.live_slots()] = 0
        self._rebuild()
        self.commit()  # the next write may overwrite the originals


@kernel
def _oldest_eligible(status: Array, tail: int, n: int) -> Array:
    starts, found = np.empty(n, np.int32), 0
    while found < n:
        starts[found] = tail % len(status)
        found += status[starts[found]] == ELIGIBLE
        tail += 1
    return starts


@kernel
def _first_held(status: Array, tail: int, head: int) -> int:
    while tail < head and status[tail % len(status)] == GONE:
        tail += 1
    return tail
