"""Working out a view's folded fields on the host. `read/on_device.py` does so on a device."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.field import is_float
from raybuffer.core.memory.regions import lay_out
from raybuffer.core.rows.copying import gather_either
from raybuffer.core.rows.layout import Column
from raybuffer.core.views.selection import Selection
from raybuffer.core.views.view import Array, Pairs, View


def folded_values(view: View, source: Any, selection: Selection) -> list[Array]:
    """The caller's own."""
    if selection.others is None:
        return [values.copy() for values in selection.folded]
    return view.fold(_HostFolder(source), source.layout, selection)


def folded(view: View, source: Any, selection: Selection) -> Selection:
    """The selection with its `folded` values, so that it no longer needs its `others`."""
    if selection.others is None:
        return selection
    values = tuple(folded_values(view, source, selection))
    return Selection(*selection[:4], None, values, selection.labels)


class _HostFolder(NamedTuple):
    source: Any

    def weighted_sum(self, column: Column, rows: Array, weights: Array) -> Array:
        values = self.source.column(column, rows).astype(np.float64)
        dtype = column.dtype if is_float(column.dtype) else np.float32
        return (np.moveaxis(values, 1, -1) @ weights).astype(dtype)

    def replaced(self, pairs: Pairs, rows: Array, others: Array, where: Array) -> list[Array]:
        source = self.source
        if source.device is None and (plan := _inline_plan(pairs, len(rows))):
            table, nbytes, arrays = plan  # all in one call, which costs more than their bytes do
            out = np.empty(nbytes, np.uint8)
            gather_either(source.records, rows, others, where, table, out)
            return [np.ndarray(shape, dtype, out, at) for shape, dtype, at in arrays]
        columns = [source.column(old, rows[:, 0]) for old, _ in pairs]
        for values, (_, new) in zip(columns, pairs, strict=True):
            values[where] = source.column(new, others[where, 0])
        return columns


@lru_cache(maxsize=256)
def _inline_plan(pairs: Pairs, n: int) -> tuple[Array, int, list[Any]] | None:
    """The table of `gather_either`, the size of its output, and the arrays in that."""
    if not all(column.is_inline for pair in pairs for column in pair):
        return None
    places, nbytes = lay_out((str(i), (n, *c.shape), c.dtype) for i, (c, _) in enumerate(pairs))
    placed = zip(pairs, places.values(), strict=True)
    table = [(old.start, new.start, old.nbytes, start) for (old, new), (_, _, start) in placed]
    return np.array(table, np.int64), nbytes, list(places.values())
