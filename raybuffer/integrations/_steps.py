"""Writing steps that come from a library which does not say where it reset an environment."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

import raybuffer as rb
from raybuffer.core.field import ROLES, Key, flatten, nest
from raybuffer.core.rows.checking import many_values
from raybuffer.core.rows.converting import is_group

Arrays = dict[Key, np.ndarray]

_LABELS: Key = ()  # stands for the trajectories' labels, since no field has it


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
    Text comes as an array of strings, and values whose size varies as an object array of arrays.
    """

    def __init__(self, buffer: rb.Buffer | rb.Handle, streams: int, timeout: float | None) -> None:
        self.streams = streams
        self.writer = buffer.writer(streams=streams, timeout=timeout)
        self._buffer = buffer
        self._last: dict[Key, np.ndarray] = {}  # `[1, streams, ...]`: where each stream stands
        self._ended = np.ones(streams, bool)

    def add(self, step: Arrays, ended: np.ndarray) -> None:
        """Writes `[streams, ...]` arrays, at less cost than `extend`. `ended` is their flags'."""
        pairs = observation_pairs(step)
        for obs, _ in pairs:
            last = self._last.get(obs)
            if last is not None and step[obs].tobytes() != last.tobytes():
                self.writer.cut(self._differ(obs, step[obs][None], last)[0] & ~self._ended)
        self.writer.add(nest(step))
        self._last = {obs: _private(step[next_obs][None]) for obs, next_obs in pairs}
        self._ended = ended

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
        pairs = {obs: (rows[obs], rows[next_obs]) for obs, next_obs in observation_pairs(rows)}
        if labels is not None:
            pairs[_LABELS] = labels, labels
        ended = np.zeros((steps, self.streams), bool)
        for flag in (rows[(role,)] for role in ROLES if (role,) in rows):
            ended |= flag.reshape(steps, self.streams, -1).any(axis=2)

        jumps = np.zeros((steps, self.streams), bool)
        for key, (starts, ends) in pairs.items():
            jumps[1:] |= self._differ(key, starts[1:], ends[:-1])
            if key in self._last:
                jumps[:1] |= self._differ(key, starts[:1], self._last[key])
        # An episode's end explains a jump, and a window that crosses episodes may span it.
        jumps[0] &= ~self._ended
        jumps[1:] &= ~ended[:-1]

        if jumps.any():  # a refusal must come before the first cut or piece
            whole = _piece(rows, slice(None))
            self._buffer._fit(whole, jumps.shape, lambda layout: many_values(layout, whole, 2))
        for start, stop in pairwise(sorted({0, *np.flatnonzero(jumps.any(axis=1)), steps})):
            if jumps[start].any():
                self.writer.cut(jumps[start])
            span = slice(start, stop)
            self.writer.extend(_piece(rows, span), None if priorities is None else priorities[span])
        self._last = {key: _private(ends[-1:]) for key, (_, ends) in pairs.items()}
        self._ended = ended[-1]

    def _differ(self, key: Key, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.shape[:2] != b.shape[:2]:  # the buffer will refuse it, and say why
            return np.zeros(a.shape[:2], bool)
        if a.shape == b.shape or _holds_objects(a) or _holds_objects(b):
            return differs(a, b)
        # Unlike shapes are a jump only where sizes may vary. Elsewhere the two do not compare.
        schema = self._buffer.spec.schema
        field = flatten(schema).get(key) if schema else None
        return np.full(a.shape[:2], field is not None and None in field.shape)


def differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which of a field's `[T, streams]` values are not the same in both. NaN equals NaN."""
    if _holds_objects(a) or _holds_objects(b):
        same = [_is_same(a[at], b[at]) for at in np.ndindex(a.shape[:2])]
        return ~np.array(same, bool).reshape(a.shape[:2])
    unequal = a != b
    if a.dtype.kind == "f":
        unequal &= ~(np.isnan(a) & np.isnan(b))
    return unequal.any(axis=tuple(range(2, a.ndim)))


def _holds_objects(array: np.ndarray) -> bool:
    return array.dtype.kind in "OUST"  # or NumPy's strings, of any kind


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, str | bytes) or isinstance(b, str | bytes):
        return isinstance(a, str | bytes) and isinstance(b, str | bytes) and a == b
    a, b = np.asarray(a), np.asarray(b)
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


def _private(array: np.ndarray) -> np.ndarray:
    return copy.deepcopy(array) if array.dtype.hasobject else array.copy()


def _piece(rows: Arrays, span: slice) -> dict[str, Any]:
    arrays = ((key, array[span]) for key, array in rows.items())
    return nest({key: a.tolist() if _holds_objects(a) else a for key, a in arrays})


def require_room(buffer: rb.Buffer | rb.Handle, rows: int, source: str) -> None:
    """Refuses an import whose last rows would evict its first. A Queue makes them wait instead."""
    if rows > buffer.spec.capacity and not buffer.spec.sampler.takes_rows:
        raise rb.ConfigError(
            f"{source} has {rows:,} rows, but the buffer's capacity is {buffer.spec.capacity:,}. "
            f"Nothing was stored."
        )
