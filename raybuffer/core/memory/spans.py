"""Stretches of a ring's bytes, by which a copy of them is kept up to date.

*Spans* are int64[n, 3]: a region, an offset in it, and a size.
"""

import numpy as np

from raybuffer.core.native import address, kernel, memcpy, prefetch

Array = np.ndarray

# Records are a region of their own only on a device. On the host they are in the table.
REGIONS = "table", "arena", "records"
TABLE, ARENA, RECORDS = range(len(REGIONS))
_AHEAD = 16  # spans, so that the cache misses of small ones overlap


@kernel
def spans_of_slots(arrays: Array, slots: Array) -> Array:
    """`arrays` has each array's region, its offset, and its bytes a slot."""
    spans, count = np.empty((len(arrays) * len(slots), 3), np.int64), 0
    for region, start, width in arrays:
        for slot in slots:
            count = _add(spans, count, region, start + slot * width, width)
    return spans[:count]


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


@kernel
def spans_within(spans: Array, region: int, nbytes: int) -> tuple[Array, Array, int]:
    """The offsets and sizes of what lies in a region's first bytes, and the furthest end."""
    offsets, sizes = np.empty(len(spans), np.int64), np.empty(len(spans), np.int64)
    count = end = 0
    for span in range(len(spans)):
        start, stop = spans[span, 1], min(spans[span, 1] + spans[span, 2], nbytes)
        if spans[span, 0] == region and 0 <= start < stop:
            offsets[count], sizes[count] = start, stop - start
            count, end = count + 1, max(end, stop)
    return offsets[:count], sizes[:count], end


@kernel
def fit(offsets: Array, sizes: Array, nbytes: int, data_bytes: int) -> bool:
    """Whether the spans lie within so many bytes, and have as many as their data."""
    for span in range(len(sizes)):
        if not (0 <= sizes[span] <= data_bytes and 0 <= offsets[span] <= nbytes - sizes[span]):
            return False
        data_bytes -= sizes[span]
    return data_bytes == 0


@kernel
def gathered(memory: Array, offsets: Array, sizes: Array) -> Array:
    """A copy of those bytes, end to end."""
    data, at = np.empty(sizes.sum(), np.uint8), 0
    for span in range(len(sizes)):
        memcpy(address(data) + at, address(memory) + offsets[span], sizes[span])
        at += sizes[span]
    return data


@kernel
def scatter(data: Array, offsets: Array, sizes: Array, memory: Array) -> None:
    """Undoes `gathered`."""
    at = 0
    for span in range(len(sizes)):
        prefetch(address(memory) + offsets[min(span + _AHEAD, len(sizes) - 1)])
        memcpy(address(memory) + offsets[span], address(data) + at, sizes[span])
        at += sizes[span]
