"""From the values of Gymnasium's spaces to those of the fields that hold them.

Only the space tells a tuple of parts from a sequence, or from one value for each environment.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key, flatten, is_text, label, nest
from raybuffer.core.rows.converting import cast, field_array, refusal

Values = dict[Key, Any]
Reader = Callable[[Any], Values]


def reader(space: Any, key: Key, envs: int | None) -> Reader:
    """What copies a value into the fields under `key`, since environments reuse and edit theirs.

    With `envs`, the value is a vector environment's. Text and sequences then become object arrays.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space)
        readers = {name: reader(part, (*key, str(name)), envs) for name, part in parts}
        return partial(_group, key, readers)
    fields = flatten(rb.schema_of(nest({key: space})))
    if isinstance(space, spaces.Sequence):
        one = partial(_sequence, key, fields, reader(space.feature_space, key, None), space.stack)
    elif is_text(fields[key].dtype):
        one = partial(_text, key, str if fields[key].dtype.kind == "U" else bytes)
    else:
        return partial(_array, key, fields[key].dtype)
    return one if envs is None else partial(_of_each, key, one, envs)


def _array(key: Key, dtype: np.dtype, value: Any) -> Values:
    return {key: cast(key, field_array(key, value), dtype).copy()}


def _text(key: Key, kind: type, value: Any) -> Values:
    if not isinstance(value, kind):
        raise refusal(key, f"its space holds a {kind.__name__}, not {checks.shown(value)}")
    return {key: value}


def _group(key: Key, readers: dict[Any, Reader], value: Any) -> Values:
    values: Values = {}
    for name, read in readers.items():
        try:
            part = value[str(name) if isinstance(value, Mapping) else name]
        except (LookupError, TypeError):
            raise rb.SchemaError(f'"{label(key)}" lacks "{name}" of its space.') from None
        values |= read(part)
    if isinstance(value, Mapping | tuple | list) and len(value) > len(readers):
        names = value if isinstance(value, Mapping) else range(len(value))
        extra = next(name for name in names if name not in readers)
        checks.warn(f'"{label(key)}/{extra}" is not in its space, so it is not stored.')
    return values


def _sequence(
    key: Key, fields: dict[Key, rb.Field], read: Reader, is_stacked: bool, value: Any
) -> Values:
    """An array for each field, whose first axis counts the sequence's elements."""
    if not (is_stacked and isinstance(value, Mapping)) and not _count(key, value, "a sequence"):
        return {leaf: _empty(field) for leaf, field in fields.items()}
    pieces = [read(value)] if is_stacked else [read(element) for element in value]
    values = {}
    for leaf, field in fields.items():
        arrays = [piece[leaf] if is_stacked else piece[leaf][None] for piece in pieces]
        if is_stacked and arrays[0].shape == (0,):
            arrays = [_empty(field)]
        for array in arrays:
            if array.shape[1:] != field.shape[1:] or not array.ndim:
                raise refusal(leaf, f"its space has shape {field.shape}, not {array.shape}")
        values[leaf] = np.concatenate(arrays)
    return values


def _empty(field: rb.Field) -> np.ndarray:
    return np.empty([size or 0 for size in field.shape], field.dtype)


def _of_each(key: Key, read: Reader, envs: int, value: Any) -> Values:
    if (count := _count(key, value, "one value for each environment")) != envs:
        raise refusal(key, f"there are {envs} environments, but {count} values")
    each = [read(part) for part in value]
    return {leaf: np.fromiter((one[leaf] for one in each), object, envs) for leaf in each[0]}


def _count(key: Key, value: Any, expected: str) -> int:
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise refusal(key, f"expected {expected}, but got {checks.shown(value)}")
    return len(value)
