"""One step, in the loose forms that the kinds accept, brought to the form of a row."""

import dataclasses
import math
from typing import Any

import numpy as np

from raybuffer.core.field import MAX_DEPTH, Key, Schema, flatten, nest
from raybuffer.core.rows.converting import field_array, is_group, is_tensor, unwrapped

Step = Any  # a dict or a TensorDict of one row's fields
Shapes = dict[str, Any] | None  # a schema with each Field's shape in its place

# Below this, sharing saves little, and costs a comparison a write and an indirection a read.
LARGE_BYTES = 4096


def shapes_of(schema: Schema | None) -> Shapes:
    if schema is None:
        return None
    return nest({key: field.shape for key, field in flatten(schema).items()})


def following(schema: Any, name: str) -> Any:
    """The schema of the next value of `name`, whose large parts are not stored twice."""
    fields = flatten({name: schema})
    for key, field in fields.items():
        if math.prod(size or 0 for size in field.shape) * field.dtype.itemsize >= LARGE_BYTES:
            fields[key] = dataclasses.replace(field, next_of=key)
    return nest(fields)[name]


def fit(step: Step, shapes: Shapes, prefix: Key = ()) -> Step:
    """Drops or adds a leading axis of 1, and shapes single numbers. The buffer refuses the rest."""
    if shapes is None:
        return step
    if isinstance(step, tuple):  # a value of a Tuple space
        step = {str(index): part for index, part in enumerate(step)}
    elif type(step) is not dict and not is_group(step):
        return step
    fitted = {}
    for name, value in step.items():
        shape = shapes.get(name)
        if type(shape) is dict:
            value = fit(value, shape, (*prefix, name))
        elif shape is not None and getattr(value, "shape", None) != shape:
            value = _reshaped((*prefix, name), value, shape)
        fitted[name] = value
    return fitted


def _reshaped(key: Key, value: Any, shape: tuple[int, ...]) -> Any:
    if not shape and type(value) in (float, int, bool, str, bytes):  # the quickest to store
        return value
    on_gpu = is_tensor(value) and value.is_cuda
    if not shape and not on_gpu:
        if is_tensor(value) and value.numel() == 1:
            return value.item()
        if (text := _one_text(key, value)) is not None:
            return text
    array = value if on_gpu else field_array(key, value)
    differs_by_axis = array.shape == (1, *shape) or (1, *array.shape) == shape
    is_single = math.prod(array.shape) == 1 and shape in ((), (1,))
    return array.reshape(shape) if differs_by_axis or is_single else array


def _one_text(key: Key, value: Any) -> str | bytes | None:
    value = unwrapped(key, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUST":
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str | bytes) else None


def as_rows(step: Step) -> Step:
    """A step as a batch of one row."""
    if not is_group(step):
        return step
    return _with_leading_axis(step, ())


def _with_leading_axis(value: Any, key: Key) -> Any:
    if is_group(value) and len(key) < MAX_DEPTH:
        return {name: _with_leading_axis(part, (*key, name)) for name, part in value.items()}
    # A Python number stays one, for its dtype is the buffer's to choose.
    has_axes = getattr(value, "ndim", None) is not None and not isinstance(value, str | bytes)
    return value[None] if has_axes else [value]
