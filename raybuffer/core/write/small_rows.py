"""Staging a small, flat row with one call into C, since NumPy's cost is per field."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from raybuffer.core.rows.layout import Column, Layout

MOST_BYTES = 4096  # each array is copied twice, which pays only while it is small

_FLOATS = frozenset({float, np.float32, np.float64})
_INTEGERS = frozenset({int, np.int32, np.int64})
# Each dtype's code, and the types that `struct` converts or refuses just as `convert.cast` does.
_SCALARS = {
    "bool": ("?", frozenset({bool, np.bool_})),
    "float32": ("f", _FLOATS),
    "float64": ("d", _FLOATS),
    "uint8": ("B", _INTEGERS | {np.uint8}),
    "int32": ("i", _INTEGERS),
    "int64": ("q", _INTEGERS),
}


def packer(layout: Layout, records: np.ndarray) -> Callable[[Any, int], bool] | None:
    """A function that writes a row to the record at an index, if every value plainly fits."""
    if layout.outside or not layout.is_flat or layout.row_bytes > MOST_BYTES:
        return None
    columns = sorted(layout.columns, key=lambda column: column.start)
    pack_into = struct.Struct("=" + "".join(_form(column)[0] for column in columns)).pack_into
    plan = [(column.key[0], _form(column)[1], column.dtype, column.shape) for column in columns]
    memory, row_bytes, ndarray = records.data, layout.row_bytes, np.ndarray

    def pack(row: Any, at: int) -> bool:
        if type(row) is not dict or len(row) != len(plan):
            return False
        values = []
        try:
            for name, scalars, dtype, shape in plan:
                value = row[name]
                if scalars:
                    if type(value) not in scalars:
                        return False
                    values.append(value)
                elif type(value) is ndarray and value.dtype is dtype and value.shape == shape:
                    values.append(value.tobytes())
                else:
                    return False
            pack_into(memory, at * row_bytes, *values)
        except (KeyError, OverflowError, struct.error):
            return False
        return True

    return pack


def _form(column: Column) -> tuple[str, frozenset[type] | None]:
    if column.shape == () and column.dtype.name in _SCALARS:
        return _SCALARS[column.dtype.name]
    return f"{column.nbytes}s", None
