"""Datasets that are long columns with one entry a step, as D4RL's are."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from raybuffer.core.field import Key, Name, label, under
from raybuffer.integrations._steps import Arrays
from raybuffer.integrations.offline._source import (
    BadDataset,
    Source,
    as_flags,
    as_rewards,
    renamed,
)

PIECE_BYTES = 2**24

_NAMES = {
    "obs": ("observations", "observation", "obs", "states"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "next_states"),
    "terminated": ("terminals", "terminations", "terminated"),
    "truncated": ("timeouts", "truncations", "truncated"),
    "done": ("dones", "done"),
}
_FLAGS = ("terminated", "truncated", "done")


class Column(Protocol):
    """An array in a file. It is read front to back, because a compressed one cannot step back."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray: ...


def flat_source(
    columns: Mapping[Key, Column], extras: tuple[Name, ...], max_episode_steps: int | None
) -> Source:
    """Checks all that can be checked before a row is written."""
    table = _Table(columns, extras)
    terminated, truncated = table.flags()
    if max_episode_steps is not None:
        truncated |= _time_limits(terminated | truncated, max_episode_steps) & ~terminated
    elif not (table.has("truncated") or table.has("done") or table.has("next_obs")):
        warnings.warn(
            "The dataset has neither timeouts nor next_observations, so only its terminals can "
            "end an episode. If its episodes had a time limit, pass max_episode_steps.",
            stacklevel=2,
        )
    keep = np.ones(table.steps, bool)
    if table.has_final_obs and (terminated | truncated)[:-1].any():
        raise BadDataset(
            "it has one more observation than actions, as a single episode does, but its flags "
            "end several episodes"
        )
    if not table.has("next_obs") and not table.has_final_obs:
        # A learner needs the observation after a time limit, and the file lacks it. So that
        # step is left out, and its episode is truncated one step sooner.
        keep = terminated | ~truncated
        truncated[:-1] |= ~keep[1:] & ~terminated[:-1]
        keep[-1] = terminated[-1]
    return Source(int(keep.sum()), _pieces(table, terminated, truncated, keep))


class _Table:
    """The columns that become fields, by the field's key."""

    def __init__(self, columns: Mapping[Key, Column], extras: tuple[Name, ...]) -> None:
        self._columns = columns
        self.sources = _choose(columns, extras)
        for source in self.sources.values():
            column = columns[source]
            if column.dtype.kind not in "biuf":
                raise BadDataset(f'"{label(source)}" holds {column.dtype} values, not numbers')
            if not column.shape:
                raise BadDataset(f'"{label(source)}" is one value, not one for each step')
        self.steps = self.shape(("reward",))[0]
        if not self.steps:
            raise BadDataset("it has no steps")
        counts = {self.shape(key)[0] for key in self.under("obs")}
        self.has_final_obs = counts == {self.steps + 1} and not self.has("next_obs")
        for key in self.sources:
            if self.shape(key)[0] != self.steps + (self.has_final_obs and key[0] == "obs"):
                raise BadDataset(
                    f'"{self.name(key)}" has {self.shape(key)[0]:,} rows, '
                    f'but "{self.name(("reward",))}" has {self.steps:,}'
                )
        obs, next_obs = (
            {key[1:]: self.shape(key)[1:] for key in self.under(name)}
            for name in ("obs", "next_obs")
        )
        if next_obs and next_obs != obs:
            raise BadDataset("its observations and next observations differ in shape or parts")
        row_bytes = sum(
            math.prod(columns[source].shape[1:]) * columns[source].dtype.itemsize
            for source in self.sources.values()
        )
        self.piece_rows = max(PIECE_BYTES // max(row_bytes, 1), 1)

    def under(self, name: str) -> list[Key]:
        return [key for key in self.sources if key[0] == name]

    def has(self, name: str) -> bool:
        return bool(self.under(name))

    def name(self, key: Key) -> str:
        return label(self.sources[key])

    def shape(self, key: Key) -> tuple[int, ...]:
        return self._columns[self.sources[key]].shape

    def read(self, key: Key, start: int, stop: int) -> np.ndarray:
        array = self._columns[self.sources[key]][start:stop]
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def spans(self) -> Iterator[tuple[int, int]]:
        for start in range(0, self.steps, self.piece_rows):
            yield start, min(start + self.piece_rows, self.steps)

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each step terminated, and whether it was truncated."""
        terminated, truncated, done = (self._flag((name,)) for name in _FLAGS)
        if not self.has("terminated"):
            terminated = done & ~truncated
        return terminated, truncated | (done & ~terminated)

    def _flag(self, key: Key) -> np.ndarray:
        if key not in self.sources:
            return np.zeros(self.steps, bool)
        name = self.name(key)
        return np.concatenate([as_flags(name, self.read(key, *span)) for span in self.spans()])


def _choose(columns: Mapping[Key, Any], extras: tuple[Name, ...]) -> dict[Key, Key]:
    """For each field, the column that fills it."""
    present = sorted({key[0] for key in columns})
    holds = f"It holds: {', '.join(present[:20]) or 'nothing'}"
    sources: dict[Key, Key] = {}
    for field, names in _NAMES.items():
        found = [name for name in names if name in present]
        if len(found) > 1:
            raise BadDataset(f'both "{found[0]}" and "{found[1]}" could be the {field} field')
        if not found and field in ("obs", "action", "reward"):
            raise BadDataset(f"it has none of {', '.join(names)}. {holds}")
        if found and field in ("reward", *_FLAGS) and (found[0],) not in columns:
            raise BadDataset(f'"{found[0]}" must be an array, not a group')
        sources |= {renamed(key, field): key for key in columns if key[0] in found}
    if not any((name,) in sources for name in _FLAGS):
        raise BadDataset(f"it has no terminals, timeouts or dones to end its episodes. {holds}")
    for name in extras:
        if not (keys := under(name, columns)):
            raise BadDataset(f'extras names "{label(name)}", which it lacks. {holds}')
        sources |= {key: key for key in keys if key not in sources.values()}
    return sources


def _time_limits(ended: np.ndarray, limit: int) -> np.ndarray:
    """The steps that complete `limit` steps since the last end, or since the last such step."""
    index = np.arange(len(ended))
    first = np.maximum.accumulate(np.where(np.r_[True, ended[:-1]], index, 0))
    return (index - first + 1) % limit == 0


def _pieces(
    table: _Table, terminated: np.ndarray, truncated: np.ndarray, keep: np.ndarray
) -> Iterator[tuple[Arrays, int]]:
    derived = [] if table.has("next_obs") else table.under("obs")
    plain = [key for key in table.sources if key not in derived and key[0] not in _FLAGS]
    ahead = {key: table.read(key, 0, 1) for key in derived}
    for start, stop in table.spans():
        rows: Arrays = {}
        for key in derived:
            seen = np.concatenate([ahead[key], table.read(key, start + 1, stop + 1)])
            ahead[key] = seen[-1:]
            # What follows a terminal step is another episode's, so the step repeats its own.
            follows = ~terminated[start:stop] | table.has_final_obs
            after = np.minimum(np.arange(stop - start) + follows, len(seen) - 1)
            rows |= {key: seen[: stop - start], renamed(key, "next_obs"): seen[after]}
        rows |= {key: table.read(key, start, stop) for key in plain}
        rows[("reward",)] = as_rewards(table.name(("reward",)), rows[("reward",)])
        rows |= {("terminated",): terminated[start:stop], ("truncated",): truncated[start:stop]}
        if (kept := keep[start:stop]).any():
            yield {key: array[kept] for key, array in rows.items()}, 0
