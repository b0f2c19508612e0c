"""Copying selected samples into a Batch, from one source or several."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from raybuffer.core.batch import Batch
from raybuffer.core.field import Key, Name, is_bfloat16, label
from raybuffer.core.read.on_device import Gathering, listed
from raybuffer.core.read.on_host import Allocation, Copier
from raybuffer.core.read.parts import Part
from raybuffer.core.read.requests import Delivery
from raybuffer.core.read.varying import owned, padded, text_values, varying_values
from raybuffer.core.rows.copying import IN_ORDER
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.spec import View
from raybuffer.core.tensors import as_tensor
from raybuffer.core.views.folding import folded_values

_from_numpy = torch.from_numpy


class Assembler:
    """Makes batches of one size and form. What does not change between them is worked out once."""

    def __init__(
        self, layout: Layout, view: View, n: int, fields: tuple[Name, ...] | None, steps: int = 0
    ) -> None:
        """`steps` is a batch's longest, where the view leaves that open."""
        self._view, self._n, self._steps = view, n, steps or view.steps
        self._by_steps = None
        if None in view.shape and not steps:
            self._by_steps = partial(assembler, layout, view, n, fields)
        self._shape = torch.Size((n, self._steps) if view.shape else (n,))
        self._columns = layout.select(fields)
        computed, self._lasts = view.folded_columns(layout)
        self._folded = [
            (index, column.key, as_tensor if is_bfloat16(column.dtype) else _from_numpy)
            for index, column in enumerate(computed)
            if column in self._columns
        ]
        fixed = [c for c in self._columns if not c.axes and c not in computed]
        self._varying = [column for column in self._columns if column.axes]
        self._unvarying = [column for column in self._columns if not column.axes]
        self._order: dict[Key, Any] = dict.fromkeys(column.key for column in self._columns)

        self._allocation = Allocation(fixed, self._shape)
        self._copier = Copier(fixed, self._lasts, self._allocation)
        self._outputs = [
            (
                c.key,
                (*self._shape, *c.shape),
                np.dtype(np.int16) if is_bfloat16(c.dtype) else c.dtype,
                self._allocation.starts[c.key],
            )
            for c in fixed
        ]
        self._bfloats = [column.key for column in fixed if is_bfloat16(column.dtype)]

    def __call__(self, parts: Sequence[Part], beta: float) -> Batch:
        if self._by_steps is not None:
            steps = max(part.selection.longest for part in parts) or 1
            parts = [part._replace(selection=part.selection.resized(steps)) for part in parts]
            return self._by_steps(steps)(parts, beta)
        device = parts[0].source.device
        gathering = None if device is None else Gathering(parts, self._view, self._shape)
        fields = self._from_host(parts) if gathering is None else gathering.fixed(self._unvarying)
        if is_whole := len(parts) == 1 and parts[0].places is None:
            ids, probabilities = parts[0].selection.ids.copy(), parts[0].selection.probabilities
        else:
            ids, probabilities = self._joined(parts, "ids"), parts[0].selection.probabilities
            if any(type(part.selection.probabilities) is not float for part in parts):
                probabilities = self._joined(parts, "probabilities")
        if device is None:
            batch = Batch(fields, self._shape, ids, probabilities, beta)
        else:
            batch = Batch(fields, self._shape, ids, probabilities, beta, device)
        if self._varying:
            self._add_varying(batch, parts, gathering)
        for name, values in parts[0].selection.labels.items():
            if is_whole:
                values = values.copy()
            else:
                values = self._scatter(parts, [part.selection.labels[name] for part in parts])
            setattr(batch, name, values if name[0] == "_" else batch._placed(values))
        return batch

    def _from_host(self, parts: Sequence[Part]) -> dict[Key, Any]:
        out = np.empty(self._allocation.nbytes, np.uint8)
        for source, selection, places in parts:
            self._copier.copy(source, selection, IN_ORDER if places is None else places, out)
        if self._allocation.stacks:
            self._allocation.interleave(out)
        fields = {
            key: _from_numpy(np.ndarray(shape, dtype, out, at))
            for key, shape, dtype, at in self._outputs
        }
        for key in self._bfloats:
            fields[key] = fields[key].view(torch.bfloat16)
        if self._folded:
            fields = self._order | fields
            each = [folded_values(self._view, part.source, part.selection) for part in parts]
            for index, key, convert in self._folded:
                if parts[0].places is not None:
                    each[0][index] = self._scatter(parts, [own[index] for own in each])
                fields[key] = convert(each[0][index])
        return fields

    def _add_varying(
        self, batch: Batch, parts: Sequence[Part], gathering: Gathering | None
    ) -> None:
        fields, steps = batch._fields, self._steps
        for column in self._varying:
            if column.pad:
                fields[column.key], lengths = (
                    padded(column, self._values(parts, column), self._shape)
                    if gathering is None
                    else gathering.padded(column)
                )
                batch.lengths[label(column.key)] = batch._placed(lengths)
                continue
            values = self._values(parts, column)
            if self._view.shape:
                values = [values[i : i + steps] for i in range(0, len(values), steps)]
            fields[column.key] = values
        batch._fields = self._order | fields

    def _values(self, parts: Sequence[Part], column: Column) -> list[Any]:
        """A varying field of every step, in the batch's order. One to pad is not copied yet."""
        steps = self._steps
        values: list[Any] = [None] * (self._n * steps)
        for part in parts:
            source, rows = part.source, part.rows_of(column, self._lasts)
            if column.text:
                own = text_values(source, column, rows)
            elif source.device is not None:
                own = listed(source, column, rows)
            else:
                own = varying_values(source, column, rows)
                own = own if column.pad else owned(own)
            if part.places is None:
                return own
            for index, place in enumerate(part.places.tolist()):
                values[place * steps : (place + 1) * steps] = own[
                    index * steps : (index + 1) * steps
                ]
        return values

    def _joined(self, parts: Sequence[Part], name: str) -> np.ndarray:
        return self._scatter(parts, [getattr(part.selection, name) for part in parts])

    def _scatter(self, parts: Sequence[Part], values: list[Any]) -> np.ndarray:
        first = np.asarray(values[0])
        joined = np.empty((self._n, *first.shape[1:]), first.dtype)
        for part, value in zip(parts, values, strict=True):
            joined[slice(None) if part.places is None else part.places] = value
        return joined


assembler = lru_cache(maxsize=256)(Assembler)


def deliver(view: View, parts: Sequence[Part], delivery: Delivery, evicted: int = 0) -> Any:
    """The result of a read: the parts' samples as one batch, in the form that was asked for."""
    if parts:
        n = (
            len(parts[0].selection.ids)
            if len(parts) == 1
            else sum(len(p.selection.ids) for p in parts)
        )
        make = assembler(parts[0].source.layout, view, n, delivery.fields)
        batch = make(parts, delivery.beta or 0.0)
    else:  # no schema yet
        batch = Batch({}, torch.Size((0,)), np.empty(0, np.int64), 1.0, 0.0)
    if evicted:
        batch.evicted = evicted
    if delivery.consumer is not None:
        batch.consumer = delivery.consumer
    if delivery.device is not None and delivery.device != str(batch._device):
        batch = batch.to(delivery.device)
    return batch if delivery.finish is None else delivery.finish(batch)
