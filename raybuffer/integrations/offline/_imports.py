"""The two kinds of import: of another tool's steps, and of rows that raybuffer exported."""

from __future__ import annotations

import dataclasses
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import raybuffer as rb
from raybuffer.core.field import ROLES, Key, Schema, label, nest, under
from raybuffer.core.rows.checking import many_values
from raybuffer.core.rows.chunk import CUT, FIRST
from raybuffer.core.rows.converting import to_priorities
from raybuffer.core.rows.encoding import encode
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.verbs import resolve
from raybuffer.integrations._steps import StepWriter
from raybuffer.integrations.offline import _exported, _flat
from raybuffer.integrations.offline._choosing import Options
from raybuffer.integrations.offline._ends import Rows
from raybuffer.integrations.offline._files import format_of, reading
from raybuffer.integrations.offline._source import BadDataset, listed, objects, size_of
from raybuffer.integrations.offline._tables import Dataset


class Piece(NamedTuple):
    """Consecutive rows. A trajectory never runs from one stream to another."""

    fields: dict[Key, Any]
    streams: np.ndarray
    cuts: np.ndarray | None = None  # the rows that end a trajectory
    priorities: np.ndarray | None = None
    firsts: np.ndarray | None = None  # the rows that begin an episode


class Import(ABC):
    rows: int | None = None  # if the dataset says
    schema: Schema | None = None  # likewise

    @abstractmethod
    def pieces(self, with_fields: bool) -> Iterator[Piece]:
        """Reads the dataset from its start. Without fields, that is enough to count the rows."""

    @abstractmethod
    def writing(self, target: rb.Buffer | rb.Handle, timeout: float | None) -> Any:
        """A context that gives a function which stores a piece."""

    def spec(self, rows: int) -> rb.Spec:
        """That of a new buffer for it."""
        return rb.Spec(rows)

    def doubts(self) -> list[str]:
        """What may make the rows wrong."""
        return []

    def notes(self) -> list[str]:
        """What was left out."""
        return []


class StepsImport(Import):
    def __init__(self, dataset: Dataset, options: Options) -> None:
        self._dataset = dataset
        self._rows = Rows(_flat.Steps(dataset, options), options.max_episode_steps)
        self.rows = None if self._rows.derives_next_obs else dataset.rows

    def pieces(self, with_fields: bool) -> Iterator[Piece]:
        is_empty = True
        for fields, trajectories in self._rows.pieces(with_fields):
            is_empty = False
            yield Piece(fields, trajectories)
        if is_empty:
            raise BadDataset("it has no steps whose next observation is known")

    @contextmanager
    def writing(
        self, target: rb.Buffer | rb.Handle, timeout: float | None
    ) -> Iterator[Callable[[Piece], None]]:
        steps = StepWriter(target, 1, timeout)
        with steps.writer:
            yield lambda piece: steps.extend(
                {key: array[:, None] for key, array in piece.fields.items()}, piece.streams[:, None]
            )

    def doubts(self) -> list[str]:
        return list(self._rows.doubts())

    def notes(self) -> list[str]:
        return [*self._dataset.notes, *self._rows.notes()]


class ExportImport(Import):
    def __init__(self, path: Path, spec: rb.Spec, options: Options) -> None:
        if options.names or options.max_episode_steps:
            raise rb.ConfigError(
                f"{path} was exported by raybuffer, and has its own names and episodes: drop "
                f"names (--map) and max_episode_steps (--max-episode-steps)."
            )
        self._path, self._spec = path, spec
        self._fields = _exported.fields_of(spec)
        self._skip(options)
        self.schema = nest(self._fields) or None
        self._last_rows = self._find_last_rows()

    def _skip(self, options: Options) -> None:
        fields = self._fields
        for name in (*options.skip, *options.extras):
            if not under(name, fields):
                raise BadDataset(f'it has no field "{name}". It holds: {listed(fields)}')
        skipped = {key for name in options.skip for key in under(name, fields)}
        for key in skipped:
            if fields[key].role or label(key) in ROLES:
                raise BadDataset(f'"{label(key)}" ends its episodes, so it cannot be skipped')
        if skipped and len(skipped) == len(fields):
            raise BadDataset("skip leaves it no field")
        self._fields = {
            key: dataclasses.replace(field, next_of=None)
            if field.next_of and skipped.intersection(under(field.next_of, fields))
            else field
            for key, field in fields.items()
            if key not in skipped
        }

    def _find_last_rows(self) -> np.ndarray:
        """The rows after which a stream stops without a cut."""
        last: dict[int, int] = {}
        self._last_rows, self.rows = np.empty(0, np.int64), 0
        for _, streams, cuts, *_ in self.pieces(with_fields=False):
            assert cuts is not None
            numbers, back = np.unique(streams[::-1], return_index=True)
            for number, at in zip(
                numbers.tolist(), (len(streams) - 1 - back).tolist(), strict=True
            ):
                last[number] = self.rows + at
                if cuts[at]:
                    del last[number]
            self.rows += len(streams)
        return np.array(sorted(last.values()), np.int64)

    def pieces(self, with_fields: bool) -> Iterator[Piece]:
        fields = self._fields if with_fields else {}
        with reading(self._path) as container:
            reader = _exported.Reader(container, format_of(self._path) == "parquet")
            start, count = 0, 1
            while count := min(count, reader.rows - start):
                values = {key: reader.values(key, field, count) for key, field in fields.items()}
                cuts = reader.take(_exported.CUT, count).astype(bool)
                first, stop = np.searchsorted(self._last_rows, [start, start + count])
                cuts[self._last_rows[first:stop] - start] = True
                priorities = None
                if self._spec.sampler.uses_priorities:
                    priorities = reader.take(_exported.PRIORITY, count)
                    if not (np.isfinite(priorities) & (priorities >= 0)).all():
                        raise BadDataset("a priority is negative or not finite")
                firsts = reader.take(_exported.FIRST, count).astype(bool)
                yield Piece(values, reader.take(_exported.STREAM, count), cuts, priorities, firsts)
                size = 64 * count + sum(
                    size_of(objects(each) if isinstance(each, list) else each)
                    for each in values.values()
                )
                # Rows may be larger further on, so pieces grow only by degrees.
                start, count = start + count, min(_flat.PIECE_BYTES * count // size + 1, 16 * count)
            reader.check_finished()

    def spec(self, rows: int) -> rb.Spec:
        """The exported buffer's, less the bounds that would hold an import back."""
        spec = self._spec
        changes: dict[str, Any] = {"limit": rb.Limit(spec.limit.min_size), "max_bytes": None}
        changes |= {"capacity": max(spec.capacity, rows), "schema": self.schema}
        try:
            return dataclasses.replace(spec, **changes)
        except rb.ConfigError as error:
            raise rb.ConfigError(
                f"The exported buffer's view needs a field that is skipped. Pass a Spec (--config) "
                f"with another view. {error}"
            ) from None

    def notes(self) -> list[str]:
        spec = self._spec
        if spec.limit.samples_per_insert is None and spec.max_bytes is None:
            return []
        return ["The exported buffer's samples_per_insert and max_bytes are not carried over."]

    @contextmanager
    def writing(
        self, target: rb.Buffer | rb.Handle, timeout: float | None
    ) -> Iterator[Callable[[Piece], None]]:
        if self.schema:
            target._declare(self.schema)
        spec, salt = target.spec, secrets.randbits(62)
        keeps_priorities = self._spec.sampler.uses_priorities and target._takes_priorities()
        most = max(spec.capacity // target._shards // 4, 1) if spec.sampler.takes_rows else None

        def write(piece: Piece) -> None:
            assert spec.schema is not None and piece.cuts is not None
            layout = layout_of(spec.schema)
            (count,), values = many_values(layout, nest(piece.fields), 1)
            numbers, lanes = np.unique(piece.streams, return_inverse=True)
            keys = -1 - ((numbers.astype(np.int64) & (2**62 - 1)) ^ salt)  # as named streams are
            given = to_priorities(piece.priorities, (count,)) if keeps_priorities else None
            chunk = encode(layout, values, keys, lanes.astype(np.int32), given)
            chunk.flags[piece.cuts] |= CUT
            chunk.flags[piece.firsts] |= FIRST
            target._check_max_bytes(chunk)
            for start in range(0, count, most or count):
                part = chunk.take(slice(start, start + most)) if most else chunk
                resolve(target._write(part, timeout, want_ids=False))

        yield write
