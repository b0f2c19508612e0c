"""Checking users' rows against a layout."""

import math
from typing import Any

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import MAX_FIELD_BYTES, Key, holds_nothing, label, under
from raybuffer.core.rows.converting import (
    cast,
    field_array,
    is_tensor,
    refusal,
    stays_on_gpu,
    unwrapped,
)
from raybuffer.core.rows.groups import named_fields, parts_of
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.rows.text import encoded
from raybuffer.core.rows.tuples import warn_of_tuple

_LEFT_OUT = object()


def leaves(layout: Layout, rows: Any) -> list[Any]:
    """The value of each of the layout's fields. Refuses a missing or an unknown one."""
    found = given_fields(layout, rows)
    if len(found) < len(layout.columns):
        for key, field in layout.fields.items():
            if key not in found and not (found and (field.mutable or holds_nothing(field))):
                raise refusal(key, "it is missing")
    return [found.get(key, _LEFT_OUT) for key in layout.fields]


def given_fields(layout: Layout, rows: Any) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    _collect(layout, named_fields(rows), (), found)
    return found


def left_out(layout: Layout, rows: Any) -> np.ndarray:
    """For each mutable field, whether the rows lack it."""
    found = given_fields(layout, rows)
    return np.array([column.key not in found for column in layout.mutable], bool)


def _collect(layout: Layout, group: Any, prefix: Key, found: dict[Key, Any]) -> None:
    for name, value in group.items():
        key = (*prefix, name)
        if key in layout.fields:
            found[key] = value
        elif key in layout.groups:
            _collect(layout, parts_of(key, value), key, found)
        else:
            key = (*prefix, str(name))
            if "/" in key[-1] and under(label(key), layout.fields):
                raise refusal(key, 'it is nested, so write it as {"outer": {"inner": values}}')
            raise refusal(key, f"the buffer holds only {layout.names}")


def plain_values(layout: Layout, rows: Any) -> list[np.ndarray] | None:
    """Quickly, the arrays of a flat dict whose rows fit just as they are. Otherwise None."""
    if type(rows) is not dict or not layout.is_flat or len(rows) != len(layout.columns):
        return None
    values: list[np.ndarray] = []
    for column in layout.columns:
        value: Any = rows.get(column.key[0])
        if type(value) is not np.ndarray:
            if not (is_tensor(value) and value.is_cpu):
                return None
            try:
                value = value.numpy()
            except (TypeError, RuntimeError):  # bfloat16, or part of a graph
                return None
        shape = value.shape
        if value.dtype is not column.dtype or not shape or shape[1:] != column.shape:
            return None
        if values and shape[0] != len(values[0]):
            return None
        values.append(value)
    return values


def one_value(column: Column, value: Any, keep_tensors: bool = False) -> Any:
    """One row's value of a field, in the field's dtype unless it is kept on a GPU."""
    if value is _LEFT_OUT:
        return np.zeros([size or 0 for size in column.shape], column.dtype)
    if _is_plain_vector(column, value):
        return value
    if column.text:
        value = encoded(column.key, column.text, unwrapped(column.key, value))
    is_plain = type(value) is np.ndarray and value.dtype is column.dtype
    if keep_tensors and stays_on_gpu(value, column.dtype):
        value, is_plain = _detached(value), True
    array = value if is_plain else field_array(column.key, value)
    if array.shape != column.shape:
        if array.shape == (0,) and column.shape[:1] == (None,):  # [] cannot show its other sizes
            array = array.reshape([size or 0 for size in column.shape])
        fixed: list[int | None] = list(array.shape)
        for axis in column.axes if array.ndim == len(column.shape) else ():
            fixed[axis] = None
        if tuple(fixed) != column.shape:
            raise _wrong_shape(column, tuple(array.shape))
        if math.prod(array.shape) * column.dtype.itemsize > MAX_FIELD_BYTES:
            raise refusal(column.key, f"one value is over the limit of {MAX_FIELD_BYTES:,} bytes")
    return array if is_plain else cast(column.key, array, column.dtype)


def _is_plain_vector(column: Column, value: Any) -> bool:
    """As tokens are. It spares each row of them the general checks."""
    if type(value) is not np.ndarray or value.dtype is not column.dtype or column.text:
        return False
    return column.shape == (None,) and value.ndim == 1 and value.nbytes <= MAX_FIELD_BYTES


def many_values(
    layout: Layout, rows: Any, axes: int, keep_tensors: bool = False
) -> tuple[tuple[int, ...], list[Any]]:
    """The sizes of the leading `axes`, and each field's values with those axes flattened.

    A fixed field gives an array, and a varying one a list of arrays. With `keep_tensors`, CUDA
    tensors stay where they are, and their values are neither converted nor checked.
    """
    counted: tuple[Column, tuple[int, ...]] | None = None
    values = leaves(layout, rows)
    lacking = []
    for index, (column, value) in enumerate(zip(layout.columns, values, strict=True)):
        if value is _LEFT_OUT:
            lacking.append((index, column))
            continue
        if column.axes:
            leading, value = _varying(column, value, axes, keep_tensors)
        else:
            leading, value = _fixed(column, value, axes, keep_tensors)
        counted = counted or (column, leading)
        if leading != counted[1]:
            raise refusal(
                column.key,
                f'{_count(leading)} rows, but field "{label(counted[0].key)}" '
                f"has {_count(counted[1])}",
            )
        values[index] = value
    assert counted is not None
    for index, column in lacking:
        nothing, count = one_value(column, _LEFT_OUT), math.prod(counted[1])
        values[index] = [nothing] * count if column.axes else _repeated(nothing, count)
    return counted[1], values


def _repeated(value: np.ndarray, count: int) -> np.ndarray:
    return np.ndarray((count, *value.shape), value.dtype, value, 0, (0, *value.strides))


def _fixed(column: Column, value: Any, axes: int, keep_tensors: bool) -> tuple[Any, Any]:
    stays = keep_tensors and stays_on_gpu(value, column.dtype)
    array = _detached(value) if stays else field_array(column.key, value)
    shape = tuple(array.shape)
    if len(shape) < axes:
        raise refusal(column.key, f"shape {shape} lacks the leading axes that count rows")
    if shape[axes:] != column.shape:
        raise _wrong_shape(column, shape[axes:])
    if axes and type(value) is tuple and len(shape) > 1 and shape[0] == shape[1] > 1:
        warn_of_tuple(column.key, value)  # transposed, it would fit as well
    if not stays:
        array = cast(column.key, array, column.dtype)
    if axes != 1:
        array = array.reshape(math.prod(shape[:axes]), *column.shape)
    return shape[:axes], array


def _varying(column: Column, value: Any, axes: int, keep_tensors: bool) -> tuple[Any, list[Any]]:
    if axes == 0:
        return (), [one_value(column, value, keep_tensors)]
    value = unwrapped(column.key, value)
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        entry = column.text.__name__ if column.text else "array"
        raise refusal(column.key, f"expected a list with one {entry} a row, but got {shown(value)}")
    if axes == 1:
        arrays = [one_value(column, entry, keep_tensors) for entry in value]
        return (len(arrays),), arrays
    entries = [_varying(column, entry, axes - 1, keep_tensors) for entry in value]
    inner = {leading for leading, _ in entries} or {(0,) * (axes - 1)}
    if len(inner) > 1:
        raise refusal(column.key, "its steps hold unequal numbers of streams")
    return (len(entries), *inner.pop()), [array for _, arrays in entries for array in arrays]


def _detached(tensor: Any) -> Any:
    return tensor.detach() if tensor.requires_grad else tensor


def _wrong_shape(column: Column, shape: tuple[int, ...]) -> SchemaError:
    return refusal(column.key, f"rows have shape {shape}, but the buffer holds {column.shape}")


def _count(leading: tuple[int, ...]) -> str:
    return " x ".join(map(str, leading))
