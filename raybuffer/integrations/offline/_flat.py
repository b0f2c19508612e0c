"""Reading tables a piece at a time, lined up so that each entry is one step."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import numpy as np

from raybuffer.core.field import Key, label
from raybuffer.integrations.offline._choosing import FLAGS, Choice, Options, choose
from raybuffer.integrations.offline._layouts import LAYOUTS
from raybuffer.integrations.offline._source import (
    BadDataset,
    Column,
    Span,
    joined,
    size_of,
    to_map,
    to_skip,
    unreadable,
)
from raybuffer.integrations.offline._tables import Dataset, Table

PIECE_BYTES = 2**23
_PIECE_ROWS = 2**16
_ARRAY_BYTES = 256  # what an array takes beyond its values
_TELLING_FILES = 8  # enough that their first actions are not all zero by chance
WHICH = (
    'If each action and reward follow the observation beside them, pass layout="episodes" '
    '(--layout episodes); if they led to it, layout="dreamer" (--layout dreamer)'
)

# Consecutive steps: fields by their keys, and marks by their names. "last" ends a trajectory.
Piece = dict[Any, np.ndarray]


class Steps:
    """A dataset's steps, which can be read any number of times."""

    def __init__(self, dataset: Dataset, options: Options) -> None:
        self._dataset, self.layout = dataset, dataset.layout
        self._row_bytes = {True: math.inf, False: 8.0}  # with fields and without
        with closing(dataset.tables()) as tables:
            if (first := next(tables, None)) is None:
                raise BadDataset("it has no steps")
            self.choice: Choice = choose(dataset, options, first)
            fields = self.choice.fields
            marks = [key for keys in self.choice.marks.values() for key in keys]
            self._obs = self.choice.under("obs")
            others = [fields[key] for key in fields if key not in self._obs]
            reward = [fields[key] for key in self.choice.under("reward")]
            # The array that counts the steps comes first.
            self._arrays = list(dict.fromkeys([*reward, *others, *fields.values(), *marks]))
            with _within(first):
                lengths = {key: column.shape[:1] for key, column in self._columns(first).items()}
        steps = sum(lengths[self._arrays[0]])
        self._has_final_obs = self.layout.arrivals or (
            {lengths[fields[key]] for key in self._obs} == {(steps + 1,)}
            and not self.choice.under("next_obs")
        )
        self.knows_next_obs = self._has_final_obs or bool(self.choice.under("next_obs"))
        self.is_shifted_by_guess = self.layout.arrivals and not dataset.is_named

    def may_be_arrivals(self) -> bool:
        """Whether a folder without Dreamer's flags looks like Dreamer's all the same."""
        if self.layout is not LAYOUTS["episodes"] or self._dataset.is_named or self.knows_next_obs:
            return False
        if not {("action",), ("reward",)} <= set(self.choice.fields.values()):
            return False
        with closing(self._dataset.tables()) as tables:
            firsts = islice(tables, _TELLING_FILES)
            return not any(self._acted_first(self._columns(table)) for table in firsts)

    def _acted_first(self, columns: dict[Key, Column]) -> Key | None:
        """An array of actions or rewards whose first entry is not zero."""
        fields = [*self.choice.under("action"), *self.choice.under("reward")]
        arrays = (self.choice.fields[key] for key in fields)
        return next((key for key in arrays if any(map(np.count_nonzero, columns[key][:1]))), None)

    def pieces(self, with_fields: bool) -> Iterator[Piece]:
        """Short tables are joined, since each piece has its price."""
        held: list[Piece] = []
        size = 0
        for table in self._dataset.tables():
            with _within(table):
                for piece in self._pieces(table, with_fields):
                    held.append(piece)
                    size += sum(size_of(array) + _ARRAY_BYTES for array in piece.values())
                    if size >= PIECE_BYTES // 8:
                        yield {key: joined([each[key] for each in held]) for key in piece}
                        held, size = [], 0
        if held:
            yield {key: joined([each[key] for each in held]) for key in held[0]}

    def _columns(self, table: Table) -> dict[Key, Column]:
        columns = {}
        for key in self._arrays:
            if (column := table.column(key)) is None:
                raise unreadable(key, "is missing")
            columns[key] = column
        return columns

    def _pieces(self, table: Table, with_fields: bool) -> Iterator[Piece]:
        columns, fields = self._columns(table), self.choice.fields
        steps = self._line_up(columns)
        ahead: dict[Key, np.ndarray] = {}
        if with_fields and self._has_final_obs and steps:
            ahead = {fields[key]: columns[fields[key]][:1] for key in self._obs}
        start = 0
        while start < steps:
            rows = min(max(int(PIECE_BYTES / self._row_bytes[with_fields]), 1), _PIECE_ROWS)
            stop = min(start + rows, steps)
            read = _Reads(columns, start, stop, steps, ahead)
            piece: Piece = {
                name: _mark(name, keys, read) for name, keys in self.choice.marks.items()
            }
            piece["last"] = np.zeros(stop - start, bool)
            piece["last"][-1] = stop == steps and self.layout.table_is_episode
            self._check_one_episode(piece, start == 0, stop == steps)
            if with_fields:
                piece |= self._fields(read)
                self._row_bytes[True] = sum(map(size_of, piece.values())) / (stop - start)
            yield piece
            start = stop

    def _line_up(self, columns: dict[Key, Column]) -> int:
        """Checks the lengths, and gives the number of steps."""
        obs = {self.choice.fields[key] for key in self._obs}
        flags = {key for name in FLAGS for key in self.choice.marks.get(name, ())}
        for key, column in columns.items():
            if not column.shape and key in flags and not self.layout.table_is_episode:
                raise BadDataset(
                    f'"{label(key)}" is one value, not one for each step. If the file is one '
                    f'episode, pass layout="episodes" (--layout episodes); if not, '
                    f"{to_skip(label(key))}"
                )
            if not column.shape and key not in flags:
                raise unreadable(key, "is one value, not one for each step")
        counter = self._arrays[0]
        count = columns[counter].shape[0]
        for key, column in columns.items():
            extra = self._has_final_obs and key in obs and not self.layout.arrivals
            if column.shape and count and column.shape[0] != count + extra:
                raise unreadable(
                    key, f'has {column.shape[0]:,} rows, but "{label(counter)}" has {count:,}'
                )
        if not self.layout.arrivals or not count:
            return count
        if self.is_shifted_by_guess and (acted := self._acted_first(columns)):
            raise BadDataset(
                f'it has the names of Dreamer\'s files, but its first "{label(acted)}" is not '
                f"zero. {WHICH}"
            )
        columns |= {k: Span(v, 1, count) for k, v in columns.items() if k not in obs and v.shape}
        return count - 1

    def _check_one_episode(self, piece: Piece, is_first: bool, is_last: bool) -> None:
        if self.layout.arrivals:
            if "starts" in piece and piece["starts"].any():
                raise BadDataset(
                    "a second episode starts, but Dreamer's files have one each. If each action "
                    'and reward follow the observation beside them, pass layout="flat" '
                    "(--layout flat)"
                )
            ends = [piece[name][: -1 if is_last else None] for name in FLAGS if name in piece]
            if self.is_shifted_by_guess and any(flags.any() for flags in ends):
                raise BadDataset(
                    f"it has the names of Dreamer's files, but an end flag before its last step. "
                    f"{WHICH}"
                )
        elif self._has_final_obs and not self.layout.table_is_episode:
            ends = [
                piece[name][: -1 if is_last else None]
                for name in FLAGS
                if name in piece and name != "starts"
            ]
            ends += [piece["starts"][is_first:]] if "starts" in piece else []
            if any(flags.any() for flags in ends):
                raise BadDataset(
                    "it has one more observation than actions, as a single episode does, but its "
                    "flags end several episodes"
                )

    def _fields(self, read: "_Reads") -> Piece:
        piece: Piece = {}
        for key, array in self.choice.fields.items():
            values = read[array]
            if values.dtype.kind not in "biufcO":
                raise unreadable(array, f"holds {values.dtype} values, not numbers or text")
            if key == ("reward",):
                values = _numbers(array, values)
                values = values if values.dtype.kind == "f" else values.astype(np.float32)
            if self._has_final_obs and key[0] == "obs":
                values, after = values[:-1], values[1:]
                if self.choice.wants_next_obs:
                    piece[("next_obs", *key[1:])] = after
            piece[key] = values
        if self.choice.under("next_obs"):
            obs, next_obs = (
                {key[1:]: piece[key] for key in self.choice.under(name)}
                for name in ("obs", "next_obs")
            )
            if obs.keys() != next_obs.keys() or any(_differ(obs[k], next_obs[k]) for k in obs):
                name = self.choice.fields[self.choice.under("next_obs")[0]][0]
                raise BadDataset(
                    f"its observations and next observations differ in shape or parts. Name the "
                    f"right array with {to_map('next_obs')}, or pass {to_skip(name)}"
                )
        return piece


class _Reads(dict[Key, np.ndarray]):
    """Some steps of each array, read once however many fields it fills."""

    def __init__(
        self, columns: dict[Key, Any], start: int, stop: int, steps: int, ahead: dict[Key, Any]
    ) -> None:
        self._columns, self._ahead = columns, ahead
        self._start, self._stop, self._steps = start, stop, steps

    def __missing__(self, key: Key) -> np.ndarray:
        column, start, stop = self._columns[key], self._start, self._stop
        if not column.shape:  # an episode's flag, which belongs to its last step
            values = np.where(np.arange(start, stop) == self._steps - 1, column, 0)
        elif key in self._ahead:  # observations, with the one after the last of these steps
            values = joined([self._ahead[key], column[start + 1 : stop + 1]])
            self._ahead[key] = values[-1:].copy()
        else:
            values = column[start:stop]
        self[key] = values
        return values


@contextmanager
def _within(table: Table) -> Iterator[None]:
    try:
        yield
    except BadDataset as error:
        raise BadDataset(f"in {table.name}, {error}") if table.name else error from None


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape != b.shape and object not in (a.dtype, b.dtype)


def _per_step(key: Key, values: np.ndarray) -> np.ndarray:
    """`[N]` from `[N]` or `[N, 1]`."""
    if values.shape[1:] not in ((), (1,)):
        raise unreadable(key, f"must hold one value a row, but a row is {values.shape[1:]}")
    return values.reshape(-1)


def _numbers(key: Key, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise unreadable(key, "holds text or lists, not numbers")
    return _per_step(key, values)


def _mark(name: str, keys: list[Key], read: _Reads) -> np.ndarray:
    """Each step's episode, or its flag. That of "continues" is true where the episode does not."""
    if name in ("episode", "order"):
        return _per_step(keys[0], read[keys[0]])
    flags = []
    for key in keys:
        values = _numbers(key, read[key])
        if name == "continues":
            flags.append(values == 0)
            continue
        if values.dtype != bool and len(odd := values[(values != 0) & (values != 1)]):
            raise unreadable(key, f"must hold only 0 and 1, but holds {odd[0]}")
        flags.append(values.astype(bool))
    for key, other in zip(keys[1:], flags[1:], strict=True):
        if (other != flags[0]).any():
            raise BadDataset(
                f'both "{label(keys[0])}" and "{label(key)}" could be the {name} flag, and they '
                f"differ. Choose with {to_map(name, label(key))}"
            )
    return flags[0]
