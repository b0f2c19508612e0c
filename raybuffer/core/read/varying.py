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
from raybuffer.core.tensors import as_tensor, torch_dtype


def varying_values(source: Source, column: Column, rows: np.ndarray) -> list[Any]:
    """Each row's value, flattened, still in the source's memory. Padding gives an empty one.

    On the host they are arrays, which NumPy slices several times faster than torch does.
    """
    return _values(column, _references(source, column, rows), source.blobs)


def text_values(source: Source, column: Column, rows: np.ndarray) -> list[Any]:
    """Each row's string or bytes. From a device, they all come in one copy."""
    assert column.text is not None
    refs, blobs = source.comparable_blobs(_references(source, column, rows))
    return decoded(column.text, _values(column, refs, blobs))


def _references(source: Source, column: Column, rows: np.ndarray) -> np.ndarray:
    refs = source.refs[rows.ravel(), column.references]
    refs[rows.ravel() < 0] = 0
    return refs


def _values(column: Column, refs: np.ndarray, blobs: Any) -> list[Any]:
    shapes = np.tile([size or 0 for size in column.shape], (len(refs), 1))
    shapes[:, column.axes] = refs[:, 1:, 0]
    dtype, is_on_device, values = torch_dtype(column.dtype), isinstance(blobs, torch.Tensor), []
    for (offset, stored), shape in zip(refs[:, 0].tolist(), shapes.tolist(), strict=True):
        blob = blobs[offset : offset + stored]
        if is_on_device:
            value = blob.view(dtype).view(shape) if stored else blob.new_empty(shape, dtype=dtype)
        else:
            if column.compressed and stored:
                blob = expand(blob, math.prod(shape) * column.dtype.itemsize)
            value = np.ndarray(shape, column.dtype, blob)
        values.append(value)
    return values


def owned(values: list[Any]) -> list[torch.Tensor]:
    """A copy of each value."""
    if values and isinstance(values[0], torch.Tensor):
        return [value.clone() for value in values]
    convert = as_tensor if values and is_bfloat16(values[0].dtype) else torch.from_numpy
    return [convert(value.copy()) for value in values]


def padded(
    column: Column, values: list[Any], leading: torch.Size, device: torch.device
) -> tuple[torch.Tensor, np.ndarray]:
    """The values stacked, and their true sizes along the varying axes."""
    sizes = np.array([value.shape for value in values], np.int64).reshape(-1, len(column.shape))
    shape = [
        int(sizes[:, a].max(initial=0)) if n is None else n for a, n in enumerate(column.shape)
    ]
    fills_all = column.pad == "edge" and sizes.all()
    stacked: Any
    if values and isinstance(values[0], np.ndarray):
        stacked = (np.empty if fills_all else np.zeros)((len(values), *shape), column.dtype)
    else:
        stacked = torch.zeros((len(values), *shape), dtype=torch_dtype(column.dtype), device=device)
    if fills_all and column.axes == (0,):
        for row, value in zip(stacked, values, strict=True):
            row[: len(value)], row[len(value) :] = value, value[-1]
    else:
        for row, value in zip(stacked, values, strict=True):
            _fill(row, value, column)
    axes = (len(column.axes),) if len(column.axes) > 1 else ()
    lengths = np.ascontiguousarray(sizes[:, column.axes]).reshape((*leading, *axes))
    stacked = as_tensor(stacked) if isinstance(stacked, np.ndarray) else stacked
    return stacked.view(*leading, *shape), lengths


def _fill(row: Any, value: Any, column: Column) -> None:
    filled = [slice(size) for size in value.shape]
    row[tuple(filled)] = value
    for axis in column.axes if column.pad == "edge" and all(value.shape) else ():
        size = value.shape[axis]
        before, after = filled[:axis], filled[axis + 1 :]
        row[(*before, slice(size, None), *after)] = row[(*before, slice(size - 1, size), *after)]
        filled[axis] = slice(None)
