"""Writing steps that come from a library which does not say where it reset an environment."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

import raybuffer as rb
from raybuffer.core.field import ROLES, Key, nest
from raybuffer.core.rows.converting import is_group

Arrays = dict[Key, np.ndarray]


def leaves(value: Any, prefix: Key = ()) -> dict[Key, Any]:
    """A nested value's arrays by key. A tuple's parts are named "0", "1" and so on."""
    if isinstance(value, np.ndarray):
        return {prefix: value}
    if isinstance(value, tuple):
        value = {str(index): part for index, part in enumerate(value)}
    if not is_group(value):
        return {prefix: value}
    groups = (leaves(part, (*prefix, name)) for name, part in value.items())
    return {key: leaf for group in groups for key, leaf in group.items()}


def observation_pairs(keys: Mapping[Key, Any]) -> list[tuple[Key, Key]]:
    """Each field of `obs` that `next_obs` also has, with that one."""
    pairs = [(key, ("next_obs", *key[1:])) for key in keys if key[0] == "obs"]
    return [pair for pair in pairs if pair[1] in keys]


class StepWriter:
    """A writer that cuts a stream wherever a step does not follow from the one before.

    It follows if its `obs` is the earlier step's `next_obs` and its trajectory's label is the same.
    """

    def __init__(self, buffer: rb.Buffer | rb.Handle, streams: int, timeout: float | None) -> None:
        self.streams = streams
        self.writer = buffer.writer(streams=streams, timeout=timeout)
        self._last: list[np.ndarray] = []
        self._ended = np.ones(streams, bool)

    def add(self, step: Arrays, ended: np.ndarray) -> None:
        """Writes `[streams, ...]` arrays, at less cost than `extend`. `ended` is their flags'."""
        pairs = [(step[obs], step[next_obs]) for obs, next_obs in observation_pairs(step)]
        for (starts, _), last in zip(pairs, self._last, strict=False):
            if starts.tobytes() != last.tobytes():
                self.writer.cut(_differ(starts[None], last)[0] & ~self._ended)
        self.writer.add(nest(step))
        self._last, self._ended = [ends[None].copy() for _, ends in pairs], ended

    def extend(
        self,
        rows: Arrays,
        labels: np.ndarray | None = None,
        priorities: np.ndarray | None = None,
    ) -> None:
        """Writes `[T, streams, ...]` arrays. `labels` and `priorities` are `[T, streams]`."""
        steps = len(next(iter(rows.values())))
        if not steps:
            return
        pairs = [(rows[obs], rows[next_obs]) for obs, next_obs in observation_pairs(rows)]
        pairs = [pair for pair in pairs if pair[0].dtype != object]  # sizes that vary
        if labels is not None:
            pairs.append((labels, labels))
        ended = np.zeros((steps, self.streams), bool)
        for flag in (rows[(role,)] for role in ROLES if (role,) in rows):
            ended |= flag.reshape(steps, self.streams, -1).any(axis=2)

        jumps = np.zeros((steps, self.streams), bool)
        for starts, ends in pairs:
            jumps[1:] |= _differ(starts[1:], ends[:-1])
        for (starts, _), last in zip(pairs, self._last, strict=False):
            jumps[:1] |= _differ(starts[:1], last)
        # An episode's end explains a jump, and a window that crosses episodes may span it.
        jumps[0] &= ~self._ended
        jumps[1:] &= ~ended[:-1]

        for start, stop in pairwise(sorted({0, *np.flatnonzero(jumps.any(axis=1)), steps})):
            if jumps[start].any():
                self.writer.cut(jumps[start])
            piece = nest({key: _listed(array[start:stop]) for key, array in rows.items()})
            self.writer.extend(piece, None if priorities is None else priorities[start:stop])
        self._last, self._ended = [ends[-1:].copy() for _, ends in pairs], ended[-1]


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.shape != b.shape:  # the buffer will refuse it, and say why
        return np.zeros(a.shape[:2], bool)
    unequal = a != b
    if a.dtype.kind == "f":
        unequal &= ~(np.isnan(a) & np.isnan(b))
    return unequal.any(axis=tuple(range(2, a.ndim)))


def _listed(array: np.ndarray) -> Any:
    return array.tolist() if array.dtype == object else array


def require_room(buffer: rb.Buffer | rb.Handle, rows: int, source: str) -> None:
    """Refuses an import whose last rows would evict its first. A Queue makes them wait instead."""
    if rows > buffer.spec.capacity and not buffer.spec.sampler.takes_rows:
        raise rb.ConfigError(
            f"{source} has {rows:,} rows, but the buffer's capacity is {buffer.spec.capacity:,}. "
            f"Nothing was stored."
        )
