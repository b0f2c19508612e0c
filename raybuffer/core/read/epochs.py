"""Passes over a fixed set of samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Epochs:
    """An iterable of batches, with a `len`. It pins no rows; each iterator has its own cursor."""

    _read: Callable[[np.ndarray], Any]
    _ids: np.ndarray
    _batch_size: int
    _epochs: int
    _seed: int | None  # None keeps the order
    _drop_last: bool
    _rank: int
    _world_size: int

    def __len__(self) -> int:
        return self._epochs * self._batches_an_epoch

    def __iter__(self) -> Iterator[Any]:
        size = self._batch_size
        shuffler = None if self._seed is None else np.random.default_rng(self._seed)
        for _ in range(self._epochs if len(self) else 0):
            order = self._ids if shuffler is None else shuffler.permutation(self._ids)
            mine = order[self._rank :: self._world_size]
            for batch in range(self._batches_an_epoch):
                yield self._read(mine[batch * size : (batch + 1) * size])

    def __repr__(self) -> str:
        return f"Epochs({len(self)} batches over {len(self._ids)} samples)"

    @property
    def _batches_an_epoch(self) -> int:
        """The same for every rank, or data-parallel learners would wait for each other for ever."""
        step = self._batch_size * self._world_size
        return len(self._ids) // step if self._drop_last else -(-len(self._ids) // step)
