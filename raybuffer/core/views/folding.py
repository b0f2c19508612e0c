"""Working out a view's folded fields on the host. `read/on_device.py` does so on a device."""

from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.field import is_float
from raybuffer.core.rows.layout import Column
from raybuffer.core.views.selection import Selection
from raybuffer.core.views.view import Array, View


def folded(view: View, source: Any, selection: Selection) -> Selection:
    """The selection with its `folded` values, if they are still to be worked out."""
    if selection.others is None:
        return selection
    values = view.fold(_HostFolder(source), source.layout, selection)
    return selection._replace(others=None, folded=tuple(values))


class _HostFolder(NamedTuple):
    source: Any

    def weighted_sum(self, column: Column, rows: Array, weights: Array) -> Array:
        values = self.source.column(column, rows).astype(np.float64)
        dtype = column.dtype if is_float(column.dtype) else np.float32
        return (np.moveaxis(values, 1, -1) @ weights).astype(dtype)

    def either(
        self, where: Array, chosen: tuple[Column, Array], otherwise: tuple[Column, Array]
    ) -> Array:
        values, places = self.source.column(otherwise[0], otherwise[1][:, 0]), where.nonzero()[0]
        values[places] = self.source.column(chosen[0], chosen[1].take(places))
        return values
