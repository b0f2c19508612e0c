"""Whether packed rows from a file or a socket are safe for the kernels, which check no bounds."""

import numpy as np

from raybuffer.core.field import MAX_FIELD_BYTES
from raybuffer.core.rows.chunk import UNFILLED, Chunk, distinct_blobs
from raybuffer.core.rows.layout import Layout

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
    is_unfilled = np.zeros(refs.shape[:2], bool)
    if layout.mutable:
        refs, parts = refs.copy(), layout.mutable_parts
        is_unfilled[:, parts] = (refs[:, parts] == (UNFILLED, 0)).all(axis=2)
        refs[is_unfilled] = 0
    offsets, sizes = refs[..., 0], refs[..., 1]
    if refs.min() < 0 or ((sizes > 0) & (offsets > nbytes - sizes)).any():
        return False
    blobs = distinct_blobs(refs)
    if (blobs.sizes[blobs.which] != sizes.ravel()[blobs.users]).any() or blobs.sizes.sum() > nbytes:
        return False
    for column in layout.outside:
        own = refs[:, column.references]
        stored, varying = own[:, : column.parts, 1], own[:, column.parts :]
        if varying[..., 1].any() or (varying[..., 0] > MAX_FIELD_BYTES).any():
            return False
        fixed = np.prod([size for size in column.shape if size is not None], dtype=float)
        full = varying[..., 0].prod(axis=1, dtype=float) * fixed * column.dtype.itemsize
        full = np.where(is_unfilled[:, column.start] & (not column.axes), 0, full)
        full = full[:, None] / column.parts
        if not (full <= stored * _LZ4_MOST_GROWTH if column.compressed else full == stored).all():
            return False
    return True
