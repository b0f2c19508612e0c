"""Values that hold several fields: dicts, TensorDicts, tuples, tables, and lists of those."""

from typing import Any

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import MAX_DEPTH, Key
from raybuffer.core.rows.converting import is_group, refusal
from raybuffer.core.rows.tables import Unusable, column_values, columns_of

_LEADING_AXES = 2  # steps and streams


def named_fields(rows: Any) -> Any:
    """What was given to a write, as something with `items()`."""
    if type(rows) is dict or is_group(rows):
        return rows
    try:
        columns = columns_of(rows)
    except Unusable as error:
        raise SchemaError(f"In this table, {error}. Nothing was stored.") from None
    if columns is None:
        raise SchemaError(
            f"Rows must be a dict, a TensorDict or a table of fields, not {shown(rows)}."
        )
    return columns


def parts_of(key: Key, value: Any) -> Any:
    """A value that is known to be a group, as something with `items()`.

    A tuple's parts are named "0", "1" and so on. A list of groups is turned into a group of lists.
    """
    try:
        parts = _parts(value, _LEADING_AXES)
    except Unusable as error:
        raise refusal(key, str(error)) from None
    if parts is None:
        raise refusal(key, f"expected a dict of fields, but got {shown(value)}")
    return parts


def _parts(value: Any, axes: int) -> Any:
    if is_group(value):
        return value
    if isinstance(value, tuple):
        return {str(index): part for index, part in enumerate(value)}
    if (columns := columns_of(value)) is not None:
        return columns
    if is_group(value := column_values(value)):
        return value
    if not (axes and is_listed(value) and len(value)):
        return None
    rows = [_parts(row, axes - 1) for row in value]
    if any(row is None for row in rows):
        return None
    rows = [dict(row.items()) for row in rows]
    for row in rows:
        if odd := row.keys() ^ rows[0].keys():
            raise Unusable(f"only some of its rows have {shown(odd.pop())}")
    return {name: [row[name] for row in rows] for name in rows[0]}


def is_listed(value: Any) -> bool:
    """Whether it is a list, or an array that holds objects as a list does."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "O" and value.ndim > 0
    return isinstance(value, list)


def has_no_rows(value: Any, depth: int = 0) -> bool:
    """Whether there are fields, and each has a first axis of length 0."""
    if is_group(value):
        parts = [part for _, part in value.items()]
    elif isinstance(value, tuple) and value:
        parts = list(value)
    else:
        shape = getattr(value, "shape", None)
        if shape is not None:
            return tuple(shape[:1]) == (0,)
        return not isinstance(value, str | bytes) and hasattr(value, "__len__") and not len(value)
    return bool(parts) and depth < MAX_DEPTH and all(has_no_rows(p, depth + 1) for p in parts)
