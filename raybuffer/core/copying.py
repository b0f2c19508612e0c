"""Kernels that move rows' bytes.

In each, `rows` is [samples, steps], a negative row is padding, and sample i goes to `places[i]` of
the output, or to i if `places` is empty. They may read memory that a shard is overwriting, so
they trust no reference that they find there.
"""

import numpy as np

from raybuffer.core.native import address, kernel, memcpy, prefetch

IN_ORDER = np.empty(0, np.int32)
_AHEAD = 16  # rows: far enough to hide a miss in main memory


@kernel
def gather_inline(
    records: np.ndarray, rows: np.ndarray, places: np.ndarray, fields: np.ndarray, out: np.ndarray
) -> None:
    """Splits records into columns. A field is (start in the record, size, start in `out`)."""
    samples, steps = rows.shape
    flat, width = rows.ravel(), records.shape[1]
    table, target = address(records), address(out)
    fetched = 0
    for sample in range(samples):
        place = places[sample] if len(places) else sample
        for step in range(steps):
            index = sample * steps + step
            while fetched < min(index + _AHEAD, len(flat)):
                coming = table + max(flat[fetched], 0) * width
                for line in range(0, min(width, 256), 64):
                    prefetch(coming + line)
                prefetch(coming + width - 1)
                fetched += 1
            for field in range(len(fields)):
                size = fields[field, 1]
                at = fields[field, 2] + (place * steps + step) * size
                source = table + flat[index] * width + fields[field, 0]
                if flat[index] < 0:
                    for byte in range(size):
                        out[at + byte] = 0
                elif size == 4:  # a constant size compiles to one move
                    memcpy(target + at, source, 4)
                elif size == 1:
                    memcpy(target + at, source, 1)
                else:
                    memcpy(target + at, source, size)


@kernel
def gather_parts(
    refs: np.ndarray,
    blobs: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    fields: np.ndarray,
    out: np.ndarray,
) -> None:
    """Joins parts into columns. A field is (first reference, parts, part size, start in `out`)."""
    samples, steps = rows.shape
    source, target = address(blobs), address(out)
    for sample in range(samples):
        place = places[sample] if len(places) else sample
        for step in range(steps):
            row = rows[sample, step]
            for field in range(len(fields)):
                parts, size = fields[field, 1], fields[field, 2]
                for part in range(parts):
                    at = fields[field, 3] + ((place * steps + step) * parts + part) * size
                    offset = refs[row, fields[field, 0] + part, 0] if row >= 0 else -1
                    if 0 <= offset <= len(blobs) - size:
                        memcpy(target + at, source + offset, size)
                    else:
                        out[at : at + size] = 0


@kernel
def copy_blobs(
    source: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    target: np.ndarray,
    starts: np.ndarray,
) -> None:
    for blob in range(len(offsets)):
        if 0 <= offsets[blob] <= len(source) - sizes[blob]:
            memcpy(address(target) + starts[blob], address(source) + offsets[blob], sizes[blob])


@kernel
def same_bytes(a: np.ndarray, a_ref: np.ndarray, b: np.ndarray, b_ref: np.ndarray) -> bool:
    if a_ref[1] != b_ref[1]:
        return False
    for block in range(0, a_ref[1], 1024):
        size = min(1024, a_ref[1] - block)
        left, right = a[a_ref[0] + block :], b[b_ref[0] + block :]
        differences = np.uint8(0)
        for byte in range(size):  # no early exit, so that it vectorises
            differences |= left[byte] ^ right[byte]
        if differences:
            return False
    return True
