"""The eligibility of rows that wait for their trajectory to end, and that reach across all of it.

When a chain closes, its slots are listed in `_order`, one after another. Any row of a trajectory is
then one lookup away from any other, however its stream was interleaved.
"""

from collections.abc import Callable

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.native import address, below, kernel, prefetch, uniform
from raybuffer.core.ring.chains import Chains, chain_size
from raybuffer.core.ring.eligibility import COVERED, ELIGIBLE, ELIGIBLE_ROWS

Array = np.ndarray

_ENDLESS = 2**31 - 1
_PLACE, _LATER = range(2)  # a row's columns: where it is listed, and how many rows follow it


class Trajectories(Chains):
    def __init__(
        self,
        slots: int,
        takes_rows: bool,
        reads_on: bool,
        is_sample: Callable[[Array, Array, Array], Array] | None = None,
    ) -> None:
        """Every row of a closed chain starts a sample. With `is_sample`, a chain is one sample,
        if that says so of its first slot, its last and its length.

        `reads_on` says that a sample needs every later row of its trajectory to be filled.
        """
        super().__init__(slots, _ENDLESS, tails=True, crosses=False, tiles=False)
        self.reach, self.overlaps = _ENDLESS if reads_on else 1, is_sample is None
        self._takes_rows, self._is_sample = takes_rows, is_sample
        # A listed row is evicted before twice the ring's rows have been listed after it.
        self._order = untouched_zeros((2 * slots,), np.int32)
        self._places = untouched_zeros((slots, 2), np.uint32)
        self._released = untouched_zeros((slots,), np.int32)
        self._listed = 0

    def count(self, span: int, size: int) -> int:
        return self.eligible

    def append(self, head: int, previous: Array, flags: Array, streams: int, taken: Array) -> Array:
        return self._closed(super().append(head, previous, flags, streams, taken))

    def cut(self, slots: Array) -> Array:
        return self._closed(super().cut(slots))

    def rest_of(self, starts: Array) -> Array:
        """The slots from each row to its trajectory's end, with -1 past that."""
        return _rest_of(self._order, self._places, starts)

    def draw_others(
        self, starts: Array, rng: Array, share: float, looks_back: bool, is_last: bool
    ) -> tuple[Array, Array]:
        """Chooses each row with the chance `share`, and for those a row of the same trajectory.

        That is the last, or else any from the row on. With `looks_back` it is any that is held,
        which in a queue is the same. `starts` and the other rows are [samples, 1].
        """
        tables = self._order, self._places, self.rows, self.chains
        return _draw_others(
            *tables, starts, rng, share, looks_back and not self._takes_rows, is_last
        )

    def _room(self, most: int) -> Array:
        return self._released

    def _closed(self, slots: Array) -> Array:
        """Takes the slots of chains that have just closed, and gives those that start samples."""
        if not len(slots):
            return slots
        _list(self._order, self._places, self.following, slots, self._listed)
        self._listed += len(slots)
        if self._is_sample is None:
            return slots
        stops = np.flatnonzero(self.following[slots] < 0) + 1
        lengths = np.diff(stops, prepend=0)
        firsts = slots[stops - lengths]
        kept = self._is_sample(firsts, slots[stops - 1], lengths)
        self.status[slots], self.status[firsts[kept]] = COVERED, ELIGIBLE
        self.counts[ELIGIBLE_ROWS] -= len(slots) - np.count_nonzero(kept)
        self.longest = max(self.longest, int(lengths.max(where=kept, initial=0)))
        if self._takes_rows:
            self.take(slots[np.repeat(~kept, lengths)], samples=0)
        return firsts[kept]


@kernel
def _list(order: Array, places: Array, following: Array, slots: Array, listed: int) -> None:
    later = 0
    for index in range(len(slots) - 1, -1, -1):
        slot, place = slots[index], (listed + index) % len(order)
        later = 0 if following[slot] < 0 else later + 1
        order[place], places[slot, _PLACE], places[slot, _LATER] = slot, place, later


@kernel
def _rest_of(order: Array, places: Array, starts: Array) -> Array:
    longest = 1
    for start in starts:
        longest = max(longest, int(places[start, _LATER]) + 1)
    slots = np.full((len(starts), longest), -1, np.int32)
    for sample, start in enumerate(starts):
        place = int(places[start, _PLACE])
        for step in range(np.int64(places[start, _LATER]) + 1):
            slots[sample, step] = order[place]
            place = 0 if place + 1 == len(order) else place + 1
    return slots


@kernel
def _draw_others(
    order: Array,
    places: Array,
    rows: Array,
    chains: Array,
    starts: Array,
    rng: Array,
    share: float,
    looks_back: bool,
    is_last: bool,
) -> tuple[Array, Array]:
    others, chosen = np.empty_like(starts), np.empty(len(starts), np.bool_)
    found = np.empty(len(starts), np.int64)
    for start in starts[:, 0]:  # in several passes, so that cache misses overlap
        prefetch(address(places) + start * places.strides[0])
    for sample, start in enumerate(starts[:, 0]):
        later = int(places[start, _LATER])
        count = chain_size(rows, chains, start) if looks_back else later + 1
        before_end = 0 if is_last else below(rng, count)
        found[sample] = (int(places[start, _PLACE]) + later - before_end) % len(order)
        prefetch(address(order) + found[sample] * order.itemsize)
        chosen[sample] = uniform(rng) < share
    for sample in range(len(starts)):
        others[sample, 0] = order[found[sample]] if chosen[sample] else starts[sample, 0]
    return others, chosen
