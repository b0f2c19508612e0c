"""Drawing evenly among the rows that start a sample."""

import numpy as np

from raybuffer.core.native import below, kernel
from raybuffer.core.ring.chains import READY, Links, starts_sample

Array = np.ndarray

# Stands for the links of a view that has none, where every row is a sample.
_NO_LINKS = np.empty((0, 2), np.int32), np.empty(0, np.uint8), np.empty((0, 3), np.int32), 0, False


def draw_uniform(
    state: Array,
    first: int,
    size: int,
    slots: int,
    n: int,
    drawable: int,
    links: Links | None,
    length: int,
    replace: bool,
) -> Array:
    """The slots of n samples among `size` rows from slot `first`, `drawable` of which qualify.

    `length` is 0 for the spec's own view.
    """
    out = np.empty(n, np.int32)
    if links is None and replace:
        _draw_rows(state, first, size, slots, out)
        return out
    test: tuple[Array, Array, Array, int, bool] = (
        _NO_LINKS
        if links is None
        else (links.rows, links.status, links.chains, length, links.tails)
    )
    # Trying rows at random costs size / drawable tries a sample; listing them all costs size.
    if n > drawable or (not replace and 2 * n > drawable):
        _draw_from_list(state, first, size, slots, *test, replace, out)
    else:
        _draw_by_trial(state, first, size, slots, *test, replace, out)
    return out


@kernel
def _draw_rows(state: Array, first: int, size: int, slots: int, out: Array) -> None:
    for index in range(len(out)):
        slot = first + below(state, size)
        out[index] = slot - slots if slot >= slots else slot


@kernel
def _is_sample(
    rows: Array, status: Array, chains: Array, length: int, tails: bool, slot: int
) -> bool:
    if length:
        return starts_sample(rows, chains, slot, length, tails)
    return len(status) == 0 or status[slot] == READY


@kernel
def _draw_by_trial(
    state: Array,
    first: int,
    size: int,
    slots: int,
    rows: Array,
    status: Array,
    chains: Array,
    length: int,
    tails: bool,
    replace: bool,
    out: Array,
) -> None:
    seen = np.full(0 if replace else 4 * len(out), -1, np.int32)  # an open-addressed set
    found = 0
    while found < len(out):
        slot = (first + below(state, size)) % slots
        if not _is_sample(rows, status, chains, length, tails, slot):
            continue
        if not replace:
            probe = slot * 2654435761 % len(seen)
            while seen[probe] >= 0 and seen[probe] != slot:
                probe = (probe + 1) % len(seen)
            if seen[probe] == slot:
                continue
            seen[probe] = slot
        out[found] = slot
        found += 1


@kernel
def _draw_from_list(
    state: Array,
    first: int,
    size: int,
    slots: int,
    rows: Array,
    status: Array,
    chains: Array,
    length: int,
    tails: bool,
    replace: bool,
    out: Array,
) -> None:
    listed, count = np.empty(size, np.int32), 0
    for offset in range(size):
        listed[count] = (first + offset) % slots
        count += _is_sample(rows, status, chains, length, tails, listed[count])
    for index in range(len(out)):
        pick = below(state, count)
        out[index] = listed[pick]
        if not replace:
            count -= 1
            listed[pick] = listed[count]
