"""Working out a view's folded fields on the host. `read/on_device.py` does so on a device."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.field import is_float
from raybuffer.core.memory.regions import lay_out
from raybuffer.core.rows.copying import IN_ORDER, gather_inline
from raybuffer.core.rows.layout import Column, gather_table
from raybuffer.core.views.selection import Selection
from raybuffer.core.views.view import Array, Pairs, View


def folded(view: View, source: Any, selection: Selection) -> Selection:
    """The selection with its `folded` values, if they are still to be worked out."""
    if selection.others is None:
        return selection
    values = view.fold(_HostFolder(source), source.layout, selection)
    return Selection(*selection[:4], None, tuple(values), selection.labels)


class _HostFolder(NamedTuple):
    source: Any

    def weighted_sum(self, column: Column, rows: Array, weights: Array) -> Array:
        values = self.source.column(column, rows).astype(np.float64)
        dtype = column.dtype if is_float(column.dtype) else np.float32
        return (np.moveaxis(values, 1, -1) @ weights).astype(dtype)

    def replaced(self, pairs: Pairs, rows: Array, others: Array, where: Array) -> list[Array]:
        source, places = self.source, where.nonzero()[0].astype(np.int32)
        others = others.take(places, axis=0)
        if source.device is None and (plan := _inline_plan(pairs, len(rows))):
            # All the fields of a row in one pass: calls cost more than these few bytes do.
            olds, news, nbytes, arrays = plan
            out = np.empty(nbytes, np.uint8)
            gather_inline(source.records, rows, IN_ORDER, olds, out)
            gather_inline(source.records, others, places, news, out)
            return [np.ndarray(shape, dtype, out, at) for shape, dtype, at in arrays]
        columns = [source.column(old, rows[:, 0]) for old, _ in pairs]
        for values, (_, new) in zip(columns, pairs, strict=True):
            values[places] = source.column(new, others[:, 0])
        return columns


@lru_cache(maxsize=256)
def _inline_plan(pairs: Pairs, n: int) -> tuple[Array, Array, int, list[Any]] | None:
    """The two tables of `gather_inline`, the size of its output, and the arrays in that."""
    if not all(column.is_inline for pair in pairs for column in pair):
        return None
    places, nbytes = lay_out((str(i), (n, *c.shape), c.dtype) for i, (c, _) in enumerate(pairs))
    starts = [start for _, _, start in places.values()]
    olds, news = (gather_table(list(side), starts) for side in zip(*pairs, strict=True))
    return olds, news, nbytes, list(places.values())
