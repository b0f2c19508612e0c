"""Working out a schema from an example."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.field import MAX_DEPTH, MAX_FIELDS, Field, Key, Name, label, nest, under
from raybuffer.core.rows.converting import field_array, is_group, is_tensor, refusal, unwrapped
from raybuffer.core.rows.groups import is_listed, named_fields, parts_of
from raybuffer.core.rows.spaces import is_space, space_fields
from raybuffer.core.rows.tables import is_struct
from raybuffer.core.rows.tuples import TupleReading, forms_array

_Splits = Callable[[Key, tuple[Any, ...]], bool]


def schema_of(x: Any) -> dict[str, Any]:
    """The schema of one example row, or of a dict of Gymnasium spaces.

    The two may be mixed, and a `Field` stands for itself. A Tuple space's parts are named "0",
    "1" and so on.
    """
    return infer_schema(x, leading=0)


def infer_schema(
    rows: Any, leading: int, summed: tuple[Name, ...] = (), count: int | None = None
) -> dict[str, Any]:
    """The schema of rows whose first `leading` axes count rows. `count` is the first's size."""
    rows = named_fields(rows)
    unsplit = _all_leaves(rows, leading, lambda *_: False)
    leaves = _all_leaves(rows, leading, TupleReading(unsplit.values(), leading, count).splits)
    floats = {key for name in ("reward", *summed) for key in under(name, leaves)}
    return nest({key: _field(key, value, leading, key in floats) for key, value in leaves.items()})


def _all_leaves(rows: Any, leading: int, splits: _Splits) -> dict[Key, Any]:
    leaves: dict[Key, Any] = {}
    for key, value in _leaves(rows, (), leading, splits):
        leaves[key] = value
        if len(leaves) > MAX_FIELDS:
            raise SchemaError(f"A row has more than the limit of {MAX_FIELDS:,} fields.")
    return leaves


def _leaves(group: Any, prefix: Key, leading: int, splits: _Splits) -> Iterator[tuple[Key, Any]]:
    where = f'"{label(prefix)}"' if prefix else "A row"
    if len(prefix) >= MAX_DEPTH:
        raise SchemaError(f"{where} nests deeper than the limit of {MAX_DEPTH}.")
    items = list(group.items())
    if not items:
        raise SchemaError(f"{where} has no fields.")
    for name, value in items:
        if not isinstance(name, str):
            raise SchemaError(f"{where} has a field name that is not a string: {shown(name)}.")
        key = (*prefix, name)
        if is_space(value):
            value = space_fields(key, value)
        elif not is_struct(value):
            value = unwrapped(key, value)
        if splits(key, value) if isinstance(value, tuple) else _holds_groups(value, leading):
            yield from _leaves(parts_of(key, value), key, leading, splits)
        else:
            yield key, value


def _holds_groups(value: Any, leading: int) -> bool:
    """Whether it is a group, or a list with one for each row."""
    for _ in range(leading):
        if is_listed(value) and len(value):
            value = value[0]
    return is_group(value) or is_struct(value) or (type(value) is tuple and not forms_array(value))


def _field(key: Key, value: Any, leading: int, ints_are_floats: bool) -> Field:
    if isinstance(value, Field):
        return value
    first = _first(value)
    if isinstance(first, str | bytes):
        return Field((), str if isinstance(first, str) else bytes)
    if is_tensor(value):
        shape, dtype = tuple(value.shape), value.dtype
    else:
        array = field_array(key, value)
        shape, dtype = array.shape, array.dtype
        is_python = type(first) in (int, float, list, tuple)
        if is_python and (dtype.kind == "f" or (dtype.kind == "i" and ints_are_floats)):
            dtype = np.float32
    if len(shape) < leading:
        raise refusal(key, f"shape {shape} lacks the leading axes that count rows")
    try:
        return Field(shape[leading:], dtype)
    except ConfigError as error:
        raise refusal(key, str(error).rstrip(".")) from None


def _first(value: Any) -> Any:
    """The first Python object in it."""
    for _ in range(2 * MAX_DEPTH):
        if isinstance(value, list | tuple) and value:
            value = value[0]
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OUST" and value.size:
            value = value.flat[0]
    return value
