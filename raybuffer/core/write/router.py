"""Which shard each row goes to.

A trajectory stays on one shard, since its samples need neighbouring rows. Between trajectories a
stream moves to the shard that has had the least, so that even one writer fills them all. A view
that gathers rows from many writers chooses their shards itself.
"""

import dataclasses

import numpy as np

from raybuffer.core.memory.storage import Source
from raybuffer.core.native import kernel
from raybuffer.core.rows.chunk import CUT, Chunk, ending_flags
from raybuffer.core.spec import Spec, share

Array = np.ndarray

_FOR_EVER = 2**62


class Router:
    def __init__(self, spec: Spec, shards: int, first: int = 0) -> None:
        """`first` is the shard to start with, so that new writers need not all choose the same."""
        self.capacities = np.array([share(spec.capacity, i, shards) for i in range(shards)])
        self.loads = np.zeros(shards, np.int64)
        self.homes: dict[int, tuple[int, int]] = {}  # each stream's shard, and its rows there
        self._order = (np.arange(shards) + first) % shards
        self._ends = ending_flags(spec.view.crosses_episodes)
        self._view, self._needs_neighbours = spec.view, spec.view.needs_neighbours
        # Rows that need no neighbours move after a run that is short beside a shard.
        self._run = _FOR_EVER if self._needs_neighbours else max(int(self.capacities[-1]) // 64, 1)

    def split(
        self, chunk: Chunk, up: Array | None = None, fill: bool = False
    ) -> list[tuple[int, Array | None, Chunk]]:
        """Each shard's rows: their indices (None for all) and their chunk.

        Only shards that are `up` get new trajectories. With `fill`, a trajectory is broken rather
        than let overflow its shard.
        """
        cuts: dict[int, list[int]] = {}
        for key in [] if chunk.cuts is None else chunk.cuts.tolist():
            if key in self.homes:
                cuts.setdefault(self.homes.pop(key)[0], []).append(key)
        if up is not None:  # a shard that was down catches up by one filling, and no more
            fillings = (self.loads / self.capacities).max() - 1
            np.maximum(self.loads, (fillings * self.capacities).astype(np.int64), out=self.loads)
        order = self._order if up is None or not up.any() else self._order[up[self._order]]
        shards = self._assign(chunk, order, fill)
        pieces = []
        for shard in sorted({*np.unique(shards).tolist(), *cuts}):
            index = np.flatnonzero(shards == shard)
            is_whole = len(index) == len(chunk)
            piece = dataclasses.replace(chunk) if is_whole else chunk.take(index)
            piece.cuts = np.array(cuts[shard]) if shard in cuts else None
            pieces.append((shard, None if is_whole else index, piece))
        return pieces

    def _assign(self, chunk: Chunk, order: Array, fill: bool) -> Array:
        if self._view.chooses_shards:
            chunk.flags |= CUT  # their streams' next rows may go anywhere
            return self._view.shards_of(Source.of(chunk), len(self.loads))
        shards = np.empty(len(chunk), np.int64)
        room = self.loads, self.capacities, order, fill
        if self._needs_neighbours or chunk.layout.shares_parts:
            keys = chunk.keys.tolist()
            homes = np.array([self.homes.get(key, (-1, 0)) for key in keys]).reshape(-1, 2)
            run = max(self._run, min(64, int(self.capacities[-1]) // 8))  # a move repeats a stack
            _route(chunk.lanes, chunk.flags, homes, self._ends, run, *room, shards)
            for key, (shard, rows) in zip(keys, homes.tolist(), strict=True):
                if shard >= 0:
                    self.homes[key] = shard, rows
                else:
                    self.homes.pop(key, None)
        else:
            lanes, home = np.zeros(len(chunk), np.int32), np.array([[-1, 0]])
            _route(lanes, chunk.flags, home, 0, self._run, *room, shards)
            chunk.flags |= CUT  # their neighbours may be anywhere
        return shards


@kernel
def _route(
    lanes: Array,
    flags: Array,
    homes: Array,
    ends: int,
    run: int,
    loads: Array,
    capacities: Array,
    order: Array,
    fill: bool,
    shards: Array,
) -> None:
    for row in range(len(lanes)):
        home = homes[lanes[row]]
        if home[0] < 0 or (fill and loads[home[0]] >= capacities[home[0]]):
            home[0], home[1] = order[0], 0
            for shard in order:
                if (loads[shard] + 1) / capacities[shard] < (loads[home[0]] + 1) / capacities[
                    home[0]
                ]:
                    home[0] = shard
        shards[row] = home[0]
        loads[home[0]] += 1
        home[1] += 1
        if flags[row] & ends or home[1] >= run:
            flags[row] |= CUT  # if the stream comes back here, it must not join this row
            home[0] = -1
