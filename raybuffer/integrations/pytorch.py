"""A buffer as a PyTorch `IterableDataset` of ready batches, split among data-parallel ranks.

Iterate one directly, or through `DataLoader(dataset, batch_size=None)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.rows.converting import to_ids
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import open_buffer

__all__ = ["BatchDataset", "EpochDataset"]


class BatchDataset(IterableDataset):
    """Draws from `batches()`: `n_batches` in each pass, or without end. `batch_size` is a rank's.

    `rank` and `world_size` default to those of `torch.distributed`.
    """

    def __init__(
        self,
        buffer: rb.Buffer | rb.Handle | str,
        batch_size: int,
        n_batches: int | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int | None = None,
        device: torch.device | str | None = None,
        timeout: float | None = None,
    ) -> None:
        self.buffer = open_buffer(buffer)
        self.batch_size = checks.whole("batch_size", batch_size)
        self.n_batches = None if n_batches is None else checks.whole("n_batches", n_batches)
        self.rank, self.world_size = _place(rank, world_size)
        self._options: dict[str, Any] = {"prefetch": prefetch, "device": device, "timeout": timeout}

    def __len__(self) -> int:
        if self.n_batches is None:
            raise TypeError("A BatchDataset without n_batches is endless, so it has no len.")
        return self.n_batches

    def __iter__(self) -> Iterator[rb.Batch]:
        _refuse_workers()
        # A service deals each rank its own draws. Copies of a Buffer would all draw the same
        # ones, so there the ranks take turns; but a Queue would lose the rows that were skipped.
        is_copy = isinstance(self.buffer, rb.Buffer)
        takes_turns = is_copy and not self.buffer.spec.sampler.takes_rows
        turn, turns = (self.rank, self.world_size) if takes_turns else (0, 1)
        with closing(self.buffer.batches(self.batch_size, **self._options)) as batches:
            for drawn in islice(zip(*[batches] * turns, strict=False), self.n_batches):
                yield drawn[turn]


class EpochDataset(IterableDataset):
    """One epoch in each pass, over the samples drawable when it was made, or over `ids`.

    Ranks get disjoint rows and equally many batches. Under `torch.distributed` every rank must
    construct it, because rank 0 sends the others its ids. With `rank` and `world_size` given by
    hand nothing is sent, so pass the same `ids` too if the buffer is being written.
    """

    def __init__(
        self,
        buffer: rb.Buffer | rb.Handle | str,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        ids: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.buffer = open_buffer(buffer)
        self.batch_size = checks.whole("batch_size", batch_size)
        self.rank, self.world_size = _place(rank, world_size)
        self._seed, self._epoch = checks.whole("seed", seed, 0), 0
        self._options: dict[str, Any] = {
            "shuffle": checks.flag("shuffle", shuffle),
            "drop_last": checks.flag("drop_last", drop_last),
            "device": device,
        }
        if ids is None:
            is_collective = rank is None and self.world_size > 1
            held = [
                None if is_collective and self.rank else resolve(self.buffer._ids(drawable=True))
            ]
            if is_collective:
                dist.broadcast_object_list(held, src=0)
            ids = held[0]
        self.ids = torch.from_numpy(to_ids(ids))

    def set_epoch(self, epoch: int) -> None:
        """Sets the next pass's number, which fixes its order. Left alone, passes count from 0."""
        self._epoch = checks.whole("epoch", epoch, 0)

    def __len__(self) -> int:
        return len(self._pass())

    def __iter__(self) -> Iterator[rb.Batch]:
        _refuse_workers()
        batches = self._pass()
        self._epoch += 1
        return map(resolve, batches)

    def _pass(self) -> Any:
        return self.buffer.epochs(
            self.batch_size,
            ids=self.ids,
            seed=self._seed + self._epoch,
            rank=self.rank,
            world_size=self.world_size,
            **self._options,
        )


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        is_distributed = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
    if rank is None or world_size is None:
        raise rb.ConfigError("Give both rank and world_size, or neither.")
    world_size = checks.whole("world_size", world_size)
    return checks.whole("rank", rank, 0, world_size - 1), world_size


def _refuse_workers() -> None:
    if get_worker_info() is not None:
        raise rb.ConfigError(
            "Use DataLoader(dataset, batch_size=None, num_workers=0). A worker process would read "
            "a stale copy of a Buffer, and has no connection to a service."
        )
