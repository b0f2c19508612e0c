"""Packing checked values into a chunk: cutting them into parts, sharing and compressing those."""

from typing import Any

import numpy as np

from raybuffer.core.checks import warn
from raybuffer.core.native import kernel
from raybuffer.core.rows.chunk import (
    ENDED,
    NO_BYTES,
    TERMINATED,
    Chunk,
    Packed,
    aligned,
    clear_gaps,
    compact,
    distinct_blobs,
    end_to_end,
    no_refs,
)
from raybuffer.core.rows.compression import compress
from raybuffer.core.rows.copying import same_bytes, transpose_each
from raybuffer.core.rows.layout import Layout


def encode(
    layout: Layout,
    values: list[Any],
    keys: np.ndarray,
    lanes: np.ndarray,
    priorities: np.ndarray | None = None,
    records: np.ndarray | None = None,
    travels: bool = True,
) -> Chunk:
    """`values` has an entry for each column. `records` holds the inline ones, if already packed.

    A chunk that stays in host memory, in this process, may hold bytes that nothing refers to, or
    share those of the values.
    """
    by_column = dict(zip(layout.columns, values, strict=True))
    inline = [by_column[column] for column in layout.inline] if records is None else records
    if layout.outside:
        rows = Packed(inline, *_parts(layout, by_column, lanes, len(keys), travels))
    else:
        rows = Packed(inline, no_refs(len(lanes)), NO_BYTES)
    return Chunk(layout, rows, end_flags(layout, by_column, len(lanes)), keys, lanes, priorities)


def end_flags(layout: Layout, values: dict[Any, Any], rows: int) -> np.ndarray:
    flags = np.zeros(rows, np.uint8)
    true = {role: values[column].reshape(rows) for role, column in layout.roles.items()}
    true = {role: _as_flags(role, marks) for role, marks in true.items() if np.count_nonzero(marks)}
    for marks in true.values():
        flags[marks] = ENDED
    if "terminated" in true:
        flags[true["terminated"]] |= TERMINATED
    elif "done" in true and "terminated" not in layout.roles:
        flags[true["done"] & ~true.get("truncated", np.False_)] |= TERMINATED
    return flags


def _as_flags(role: str, marks: np.ndarray) -> np.ndarray:
    if marks.dtype.kind == "f" and np.isnan(marks).any():
        warn(f"The {role} flag of a row is NaN, which counts as true. Give it 0 or 1.")
    return marks.astype(bool)


def place_parts(
    layout: Layout, values: dict[Any, Any], rows: int, grain: int = 1
) -> tuple[np.ndarray, int]:
    """References to every part, as if none were shared, and the bytes that they span.

    Each field's parts lie together. Those of a fixed size start at multiples of `grain`.
    """
    refs, total = np.zeros((rows, layout.references, 2), np.int64), 0
    for column in layout.outside:
        if column.axes:
            shapes = np.array([value.shape for value in values[column]], np.int64)
            shapes, axes = shapes.reshape(rows, len(column.shape)), np.array(column.axes)
            total = _place_varying(refs, column.start, total, shapes, axes, column.dtype.itemsize)
        else:
            size = column.nbytes // column.parts
            total = _place_fixed(refs, column.start, total, column.parts, size, grain)
    return refs, total


@kernel
def _place_varying(
    refs: np.ndarray, first: int, at: int, shapes: np.ndarray, axes: np.ndarray, itemsize: int
) -> int:
    """Lays a field's values from an offset on. Gives the offset after them, as does the next."""
    for row, shape in enumerate(shapes):
        size = shape.prod() * itemsize
        refs[row, first, 0], refs[row, first, 1], at = at, size, at + aligned(size)
        for index, axis in enumerate(axes):
            refs[row, first + 1 + index, 0] = shape[axis]
    return at


@kernel
def _place_fixed(refs: np.ndarray, first: int, at: int, parts: int, size: int, grain: int) -> int:
    for row in range(len(refs)):
        for part in range(first, first + parts):
            refs[row, part, 0], refs[row, part, 1], at = at, size, at + -(-size // grain) * grain
    return aligned(at)


def _parts(
    layout: Layout, values: dict[Any, Any], lanes: np.ndarray, streams: int, travels: bool
) -> tuple[np.ndarray, np.ndarray]:
    rows = len(lanes)
    refs, total = place_parts(layout, values, rows)
    first = layout.outside[0]
    if not (travels or layout.references > 1 or first.compressed):  # one plain value, as it lies
        return refs, np.ascontiguousarray(values[first]).reshape(-1).view(np.uint8)
    blobs = np.empty(total, np.uint8)
    clear_gaps(refs.reshape(-1, 2), blobs)
    for column in layout.outside if rows else ():
        arrays = values[column] if column.axes else [values[column]]
        starts = refs[: len(arrays), column.start, 0].tolist()
        for start, array in zip(starts, arrays, strict=True):
            if array.size:
                np.ndarray(array.shape, array.dtype, blobs, start)[...] = array
        if column.run:
            stacks = blobs[starts[0] :][: rows * column.nbytes]
            transpose_each(stacks, column.pixels, column.parts, column.run)
    if layout.shares_parts:
        _share(refs, blobs, layout.twins, lanes, streams)
    if any(column.compressed for column in layout.outside):
        return _compress(layout, refs, blobs)
    return compact(refs, blobs) if layout.shares_parts and travels else (refs, blobs)


@kernel
def _share(
    refs: np.ndarray, blobs: np.ndarray, twins: np.ndarray, lanes: np.ndarray, streams: int
) -> None:
    """Points each part that repeats its twin at the twin's bytes."""
    previous = np.full(streams, -1)
    for row in range(len(refs)):
        before = previous[lanes[row]]
        for part, earlier, own in twins:
            ref = refs[row, part]
            if (
                before >= 0
                and earlier >= 0
                and same_bytes(blobs, ref, blobs, refs[before, earlier])
            ):
                ref[0] = refs[before, earlier, 0]
            elif own >= 0 and same_bytes(blobs, ref, blobs, refs[row, own]):
                ref[0] = refs[row, own, 0]
        previous[lanes[row]] = row


def _compress(layout: Layout, refs: np.ndarray, blobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    compressed = np.zeros(layout.references, bool)
    for column in layout.outside:
        compressed[column.references] = column.compressed
    found, raw = distinct_blobs(refs), blobs.data
    squeezed = compressed[found.first % layout.references].tolist()
    spans = zip(found.offsets.tolist(), found.sizes.tolist(), squeezed, strict=True)
    pieces = [
        compress(raw[at : at + size]) if yes else raw[at : at + size] for at, size, yes in spans
    ]
    sizes = np.array([len(piece) for piece in pieces], np.int64)
    starts, total = end_to_end(sizes)
    joined = np.zeros(total, np.uint8)
    for start, piece in zip(starts.tolist(), pieces, strict=True):
        joined.data[start : start + len(piece)] = piece
    refs = found.moved(refs, starts)
    refs.reshape(-1, 2)[found.users, 1] = sizes[found.which]
    return refs, joined
