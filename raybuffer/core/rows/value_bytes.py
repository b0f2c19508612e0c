"""A field's values as bytes that are equal just when the values are, for use as keys."""

from typing import Protocol

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.rows.layout import Column, Layout

Array = np.ndarray


class Readable(Protocol):
    """Packed rows, in a ring or outside one."""

    layout: Layout
    refs: Array

    def column(self, column: Column, rows: Array) -> Array: ...
    def comparable_blobs(self, refs: Array) -> tuple[Array, Array]: ...


def value_bytes(source: Readable, column: Column, rows: Array) -> list[bytes]:
    """The field must be inline, or else uncompressed and with one size that varies."""
    if column.is_inline:
        values = source.column(column, rows).reshape(-1)
        values[values == 0] = 0  # a float may be -0.0
        return values.view(f"V{column.nbytes}").tolist()
    refs, blobs = source.comparable_blobs(source.refs[rows, column.start, None])
    return [blobs[offset : offset + size].tobytes() for offset, size in refs[:, 0].tolist()]


def value_shown(column: Column, value: bytes) -> str:
    if column.text is not None:
        return shown(value.decode(errors="replace") if column.text is str else value)
    numbers = np.frombuffer(value, column.dtype)[:16].tolist()
    return shown(numbers if column.shape else numbers[0])
