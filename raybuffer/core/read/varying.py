"""Reading fields of varying size, as lists or padded."""

import math
from typing import Any

import numpy as np
import torch

from raybuffer.core.field import is_bfloat16
from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.compression import expand
from raybuffer.core.rows.layout import Column
from raybuffer.core.rows.text import decoded
from raybuffer.core.tensors import as_tensor


def varying_values(source: Source, column: Column, rows: np.ndarray) -> list[np.ndarray]:
    """Each row's value, still in the source's memory on the host. Padding gives an empty one."""
    return _values(column, references(source, column, rows), source.blobs)


def text_values(source: Source, column: Column, rows: np.ndarray) -> list[Any]:
    """Each row's string or bytes. From a device, they all come in one copy."""
    assert column.text is not None
    refs, blobs = source.comparable_blobs(references(source, column, rows))
    return decoded(column.text, _values(column, refs, blobs))


def references(source: Source, column: Column, rows: np.ndarray) -> np.ndarray:
    refs = source.refs[rows.ravel(), column.references]
    refs[rows.ravel() < 0] = 0
    return refs


def shapes_of(column: Column, refs: np.ndarray) -> np.ndarray:
    shapes = np.full((len(refs), len(column.shape)), [size or 0 for size in column.shape])
    shapes[:, column.axes] = refs[:, 1:, 0]
    return shapes


def longest(column: Column, shapes: np.ndarray) -> list[int]:
    """The shape that values of these shapes are padded to."""
    return [
        int(shapes[:, a].max(initial=0)) if n is None else n for a, n in enumerate(column.shape)
    ]


def lengths_of(column: Column, shapes: np.ndarray, leading: torch.Size) -> np.ndarray:
    axes = (len(column.axes),) if len(column.axes) > 1 else ()
    return np.ascontiguousarray(shapes[..., column.axes]).reshape((*leading, *axes))


def _values(column: Column, refs: np.ndarray, blobs: np.ndarray) -> list[np.ndarray]:
    values = []
    for (offset, stored), shape in zip(
        refs[:, 0].tolist(), shapes_of(column, refs).tolist(), strict=True
    ):
        blob: Any = blobs[offset : offset + stored]
        if column.compressed and stored:
            blob = expand(blob, math.prod(shape) * column.dtype.itemsize)
        values.append(np.ndarray(shape, column.dtype, blob))
    return values


def owned(values: list[np.ndarray]) -> list[torch.Tensor]:
    """A copy of each value."""
    convert = as_tensor if values and is_bfloat16(values[0].dtype) else torch.from_numpy
    return [convert(value.copy()) for value in values]


def padded(
    column: Column, values: list[np.ndarray], leading: torch.Size
) -> tuple[torch.Tensor, np.ndarray]:
    """The values stacked, and their true sizes along the varying axes."""
    sizes = np.array([value.shape for value in values], np.int64).reshape(-1, len(column.shape))
    shape = longest(column, sizes)
    fills_all = column.pad == "edge" and sizes.all()
    stacked = (np.empty if fills_all else np.zeros)((len(values), *shape), column.dtype)
    if fills_all and column.axes == (0,):
        for row, value in zip(stacked, values, strict=True):
            row[: len(value)], row[len(value) :] = value, value[-1]
    else:
        for row, value in zip(stacked, values, strict=True):
            _fill(row, value, column)
    return as_tensor(stacked).view(*leading, *shape), lengths_of(column, sizes, leading)


def _fill(row: Any, value: Any, column: Column) -> None:
    filled = [slice(size) for size in value.shape]
    row[tuple(filled)] = value
    for axis in column.axes if column.pad == "edge" and all(value.shape) else ():
        size = value.shape[axis]
        before, after = filled[:axis], filled[axis + 1 :]
        row[(*before, slice(size, None), *after)] = row[(*before, slice(size - 1, size), *after)]
        filled[axis] = slice(None)
