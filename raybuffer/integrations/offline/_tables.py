"""Cutting files into tables, as their layout says."""

import re
from array import array
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.errors import Error
from raybuffer.core.field import Key, label
from raybuffer.integrations.offline._exported import DESCRIPTION
from raybuffer.integrations.offline._files import format_of, reading
from raybuffer.integrations.offline._layouts import LAYOUTS, FileLayout, recognise
from raybuffer.integrations.offline._rllib import Unpacked, episode_in
from raybuffer.integrations.offline._source import (
    BadDataset,
    Column,
    Container,
    Span,
    key_of,
    listed,
)


class Table(NamedTuple):
    name: str  # for messages; empty if it is the only one
    column: Callable[[Key], Column | None]


@dataclass
class Dataset:
    layout: FileLayout
    keys: list[Key]  # of the arrays in its tables
    tables: Callable[[], Generator[Table, None, None]]  # each is valid until the next is asked for
    others: list[Key] = field(default_factory=list)  # arrays that belong to no table
    rows: int | None = None  # if it says
    is_named: bool = False  # the caller said which layout it has
    notes: list[str] = field(default_factory=list)


def file_dataset(folder: Path, names: list[str], layout: str | None, is_folder: bool) -> Dataset:
    is_parquet = format_of(folder / names[0]) == "parquet"
    is_named = layout is not None

    def opened(names: list[str]) -> Iterator[tuple[str, Container]]:
        for name in names:
            try:
                with reading(folder / name) as container:
                    yield name, _Unpacking(container) if is_parquet else container
            except Exception as error:
                if isinstance(error, Error) or not is_folder:
                    raise
                raise BadDataset(f"{name} cannot be read ({error})") from error

    def tables() -> Generator[Table, None, None]:
        for number, (name, container) in enumerate(opened(kept)):
            for part, column in cutter.tables(number, container):
                yield Table(" of ".join(filter(None, (part, name * is_folder))), column)

    # A file that shares no name with the largest, such as one of statistics, holds no steps.
    usual: set[str] = set()
    for _, container in opened([max(names, key=lambda name: _size(folder / name))]):
        layout = layout or recognise(container, is_parquet, is_folder)
        usual = _top_names(container) if len(names) > 1 else usual
    assert layout is not None
    chosen = LAYOUTS[layout]
    cutter = _CUTTERS[chosen.table](chosen)
    kept: list[str] = []
    strays: list[Key] = []
    for name, container in opened(names):
        if usual and usual.isdisjoint(_top_names(container)):
            strays.append((name,))
            continue
        if container.column(key_of(DESCRIPTION)) is not None:
            raise BadDataset(f"{name} was exported by raybuffer. Import it by itself")
        cutter.survey(len(kept), container)
        kept.append(name)
    notes = [f"Files skipped, as they have none of the others' arrays: {listed(strays)}."]
    keys, others = list(cutter.keys), list(cutter.others)
    return Dataset(chosen, keys, tables, others, is_named=is_named, notes=notes if strays else [])


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _top_names(container: Container) -> set[str]:
    """Without numbers, which in some layouts are those of episodes."""
    names: set[str] = set()
    container.scan(lambda key: names.add(re.sub(r"\d+", "", key[0])))
    return names


class _Unpacking:
    def __init__(self, container: Container) -> None:
        self._container, self.scan = container, container.scan

    def column(self, key: Key) -> Column | None:
        column = self._container.column(key)
        return None if column is None else Unpacked(key, column)


class _Files:
    """A file is a table."""

    def __init__(self, layout: FileLayout) -> None:
        self._pattern = layout.pattern
        self.keys: dict[Key, Any] = {}
        self.others: dict[Key, None] = {}

    def survey(self, file: int, container: Container) -> None:
        """Learns a file's arrays."""
        container.scan(self.keys.setdefault)

    def tables(self, file: int, container: Container) -> Iterator[Table]:
        yield Table("", container.column)


class _Names(_Files):
    """An episode's arrays have its number in their names."""

    def __init__(self, layout: FileLayout) -> None:
        super().__init__(layout)
        self._numbers: dict[int, np.ndarray] = {}

    def survey(self, file: int, container: Container) -> None:
        numbers, pattern = array("q"), re.compile(self._pattern)

        def visit(key: Key) -> None:
            if (found := pattern.fullmatch(name := label(key))) is None:
                self.others[key] = None
                return
            part = found.groupdict().get("part")
            own = key_of(found["name"] if part is None else f"{found['name']}/{part}")
            # What comes before and after the number, and the digits that it is padded to.
            width = len(found["episode"]) * found["episode"].startswith("0")
            around = name[: found.start("episode")], name[found.end("episode") :]
            self.keys[own] = (*around, max(width, self.keys.get(own, (0,))[-1]))
            if not numbers or numbers[-1] != int(found["episode"]):
                numbers.append(int(found["episode"]))

        container.scan(visit)
        self._numbers[file] = np.unique(numbers)

    def tables(self, file: int, container: Container) -> Iterator[Table]:
        def column(number: int, key: Key) -> Column | None:
            before, after, width = self.keys[key]
            return container.column(key_of(before + str(number).zfill(width) + after))

        for number in self._numbers[file]:
            yield Table(f"episode {number}", partial(column, number))


class _Offsets(_Files):
    """One array says where each episode but the first begins."""

    def survey(self, file: int, container: Container) -> None:
        super().survey(file, container)
        self.keys.pop(key_of(self._pattern), None)

    def tables(self, file: int, container: Container) -> Iterator[Table]:
        whole = cache(container.column)
        offsets, actions = whole(key_of(self._pattern)), whole(("acts",))
        if offsets is None or actions is None:
            raise BadDataset(f'it lacks "{self._pattern}" or "acts"')
        steps, episodes = actions.shape[0], offsets.shape[0] + 1
        bounds = np.r_[0, offsets[:], steps].astype(np.int64)
        if (np.diff(bounds) < 0).any():
            raise BadDataset(f'"{self._pattern}" must rise, and stay within its {steps:,} steps')

        def column(number: int, start: int, stop: int, key: Key) -> Column | None:
            if (found := whole(key)) is None or not found.shape:
                return found
            if found.shape[0] == steps + episodes:  # with each episode's final observation
                return Span(found, start + number, stop + number + 1)
            if found.shape[0] == steps:
                return Span(found, start, stop)
            if found.shape == (episodes,):
                return found[number : number + 1].reshape(())
            raise BadDataset(
                f'"{label(key)}" has {found.shape[0]:,} rows, which does not fit {steps:,} steps '
                f"in {episodes:,} episodes"
            )

        for number, (start, stop) in enumerate(pairwise(map(int, bounds))):
            yield Table(f"episode {number}", partial(column, number, start, stop))


class _Cells(_Files):
    """Each row is a batch of steps, whose arrays may lie under the name of a policy."""

    def survey(self, file: int, container: Container) -> None:
        def visit(key: Key) -> None:
            own = key[2:] if key[0] == "policy_batches" else key
            if key not in (("type",), ("count",)) and self.keys.setdefault(own, key) != key:
                raise BadDataset(
                    f'it has the steps of several policies, such as "{key[1]}" and '
                    f'"{self.keys[own][1]}". Write a dataset for each policy'
                )

        container.scan(visit)

    def tables(self, file: int, container: Container) -> Iterator[Table]:
        whole = cache(container.column)

        def column(row: int, key: Key) -> Column | None:
            if (found := whole(self.keys[key])) is None:
                return None
            cell = found[row : row + 1][0]
            return cell if isinstance(cell, np.ndarray) else np.array(cell, object)

        for row in range(_length(container, ("type",))):
            yield Table(f"batch {row}", partial(column, row))


class _Msgpack(_Files):
    """Each cell of one column is a packed episode."""

    def survey(self, file: int, container: Container) -> None:
        self.keys |= next(self._episodes(container), {})

    def tables(self, file: int, container: Container) -> Iterator[Table]:
        for row, arrays in enumerate(self._episodes(container)):
            yield Table(f"episode {row}", arrays.get)

    def _episodes(self, container: Container) -> Iterator[Mapping[Key, np.ndarray]]:
        key = key_of(self._pattern)
        column: Any = container.column(key)
        for row in range(_length(container, key)):
            yield episode_in(column[row : row + 1][0])


def _length(container: Container, key: Key) -> int:
    if (column := container.column(key)) is None:
        raise BadDataset(f'it has no column "{label(key)}"')
    return column.shape[0]


_CUTTERS = {
    "file": _Files,
    "names": _Names,
    "offsets": _Offsets,
    "cells": _Cells,
    "msgpack": _Msgpack,
}
