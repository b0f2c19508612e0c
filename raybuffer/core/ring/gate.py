"""Keeping back samples that the view calls whole, but that have an unfilled row or a stale one.

The gate changes the statuses that the view's eligibility keeps, so no sampler needs to know of it.
Like those, all of it is rebuilt from the rows.
"""

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.memory.storage import Storage
from raybuffer.core.native import kernel
from raybuffer.core.ring.eligibility import (
    ELIGIBLE,
    ELIGIBLE_ROWS,
    EXPIRED,
    HELD,
    NO_SLOTS,
    Eligibility,
)
from raybuffer.core.rows.chunk import UNFILLED
from raybuffer.core.rows.layout import Layout

Array = np.ndarray
# Each row's status, its neighbours in its trajectory, and the eligibility's `reach`. The last says
# whether a sample must stay behind the one before it.
Links = tuple[Array, Array, Array, int, bool]

_BLOCK = 1024  # slots whose samples' least version is noted together
_NEWEST = np.iinfo(np.int64).max


def gate_bytes(layout: Layout, expires: bool) -> int:
    """What a row takes here."""
    return 5 * bool(layout.mutable or expires) + 16 * expires


class Gate:
    def __init__(
        self, eligibility: Eligibility, storage: Storage, takes_rows: bool, least: int | None
    ) -> None:
        """`least` is the oldest version that may be drawn. With None, no row expires."""
        self._eligibility, self._storage, self._least = eligibility, storage, least
        self._status, slots = eligibility.status, storage.slots
        self._before = untouched_zeros((slots,), np.int32)
        # If samples share rows, one that left a queue early would take a row that another needs.
        is_ordered = takes_rows and eligibility.overlaps
        neighbours = eligibility.following, self._before
        self._links: Links = self._status, *neighbours, eligibility.reach, is_ordered
        self._is_unfilled = untouched_zeros((slots,), np.bool_)
        self._unfilled_rows = 0
        self.held = self.expired = 0  # samples, among the rows in the ring
        self._first = 0  # the position before which every row is stale
        if least is not None:
            self._versions = untouched_zeros((slots,), np.int64)
            self.oldest = untouched_zeros((slots,), np.int64)  # each sample's least version
            self._by_block = np.full(-(-slots // _BLOCK), _NEWEST)
        self._other_span: tuple[int, Array, int] | None = None

    def append(self, slots: Array, previous: Array) -> None:
        """Hears of new rows, after the eligibility has."""
        storage = self._storage
        _link(self._links, slots, previous)
        if storage.layout.mutable:
            parts = storage.layout.mutable_parts
            self._unfilled_rows += _mark_unfilled(storage.refs, parts, slots, self._is_unfilled)
        if self._least is not None and storage.layout.version is not None:
            self._versions[slots] = storage.column(storage.layout.version, slots).ravel()

    def sift(self, starts: Array) -> tuple[Array, Array]:
        """Of samples that have just become whole, gives those to draw and those that expired."""
        self._other_span, stale = None, NO_SLOTS
        if self._least is not None and len(starts):
            oldest = _least_of(self._links, self._versions, starts, self.oldest, self._by_block)
            stale = starts[oldest < self._least]
        if not (len(stale) or (self._unfilled_rows and len(starts))):
            return starts, stale
        self._status[starts] = HELD
        self._count(len(starts), -len(starts))
        if not len(stale):
            return self._open(starts), stale
        opened, expired = self._expire(stale)
        return np.concatenate([opened, self._open(starts)]), expired

    def fill(self, slots: Array) -> Array:
        """Hears of rows that were updated, each once. Gives the samples made eligible."""
        if not self._unfilled_rows:
            return NO_SLOTS
        slots = slots[self._is_unfilled[slots]]
        slots = slots[~self._storage.unfilled(slots).any(axis=1)]
        starts = _waiting_for(self._links, self._is_unfilled, slots)
        self._is_unfilled[slots], self._other_span = False, None
        self._unfilled_rows -= len(slots)
        return self._open(starts)

    def require(self, least: int) -> tuple[Array, Array]:
        """Raises the oldest version that may be drawn. Gives the same as `sift`."""
        self._least, self._other_span = least, None
        return self._expire(_stale(self._status, self.oldest, self._by_block, least))

    def is_stale(self, slots: Array) -> Array:
        return self._versions[slots] < self._least

    def evict(self, slots: Array) -> None:
        """Hears of the oldest rows' going, before the eligibility does."""
        status, self._other_span = self._status[slots], None
        self.held -= int(np.count_nonzero(status == HELD))
        self.expired -= int(np.count_nonzero(status == EXPIRED))
        self._unfilled_rows -= int(np.count_nonzero(self._is_unfilled[slots]))

    def first(self, tail: int, head: int) -> int:
        """A position that no drawable sample comes before, so that draws can skip stale rows."""
        if self._least is None:
            return tail
        self._first = _first_fresh(self._versions, max(self._first, tail), head, self._least)
        return self._first

    def for_span(self, span: int, tail: int, head: int) -> tuple[Array, int] | None:
        """The statuses for a call's own view, and how many are eligible. None if no row matters.

        This one goes through every row, once after each change.
        """
        if self._least is None and not self._unfilled_rows:
            return None
        if self._other_span is None or self._other_span[0] != span:
            is_sound = ~self._is_unfilled
            if self._least is not None:
                is_sound &= self._versions >= self._least
            status = self._eligibility.starts_among(is_sound, span, tail, head)
            self._other_span = span, status, int(np.count_nonzero(status == ELIGIBLE))
        return self._other_span[1:]

    def _open(self, starts: Array) -> Array:
        opened = _open(self._links, self._is_unfilled, starts)
        self._count(-len(opened), len(opened))
        return opened

    def _expire(self, starts: Array) -> tuple[Array, Array]:
        expired, were_held = _expire(self._links, starts)
        self._count(-were_held, were_held - len(expired))
        self.expired += len(expired)
        is_ordered = self._links[-1]
        return self._open(self._eligibility.following[expired] if is_ordered else NO_SLOTS), expired

    def _count(self, held: int, eligible: int) -> None:
        self.held += held
        self._eligibility.counts[ELIGIBLE_ROWS] += eligible


@kernel
def _link(links: Links, slots: Array, previous: Array) -> None:
    before = links[2]
    for row, slot in enumerate(slots):
        before[slot] = previous[row] % len(before) if previous[row] >= 0 else -1


@kernel
def _mark_unfilled(refs: Array, parts: Array, slots: Array, is_unfilled: Array) -> int:
    count = 0
    for slot in slots:
        is_unfilled[slot] = False
        for part in parts:
            is_unfilled[slot] |= refs[slot, part, 0] == UNFILLED
        count += is_unfilled[slot]
    return count


@kernel
def _after(links: Links, slot: int) -> int:
    return links[1][slot] if len(links[1]) else -1


@kernel
def _behind(links: Links, slot: int) -> int:
    """The row before this one in its trajectory, or -1. Its slot may have a newer row by now."""
    before = links[2][slot]
    return before if before >= 0 and _after(links, before) == slot else -1


@kernel
def _open(links: Links, is_unfilled: Array, starts: Array) -> Array:
    """Makes eligible those of the held samples that need wait no longer."""
    status, _, _, reach, is_ordered = links
    opened = []
    for first in starts:
        start = int(first)
        while start >= 0 and status[start] == HELD:
            if is_ordered and _behind(links, start) >= 0 and status[_behind(links, start)] == HELD:
                break
            slot, left = start, reach
            while left and slot >= 0 and not is_unfilled[slot]:
                slot, left = _after(links, slot), left - 1
            if left and slot >= 0:
                break
            status[start] = ELIGIBLE
            opened.append(np.int32(start))
            start = _after(links, start) if is_ordered else -1
    return np.array(opened, np.int32)


@kernel
def _waiting_for(links: Links, is_unfilled: Array, slots: Array) -> Array:
    """The held samples whose first unfilled row is one of these."""
    status, reach = links[0], links[3]
    starts = []
    for row in slots:
        slot, left = int(row), reach
        while left and slot >= 0 and (slot == row or not is_unfilled[slot]):
            if status[slot] == HELD:
                starts.append(np.int32(slot))
            slot, left = _behind(links, slot), left - 1
    return np.array(starts, np.int32)


@kernel
def _least_of(links: Links, versions: Array, starts: Array, oldest: Array, blocks: Array) -> Array:
    for start in starts:
        slot, left, least = int(start), links[3], _NEWEST
        while left and slot >= 0:
            least = min(least, versions[slot])
            slot, left = _after(links, slot), left - 1
        oldest[start], blocks[start // _BLOCK] = least, min(blocks[start // _BLOCK], least)
    return oldest[starts]


@kernel
def _stale(status: Array, oldest: Array, blocks: Array, least: int) -> Array:
    """Looks only into blocks that have had a sample so old."""
    starts = []
    for block in range(len(blocks)):
        if blocks[block] >= least:
            continue
        blocks[block] = _NEWEST
        for slot in range(block * _BLOCK, min((block + 1) * _BLOCK, len(status))):
            if status[slot] == ELIGIBLE or status[slot] == HELD:
                if oldest[slot] < least:
                    starts.append(np.int32(slot))
                else:
                    blocks[block] = min(blocks[block], oldest[slot])
    return np.array(starts, np.int32)


@kernel
def _expire(links: Links, starts: Array) -> tuple[Array, int]:
    """Also gives how many of them were held."""
    status, is_ordered, were_held = links[0], links[4], 0
    expired = []
    for first in starts:
        start = int(first)
        while start >= 0 and (status[start] == ELIGIBLE or status[start] == HELD):
            were_held += status[start] == HELD
            status[start] = EXPIRED
            expired.append(np.int32(start))
            start = _behind(links, start) if is_ordered else -1
    return np.array(expired, np.int32), were_held


@kernel
def _first_fresh(versions: Array, position: int, head: int, least: int) -> int:
    while position < head and versions[position % len(versions)] < least:
        position += 1
    return position
