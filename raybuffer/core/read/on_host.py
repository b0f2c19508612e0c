"""Copying the fixed fields of selected samples from host memory, into one allocation."""

import math

import numpy as np

from raybuffer.core.field import Key
from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.compression import EXPANDER, damaged
from raybuffer.core.rows.copying import gather_inline, gather_parts, transpose_each
from raybuffer.core.rows.layout import Column, gather_table
from raybuffer.core.views.selection import Selection

Array = np.ndarray


class Allocation:
    """Where each field of a batch lies in it. Each starts on a cache line."""

    def __init__(self, columns: list[Column], shape: tuple[int, ...]) -> None:
        self.starts: dict[Key, int] = {}
        self.nbytes, rows = 0, math.prod(shape)
        for column in columns:
            self.starts[column.key] = self.nbytes
            self.nbytes += -(-rows * column.nbytes // 64) * 64
        self.stacks = [(c, self.starts[c.key], rows * c.nbytes) for c in columns if c.run]

    def interleave(self, out: Array) -> None:
        """Ends the copying of stacks on the last axis, which come frame by frame."""
        for column, start, size in self.stacks:
            transpose_each(out[start : start + size], column.parts, column.pixels, column.run)


class Copier:
    """Copies some columns of one layout. One call of a kernel fills many of them."""

    def __init__(self, columns: list[Column], lasts: list[Column], into: Allocation) -> None:
        self._passes = []
        for from_last in (False, True):
            own = [column for column in columns if (column in lasts) == from_last]
            inline = [column for column in own if column.is_inline]
            outside = [column for column in own if not column.is_inline and column.nbytes]
            for group in filter(None, (inline, outside)):
                table = gather_table(group, [into.starts[column.key] for column in group])
                self._passes.append((from_last, group is inline, table))

    def copy(self, source: Source, selection: Selection, places: Array, out: Array) -> None:
        for from_last, is_inline, table in self._passes:
            rows = selection.lasts if from_last and selection.lasts is not None else selection.rows
            if is_inline:
                gather_inline(source.records, rows, places, table, out)
            elif not gather_parts(source.refs, source.blobs, rows, places, table, out, EXPANDER):
                raise damaged()
