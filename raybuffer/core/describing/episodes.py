"""Finding the whole episodes among rows that come a piece at a time, in interleaved streams."""

from typing import NamedTuple

import numpy as np

from raybuffer.core.field import is_single, under
from raybuffer.core.rows.chunk import CUT, ENDED, FIRST, Chunk
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.spec import Spec

Array = np.ndarray

REWARD_NAMES = ("reward", "rewards", "next/reward")


def reward_column(spec: Spec, layout: Layout) -> Column | None:
    """The field of one of the usual names, or else the only one that the view sums."""
    for name in (*REWARD_NAMES, *(spec.view.sums if len(spec.view.sums) == 1 else ())):
        if len(keys := under(name, layout.fields)) == 1:
            column = layout.by_key[keys[0]]
            if column.nbytes and column.dtype.kind != "c":
                return column
    return None


def return_shape(layout: Layout, reward: Column | None) -> tuple[int, ...]:
    if reward is None:
        return (0,)
    return () if is_single(layout.fields[reward.key]) else reward.shape


class _Runs(NamedTuple):
    """Runs of one stream's rows, each within an episode."""

    streams: Array
    flags: Array  # FIRST from its first row, and the others from its last
    first_ids: Array
    lengths: Array
    returns: Array

    def take(self, index: Array) -> "_Runs":
        return _Runs(*(each[index] for each in self))


class EpisodeFinder:
    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of one return."""
        none = np.empty(0, np.int64)
        self._open = _Runs(none, np.empty(0, np.uint8), none, none, np.empty((0, *shape)))
        self._lengths, self._returns = [self._open.lengths], [self._open.returns]
        self._shape, self._partial = shape, 0

    @property
    def first_ids(self) -> Array:
        """Of the episodes that have begun and not ended."""
        return self._open.first_ids

    def keep(self, is_kept: Array) -> None:
        """Forgets some of those."""
        self._open = self._open.take(is_kept)

    def add(self, chunk: Chunk, rewards: Array) -> None:
        assert chunk.ids is not None
        labels = chunk.keys[chunk.lanes], chunk.flags, chunk.ids, np.ones(len(chunk), np.int64)
        rows = _Runs(*labels, rewards.reshape(len(chunk), *self._shape))
        runs = _Runs(*map(np.concatenate, zip(self._open, rows, strict=True)))
        order = np.argsort(runs.streams, kind="stable")
        runs, lasts = _joined(runs.take(order))
        has_begun, has_ended = runs.flags & FIRST > 0, runs.flags & ENDED > 0
        if len(whole := np.flatnonzero(has_begun & has_ended)):
            whole = whole[np.argsort(order[lasts[whole]])]  # in the order of their ends
            self._lengths.append(runs.lengths[whole])
            self._returns.append(runs.returns[whole])
        self._partial += int(has_ended.sum()) - len(whole)
        is_newest = np.append(runs.streams[1:] != runs.streams[:-1], True)
        self._open = runs.take(has_begun & is_newest & (runs.flags & (ENDED | CUT) == 0))

    def found(self) -> dict[str, Array]:
        return {
            "lengths": np.concatenate(self._lengths),
            "returns": np.concatenate(self._returns),
            "partial": np.array([self._partial]),
        }


def _joined(runs: _Runs) -> tuple[_Runs, Array]:
    """Joins the runs that follow each other. Also gives the last of those that each is made of."""
    streams, flags = runs.streams, runs.flags
    breaks = (streams[1:] != streams[:-1]) | (flags[1:] & FIRST | flags[:-1] & (ENDED | CUT) > 0)
    firsts, lasts = np.flatnonzero(np.append(True, breaks)), np.flatnonzero(np.append(breaks, True))
    with np.errstate(all="ignore"):
        sums = (np.add.reduceat(each, firsts) for each in (runs.lengths, runs.returns))
        flags = flags[firsts] & FIRST | flags[lasts] & (ENDED | CUT)
        return _Runs(streams[firsts], flags, runs.first_ids[firsts], *sums), lasts
