"""The eligibility of consecutive steps: which row follows which.

A chain is a run of one stream's rows that a sample may span. Each row links to its successor, and
a sample is named by its first row. It becomes eligible when its last row arrives, so evicting the
oldest row never breaks a sample that remains.

    stream A   a0 ------ a1 -- a2 ------ a3|     Window(3): a0 and a1 are eligible
    stream B       b0 ------------- b1           b0 and b1 still wait
"""

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.native import kernel
from raybuffer.core.ring.eligibility import (
    COVERED,
    ELIGIBLE,
    ELIGIBLE_ROWS,
    GONE,
    GONE_ROWS,
    MAX_SPAN,
    WAITING,
    Eligibility,
)
from raybuffer.core.rows.chunk import ending_flags

Array = np.ndarray

# A row's columns, and a chain's: its live rows, how many of them wait, and the oldest of those.
_NEXT, _CHAIN = range(2)
_LIVE, _WAITING, _PENDING = range(3)
_CLOSED = -1
# Its own words of `counts`: the view's settings, then running counts.
_LENGTH, _TAILS, _TILES, _ENDS, _CHAINS, _FREE, _RELEASED = range(2, 9)


class Chains(Eligibility):
    def __init__(self, slots: int, span: int, tails: bool, crosses: bool, tiles: bool) -> None:
        """With `tiles`, samples lie end to end; without, each row may start one."""
        super().__init__(slots, span, tails, tiles, ending_flags(crosses), 0, -1, 0)
        self.rows = untouched_zeros((slots, 2), np.int32)
        self.chains = untouched_zeros((slots + 1, 3), np.int32)
        # longer[k] counts the chains that hold back their last rows and have more than k of them.
        # From it follows the number of samples of any other length.
        self._longer = np.zeros(min(slots, MAX_SPAN), np.int64)
        self._length, self.tails = span, tails
        self.following, self.reach, self.overlaps = (
            self.rows[:, _NEXT],
            span,
            span > 1 and not tiles,
        )
        self._arrays = self.rows, self.status, self.chains, self._longer, self.counts

    def count(self, span: int, size: int) -> int:
        return self.eligible if span == self._length else size - int(self._longer[: span - 1].sum())

    def starts_among(self, is_sound: Array, span: int, tail: int, head: int) -> Array:
        return _starts_among(self.rows, self.chains, is_sound, span, self.tails, tail, head)

    def append(self, head: int, previous: Array, flags: Array, streams: int, taken: Array) -> Array:
        released, self.counts[_RELEASED] = self._room(len(flags) + streams * self._length), 0
        _append(*self._arrays, released, head, previous, flags, taken)
        return released[: self.counts[_RELEASED]]

    def cut(self, slots: Array) -> Array:
        released, self.counts[_RELEASED] = self._room(len(slots) * self._length), 0
        _cut(*self._arrays, released, slots)
        return released[: self.counts[_RELEASED]]

    def evict(self, start: int, stop: int) -> None:
        _evict(*self._arrays, start, stop)

    def rows_of(self, starts: Array, span: int) -> Array:
        return walk(self.rows, starts, span)

    def _room(self, most: int) -> Array:
        return np.empty(min(most, len(self.status)), np.int32)


@kernel
def _release(rows: Array, status: Array, chain: Array, counts: Array, released: Array) -> None:
    """Makes the chain's oldest waiting row the start of a sample."""
    released[counts[_RELEASED]] = chain[_PENDING]
    counts[_RELEASED] += 1
    counts[ELIGIBLE_ROWS] += 1
    for step in range(chain[_WAITING] if counts[_TILES] else 1):
        status[chain[_PENDING]] = COVERED if step else ELIGIBLE
        chain[_PENDING] = rows[chain[_PENDING], _NEXT]
        chain[_WAITING] -= 1


@kernel
def _close(
    rows: Array, status: Array, chain: Array, longer: Array, counts: Array, released: Array
) -> None:
    if chain[_WAITING] == _CLOSED:
        return
    if counts[_TAILS]:
        longer[: chain[_LIVE]] -= 1
        while chain[_WAITING] > 0:
            _release(rows, status, chain, counts, released)
    elif counts[_TILES]:
        for _ in range(chain[_WAITING]):
            status[chain[_PENDING]] = GONE
            chain[_PENDING] = rows[chain[_PENDING], _NEXT]
            counts[GONE_ROWS] += 1
    chain[_WAITING] = _CLOSED


@kernel
def _append(
    rows: Array,
    status: Array,
    chains: Array,
    longer: Array,
    counts: Array,
    released: Array,
    head: int,
    previous: Array,
    flags: Array,
    taken: Array,
) -> None:
    for row in range(len(flags)):
        slot = (head + row) % len(rows)
        rows[slot, _NEXT] = rows[slot, _CHAIN] = -1
        before = previous[row] % len(rows)
        index = rows[before, _CHAIN] if previous[row] >= 0 else -1
        follows = index >= 0 and chains[index, _WAITING] != _CLOSED
        if follows:  # even a row that was taken, so that a copy knows of the gap
            rows[before, _NEXT] = slot
        if len(taken) and taken[row]:
            status[slot] = GONE
            counts[GONE_ROWS] += 1
            continue
        if not follows:
            index = counts[_FREE]
            if index >= 0:
                counts[_FREE] = chains[index, _PENDING]
            else:
                index = counts[_CHAINS]
                counts[_CHAINS] += 1
            chains[index] = 0
        chain = chains[index]
        rows[slot, _CHAIN], status[slot] = index, WAITING
        if chain[_LIVE] < len(longer):
            longer[chain[_LIVE]] += 1
        if chain[_WAITING] == 0:
            chain[_PENDING] = slot
        chain[_LIVE] += 1
        chain[_WAITING] += 1
        if chain[_WAITING] == counts[_LENGTH]:
            _release(rows, status, chain, counts, released)
        if flags[row] & counts[_ENDS]:
            _close(rows, status, chain, longer, counts, released)


@kernel
def _cut(
    rows: Array,
    status: Array,
    chains: Array,
    longer: Array,
    counts: Array,
    released: Array,
    slots: Array,
) -> None:
    for slot in slots:
        if rows[slot, _CHAIN] >= 0:
            _close(rows, status, chains[rows[slot, _CHAIN]], longer, counts, released)


@kernel
def _evict(
    rows: Array, status: Array, chains: Array, longer: Array, counts: Array, start: int, stop: int
) -> None:
    for position in range(start, stop):
        slot = position % len(rows)
        was, status[slot] = status[slot], WAITING
        counts[ELIGIBLE_ROWS] -= was == ELIGIBLE
        counts[GONE_ROWS] -= was == GONE
        index = rows[slot, _CHAIN]
        if index < 0:
            continue
        chain = chains[index]
        is_open = chain[_WAITING] != _CLOSED
        if is_open and was == WAITING:
            chain[_WAITING] -= 1
            chain[_PENDING] = rows[slot, _NEXT]
        chain[_LIVE] -= 1
        if (is_open or not counts[_TAILS]) and chain[_LIVE] < len(longer):
            longer[chain[_LIVE]] -= 1
        if chain[_LIVE] == 0:
            chain[_PENDING], counts[_FREE] = counts[_FREE], index


@kernel
def walk(rows: Array, starts: Array, span: int) -> Array:
    slots = np.empty((len(starts), span), np.int32)
    slots[:, 0] = starts
    for step in range(1, slots.shape[1]):  # by step, so that the samples' cache misses overlap
        for sample in range(len(starts)):
            before = slots[sample, step - 1]
            slots[sample, step] = rows[before, _NEXT] if before >= 0 else -1
    return slots


@kernel
def _starts_among(
    rows: Array, chains: Array, is_sound: Array, span: int, tails: bool, tail: int, head: int
) -> Array:
    status, run = np.zeros(len(rows), np.uint8), np.zeros(len(rows), np.int32)
    for position in range(head - 1, tail - 1, -1):
        slot = position % len(rows)
        if not is_sound[slot]:
            continue
        if rows[slot, _NEXT] >= 0:
            run[slot] = min(run[rows[slot, _NEXT]] + 1, span)
        else:
            run[slot] = span if tails and chains[rows[slot, _CHAIN], _WAITING] == _CLOSED else 1
        status[slot] = ELIGIBLE if run[slot] == span else WAITING
    return status


@kernel
def chain_size(rows: Array, chains: Array, slot: int) -> int:
    """How many rows of this row's chain are still held."""
    return chains[rows[slot, _CHAIN], _LIVE]


@kernel
def ends_of(slots: Array) -> tuple[Array, Array]:
    """For samples as `rows_of` gives them, how many rows each has, and the last of those."""
    counts, lasts = np.empty(len(slots), np.int64), np.empty(len(slots), np.int32)
    for sample in range(len(slots)):
        count = slots.shape[1]
        while slots[sample, count - 1] < 0:
            count -= 1
        counts[sample], lasts[sample] = count, slots[sample, count - 1]
    return counts, lasts


@kernel
def starts_sample(rows: Array, chains: Array, slot: int, length: int, tails: bool) -> bool:
    """Whether a row starts an eligible sample of a length other than the spec's."""
    if tails and chains[rows[slot, _CHAIN], _WAITING] == _CLOSED:
        return True
    for _ in range(length - 1):
        slot = rows[slot, _NEXT]
        if slot < 0:
            return False
    return True
