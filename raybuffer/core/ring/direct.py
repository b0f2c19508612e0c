"""A store into a ring that has nothing to link, weigh or admit: a copy, and little else.

The general way costs some 30 microseconds a call, which is more than copying a small batch does.
"""

from typing import Any

import numpy as np

from raybuffer.core.native import kernel
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.checking import plain_values
from raybuffer.core.rows.chunk import CUT, ENDED, FIRST, NO_BYTES
from raybuffer.core.rows.encoding import end_flags
from raybuffer.core.spec import device_of


def allows_direct(ring: Ring) -> bool:
    spec, layout = ring.spec, ring.layout
    if layout is None or layout.outside or device_of(spec.storage):
        return False
    is_plain = not (ring.eligibility or spec.sampler.takes_rows or spec.sampler.uses_priorities)
    return is_plain and spec.max_bytes is None and spec.limit.samples_per_insert is None


def store_directly(ring: Ring, rows: Any) -> int:
    """Stores one finished piece and gives its length, or 0 to leave it to the general way."""
    table, state = ring.table, ring.state
    layout = table.storage.layout
    values = plain_values(layout, rows)
    if values is None or not 0 < (count := len(values[0])) <= table.slots:
        return 0
    ends = NO_BYTES
    if layout.roles:
        ends = end_flags(layout, dict(zip(layout.columns, values, strict=True)), count)
    tail = max(state.tail, state.head + count - table.slots)
    table.raise_floor(tail)
    first = table.write_records(values, count)
    _label_piece(table.ids, table.streams, table.flags, first, state.next_id, count, ends)
    state.tail = tail
    state.head += count
    state.next_id += count
    state.made += count
    state.written += count
    state.stored += count
    return count


@kernel
def _label_piece(
    ids: np.ndarray,
    streams: np.ndarray,
    flags: np.ndarray,
    slot: int,
    first_id: int,
    count: int,
    ends: np.ndarray,
) -> None:
    begins = FIRST
    for row in range(count):
        ids[slot], streams[slot] = first_id + row, 0
        flags[slot] = (ends[row] if len(ends) else 0) | (CUT if row == count - 1 else 0) | begins
        begins = FIRST if flags[slot] & ENDED else 0
        slot = 0 if slot + 1 == len(ids) else slot + 1
