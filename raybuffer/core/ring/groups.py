"""The eligibility of rows that share a value.

A group is *open* while it takes rows. When it closes, its first row is flagged OPENS and its last
CLOSES. So a recovery or a checkpoint finds the same groups again, even those that are short, and
knows the remains of one whose first row was evicted.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from raybuffer.core.field import label
from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.native import kernel
from raybuffer.core.ring.chains import walk
from raybuffer.core.ring.eligibility import (
    COVERED,
    ELIGIBLE,
    ELIGIBLE_ROWS,
    GONE,
    GONE_ROWS,
    WAITING,
    Eligibility,
)
from raybuffer.core.rows.chunk import CLOSES, OPENS
from raybuffer.core.rows.layout import Column
from raybuffer.core.rows.value_bytes import Readable, value_bytes, value_shown
from raybuffer.core.views.view import Stored

Array = np.ndarray

_MOST_NAMED = 3


class _Open(NamedTuple):
    value: bytes
    slots: list[int]
    since: float


class Groups(Eligibility):
    def __init__(
        self, stored: Stored, column: Column, size: int, wait: float | None, takes_rows: bool
    ) -> None:
        super().__init__(stored.slots)
        self._stored, self._column, self._takes_rows = stored, column, takes_rows
        self._wait = math.inf if wait is None else wait
        self._links = untouched_zeros((stored.slots, 2), np.int32)  # as `walk` expects them
        self.following, self.reach = self._links[:, 0], size
        self._open: OrderedDict[bytes, _Open] = OrderedDict()  # oldest first
        self._group_of: dict[int, _Open] = {}  # for the slots of those

    @property
    def due(self) -> float:
        return next(iter(self._open.values())).since + self._wait if self._open else math.inf

    @property
    def incomplete(self) -> int:
        return len(self._open)

    def stragglers(self) -> tuple[str, ...]:
        return tuple(
            f"{label(self._column.key)}={value_shown(self._column, group.value)} "
            f"has {len(group.slots):,} of {self.reach:,} rows"
            for group in islice(self._open.values(), _MOST_NAMED)
        )

    def awaited(self, rows: Readable) -> int:
        return sum(count for _, count in self._open_among(rows))

    def append(self, head: int, previous: Array, flags: Array, streams: int, taken: Array) -> Array:
        stored, rows = self._stored, np.arange(len(flags))
        slots = _begin(self.status, self._links, head, previous)
        if len(taken):
            self.take(slots[taken], samples=0)
            rows, slots, flags = rows[~taken], slots[~taken], flags[~taken]
        born = stored.born[slots].tolist() if len(stored.born) else [0.0] * len(slots)
        values, closed = value_bytes(stored, self._column, slots), []
        each = zip(rows.tolist(), slots.tolist(), values, flags.tolist(), born, strict=True)
        for row, slot, value, flag, since in each:
            if (group := self._open.get(value)) is None:
                group = self._open[value] = _Open(value, [], since)
            else:
                self.following[group.slots[-1]], previous[row] = slot, group.slots[-1]
            group.slots.append(slot)
            self._group_of[slot] = group
            if flag & CLOSES and not stored.flags[group.slots[0]] & OPENS:
                self._pass_over(group)
            elif flag & CLOSES or len(group.slots) == self.reach:
                closed.append(self._close(group))
        return np.array(closed, np.int32)

    def cut(self, slots: Array) -> Array:
        return slots[:0]

    def close_overdue(self, now: float) -> Array:
        closed = []
        while self.due <= now:
            closed.append(self._close(next(iter(self._open.values()))))
        return np.array(closed, np.int32)

    def close_hopeless(self, is_stale: Callable[[Array], Array]) -> Array:
        slots = np.fromiter(self._group_of, np.int32, len(self._group_of))
        values = dict.fromkeys(self._group_of[slot].value for slot in slots[is_stale(slots)])
        return np.array([self._close(self._open[value]) for value in values], np.int32)

    def close_replaced(self, is_stale: Callable[[Array], Array], rows: Readable) -> Array:
        replaced = [group for group, count in self._open_among(rows) if count % self.reach == 0]
        stale = [group for group in replaced if is_stale(np.array(group.slots)).any()]
        return np.array([self._close(group) for group in stale], np.int32)

    def evict(self, start: int, stop: int) -> None:
        slots = np.arange(start, stop) % len(self.status)
        status, self.status[slots] = self.status[slots], WAITING
        self.counts[ELIGIBLE_ROWS] -= np.count_nonzero(status == ELIGIBLE)
        self.counts[GONE_ROWS] -= np.count_nonzero(status == GONE)
        for slot in slots[status == WAITING].tolist():
            group = self._group_of.pop(slot)
            del group.slots[0]
            if not group.slots:
                del self._open[group.value]

    def rows_of(self, starts: Array, span: int) -> Array:
        return walk(self._links, starts, span)

    def _open_among(self, rows: Readable) -> list[tuple[_Open, int]]:
        """The open groups that have a value of these new rows, and how many of the rows have it."""
        counts = Counter(value_bytes(rows, self._column, np.arange(len(rows.refs))))
        return [(self._open[value], n) for value, n in counts.items() if value in self._open]

    def _close(self, group: _Open) -> int:
        """Gives its first slot."""
        first, last = group.slots[0], group.slots[-1]
        if not self._stored.flags[last] & CLOSES:
            self._stored.touch(np.array([first, last]), "flags")
            self._stored.flags[first] |= OPENS
            self._stored.flags[last] |= CLOSES  # second, or a crash would leave it as remains
        self._forget(group)
        self.status[first] = ELIGIBLE
        self.counts[ELIGIBLE_ROWS] += 1
        return first

    def _pass_over(self, remains: _Open) -> None:
        self._forget(remains)
        if self._takes_rows:
            self.take(np.array(remains.slots), samples=0)

    def _forget(self, group: _Open) -> None:
        del self._open[group.value]
        for slot in group.slots:
            del self._group_of[slot]
            self.status[slot] = COVERED


@kernel
def _begin(status: Array, links: Array, head: int, previous: Array) -> Array:
    """Makes new rows wait, linked to no other. Gives their slots."""
    slots = np.empty(len(previous), np.int32)
    for row in range(len(slots)):
        slots[row] = slot = (head + row) % len(status)
        status[slot], links[slot, 0], previous[row] = WAITING, -1, -1
    return slots
