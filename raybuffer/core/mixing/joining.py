"""Interleaving batches that were copied apart, for GPUs, and what else a `Gatherer` cannot copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from raybuffer.core.batch import Batch
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import Field, Key, is_text, label
from raybuffer.core.mixing.gathering import WHERE_ABSENT
from raybuffer.core.tensors import moved, signed, torch_dtype
from raybuffer.core.transfers import uploaded


class Piece(NamedTuple):
    """One source's samples, and where they go in the joined batch."""

    batch: Batch
    places: np.ndarray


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
        self._order = np.empty(self._n, np.int64)
        self._order[np.concatenate([piece.places for piece in pieces])] = np.arange(self._n)
        self._gpu_order = uploaded([self._order], self._gpu)[0] if self._gpu else None

    def batch(self, fields: dict[Key, Field]) -> Batch:
        batches, first = self._batches, self._batches[0]
        if any(batch._fields.keys() != first._fields.keys() for batch in batches):
            raise SchemaError("A buffer's fields were reset under this read.")
        values = {key: self._field(key, fields[key]) for key in first._fields}
        ids, chances = np.empty(self._n, np.int64), np.empty(self._n)
        for own, places in self._pieces:
            ids[places], chances[places] = own._ids, own._probabilities
        batch = Batch(values, torch.Size((self._n, *self._steps)), ids, chances, 0.0)
        batch._device = self._gpu or batch._device
        for name in first.lengths:
            batch.lengths[name] = self._tensor([each.lengths[name] for each in batches])
        companions = [each._companions() for each in batches]
        for name in {name: None for each in companions for name in each}:
            if name in WHERE_ABSENT or all(name in each for each in companions):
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

    def _companion(self, name: str, companions: list[dict[str, Any]]) -> Any:
        values: list[Any] = [
            each[name] if name in each else np.full(batch._shape, WHERE_ABSENT[name])
            for batch, each in zip(self._batches, companions, strict=True)
        ]
        values = [torch.from_numpy(each) if type(each) is np.ndarray else each for each in values]
        if name[0] != "_":
            return self._tensor(values)
        return self._tensor(values, padding=-1, stays_on_host=True).numpy()

    def _tensor(
        self, values: list[torch.Tensor], padding: int = 0, stays_on_host: bool = False
    ) -> torch.Tensor:
        if self._steps and values[0].ndim > 1:
            values = [_grown(value, 1, self._steps[0], False, padding) for value in values]
        order = torch.from_numpy(self._order)
        if self._gpu_order is not None and not stays_on_host:
            order = self._gpu_order
        stacked = torch.cat([signed(moved(value, order.device)) for value in values])
        return stacked.index_select(0, order).view(values[0].dtype)

    def _list(self, values: list[list[Any]], field: Field) -> list[Any]:
        stacked = [sample for own in values for sample in self._placed(own)]
        for sample in stacked if self._steps else ():
            sample += [self._empty(field) for _ in range(len(sample), self._steps[0])]
        return [stacked[index] for index in self._order.tolist()]

    def _placed(self, value: Any) -> Any:
        if self._gpu and isinstance(value, list):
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
