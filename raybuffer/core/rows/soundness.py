"""Whether packed rows from a file or a socket are safe for the kernels, which check no bounds."""

import math
from functools import lru_cache

import numpy as np

from raybuffer.core.field import MAX_FIELD_BYTES
from raybuffer.core.native import kernel
from raybuffer.core.rows.chunk import UNFILLED, Chunk, distinct_blobs
from raybuffer.core.rows.layout import Column, Layout

_LZ4_MOST_GROWTH = 255


def is_sound(chunk: Chunk) -> bool:
    (records, refs, blobs), layout, rows = chunk.rows, chunk.layout, chunk.flags.size
    expected = (
        (records, np.uint8, (rows, layout.row_bytes)),
        (refs, np.int64, (rows, layout.references, 2)),
        (blobs, np.uint8, None),
        (chunk.flags, np.uint8, None),
        (chunk.keys, np.int64, None),
        (chunk.lanes, np.int32, (rows,)),
        (chunk.priorities, np.float64, (rows,)),
        (chunk.cuts, np.int64, None),
    )
    for array, dtype, shape in expected:
        if array is not None and (array.dtype != dtype or array.shape != (shape or (array.size,))):
            return False
    if rows and chunk.lanes.view(np.uint32).max() >= len(chunk.keys):
        return False
    if len(set(chunk.keys.tolist())) < len(chunk.keys):
        return False
    if chunk.priorities is not None and (np.isinf(chunk.priorities) | (chunk.priorities < 0)).any():
        return False
    return refs_fit(layout, refs, len(blobs))


def refs_fit(layout: Layout, refs: np.ndarray, nbytes: int) -> bool:
    if not refs.size:
        return True
    blobs = distinct_blobs(refs)
    return _columns_fit(refs, _rules(layout), nbytes) and _blobs_fit(
        refs.reshape(-1), blobs.sizes, blobs.users, blobs.which, nbytes
    )


@lru_cache(maxsize=64)
def _rules(layout: Layout) -> np.ndarray:
    """For each field: its place, and the bytes of a value whose varying sizes are all 1."""
    return np.array(
        [
            (c.start, c.parts, len(c.axes), _unit_bytes(c), c.compressed, c.mutable)
            for c in layout.outside
        ],
        np.int64,
    )


def _unit_bytes(column: Column) -> int:
    return math.prod(size for size in column.shape if size is not None) * column.dtype.itemsize


@kernel
def _columns_fit(refs: np.ndarray, rules: np.ndarray, nbytes: int) -> bool:
    """Whether each part lies within the bytes, and has the size that its shape implies."""
    for row in range(len(refs)):
        for start, parts, axes, unit, is_compressed, is_mutable in rules:
            full = float(unit)  # which cannot wrap around
            for at in range(start + parts, start + parts + axes):
                if refs[row, at, 1] or not 0 <= refs[row, at, 0] <= MAX_FIELD_BYTES:
                    return False
                full *= refs[row, at, 0]
            for at in range(start, start + parts):
                offset, stored = refs[row, at, 0], refs[row, at, 1]
                if is_mutable and at == start and offset == UNFILLED and not stored:
                    offset, full = 0, full if axes else 0.0
                if offset < 0 or stored < 0 or (stored and offset > nbytes - stored):
                    return False
                most = float(stored) * (_LZ4_MOST_GROWTH if is_compressed else 1)
                if not (0 if is_compressed else stored) <= full / parts <= most:
                    return False
    return True


@kernel
def _blobs_fit(
    words: np.ndarray, sizes: np.ndarray, users: np.ndarray, which: np.ndarray, nbytes: int
) -> bool:
    """Whether references to one offset agree, and a copy of the blobs needs no more bytes."""
    for at in range(len(users)):
        if words[2 * users[at] + 1] != sizes[which[at]]:
            return False
    for size in sizes:
        nbytes -= size
        if nbytes < 0:
            return False
    return True
