"""Copying selected samples from rows on a device. Nothing here waits for it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raybuffer.core.field import Key, is_float
from raybuffer.core.read.parts import Part
from raybuffer.core.read.varying import lengths_of, longest, references, shapes_of
from raybuffer.core.rows.layout import Column
from raybuffer.core.spec import View
from raybuffer.core.tensors import signed, torch_dtype
from raybuffer.core.transfers import uploaded
from raybuffer.core.views.view import Pairs


class Gathering:
    """One batch's reads. Each field is gathered from each part, and then put in order."""

    def __init__(self, parts: Sequence[Part], view: View, shape: torch.Size) -> None:
        self._parts, self._view, self._shape = parts, view, shape
        self._device = parts[0].source.device
        self._folded, self._lasts = view.folded_columns(parts[0].source.layout)
        self._order = None
        if parts[0].places is not None:
            order = np.empty(shape[0], np.int32)
            order[np.concatenate([part.places for part in parts])] = np.arange(shape[0])
            (self._order,) = uploaded([order], self._device)

    def fixed(self, columns: list[Column]) -> dict[Key, torch.Tensor]:
        pieces = zip(*(self._fixed(part, columns) for part in self._parts), strict=True)
        return {c.key: self._in_order(c, own) for c, own in zip(columns, pieces, strict=True)}

    def padded(self, column: Column) -> tuple[torch.Tensor, np.ndarray]:
        """The values stacked, and their true sizes along the varying axes."""
        refs = [
            references(part.source, column, part.rows_of(column, self._lasts))
            for part in self._parts
        ]
        shapes = [shapes_of(column, each) for each in refs]
        shape, steps = longest(column, np.concatenate(shapes)), self._shape[1:].numel()
        pieces, sizes = [], np.empty((self._shape[0], steps, len(shape)), np.int64)
        for part, own_refs, own in zip(self._parts, refs, shapes, strict=True):
            pieces.append(_padded(part.source.blobs, column, own_refs[:, 0, 0], own, shape))
            places = slice(None) if part.places is None else part.places
            sizes[places] = own.reshape(-1, steps, len(shape))
        return self._in_order(column, pieces), lengths_of(column, sizes, self._shape)

    def _fixed(self, part: Part, columns: list[Column]) -> list[torch.Tensor]:
        folder, selection = _DeviceFolder(part), part.selection
        values: Sequence[torch.Tensor] = ()
        if selection.others is not None:
            values = self._view.fold(folder, part.source.layout, selection)
        elif selection.folded:
            values = list(map(signed, uploaded(selection.folded, self._device)))
        worked_out = dict(zip(self._folded, values, strict=True))
        return [
            worked_out[c] if c in worked_out else folder.gather(c, part.rows_of(c, self._lasts))
            for c in columns
        ]

    def _in_order(self, column: Column, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        values = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        if len(self._shape) > 1:
            values = values.view(*self._shape, *values.shape[1:])
        if self._order is not None:
            values = values.index_select(0, self._order)
        if column.dtype.kind == "u" and not values.is_floating_point():  # it came as `signed`
            return values.view(torch_dtype(column.dtype))
        return values


class _DeviceFolder:
    """Reads the rows that one selection names. Their indices go to the device in one copy."""

    def __init__(self, part: Part) -> None:
        source: Any = part.source
        self._source = source
        named = part.selection.rows, part.selection.lasts, part.selection.others
        wanted = [each for each in named if each is not None]
        self._indices = dict(zip(map(id, wanted), source.indices(*wanted), strict=True))

    def gather(self, column: Column, rows: np.ndarray) -> torch.Tensor:
        return self._source.gather(column, rows, self._indices[id(rows)])

    def weighted_sum(self, column: Column, rows: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        dtype, weights = torch_dtype(column.dtype), weights.reshape(-1, *[1] * len(column.shape))
        values = self.gather(column, rows).view(dtype).double().view(*rows.shape, *column.shape)
        sums = (values * uploaded([weights], self._source.device)[0]).sum(1)
        return sums.to(dtype if is_float(column.dtype) else torch.float32)

    def replaced(
        self, pairs: Pairs, rows: np.ndarray, others: np.ndarray, where: np.ndarray
    ) -> list[torch.Tensor]:
        (mask,) = uploaded([where], self._source.device)
        return [
            self.gather(new, others).where(
                mask.view(-1, *[1] * len(old.shape)), self.gather(old, rows)
            )
            for old, new in pairs
        ]


def listed(source: Any, column: Column, rows: np.ndarray) -> list[torch.Tensor]:
    """Each row's value of a varying field, as views of one copy. Padding gives an empty one."""
    refs, dtype = references(source, column, rows), torch_dtype(column.dtype)
    shapes, entry = shapes_of(column, refs), _entry(column)
    counts = shapes[:, : column.axes[-1] + 1].prod(axis=1)
    entries = source.blobs.runs(refs[:, 0, 0], counts, math.prod(entry) * column.dtype.itemsize)
    values = _typed(entries, dtype, (len(entries), *entry)).split_with_sizes(counts.tolist())
    if column.axes == (0,):
        return list(values)
    return [value.view(shape) for value, shape in zip(values, shapes.tolist(), strict=True)]


def _padded(
    blobs: Any, column: Column, offsets: np.ndarray, shapes: np.ndarray, shape: list[int]
) -> torch.Tensor:
    """Works out on the device where each entry lies. Past a value's end, that is its last."""
    device, axes = blobs.device, column.axes[-1] + 1
    size = math.prod(_entry(column)) * column.dtype.itemsize
    starts, sizes = uploaded([offsets, shapes.T[:axes]], device)
    by_row = (-1, *[1] * axes)
    within: Any = 0
    is_padding: Any = False
    for axis in range(axes):
        places = torch.arange(shape[axis], device=device).view(
            shape[axis], *[1] * (axes - axis - 1)
        )
        own = sizes[axis].view(by_row)
        within = within * own + torch.minimum(places, own - 1)
        is_padding = is_padding | ((own == 0) if column.pad == "edge" else (places >= own))
    index = starts.view(by_row) + within * size
    entries = blobs.at(index.view(-1), size, offsets)
    entries.masked_fill_(is_padding.expand(index.shape).reshape(-1, 1), 0)
    return signed(_typed(entries, torch_dtype(column.dtype), (len(offsets), *shape)))


def _entry(column: Column) -> tuple[int, ...]:
    """The shape after the last axis that varies."""
    return column.shape[column.axes[-1] + 1 :]


def _typed(entries: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not entries.numel():
        return entries.new_empty(shape, dtype=dtype)
    return entries.view(-1).view(dtype).view(shape)
