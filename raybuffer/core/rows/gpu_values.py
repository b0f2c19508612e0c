"""Checked values that are still on a GPU: converting them there, or bringing them to the host."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from raybuffer.core.field import is_float
from raybuffer.core.rows.converting import cast
from raybuffer.core.rows.layout import Layout
from raybuffer.core.tensors import numpy_dtype, signed, torch_dtype
from raybuffer.core.transfers import Download, uploaded

_EXACT_IN_A_DOUBLE = 2.0**53


def gpu_tensors(values: list[Any]) -> Iterator[torch.Tensor]:
    """Among what `many_values` gave, which leaves no other tensor."""
    for value in values:
        for each in value if type(value) is list else (value,):
            if type(each) is not np.ndarray:
                yield each


def is_on_host(values: list[Any]) -> bool:
    for value in values:
        if type(value) is not np.ndarray and not (type(value) is list and is_on_host(value)):
            return False
    return True


def on_host(layout: Layout, values: list[Any]) -> list[Any]:
    """Every value as an array of its field's dtype. Those on a GPU come in one copy."""
    if is_on_host(values):
        return values
    arrays = iter(Download(list(gpu_tensors(values))).arrays())

    def brought(column: Any, value: Any) -> Any:
        if type(value) is list:
            return [brought(column, each) for each in value]
        return value if type(value) is np.ndarray else cast(column.key, next(arrays), column.dtype)

    return list(map(brought, layout.columns, values))


def cannot_be_refused(layout: Layout, values: list[Any]) -> bool:
    """Whether they are known, unseen, to fit their fields."""
    return all(
        is_on_host([value]) or (type(value) is not list and _always_fits(value.dtype, column.dtype))
        for column, value in zip(layout.columns, values, strict=True)
    )


def converted(tensor: torch.Tensor, dtype: np.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The tensor in that dtype; and, unless it is sure, whether `cast` would plainly agree."""
    if tensor.dtype is torch_dtype(dtype):
        return tensor, None
    result = tensor.to(torch_dtype(dtype))
    if _always_fits(tensor.dtype, dtype):
        return result, None
    if tensor.is_floating_point() and is_float(dtype):
        return result, (result.isfinite() == tensor.isfinite()).all()
    wide = tensor.double()
    return result, ((result.double() == wide) & (wide.abs() < _EXACT_IN_A_DOUBLE)).all()


def rows_at(values: list[Any], kept: np.ndarray) -> list[Any]:
    """Some rows of each value, wherever it is."""
    chosen: list[Any] = []
    indices: dict[torch.device, torch.Tensor] = {}
    for value in values:
        if type(value) is np.ndarray:
            chosen.append(value.take(kept, axis=0))
        elif type(value) is list:
            chosen.append([value[row] for row in kept])
        else:
            if value.device not in indices:
                indices[value.device] = uploaded([kept], value.device)[0]
            chosen.append(signed(value).index_select(0, indices[value.device]).view(value.dtype))
    return chosen


@lru_cache
def _always_fits(given: torch.dtype, dtype: np.dtype) -> bool:
    source = numpy_dtype(given)
    rounds = source.kind in "iu" and source.itemsize >= dtype.itemsize and is_float(dtype)
    return bool(np.can_cast(source, dtype)) and not rounds  # NumPy calls int64 to float64 safe
