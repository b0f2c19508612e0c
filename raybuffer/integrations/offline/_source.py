"""What every format is read as."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from raybuffer.core.errors import SchemaError
from raybuffer.core.field import Key, label


class BadDataset(SchemaError):
    """A dataset that is damaged, or that could be read in more than one way."""


class Column(Protocol):
    """An array in a file. It is read front to back, because a compressed one cannot step back.

    Text, bytes and values of unlike sizes are read as objects. A lone value is a NumPy array.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class Container(Protocol):
    """An open file of named arrays."""

    def scan(self, visit: Callable[[Key], Any]) -> None:
        """Tells of each array in turn, since there may be too many to list."""

    def column(self, key: Key) -> Column | None: ...


class Span:
    """Some consecutive rows of a column."""

    def __init__(self, column: Column, start: int, stop: int) -> None:
        self._column, self._start = column, start
        self.shape = (max(min(stop, column.shape[0]) - start, 0), *column.shape[1:])

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        return self._column[self._start + start : self._start + stop]


def objects(values: Iterable[Any]) -> np.ndarray:
    """One object a row. NumPy's own strings would lose trailing NULs."""
    return np.fromiter(values, object)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The arrays end to end, as objects if their rows differ in shape."""
    if len(arrays) == 1:
        return arrays[0]
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return objects(row for array in arrays for row in array)


def stacked(rows: Sequence[np.ndarray]) -> np.ndarray:
    return joined([row[None] for row in rows])


def size_of(array: np.ndarray) -> int:
    if array.dtype != object:
        return array.nbytes
    sizes = (
        len(each) if isinstance(each, str | bytes) else np.asarray(each).nbytes
        for each in array.flat
    )
    return sum(sizes) + 64 * array.size


def key_of(name: str) -> Key:
    return tuple(name.split("/"))


def listed(keys: Iterable[Key], most: int = 20) -> str:
    names = [label(key) for key in keys]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "nothing") + more


def to_map(field: str, array: str = "NAME") -> str:
    """An option as Python and as the command line spell it."""
    return f'names={{"{field}": "{array}"}} (--map {field}={array})'


def to_skip(name: str) -> str:
    return f'skip=["{name}"] (--skip {name})'


def unreadable(key: Key, reason: str) -> BadDataset:
    return BadDataset(f'"{label(key)}" {reason}. To leave it out, pass {to_skip(label(key))}')
