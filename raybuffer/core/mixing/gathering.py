"""Copying fixed fields from several sources' host memory straight to their places in one batch.

Unlike an `Assembler`'s parts, the sources may each have their own layout and view.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raybuffer.core.batch import Batch
from raybuffer.core.field import Name, is_bfloat16, is_float
from raybuffer.core.native import kernel
from raybuffer.core.read.on_host import Allocation, Copier
from raybuffer.core.read.parts import Part
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.spec import View
from raybuffer.core.views.folding import folded_values

Array = np.ndarray
Forms = Sequence[tuple[Layout, View]]  # each source's

WHERE_ABSENT = {"mask": True, "relabelled": False}  # for the samples of a view that has none


def can_gather(forms: Forms, fields: tuple[Name, ...] | None) -> bool:
    """Each field must have one size and one NumPy dtype, and be cut into frames in one way."""
    shapes = []
    for layout, view in forms:
        columns = layout.select(fields)
        if any(column.axes or is_bfloat16(column.dtype) for column in columns):
            return False
        if not all(is_float(column.dtype) for column in layout.select(view.sums)):
            return False
        shapes.append({c.key: (c.shape, c.dtype, c.run and (c.run, c.parts)) for c in columns})
    return all(each == shapes[0] for each in shapes)


class Gatherer:
    """Makes batches of one shape, whose fields lie in one allocation."""

    def __init__(
        self, forms: Forms, shape: tuple[int, ...], fields: tuple[Name, ...] | None
    ) -> None:
        self._shape, columns = torch.Size(shape), forms[0][0].select(fields)
        self._allocation = into = Allocation(columns, shape)
        self._outputs = [(c.key, (*shape, *c.shape), c.dtype, into.starts[c.key]) for c in columns]
        self._plans = [self._plan(layout, view, layout.select(fields)) for layout, view in forms]

    def _plan(self, layout: Layout, view: View, columns: list[Column]) -> tuple[View, Copier, Any]:
        """For one source: what copies its fields, and those that are folded instead."""
        computed, lasts = view.folded_columns(layout)
        copier = Copier([c for c in columns if c not in computed], lasts, self._allocation)
        return view, copier, [(index, c.key) for index, c in enumerate(computed) if c in columns]

    def __call__(self, drawn: Sequence[Sequence[Part]], places: Sequence[Array]) -> Batch:
        """A part's own places count among those of its source."""
        shape, out = self._shape, np.empty(self._allocation.nbytes, np.uint8)
        arrays = {key: np.ndarray(size, dtype, out, at) for key, size, dtype, at in self._outputs}
        ids, chances, labels, folds = np.empty(shape[0], np.int64), np.empty(shape[0]), {}, []
        for (view, copier, computed), parts, own in zip(self._plans, drawn, places, strict=True):
            for source, selection, within in parts:
                at = own if within is None else own.take(within)
                selection = selection.resized(shape[1]) if view.shape else selection
                _place(selection.ids, selection.probabilities, at, ids, chances)
                copier.copy(source, selection, at, out)
                if computed:
                    values = folded_values(view, source, selection)
                    folds += [(arrays[key], at, values[index]) for index, key in computed]
                for name, label in selection.labels.items():
                    if name not in labels:
                        filler = WHERE_ABSENT.get(name, 0)
                        labels[name] = np.full((shape[0], *label.shape[1:]), filler, label.dtype)
                    labels[name][at] = label
        self._allocation.interleave(out)
        for array, at, each in folds:
            array[at] = each
        fields = {key: torch.from_numpy(array) for key, array in arrays.items()}
        batch = Batch(fields, shape, ids, chances, 0.0)
        for name, label in labels.items():
            setattr(batch, name, label if name[0] == "_" else torch.from_numpy(label))
        return batch


@kernel
def _place(ids: Array, chances: Any, places: Array, all_ids: Array, all_chances: Array) -> None:
    """`chances` is an array, or one number for all."""
    each = np.broadcast_to(chances, ids.shape)
    for index, place in enumerate(places):
        all_ids[place], all_chances[place] = ids[index], each[index]
