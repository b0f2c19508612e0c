"""Priorities: a tree of sums to draw from, and a tree of maxima for the default priority.

Both have eight children a node, which is one cache line. A parent is always recomputed from its
children, so rounding errors cannot build up.
"""

from typing import Any

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.native import address, kernel, prefetch, uniform
from raybuffer.core.ring.census import Census
from raybuffer.core.ring.eligibility import ELIGIBLE
from raybuffer.core.ring.ring import AT_ONCE
from raybuffer.core.rows.chunk import NO_BYTES, Chunk
from raybuffer.core.samplers.uniform import UniformRing
from raybuffer.core.spec import View
from raybuffer.core.views.selection import Selection

Array = np.ndarray

_HEAVIEST = 1e290  # so that a sum of weights cannot overflow


class PrioritizedRing(UniformRing):
    """A row that starts no eligible sample weighs nothing. If none has weight, draws are even."""

    @property
    def mass(self) -> float:
        return 0.0 if self.layout is None else self._sums.item(-1)

    def draw(self, n: int, view: View, rng: Array, newest: int | None = None) -> Selection:
        nodes = None if newest is None else self._newest_nodes(view, newest)
        if not (self.mass if nodes is None else self._sums[nodes].any()):
            return super().draw(n, view, rng, newest)
        slots, probabilities = np.zeros(n, np.int32), np.empty(n)
        if nodes is None:
            _descend(self._sums, self._levels, rng, slots, probabilities)
        else:
            _descend_from(self._sums, self._levels, nodes, rng, slots, probabilities)
        return self.select(slots, probabilities, view, rng)

    def _of_newest(self, census: Census, view: View, newest: int) -> Census:
        if not (census := super()._of_newest(census, view, newest)).beyond:
            return census
        return census._replace(mass=float(self._sums[self._newest_nodes(view, newest)].sum()))

    def _newest_nodes(self, view: View, newest: int) -> Array:
        """Those whose sums together are the newest samples', so that no older weight blurs them."""
        first, slots = self._among(view, newest)[0], self.table.slots
        start, stop = first % slots, first % slots + self.state.head - first
        spans = (start, min(stop, slots)), (0, max(stop - slots, 0))
        return np.concatenate([_covering(self._levels, *span) for span in spans])

    def update_priorities(self, ids: Array, priorities: Array, starts: Array = AT_ONCE) -> None:
        if self.layout is None:
            return super().update_priorities(ids, priorities)
        slots = self.table.locate(ids)
        if np.count_nonzero(is_stale := slots < 0):
            starts = starts - np.searchsorted(np.flatnonzero(is_stale), starts)
            slots, priorities = slots[~is_stale], priorities[~is_stale]
            self.state.stale_updates += len(ids) - len(slots)
        self.table.storage.touch(slots, "priorities")
        _assign(self._raw, slots, priorities, starts)
        self._refresh(slots)

    def _append(self, chunk: Chunk, evict_all: bool) -> None:
        given = np.full(len(chunk), self._maxima[-1] if self.size else 1.0)
        if chunk.priorities is not None:
            np.copyto(given, chunk.priorities, where=~np.isnan(chunk.priorities))
        super()._append(chunk, evict_all)
        slots = self.table.slots_of(self.state.head - len(chunk), self.state.head)
        _assign(self._raw, slots, given, AT_ONCE)
        self._refresh(slots)

    def _admit(self, slots: Array) -> None:
        super()._admit(slots)
        self._refresh(slots)

    def _withdraw(self, slots: Array) -> None:
        self._refresh(slots)

    def _evict(self, tail: int) -> None:
        if tail > self.state.tail:
            slots = self.table.slots_of(self.state.tail, tail)
            self.table.storage.touch(slots, "priorities")
            self._raw[slots] = self._sums[slots] = 0
            _propagate(self._sums, self._maxima, self._raw, self._levels, slots)
            super()._evict(tail)

    def _refresh(self, slots: Array) -> None:
        """Takes note of slots whose priority or status changed."""
        sampler: Any = self.spec.sampler
        status = self.eligibility.status if self.eligibility else NO_BYTES
        _weigh(self._sums, self._raw, status, slots, sampler.alpha, sampler.eps)
        _propagate(self._sums, self._maxima, self._raw, self._levels, slots)

    def _start_empty(self) -> None:
        super()._start_empty()
        self._raw = self.table.priorities  # each slot's, as given
        sizes = [len(self._raw)]
        while len(sizes) < 2 or sizes[-1] > 8:
            sizes.append(-(-sizes[-1] // 64) * 8)
        self._levels = np.cumsum([0, *sizes])  # where each starts; the root is the very last node
        nodes = sum(sizes) + 1
        self._sums = untouched_zeros((nodes,), np.float64)
        self._maxima = untouched_zeros((nodes - len(self._raw),), np.float64)

    def _rebuild(self) -> None:
        super()._rebuild()
        # Slots that were never written are left alone, so that they take no memory.
        written = np.flatnonzero(self._raw)
        unfinished = written[self.table.positions_of(written) >= self.state.head]
        self.table.storage.touch(unfinished, "priorities")
        self._raw[unfinished] = 0
        self._refresh(self.table.live_slots())


@kernel
def importance_weights(probabilities: Array, beta: float) -> Array:
    weights, least = np.empty(len(probabilities), np.float32), probabilities.min()
    for index in range(len(weights)):
        ratio = least / probabilities[index]
        # Single precision is twice as quick, and as good unless the ratio is too small for it.
        weights[index] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta
    return weights


@kernel
def _assign(raw: Array, slots: Array, priorities: Array, starts: Array) -> None:
    """Among a slot's repeats within one update, the largest priority wins."""
    for update in range(len(starts)):
        stop = starts[update + 1] if update + 1 < len(starts) else len(slots)
        for index in range(starts[update], stop):
            raw[slots[index]] = 0
        for index in range(starts[update], stop):
            raw[slots[index]] = max(raw[slots[index]], priorities[index])


@kernel
def _weigh(sums: Array, raw: Array, status: Array, slots: Array, alpha: float, eps: float) -> None:
    base = address(sums)
    for slot in slots:
        prefetch(base + 8 * slot)
    for slot in slots:
        is_eligible = len(status) == 0 or status[slot] == ELIGIBLE
        sums[slot] = min((raw[slot] + eps) ** alpha, _HEAVIEST) if is_eligible else 0.0


@kernel
def _propagate(sums: Array, maxima: Array, raw: Array, levels: Array, slots: Array) -> None:
    nodes, count = slots.copy(), len(slots)
    for level in range(len(levels) - 1):
        below, offset = (raw, 0) if level == 0 else (maxima, levels[level] - len(raw))
        if count > (levels[level + 1] - levels[level]) // 8:  # fewer parents than changes
            count = (levels[level + 1] - levels[level]) // 8
            nodes = np.arange(0, 8 * count, 8).astype(np.int32)
        kept = 0
        for index in range(count):
            parent = nodes[index] // 8
            if kept and nodes[kept - 1] == parent:
                continue
            total = largest = 0.0
            for child in range(8 * parent, 8 * parent + 8):
                total += sums[np.uint64(levels[level] + child)]
                largest = max(largest, below[np.uint64(offset + child)])
            sums[levels[level + 1] + parent] = total
            maxima[levels[level + 1] - len(raw) + parent] = largest
            nodes[kept] = parent
            kept += 1
        count = kept


@kernel
def _covering(levels: Array, start: int, stop: int) -> Array:
    """The fewest nodes whose leaves are the slots from `start` up to `stop`."""
    nodes = []
    for level in levels:
        while start < stop and start % 8:
            nodes.append(level + start)
            start += 1
        while start < stop and stop % 8:
            stop -= 1
            nodes.append(level + stop)
        start, stop = start // 8, stop // 8
    return np.array(nodes, np.int64)


@kernel
def _descend_from(
    sums: Array, levels: Array, nodes: Array, state: Array, slots: Array, chances: Array
) -> None:
    nodes = nodes[sums[nodes] > 0]
    ends, depths = np.cumsum(sums[nodes]), np.searchsorted(levels, nodes, "right") - 1
    for index in range(len(slots)):
        which = min(np.searchsorted(ends, uniform(state) * ends[-1], "right"), len(nodes) - 1)
        node, target = nodes[which], uniform(state) * sums[nodes[which]]
        for level in range(depths[which] - 1, -1, -1):
            first = levels[level] + 8 * (node - levels[level + 1])
            for child in range(first, first + 8):
                if sums[child] > 0:  # so that rounding ends at the last with weight
                    node = child
                    if target < sums[child]:
                        break
                    target -= sums[child]
        slots[index], chances[index] = node, sums[node] / ends[-1]


@kernel
def _descend(sums: Array, levels: Array, state: Array, slots: Array, targets: Array) -> None:
    mass, base = sums[-1], address(sums)
    for index in range(len(slots)):
        targets[index] = uniform(state) * mass
    running = np.zeros(8)
    # Level by level rather than draw by draw, so that the draws' cache misses overlap.
    for level in range(len(levels) - 2, -1, -1):
        start, below = levels[level], levels[max(level - 1, 0)]
        for index in range(len(slots)):
            first, target, total, child = start + 8 * slots[index], targets[index], 0.0, 0
            for sibling in range(7):  # counted, since a branch here would be a coin toss
                total += sums[np.uint64(first + sibling)]
                running[sibling + 1] = total
                child += total <= target
            while sums[np.uint64(first + child)] == 0:  # rounding ran past the last with weight
                child -= 1
            node = first - start + child
            slots[index], targets[index] = node, target - running[np.uint64(child)]
            prefetch(base + 8 * (below + 8 * node) if level else base)
    for index in range(len(slots)):
        targets[index] = sums[slots[index]] / mass
