"""Working out a schema from an example."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.field import MAX_DEPTH, MAX_FIELDS, Field, Key, Name, label, nest, under
from raybuffer.core.rows.converting import field_array, is_group, is_tensor, refusal


def schema_of(x: Any) -> dict[str, Any]:
    """The schema of one example row, or of a dict of Gymnasium spaces.

    The two may be mixed, and a `Field` stands for itself. A Tuple space's parts are named "0",
    "1" and so on.
    """
    return infer_schema(x, leading=0)


def infer_schema(rows: Any, leading: int, summed: tuple[Name, ...] = ()) -> dict[str, Any]:
    """The schema of rows whose first `leading` axes count rows."""
    if not is_group(rows):
        raise SchemaError(f"Rows must be a dict or a TensorDict of fields, not {shown(rows)}.")
    leaves: dict[Key, Any] = {}
    for key, value in _leaves(rows, ()):
        leaves[key] = value
        if len(leaves) > MAX_FIELDS:
            raise SchemaError(f"A row has more than the limit of {MAX_FIELDS:,} fields.")
    floats = {key for name in ("reward", *summed) for key in under(name, leaves)}
    return nest({key: _field(key, value, leading, key in floats) for key, value in leaves.items()})


def _is_space(value: Any) -> bool:
    return hasattr(value, "sample") and hasattr(value, "contains")


def _leaves(group: Any, prefix: Key) -> Iterator[tuple[Key, Any]]:
    where = f'"{label(prefix)}"' if prefix else "A row"
    if len(prefix) >= MAX_DEPTH:
        raise SchemaError(f"{where} nests deeper than the limit of {MAX_DEPTH}.")
    items = list(group.items())
    if not items:
        raise SchemaError(f"{where} has no fields.")
    for name, value in items:
        if not isinstance(name, str):
            raise SchemaError(f"{where} has a field name that is not a string: {shown(name)}.")
        if _is_space(value) and type(value).__name__ == "Tuple":
            value = {str(index): space for index, space in enumerate(value.spaces)}
        if is_group(value):
            yield from _leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _field(key: Key, value: Any, leading: int, ints_are_floats: bool) -> Field:
    if isinstance(value, Field):
        return value
    if _is_space(value):
        if value.shape is None or value.dtype is None:
            raise ConfigError(
                f'field "{label(key)}": a {type(value).__name__} space is not supported. '
                f"Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
            )
        return Field(value.shape, value.dtype)
    if is_tensor(value):
        shape, dtype = tuple(value.shape), value.dtype
    else:
        array = field_array(key, value)
        shape, dtype = array.shape, array.dtype
        if _is_python(value) and (dtype.kind == "f" or (dtype.kind == "i" and ints_are_floats)):
            dtype = np.float32
    if len(shape) < leading:
        raise refusal(key, f"shape {shape} lacks the leading axes that count rows")
    try:
        return Field(shape[leading:], dtype)
    except ConfigError as error:
        raise refusal(key, str(error).rstrip(".")) from None


def _is_python(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) in (int, float, list, tuple)
