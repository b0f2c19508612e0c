"""A writer's unsent rows, copied into the form in which they will travel."""

from typing import Any

import numpy as np

from raybuffer.core.convert import is_tensor
from raybuffer.core.encode import encode
from raybuffer.core.layout import Layout, inline_view
from raybuffer.core.packed import CUT, Chunk
from raybuffer.core.validate import leaves, one_value

_ndarray = np.ndarray


class Stage:
    def __init__(self, layout: Layout, room: int) -> None:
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
        self.priorities = np.full(room, np.nan)
        self.has_priorities = False
        self._names = [key[0] for key in layout.fields] if layout.is_flat else []
        self._plan: list[Any] = [
            (target, column.dtype, column.shape, *_scalars(column.dtype, column.shape), column)
            for target, column in zip(self._columns, layout.columns, strict=True)
        ]

    def put_one(self, row: Any) -> None:
        """The hot path: values that plainly fit are copied without further checks."""
        try:
            is_plain = type(row) is dict and len(row) == len(self._names) > 0
            values = [row[name] for name in self._names] if is_plain else leaves(self.layout, row)
        except KeyError:
            values = leaves(self.layout, row)
        at = self.count
        for value, (target, dtype, shape, exact, bounded, low, high, column) in zip(
            values, self._plan, strict=True
        ):
            kind = type(value)
            if kind is _ndarray:
                if value.dtype is dtype and value.shape == shape:
                    target[at] = value
                    continue
            elif kind in exact or (kind is bounded and low <= value <= high):
                target[at] = value
                continue
            elif is_tensor(value):
                value = _shared_array(value)
                if value.dtype is dtype and value.shape == shape:
                    target[at] = value
                    continue
            value = one_value(column, value)
            if column.axes:
                value = value.copy()
                self.varying_bytes += value.nbytes
            target[at] = value
        self.count = at + 1

    def put_many(self, values: list[Any], lanes: np.ndarray, priorities: np.ndarray | None) -> None:
        span = slice(self.count, self.count + len(lanes))
        for target, value in zip(self._columns, values, strict=True):
            if isinstance(value, list):
                value = [array.copy() for array in value]
                self.varying_bytes += sum(array.nbytes for array in value)
            target[span] = value
        self.lanes[span] = lanes
        if priorities is not None:
            self.priorities[span], self.has_priorities = priorities, True
        self.count = span.stop

    def take(self, keys: np.ndarray) -> Chunk:
        """Empties the stage. The chunk shares its memory, so it must be sent before the next put."""
        rows, self.count, self.varying_bytes = self.count, 0, 0
        priorities = None
        if self.has_priorities:
            priorities, self.has_priorities = self.priorities[:rows].copy(), False
            self.priorities[:rows] = np.nan
        values = [column[:rows] for column in self._columns]
        chunk = encode(
            self.layout, values, keys, self.lanes[:rows], priorities, self._records[:rows]
        )
        if np.count_nonzero(cut := self.cut[:rows]):
            chunk.flags[cut] |= CUT
            cut[:] = False
        return chunk


def _shared_array(tensor: Any) -> Any:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # on a GPU, in a graph, or bfloat16: the slow path has it
        return tensor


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
