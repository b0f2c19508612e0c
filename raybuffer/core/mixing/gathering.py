"""Copying fixed fields from several sources' host memory straight to their places in one batch.

Unlike an `Assembler`'s parts, the sources may each have their own layout and view.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raybuffer.core.batch import Batch
from raybuffer.core.field import Name, is_bfloat16, is_float
from raybuffer.core.native import kernel
from raybuffer.core.read.assembling import _kernel_tables
from raybuffer.core.read.parts import Part
from raybuffer.core.rows.compression import EXPANDER, damaged
from raybuffer.core.rows.copying import gather_inline, gather_parts, transpose_each
from raybuffer.core.rows.layout import Layout
from raybuffer.core.spec import View
from raybuffer.core.views.folding import folded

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
        self._shape, rows = torch.Size(shape), math.prod(shape)
        columns = forms[0][0].select(fields)
        sizes = [-(-rows * column.nbytes // 64) * 64 for column in columns]
        self._starts = {c.key: sum(sizes[:index]) for index, c in enumerate(columns)}
        self._nbytes = sum(sizes)
        self._outputs = [(c.key, (*shape, *c.shape), c.dtype, self._starts[c.key]) for c in columns]
        self._stacks = [(c, self._starts[c.key], rows * c.nbytes) for c in columns if c.run]
        self._plans = [self._plan(layout, view) for layout, view in forms]

    def _plan(self, layout: Layout, view: View) -> tuple[View, list[Any], list[Any]]:
        """For one source: the tables of the kernels that copy, and the fields that are folded."""
        computed, lasts = view.folded_columns(layout)
        starts = {layout.by_key[key]: start for key, start in self._starts.items()}
        copied = [column for column in starts if column not in computed]
        passes = [
            (from_last, *_kernel_tables(group, starts))
            for from_last in (False, True)
            if (group := [column for column in copied if (column in lasts) == from_last])
        ]
        return view, passes, [(index, c.key) for index, c in enumerate(computed) if c in starts]

    def __call__(self, drawn: Sequence[Sequence[Part]], places: Sequence[Array]) -> Batch:
        """A part's own places count among those of its source."""
        shape, out = self._shape, np.empty(self._nbytes, np.uint8)
        arrays = {key: np.ndarray(size, dtype, out, at) for key, size, dtype, at in self._outputs}
        ids, chances, labels, folds = np.empty(shape[0], np.int64), np.empty(shape[0]), {}, []
        for (view, passes, computed), parts, own in zip(self._plans, drawn, places, strict=True):
            for source, selection, within in parts:
                at = own if within is None else own.take(within)
                selection = selection.resized(shape[1]) if view.shape else selection
                _place(selection.ids, selection.probabilities, at, ids, chances)
                lasts = selection.rows if selection.lasts is None else selection.lasts
                for from_last, inline, outside in passes:
                    rows = lasts if from_last else selection.rows
                    if inline is not None:
                        gather_inline(source.records, rows, at, inline, out)
                    if outside is not None and not gather_parts(
                        source.refs, source.blobs, rows, at, outside, out, EXPANDER
                    ):
                        raise damaged()
                if computed:
                    values = folded(view, source, selection).folded
                    folds += [(arrays[key], at, values[index]) for index, key in computed]
                for name, label in selection.labels.items():
                    if name not in labels:
                        filler = WHERE_ABSENT.get(name, 0)
                        labels[name] = np.full((shape[0], *label.shape[1:]), filler, label.dtype)
                    labels[name][at] = label
        for column, start, size in self._stacks:
            transpose_each(out[start : start + size], column.parts, column.pixels, column.run)
        for array, at, folded_values in folds:
            array[at] = folded_values
        fields = {key: torch.from_numpy(array) for key, array in arrays.items()}
        batch = Batch(fields, shape, ids, chances, 0.0)
        for name, label in labels.items():
            setattr(batch, name, torch.from_numpy(label))
        return batch


@kernel
def _place(ids: Array, chances: Any, places: Array, all_ids: Array, all_chances: Array) -> None:
    """`chances` is an array, or one number for all."""
    each = np.broadcast_to(chances, ids.shape)
    for index, place in enumerate(places):
        all_ids[place], all_chances[place] = ids[index], each[index]
