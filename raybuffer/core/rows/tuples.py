"""What a tuple means where no schema says.

It may hold the parts of one value, as a Tuple space's observation does, or one entry for each row,
as `zip(*transitions)` gives. The sizes usually tell which.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from raybuffer.core.checks import warn
from raybuffer.core.field import MAX_DEPTH, Key, label
from raybuffer.core.rows.converting import is_group, to_array


class TupleReading:
    """Reads the tuples among the values of a first write."""

    def __init__(self, values: Iterable[Any], leading: int, count: int | None) -> None:
        plain = [value for value in values if not _is_compound(value)]
        self._leading = leading
        self._count = count or next((n for n in map(_length, plain) if n is not None), None)
        self._is_zipped = bool(plain) and all(isinstance(value, tuple) for value in plain)

    def splits(self, key: Key, value: tuple[Any, ...]) -> bool:
        """Whether the tuple holds parts, each of which is a field."""
        if not self._leading:
            return not forms_array(value)
        if not _is_compound(value) or len(lengths := _part_lengths(value, 0)) != 1:
            return any(map(is_group, value))
        length = lengths.pop()
        if length is None or self._count not in (None, length):
            return False
        if not forms_array(value) or self._count not in (None, len(value)):
            return True
        if length == len(value):
            return not self._is_zipped and not all(isinstance(part, tuple) for part in value)
        warn_of_tuple(key, value)
        return False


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
