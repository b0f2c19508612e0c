"""Drawing evenly among the eligible samples."""

import numpy as np

from raybuffer.core.native import below, fill_below, kernel
from raybuffer.core.ring.chains import Chains, starts_sample
from raybuffer.core.ring.eligibility import ELIGIBLE, Eligibility
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import NO_BYTES
from raybuffer.core.spec import View
from raybuffer.core.views.selection import Selection

Array = np.ndarray
# What decides whether a row qualifies: its status, or the arguments of `starts_sample`.
Test = tuple[Array, Array, Array, int, bool]

_NO_CHAINS = np.empty((0, 2), np.int32), np.empty((0, 3), np.int32), 0, False


class UniformRing(Ring):
    def draw(self, n: int, view: View, rng: Array | None = None) -> Selection:
        state, spec, slots = self.state, self.spec, self.table.slots
        drawable, replace = self.drawable(view), not spec.sampler.is_distinct
        length = 0 if view is spec.view or view.span == spec.view.span else view.span
        among = self.rng if rng is None else rng, state.tail % slots, state.head - state.tail, slots
        starts = draw_uniform(*among, n, drawable, self.eligibility, length, replace)
        return self.select(starts, 1 / drawable, view)


def draw_uniform(
    state: Array,
    first: int,
    size: int,
    slots: int,
    n: int,
    drawable: int,
    eligibility: Eligibility | None,
    length: int,
    replace: bool,
) -> Array:
    """The slots of n samples among `size` rows from slot `first`, `drawable` of which qualify.

    `length` is 0 for the spec's own view.
    """
    out = np.empty(n, np.int32)
    if eligibility is None and replace:
        _draw_rows(state, first, size, slots, out)
        return out
    status = NO_BYTES if eligibility is None else eligibility.status
    test: Test = (status, *_NO_CHAINS)
    if length and isinstance(eligibility, Chains):
        test = status, eligibility.rows, eligibility.chains, length, eligibility.tails
    # Trying rows at random costs size / drawable tries a sample; listing them all costs size.
    if n > drawable or (not replace and 2 * n > drawable):
        _draw_from_list(state, first, size, slots, test, replace, out)
    else:
        _draw_by_trial(state, first, size, slots, test, replace, out)
    return out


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
