"""The spans in which a shard's bytes may differ from its replica's.

Each is noted in kept memory before its bytes change. Two current copies differ only within their
trails, so after a crash neither has to be copied whole.
"""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from raybuffer.service.shard.kept_files import size_of, write_at

_SPAN_BYTES = 24


class Trail:
    """New spans go to one of its two files, while those of the other are on their way."""

    def __init__(self, files: tuple[Any, Any]) -> None:
        self._files, self._turn = files, 0
        self._ends = list(map(_end_of, files))
        self.is_on = True  # or there is no replica to keep it for

    def add(self, spans: np.ndarray) -> None:
        if self.is_on:
            data, turn = spans.view(np.uint8).ravel(), self._turn
            self._ends[turn] = write_at(self._files[turn], self._ends[turn], data)

    def take(self) -> np.ndarray:
        """All the spans so far. They stay in kept memory until `forget_taken`."""
        self._turn = 1 - self._turn
        return _read(zip(self._files, self._ends, strict=True))

    def forget_taken(self) -> None:
        self._empty(1 - self._turn)

    def clear(self) -> None:
        self._empty(0)
        self._empty(1)

    def _empty(self, turn: int) -> None:
        if self._ends[turn]:
            self._files[turn].truncate(0)
            self._ends[turn] = 0


def left_in(files: Iterable[Any]) -> np.ndarray:
    """The spans of a trail whose shard has gone."""
    return _read((file, _end_of(file)) for file in files)


def _end_of(file: Any) -> int:
    """A span that a crash cut short had not begun to change."""
    return size_of(file) // _SPAN_BYTES * _SPAN_BYTES


def _read(files: Iterable[tuple[Any, int]]) -> np.ndarray:
    data = b"".join(os.pread(file.fileno(), end, 0) for file, end in files if end)
    return np.frombuffer(data, np.int64).reshape(-1, 3)
