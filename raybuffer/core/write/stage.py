"""A writer's unsent rows, copied into the form in which they will travel."""

import math
from typing import Any

import numpy as np
from torch import Tensor, bfloat16

from raybuffer.core.errors import SchemaError
from raybuffer.core.rows.checking import leaves, left_out, one_value, plain_values
from raybuffer.core.rows.chunk import CUT, Chunk
from raybuffer.core.rows.encoding import encode
from raybuffer.core.rows.gpu_values import gpu_tensors
from raybuffer.core.rows.layout import ALIGNMENT, Layout, inline_view
from raybuffer.core.rows.unfilled import mark_unfilled
from raybuffer.core.transfers import Download
from raybuffer.core.write.small_rows import packer

_ndarray = np.ndarray


class Stage:
    def __init__(self, layout: Layout, room: int, budget: float) -> None:
        """`budget` is the most that the parts of one row may take."""
        self._budget = budget
        self.layout, self.room, self.count = layout, room, 0
        self.varying_bytes = 0
        self._records = np.zeros((room, layout.row_bytes), np.uint8)
        self._columns: list[Any] = [
            inline_view(self._records, column)
            if column.is_inline
            else [None] * room
            if column.axes
            else np.empty((room, *column.shape), column.dtype)
            for column in layout.columns
        ]
        self.lanes = np.zeros(room, np.int32)
        self.cut = np.zeros(room, bool)
        self.left_out = np.zeros((room, len(layout.mutable)), bool)
        self.priorities = np.full(room, np.nan)
        self.has_priorities = False
        # The newest copy from a GPU, where each of its arrays goes, and the copy before it.
        self._arriving: tuple[Download, list[np.ndarray], Any] | None = None
        self._packer = self._pack = packer(layout, self._records)
        self._names = [key[0] for key in layout.fields] if layout.is_flat else []
        self._plan: list[Any] = [
            (target, column.dtype, column.shape, *_scalars(column.dtype, column.shape), column)
            for target, column in zip(self._columns, layout.columns, strict=True)
        ]

    # The quick ways in. They take values that plainly fit, and leave every refusal, with its
    # reason, to the general way: when they give False, nothing was staged.

    def put_one(self, row: Any) -> bool:
        if pack := self._pack:
            if pack(row, self.count):
                self.count += 1
                return True
            self._pack = None  # until the next chunk, since the next rows will be like this one
        try:
            is_flat = type(row) is dict and len(row) == len(self._names) > 0
            values = [row[name] for name in self._names] if is_flat else leaves(self.layout, row)
            at = self.count
            for value, (target, dtype, shape, exact, bounded, low, high, column) in zip(
                values, self._plan, strict=True
            ):
                kind = type(value)
                if kind is Tensor and value.is_cpu and value.dtype is not bfloat16:
                    value, kind = value.numpy(force=True), _ndarray
                if kind is _ndarray:
                    if value.dtype is dtype and value.shape == shape:
                        target[at] = value
                        continue
                elif (
                    kind in exact
                    or (kind is bounded and low <= value <= high)
                    or (kind is int and bounded is float and -256 <= value <= 256)  # always exact
                ):
                    target[at] = value
                    continue
                value = one_value(column, value, keep_tensors=True)
                if type(value) is not _ndarray:  # the general way brings a whole row in one copy
                    return False
                if column.axes:
                    value = value.copy()
                    self.varying_bytes += value.nbytes
                target[at] = value
        except (KeyError, SchemaError, TypeError, RuntimeError):
            return False
        if self._budget < math.inf:
            staged = [column[at : at + 1] for column in self._columns]
            if largest_row(self.layout, staged) > self._budget:
                return False
        if self.layout.mutable:
            self.left_out[at] = not is_flat and left_out(self.layout, row)
        self.count = at + 1
        return True

    def put_plain(self, rows: Any, room: int, lanes: np.ndarray | int) -> bool:
        """One row for each of the lanes, or any number of rows of one lane."""
        if self._budget < math.inf or (values := plain_values(self.layout, rows)) is None:
            return False
        start, stop = self.count, self.count + len(values[0])
        if stop > room or (type(lanes) is _ndarray and stop - start != len(lanes)):
            return False
        for target, value in zip(self._columns, values, strict=True):
            target[start:stop] = value
        self.lanes[start:stop] = lanes
        if self.layout.mutable:
            self.left_out[start:stop] = False
        self.count = stop
        return True

    def put_many(
        self, values: list[Any], lanes: np.ndarray, priorities: np.ndarray | None, lacks: Any
    ) -> None:
        """Values on a GPU must be of a fixed size and sure to fit. It does not wait for them."""
        span, targets = slice(self.count, self.count + len(lanes)), []
        for target, value in zip(self._columns, values, strict=True):
            if type(value) not in (_ndarray, list):
                targets.append(target[span])
                continue
            if isinstance(value, list):
                value = [array.copy() for array in value]
                self.varying_bytes += sum(array.nbytes for array in value)
            target[span] = value
        self.lanes[span] = lanes
        if lacks is not None:
            self.left_out[span] = lacks
        arriving = self._arriving
        if targets:
            arriving = (Download(list(gpu_tensors(values))), targets, arriving)
        # At once, so that an interrupt leaves no priority or copy for a later row.
        if priorities is not None:
            self.priorities[span], self.has_priorities = priorities, True
        self._arriving, self.count = arriving, span.stop

    def has_arrived(self) -> bool:
        """Whether `chunk` would not have to wait for a GPU."""
        return self._arriving is None or self._arriving[0].has_arrived()

    def chunk(self, keys: np.ndarray, travels: bool) -> Chunk:
        """It shares the stage's memory, so send it before the next put."""
        while self._arriving is not None:
            download, targets, earlier = self._arriving
            for target, array in zip(targets, download.arrays(), strict=True):
                target[...] = array
            self._arriving = earlier
        rows = self.count
        priorities = self.priorities[:rows].copy() if self.has_priorities else None
        values = [column[:rows] for column in self._columns]
        chunk = encode(
            self.layout, values, keys, self.lanes[:rows], priorities, self._records[:rows], travels
        )
        if np.count_nonzero(cut := self.cut[:rows]):
            chunk.flags[cut] |= CUT
        if self.layout.mutable:
            mark_unfilled(chunk, self.left_out[:rows], travels)
        return chunk

    def empty(self) -> None:
        """May be repeated, by a caller that was interrupted."""
        if self.has_priorities:
            self.priorities[: self.count] = np.nan
        self.cut[: self.count] = False
        self._pack, self.has_priorities, self.varying_bytes, self.count = self._packer, False, 0, 0


def largest_row(layout: Layout, values: list[Any]) -> float:
    """A bound on what the parts of any one of these rows take, if lz4 only makes them larger."""
    sizes = [
        max((array.nbytes for array in value), default=0) if column.axes else column.nbytes
        for column, value in zip(layout.columns, values, strict=True)
        if not column.is_inline
    ]
    return sum(sizes) * 1.01 + 2 * ALIGNMENT * layout.references


def _scalars(dtype: np.dtype, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """The scalar types that always fit a field; and one that fits between two bounds."""
    if shape != ():
        return (), None, 0, 0
    exact = (dtype.type, bool, np.bool_)
    if dtype.kind == "f":
        return exact, float, float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    if dtype.kind in "iu":
        return exact, int, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (dtype.type,), None, 0, 0
