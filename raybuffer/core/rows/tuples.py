"""What a tuple means where no schema says.

It may hold the parts of one value, as a Tuple space's observation does, or one entry for each row,
as `zip(*transitions)` gives. The sizes usually tell which.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from raybuffer.core.checks import warn
from raybuffer.core.field import MAX_DEPTH, Key, label
from raybuffer.core.rows.converting import is_group, refusal, to_array


class TupleReading:
    """Reads the tuples among the values of a first write."""

    def __init__(self, values: Iterable[Any], leading: int, count: int | None) -> None:
        plain = [value for value in values if not _is_compound(value)]
        self._leading, self._is_vector_step = leading, count is not None
        self._count = count or next((n for n in map(_length, plain) if n is not None), None)
        # A vector environment gives text in a tuple too, but never numbers.
        self._is_zipped = any(isinstance(value, tuple) and forms_array(value) for value in plain)

    def splits(self, key: Key, value: tuple[Any, ...]) -> bool:
        """Whether the tuple holds parts, each of which is a field."""
        if not self._leading:
            return not forms_array(value)
        if not _is_compound(value):
            return False
        lengths = _part_lengths(value, 0)
        length = lengths.pop() if len(lengths) == 1 else None
        may_be_parts = length is not None and self._count in (None, length)
        may_be_rows = self._count in (None, len(value))
        if not forms_array(value):
            if not may_be_parts or (may_be_rows and self._is_zipped):
                raise refusal(
                    key,
                    "a tuple holds the parts of one value, each with an entry for every row. "
                    "Pass rows as a list. If their size varies, declare that with None in the "
                    "Field's shape",
                )
            return True
        if not (may_be_parts and may_be_rows):
            return may_be_parts
        if length != len(value):
            warn_of_tuple(key, value)
            return False
        if self._is_zipped or all(isinstance(part, tuple) for part in value):
            return False  # and its check warns
        if not self._is_vector_step:
            warn(
                f'field "{label(key)}": a tuple of {len(value)} arrays was read as the parts of a '
                f"Tuple observation, but could be {len(value)} rows. Pass rows as a list, and "
                f'parts as a dict: {{"0": ..., "1": ...}}.'
            )
        return True


def forms_array(value: tuple[Any, ...]) -> bool:
    try:
        to_array(value)
    except ValueError:
        return False
    return True


def warn_of_tuple(key: Key, value: tuple[Any, ...]) -> None:
    warn(
        f'field "{label(key)}": a tuple of {len(value)} arrays was read as {len(value)} rows, but '
        f"could be the parts of a Tuple observation. Pass rows as a list. For parts, declare "
        f'the field as a group: {{"0": Field(...), "1": ...}}, as schema_of gives for its space.'
    )


def _is_compound(value: Any) -> bool:
    """Whether it is a tuple of more than single numbers and strings."""
    return isinstance(value, tuple) and any(is_group(v) or _length(v) is not None for v in value)


def _length(value: Any) -> int | None:
    if np.isscalar(value) or getattr(value, "ndim", 1) == 0 or not hasattr(value, "__len__"):
        return None
    return len(value)


def _part_lengths(value: Any, depth: int) -> set[int | None]:
    """How many rows each part has, if the value holds parts."""
    if depth < MAX_DEPTH and (is_group(value) or _is_compound(value)):
        parts = value if isinstance(value, tuple) else [part for _, part in value.items()]
        return {length for part in parts for length in _part_lengths(part, depth + 1)}
    return {_length(value)}
