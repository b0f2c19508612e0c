"""Interleaving batches that were copied apart, whatever their buffers' layouts and devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from raybuffer.core.batch import Batch
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import Field, Key, is_text, label
from raybuffer.core.native import kernel, memcpy
from raybuffer.core.tensors import moved, signed, torch_dtype
from raybuffer.core.transfers import uploaded

_WHERE_ABSENT = {"mask": True, "relabelled": False}  # for the samples of a view that has none


class Piece(NamedTuple):
    """A batch's samples from `start` on, as many as there are places for in the joined batch."""

    batch: Batch
    start: int
    places: np.ndarray

    def of(self, values: Any) -> Any:
        stop = self.start + len(self.places)
        return values if len(self.places) == len(self.batch._ids) else values[self.start : stop]


def joined(pieces: Sequence[Piece], fields: dict[Key, Field]) -> Batch:
    """If any piece is on a GPU, so is the result. It is padded to the longest of them all."""
    return _Joining(pieces).batch(fields)


class _Joining:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces, self._batches = pieces, [piece.batch for piece in pieces]
        self._n = sum(len(piece.places) for piece in pieces)
        self._steps = max(batch._shape[1:] for batch in self._batches)
        on_gpu = (batch._device for batch in self._batches if batch._device.type != "cpu")
        self._gpu = next(on_gpu, None)
        self._order: torch.Tensor | None = None
        if self._gpu is not None:
            order = np.argsort(np.concatenate([piece.places for piece in pieces]))
            (self._order,) = uploaded([order], self._gpu)

    def batch(self, fields: dict[Key, Field]) -> Batch:
        batches, first = self._batches, self._batches[0]
        if any(batch._fields.keys() != first._fields.keys() for batch in batches):
            raise SchemaError("A buffer's fields were reset under this read.")
        values = {key: self._field(key, fields[key]) for key in first._fields}
        ids, chances = np.empty(self._n, np.int64), np.empty(self._n)
        for piece in self._pieces:
            own = piece.batch._probabilities
            ids[piece.places] = piece.of(piece.batch._ids)
            chances[piece.places] = own if isinstance(own, float) else piece.of(own)
        batch = Batch(values, torch.Size((self._n, *self._steps)), ids, chances, 0.0)
        batch._device = self._gpu or batch._device
        for name in first.lengths:
            batch.lengths[name] = self._tensor([each.lengths[name] for each in batches])
        companions = [each._companions() for each in batches]
        for name in {name: None for each in companions for name in each}:
            if name in _WHERE_ABSENT or all(name in each for each in companions):
                setattr(batch, name, self._companion(name, companions))
        return batch

    def _field(self, key: Key, field: Field) -> Any:
        values = [batch._fields[key] for batch in self._batches]
        if isinstance(values[0], list):
            return self._list(values, field)
        if field.pad:
            leading = 1 + len(self._steps)
            for axis in (leading + at for at, size in enumerate(field.shape) if size is None):
                longest = max(value.shape[axis] for value in values)
                values = [_grown(value, axis, longest, field.pad == "edge") for value in values]
        if len({(value.dtype, value.shape[1 + len(self._steps) :]) for value in values}) > 1:
            raise SchemaError(
                f'field "{label(key)}" is not read alike from all of the mix\'s buffers. '
                f"Do their views sum the same fields?"
            )
        return self._tensor(values)

    def _companion(self, name: str, companions: list[dict[str, torch.Tensor]]) -> torch.Tensor:
        values = [
            each[name] if name in each else torch.from_numpy(np.full(b._shape, _WHERE_ABSENT[name]))
            for b, each in zip(self._batches, companions, strict=True)
        ]
        return self._tensor(values, -1 if name == "_row_ids" else 0, stays_on_host=name[0] == "_")

    def _tensor(
        self, values: list[torch.Tensor], padding: int = 0, stays_on_host: bool = False
    ) -> torch.Tensor:
        if self._steps and values[0].ndim > 1:
            values = [_grown(value, 1, self._steps[0], False, padding) for value in values]
        if self._gpu is not None and not stays_on_host:
            own = zip(self._pieces, values, strict=True)
            stacked = torch.cat([signed(moved(piece.of(value), self._gpu)) for piece, value in own])
            return stacked.index_select(0, self._order).view(values[0].dtype)  # type: ignore[arg-type]
        out = values[0].new_empty((self._n, *values[0].shape[1:]))
        size = out.nbytes // self._n
        for (_, start, places), value in zip(self._pieces, values, strict=True):
            value = value.contiguous()
            _scatter(value.data_ptr() + start * size, out.data_ptr(), size, places)
        return out

    def _list(self, values: list[list[Any]], field: Field) -> list[Any]:
        out: list[Any] = [None] * self._n
        for piece, own in zip(self._pieces, values, strict=True):
            for place, sample in zip(piece.places.tolist(), piece.of(own), strict=True):
                out[place] = self._placed(sample)
                if self._steps:
                    out[place] += [self._empty(field) for _ in range(len(sample), self._steps[0])]
        return out

    def _placed(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._placed(each) for each in value]
        return moved(value, self._gpu) if self._gpu and torch.is_tensor(value) else value

    def _empty(self, field: Field) -> Any:
        """What stands for a step of padding in a list."""
        if is_text(field.dtype):
            return "" if field.dtype.name == "str" else b""
        shape = [size or 0 for size in field.shape]
        return torch.empty(shape, dtype=torch_dtype(field.dtype), device=self._gpu or "cpu")


def _grown(
    value: torch.Tensor, axis: int, size: int, repeats_edge: bool, padding: int = 0
) -> torch.Tensor:
    if (had := value.shape[axis]) == size:
        return value
    bits, shape = signed(value), (*value.shape[:axis], size - had, *value.shape[axis + 1 :])
    is_edge = repeats_edge and had
    rest = bits.narrow(axis, had - 1, 1).expand(shape) if is_edge else bits.new_full(shape, padding)
    return torch.cat([bits, rest], axis).view(value.dtype)


@kernel
def _scatter(source: int, target: int, size: int, places: np.ndarray) -> None:
    for index in range(len(places)):
        memcpy(target + places[index] * size, source + index * size, size)
