"""Copying out a ring's rows a piece at a time, with their streams, flags and priorities."""

import bisect
from typing import NamedTuple

import numpy as np

from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import Chunk


class Scanned(NamedTuple):
    """The oldest rows in a range of ids, and the range that remains."""

    chunk: Chunk | None
    held: int  # the rows that the whole range held, these among them
    start: int
    stop: int


def scan(ring: Ring, start: int, stop: int | None, nbytes: int) -> Scanned:
    """About `nbytes` of the rows with ids from `start` up to `stop`, or up to the newest."""
    state = ring.state
    stop = state.next_id if stop is None else stop
    if not ring.size:
        return Scanned(None, 0, stop, stop)
    table, positions = ring.table, range(state.tail, state.head)
    first, last = (
        state.tail
        + bisect.bisect_left(positions, at, key=lambda p: table.ids.item(p % table.slots))
        for at in (start, max(start, stop))
    )
    most = -(-nbytes * ring.size // ring.nbytes)
    if ring.size < len(positions):  # a queue of windows has holes
        slots = table.slots_of(first, last)
        slots = slots[ring.locate(table.ids[slots]) >= 0]
        held, slots = len(slots), slots[:most]
    else:
        held, slots = last - first, table.slots_of(first, min(first + most, last))
    if not len(slots):
        return Scanned(None, held, start, stop)
    priorities: np.ndarray | None = None
    if ring.spec.sampler.uses_priorities:
        priorities = table.priorities[slots]
    chunk = table.export(slots, ring.flags_of(slots), priorities)
    return Scanned(chunk, held, table.ids.item(slots[-1]) + 1, stop)
