"""Drawing evenly among the eligible samples."""

import numpy as np

from raybuffer.core.native import below, fill_below, kernel
from raybuffer.core.ring.census import Census
from raybuffer.core.ring.chains import Chains, starts_sample
from raybuffer.core.ring.eligibility import ELIGIBLE
from raybuffer.core.ring.limit import part_of_newest
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import NO_BYTES
from raybuffer.core.spec import View
from raybuffer.core.views.selection import Selection

Array = np.ndarray
# What decides whether a row qualifies: its status, or the arguments of `starts_sample`.
Test = tuple[Array, Array, Array, int, bool]

_NO_CHAINS = np.empty((0, 2), np.int32), np.empty((0, 3), np.int32), 0, False


class UniformRing(Ring):
    def draw(self, n: int, view: View, rng: Array, newest: int | None = None) -> Selection:
        state, slots, replace = self.state, self.table.slots, not self.spec.sampler.is_distinct
        if newest is None is self.gate:
            first, drawable = state.tail, self.drawable(view)
        else:
            first, drawable = self._among(view, newest)
        among, starts = (rng, first % slots, state.head - first, slots), np.empty(n, np.int32)
        if self.eligibility is None and replace:
            _draw_rows(*among, starts)
        # Trying rows at random costs size / drawable tries a sample; listing them all costs size.
        elif n > drawable or (not replace and 2 * n > drawable):
            _draw_from_list(*among, self._test(view), replace, starts)
        else:
            _draw_by_trial(*among, self._test(view), replace, starts)
        return self.select(starts, 1 / drawable, view, rng)

    def _of_newest(self, census: Census, view: View, newest: int) -> Census:
        count = part_of_newest(newest, self.shard, self.shards)
        return census._replace(beyond=max(census.asked - count, 0))

    def _among(self, view: View, newest: int | None) -> tuple[int, int]:
        """The position from which on a call's samples lie, and how many there are."""
        state, drawable = self.state, self.drawable(view)
        count = drawable if newest is None else part_of_newest(newest, self.shard, self.shards)
        if count >= drawable:
            return self.gate.first(state.tail, state.head) if self.gate else state.tail, drawable
        if self.eligibility is None:
            return state.head - count, count
        return _back_to(self._test(view), state.head, self.table.slots, count), count

    def _test(self, view: View) -> Test:
        eligibility = self.eligibility
        if view is not self.spec.view and view.span != self.spec.view.span:
            if gated := self._gated_starts(view):
                return gated[0], *_NO_CHAINS
            assert isinstance(eligibility, Chains)
            chains = eligibility.rows, eligibility.chains
            return eligibility.status, *chains, view.span, eligibility.tails
        return NO_BYTES if eligibility is None else eligibility.status, *_NO_CHAINS


@kernel
def _draw_rows(state: Array, first: int, size: int, slots: int, out: Array) -> None:
    fill_below(state, size, out)
    for index in range(len(out)):
        slot = first + out[index]
        out[index] = slot - slots if slot >= slots else slot


@kernel
def _qualifies(test: Test, slot: int) -> bool:
    status, rows, chains, length, tails = test
    if length:
        return starts_sample(rows, chains, slot, length, tails)
    return len(status) == 0 or status[slot] == ELIGIBLE


@kernel
def _back_to(test: Test, head: int, slots: int, count: int) -> int:
    """The position of the sample that is `count` from the newest. There must be one."""
    status, position = test[0], head
    while count:
        stop = (position - 1) % slots + 1
        step = min(stop, count, 4096)  # so few rows cannot hold too many samples
        if test[3]:
            for slot in range(stop - step, stop):
                count -= _qualifies(test, slot)
        else:
            for each in status[stop - step : stop]:
                count -= each == ELIGIBLE
        position -= step
    return position


@kernel
def _draw_by_trial(
    state: Array, first: int, size: int, slots: int, test: Test, replace: bool, out: Array
) -> None:
    seen = np.full(0 if replace else 4 * len(out), -1, np.int32)  # an open-addressed set
    status, found = test[0], 0
    is_by_status = len(status) > 0 and not test[3]
    while found < len(out):
        tries = out[found:]  # all at once, so that their cache misses overlap
        _draw_rows(state, first, size, slots, tries)
        for slot in tries:
            counts = status[slot] == ELIGIBLE if is_by_status else _qualifies(test, slot)
            out[found] = slot
            found += counts and (replace or _is_new(seen, slot))


@kernel
def _is_new(seen: Array, slot: int) -> bool:
    """Also adds it."""
    probe = slot * 2654435761 % len(seen)
    while seen[probe] >= 0 and seen[probe] != slot:
        probe = (probe + 1) % len(seen)
    was_seen, seen[probe] = seen[probe] == slot, slot
    return not was_seen


@kernel
def _draw_from_list(
    state: Array, first: int, size: int, slots: int, test: Test, replace: bool, out: Array
) -> None:
    listed, count = np.empty(size, np.int32), 0
    for offset in range(size):
        listed[count] = (first + offset) % slots
        count += _qualifies(test, listed[count])
    for index in range(len(out)):
        pick = below(state, count)
        out[index] = listed[pick]
        if not replace:
            count -= 1
            listed[pick] = listed[count]
