"""Priorities: a tree of sums to draw from, and a tree of maxima for the default priority.

Both have eight children a node, which is one cache line. A parent is always recomputed from its
children, so rounding errors cannot build up.
"""

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.native import address, kernel, prefetch, uniform
from raybuffer.core.ring.chains import READY
from raybuffer.core.spec import Prioritized

Array = np.ndarray

BYTES_PER_ROW = 11
_HEAVIEST = 1e290  # so that a sum of weights cannot overflow


class Priorities:
    def __init__(self, sampler: Prioritized, raw: Array, status: Array) -> None:
        """`raw` holds each slot's priority as given. With no `status`, every row is drawable."""
        self._sampler, self._raw, self._status = sampler, raw, status
        sizes = [len(raw)]
        while len(sizes) < 2 or sizes[-1] > 8:
            sizes.append(-(-sizes[-1] // 64) * 8)
        self._levels = np.cumsum([0, *sizes])  # where each starts; the root is the very last node
        nodes = sum(sizes) + 1
        self._sums = untouched_zeros((nodes,), np.float64)
        self._maxima = untouched_zeros((nodes - len(raw),), np.float64)

    @property
    def mass(self) -> float:
        return float(self._sums[-1])

    @property
    def largest(self) -> float:
        return float(self._maxima[-1])

    def set(self, slots: Array, priorities: Array) -> None:
        """Among repeated slots, the largest priority wins."""
        _assign(self._raw, slots, priorities)
        self.refresh(slots)

    def refresh(self, slots: Array) -> None:
        """Takes note of slots whose priority or status changed."""
        alpha, eps = self._sampler.alpha, self._sampler.eps
        _weigh(self._sums, self._raw, self._status, slots, alpha, eps)
        _propagate(self._sums, self._maxima, self._raw, self._levels, slots)

    def forget(self, slots: Array) -> None:
        self._raw[slots] = self._sums[slots] = 0
        _propagate(self._sums, self._maxima, self._raw, self._levels, slots)

    def draw(self, state: Array, n: int) -> tuple[Array, Array]:
        """The slots of n independent draws, and their probabilities. The mass must be positive."""
        slots, probabilities = np.zeros(n, np.int32), np.empty(n)
        _descend(self._sums, self._levels, state, slots, probabilities)
        return slots, probabilities


@kernel
def importance_weights(probabilities: Array, beta: float) -> Array:
    weights, least = np.empty(len(probabilities), np.float32), probabilities.min()
    for index in range(len(weights)):
        ratio = least / probabilities[index]
        # Single precision is twice as quick, and as good unless the ratio is too small for it.
        weights[index] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta
    return weights


@kernel
def _assign(raw: Array, slots: Array, priorities: Array) -> None:
    for slot in slots:
        raw[slot] = 0
    for index in range(len(slots)):
        raw[slots[index]] = max(raw[slots[index]], priorities[index])


@kernel
def _weigh(sums: Array, raw: Array, status: Array, slots: Array, alpha: float, eps: float) -> None:
    base = address(sums)
    for slot in slots:
        prefetch(base + 8 * slot)
    for slot in slots:
        is_drawable = len(status) == 0 or status[slot] == READY
        sums[slot] = min((raw[slot] + eps) ** alpha, _HEAVIEST) if is_drawable else 0.0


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
