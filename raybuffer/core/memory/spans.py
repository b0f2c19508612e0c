"""Stretches of a ring's bytes, by which a copy of them is kept up to date.

*Spans* are int64[n, 3]: a region, an offset in it, and a size.
"""

import numpy as np

from raybuffer.core.native import kernel
from raybuffer.core.rows.copying import copy_blobs

Array = np.ndarray

# Records are a region of their own only on a device. On the host they are in the table.
REGIONS = "table", "arena", "records"
TABLE, ARENA, RECORDS = range(len(REGIONS))


@kernel
def spans_of_slots(arrays: Array, slots: Array) -> Array:
    """`arrays` has each array's region, its offset, and its bytes a slot."""
    spans, count = np.empty((len(arrays) * len(slots), 3), np.int64), 0
    for region, start, width in arrays:
        for slot in slots:
            count = _add(spans, count, region, start + slot * width, width)
    return spans[:count].copy()


@kernel
def spans_of_blobs(offsets: Array, sizes: Array) -> Array:
    spans, count = np.empty((len(offsets), 3), np.int64), 0
    for blob in range(len(offsets)):
        count = _add(spans, count, ARENA, offsets[blob], sizes[blob])
    return spans[:count]


@kernel
def _add(spans: Array, count: int, region: int, offset: int, size: int) -> int:
    """Lengthens the last span where it can. Gives how many there are then."""
    last = count - 1
    if count and spans[last, 0] == region and spans[last, 1] + spans[last, 2] == offset:
        spans[last, 2] += size
        return count
    spans[count, 0], spans[count, 1], spans[count, 2] = region, offset, size
    return count + (size > 0)


def gathered(memory: Array, offsets: Array, sizes: Array) -> Array:
    """A copy of those bytes, end to end."""
    ends = sizes.cumsum()
    data = np.empty(ends[-1] if len(ends) else 0, np.uint8)
    copy_blobs(memory, offsets, sizes, data, ends - sizes)
    return data


def scatter(data: Array, offsets: Array, sizes: Array, memory: Array) -> None:
    """Undoes `gathered`. The spans must lie within the memory."""
    copy_blobs(data, sizes.cumsum() - sizes, sizes, memory, offsets)
