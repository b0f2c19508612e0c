"""Kernels that move rows' bytes.

In each, `rows` is [samples, steps], a negative row is padding, and sample i goes to `places[i]` of
the output, or to i if `places` is empty. They may read memory that a shard is overwriting, so
they trust no reference that they find there.
"""

import numpy as np

from raybuffer.core.native import address, call_expander, kernel, memcpy, prefetch

IN_ORDER = np.empty(0, np.int32)
_AHEAD = 16  # rows: far enough to hide a miss in main memory
_RECENT = 127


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
def gather_either(
    records: np.ndarray,
    rows: np.ndarray,
    others: np.ndarray,
    where: np.ndarray,
    fields: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copies from each sample's one row, or from its other row where that is asked for.

    A field is (start in the row's record, start in the other's, size, start in `out`).
    """
    table, target, width = address(records), address(out), records.shape[1]
    for sample in range(len(rows)):
        row, side = (others[sample, 0], 1) if where[sample] else (rows[sample, 0], 0)
        prefetch(table + row * width + fields[0, side])
    for sample in range(len(rows)):
        row, side = (others[sample, 0], 1) if where[sample] else (rows[sample, 0], 0)
        for field in range(len(fields)):
            size, source = fields[field, 2], table + row * width + fields[field, side]
            memcpy(target + fields[field, 3] + sample * size, source, size)


@kernel
def gather_parts(
    refs: np.ndarray,
    blobs: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    fields: np.ndarray,
    out: np.ndarray,
    expander: int,
) -> bool:
    """Joins parts into columns, and says whether all could be expanded.

    A field is (first reference, parts, part size, start in `out`, whether it is compressed).
    """
    samples, steps = rows.shape
    source, target = address(blobs), address(out)
    expanded = np.full((_RECENT, 3), -1)  # offset, size and place in `out`, so as to expand once
    is_sound = True
    for sample in range(samples):
        place = places[sample] if len(places) else sample
        for step in range(steps):
            row = rows[sample, step]
            for first, parts, size, start, is_compressed in fields:
                for part in range(parts):
                    at = start + ((place * steps + step) * parts + part) * size
                    offset = refs[row, first + part, 0] if row >= 0 else -1
                    stored = refs[row, first + part, 1] if is_compressed and row >= 0 else size
                    recent = expanded[offset // 16 % _RECENT]
                    if not 0 <= offset <= len(blobs) - stored:
                        out[at : at + size] = 0
                    elif not is_compressed:
                        memcpy(target + at, source + offset, size)
                    elif recent[0] == offset and recent[1] == size:
                        memcpy(target + at, target + recent[2], size)
                    else:
                        got = call_expander(expander, source + offset, target + at, stored, size)
                        is_sound &= got == size
                        recent[0], recent[1], recent[2] = offset, size, at
    return is_sound


@kernel
def transpose_each(values: np.ndarray, height: int, width: int, run: int) -> None:
    """Transposes, in place, matrices that lie end to end and whose entries have `run` bytes."""
    old = np.empty(height * width * run, np.uint8)
    source = address(old)
    for start in range(0, len(values), len(old)):
        new = values[start:]
        target = address(new)
        memcpy(source, target, len(old))
        # Four grey frames are the usual stack, and these two loops vectorise.
        if run == 1 and height == 4:
            a, b, c, d = old, old[width:], old[2 * width :], old[3 * width :]
            for at in range(width):
                new[4 * at], new[4 * at + 1] = a[at], b[at]
                new[4 * at + 2], new[4 * at + 3] = c[at], d[at]
        elif run == 1 and width == 4:
            a, b, c, d = new, new[height:], new[2 * height :], new[3 * height :]
            for at in range(height):
                a[at], b[at] = old[4 * at], old[4 * at + 1]
                c[at], d[at] = old[4 * at + 2], old[4 * at + 3]
        elif run == 3:  # a constant size compiles to moves
            _transpose(target, source, height, width, 3)
        elif run == 1:
            _transpose(target, source, height, width, 1)
        else:
            _transpose(target, source, height, width, run)


@kernel
def _transpose(target: int, source: int, height: int, width: int, run: int) -> None:
    for row in range(height):
        for at in range(width):
            memcpy(target + (at * height + row) * run, source + (row * width + at) * run, run)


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
