"""A ring whose rows leave when they are read, rather than when newer ones arrive."""

import logging
from collections.abc import Collection, Iterable

import numpy as np

from raybuffer.core.memory.storage import Source
from raybuffer.core.native import kernel
from raybuffer.core.ring.budget import load_of
from raybuffer.core.ring.census import Census, total
from raybuffer.core.ring.eligibility import ELIGIBLE, GONE
from raybuffer.core.ring.limit import fullness, queue_takes
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import CUT, Chunk
from raybuffer.core.spec import View
from raybuffer.core.views.selection import Selection

logger = logging.getLogger("raybuffer")

Array = np.ndarray

_LEAST_HOLE_BYTES = 1 << 20  # that are worth moving the rows for


class QueueRing(Ring):
    """Rows may leave out of order, and then leave *holes*: the tail waits for the slowest."""

    _lacks_room = False  # whether it has turned a write away since it last took one
    _has_warned_of_short_groups = False
    _hole_rows = _hole_bytes = 0  # counted only with consumers

    @property
    def nbytes(self) -> int:
        return super().nbytes - self._hole_bytes

    def takes(self, chunk: Chunk, elsewhere: Census | None) -> bool:
        """To overshoot, it needs the other shards' counts."""
        if self.max_bytes is None and self.size + len(chunk) <= self.capacity:
            return True
        load = load_of(self.spec, chunk)
        if not len(chunk) or fullness(self.census(), load) <= 1:
            return True
        self._lacks_room = True
        self._expire_incomplete()
        self._skip_gone()
        own = self.census()
        if elsewhere is None:
            return fullness(own, load) <= 1
        if self.eligibility and own.incomplete and chunk.layout is self.layout:
            load = load._replace(awaited=self.eligibility.awaited(Source.of(chunk)))
        return queue_takes(self.spec, own, total([own, elsewhere]), load)

    def append(self, chunk: Chunk) -> int:
        state = self.state
        if self.eligibility and self._needs_compacting(len(chunk)):
            self._compact()
        self._clear_slots(self.table.slots_of(state.head, state.head + len(chunk)), chunk)
        first = super().append(chunk)
        self._lacks_room = self._lacks_room and not len(chunk)
        self._skip_gone()
        return first

    def cut(self, keys: Iterable[int]) -> None:
        super().cut(keys)
        self._skip_gone()

    def set_version(self, version: int) -> None:
        super().set_version(version)
        if self._lacks_room:
            self._expire_incomplete()
        self._skip_gone()

    def keep_time(self, now: float, dead: Collection[int] = ()) -> None:
        incomplete, whole = self.incomplete, self.drawable() + (self.gate.held if self.gate else 0)
        super().keep_time(now)
        self._skip_gone()
        is_ours_to_blame = self._lacks_room and whole and self.incomplete < incomplete
        if is_ours_to_blame and not self._has_warned_of_short_groups:
            self._has_warned_of_short_groups = True
            logger.warning(
                "A group was given short while the full queue held writers back, so its other rows "
                "may only have been waiting for room. Make Group's wait longer than the readers "
                "take to empty the queue, or write each group in one store()."
            )

    def draw(self, n: int, view: View, rng: Array, newest: int | None = None) -> Selection:
        state, table = self.state, self.table
        if self.eligibility is None:
            selection = self.select(table.slots_of(state.tail, state.tail + n), 1.0, view, rng)
            state.tail += n
            return selection
        starts = oldest_eligible(self.eligibility.status, state.tail, n)
        selection = self.select(starts, 1.0, view, rng)
        if self.gate and self.spec.limit.max_lag is not None:  # they may expire in a reader's hands
            selection = selection.labelled(_versions=self.gate.oldest[starts])
        self._remove(selection.rows, n)
        self._skip_gone()
        return selection

    def put_back(self, tail: int, takes: int) -> None:
        self.state.tail, self.state.takes = tail, takes
        self._undo()
        self._rebuild()

    def flags_of(self, slots: Array) -> Array:
        """A copy lacks the rows that were too few for a window, and with them the end's flag."""
        flags = super().flags_of(slots)
        if self.eligibility:
            after = self.eligibility.rows_of(slots, 2)[:, -1]
            flags[(after >= 0) & (self.eligibility.status[after] == GONE)] |= CUT
        return flags

    def _rows_of(self, starts: Array) -> Array:
        """The rows that leave with these samples."""
        view = self.spec.view
        return view.rows_of(self.eligibility, starts) if view.shape else starts[:, None]

    def _withdraw(self, slots: Array) -> None:
        assert self.gate is not None
        if len(slots):
            self.gate.expired = 0
            self._remove(self._rows_of(slots), 0)

    def _remove(self, rows: Array, eligible: int) -> None:
        assert self.eligibility is not None
        rows = rows[rows >= 0]
        self.state.takes += 1
        self.table.storage.touch(rows, "taken")
        self.table.taken[rows] = self.state.takes
        self.eligibility.take(rows, eligible)
        if self._counts_holes:
            self._hole_rows += len(rows)
            self._hole_bytes += self.table.arena_cost(rows)

    # Holes

    @property
    def _counts_holes(self) -> bool:
        return bool(self.spec.sampler.consumers) and len(self.table.spent) > 0

    def _skip_gone(self) -> None:
        if not (self.eligibility and self.eligibility.gone):
            return
        status = self.eligibility.status
        if self._counts_holes and self._hole_rows != self.eligibility.gone:  # the view dropped some
            slots = self.table.live_slots()
            self._hole_bytes = self.table.arena_cost(slots[status[slots] == GONE])
            self._hole_rows = self.eligibility.gone
        self._evict(_first_held(status, self.state.tail, self.state.head))

    def _evict(self, tail: int) -> None:
        if self._hole_rows and tail > self.state.tail:
            slots = self.table.slots_of(self.state.tail, tail)
            self._hole_rows -= len(slots)
            self._hole_bytes -= self.table.arena_cost(slots)
        super()._evict(tail)

    def _needs_compacting(self, rows: int) -> bool:
        """There must always be room to move every held row to the head."""
        if self.state.head - self.state.tail + self.size + 2 * rows > self.table.slots:
            return True
        return self._hole_bytes > _LEAST_HOLE_BYTES and self._hole_bytes > self.nbytes // 2

    def _compact(self) -> None:
        """Closes the holes by moving all rows, ids and all."""
        state, table, slots = self.state, self.table, self.held()
        table.move_to_head(slots, self.flags_of(slots))
        self._move_slots(slots, table.slots_of(state.head, state.head + len(slots)))
        state.tail, state.head = state.head, state.head + len(slots)
        self._rebuild()
        self.commit()  # the next write may overwrite the originals

    def _clear_slots(self, slots: Array, chunk: Chunk) -> None:
        self.table.storage.touch(slots, "taken")
        self.table.taken[slots] = 0

    def _move_slots(self, slots: Array, to: Array) -> None:
        self.table.taken[to] = 0

    # Recovery

    def _start_empty(self) -> None:
        super()._start_empty()
        self._hole_rows = self._hole_bytes = 0

    def _undo(self) -> None:
        super()._undo()
        unfinished = np.flatnonzero(self.table.taken > self.state.takes)  # a read's
        self.table.storage.touch(unfinished, "taken")
        self.table.taken[unfinished] = 0

    def _rebuild(self) -> None:
        super()._rebuild()
        self._skip_gone()


@kernel
def oldest_eligible(status: Array, tail: int, n: int) -> Array:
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
