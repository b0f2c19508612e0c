"""Reading packed rows' fields as NumPy arrays. It runs in shards, so it uses no torch."""

import math

import numpy as np

from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.chunk import UNFILLED
from raybuffer.core.rows.compression import expand
from raybuffer.core.rows.layout import Column, Layout

Array = np.ndarray

_OBJECT_BYTES = 2048  # what is charged for a value whose size varies, since each is read alone


def fixed_shape(column: Column) -> tuple[int, ...]:
    """A field's shape without the axes that vary."""
    return tuple(size for size in column.shape if size is not None)


def expanded_sizes(layout: Layout, refs: Array) -> Array:
    """About the bytes that each of these rows takes once it is read."""
    sizes = np.full(len(refs), layout.row_bytes + sum(column.nbytes for column in layout.outside))
    for column in layout.outside:
        if column.axes:
            lengths = refs[:, column.references][:, column.parts :, 0].clip(0).prod(axis=1)
            sizes += lengths * math.prod(fixed_shape(column)) * column.dtype.itemsize
            sizes += _OBJECT_BYTES
    return sizes


def filled(source: Source, column: Column, rows: Array) -> Array:
    """Those of the rows that have a value of the field."""
    return rows[source.refs[rows, column.start, 0] != UNFILLED] if column.mutable else rows


def value_at(source: Source, column: Column, row: int) -> Array:
    if not column.axes:
        return source.column(column, np.array([row], np.int32))[0]
    (offset, stored), *sizes = source.refs[row, column.references].tolist()
    shape = [sizes.pop(0)[0] if size is None else size for size in column.shape]
    blob = source.blobs[offset : offset + stored]
    if column.compressed and stored:
        blob = expand(blob, math.prod(shape) * column.dtype.itemsize)
    return np.ndarray(shape, column.dtype, blob)


def elements(source: Source, column: Column, rows: Array) -> Array:
    """A field of some rows as [values, elements]. Each step along a varying axis is a value."""
    size, leading = math.prod(fixed_shape(column)), tuple(range(len(column.axes)))
    if not column.axes:
        return source.column(column, rows).reshape(-1, size)
    values = [value_at(source, column, row) for row in rows.tolist()]
    if column.axes != leading:
        values = [np.moveaxis(value, column.axes, leading) for value in values]
    return np.concatenate([value.reshape(-1, size) for value in values])
