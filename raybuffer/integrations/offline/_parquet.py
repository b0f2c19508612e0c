"""The columns of a Parquet file, read and written a piece at a time."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybuffer.core.field import Key, label
from raybuffer.core.rows.tables import Unusable, column_values
from raybuffer.integrations.offline._pickled import outline
from raybuffer.integrations.offline._source import (
    BadDataset,
    Column,
    joined,
    key_of,
    size_of,
    unreadable,
)

_BATCH_BYTES = 2**20
_BATCH_ROWS = 2**14
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_OBJECTS = "ray.data.arrow_pickled_object"


@contextmanager
def read_parquet(path: Path) -> Iterator["_File"]:
    with pa.OSFile(str(path)) as file:
        options = {"metadata": pq.read_metadata(file), "buffer_size": 2**16, "pre_buffer": False}
        yield _File(partial(pq.ParquetFile, file, **options))


@contextmanager
def write_parquet(path: Path, notes: dict[str, str]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that adds rows: arrays, or `arrow_column`s."""
    writers: list[pq.ParquetWriter] = []

    def append(arrays: dict[str, Any]) -> None:
        columns = {k: _lists(v) if isinstance(v, np.ndarray) else v for k, v in arrays.items()}
        table = pa.table(columns, metadata=notes)
        if not writers:
            writers.append(stack.enter_context(pq.ParquetWriter(path, table.schema)))
        if table.num_rows:
            writers[0].write_table(table)

    with ExitStack() as stack:
        yield append


def arrow_column(rows: list[Any], dtype: np.dtype) -> pa.Array:
    """Text, bytes, or one flat array of any length a row."""
    if dtype.kind in "US":
        return pa.array(rows, pa.large_string() if dtype.kind == "U" else pa.large_binary())
    offsets = np.cumsum([0, *map(len, rows)])
    values = np.concatenate([np.empty(0, dtype), *rows])
    return pa.LargeListArray.from_arrays(offsets, pa.array(values))


def _lists(array: np.ndarray) -> pa.Array:
    column = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


class _File:
    def __init__(self, reader: Callable[[], pq.ParquetFile]) -> None:
        """Each column needs its own reader, since a reader has one batch size for all."""
        self._reader, schema = reader, reader().schema_arrow
        self._notes = schema.metadata or {}
        self._paths: dict[Key, tuple[pa.Field, ...]] = {}
        for field in schema:
            self._add((field,))

    def _add(self, path: tuple[pa.Field, ...]) -> None:
        if pa.types.is_struct(path[-1].type):
            for part in path[-1].type:
                self._add((*path, part))
            return
        key = key_of("/".join(field.name for field in path))
        if self._paths.setdefault(key, path) is not path:
            raise BadDataset(f'two columns are named "{label(key)}"')

    def scan(self, visit: Callable[[Key], Any]) -> None:
        for key in self._paths:
            visit(key)

    def column(self, key: Key) -> Column | None:
        if key in self._paths:
            return _Column(self._reader(), key, self._paths[key])
        note = self._notes.get(label(key).encode())
        return None if note is None else np.array(note.decode(), object)


class _Column:
    """Its shape counts rows only: a list's length is not known until it is read."""

    def __init__(self, file: pq.ParquetFile, key: Key, path: tuple[pa.Field, ...]) -> None:
        self._file, self._key, self._path = file, key, path
        self.shape = (file.metadata.num_rows,)
        self._held, self._at = np.empty(0), 0  # rows that were read ahead, and the first's place

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        pieces = []
        while start < stop:
            if start >= self._at + len(self._held):
                self._at += len(self._held)
                self._held = next(self._batches)
                continue
            pieces.append(self._held[start - self._at : stop - self._at])
            start += len(pieces[-1])
        return joined(pieces) if pieces else np.empty(0)

    @cached_property
    def _batches(self) -> Iterator[np.ndarray]:
        kind = self._path[-1].type
        is_number = pa.types.is_primitive(kind)
        row_bytes = 8 if is_number else size_of(next(self._read(1)))
        return self._read(min(_BATCH_BYTES // max(row_bytes, 1) + 1, _BATCH_ROWS))

    def _read(self, rows: int) -> Iterator[np.ndarray]:
        names = [field.name for field in self._path]
        for batch in self._file.iter_batches(rows, columns=[".".join(names)], use_threads=False):
            values = batch.column(names[0])
            for name in names[1:]:
                values = values.flatten()[values.type.get_field_index(name)]
            try:
                yield _values(self._path[-1], values)
            except Unusable as error:
                raise unreadable(self._key, f"cannot be stored: {error}") from None


def _values(field: pa.Field, column: pa.Array) -> np.ndarray:
    """Ray's types are told by their names, so that they read alike with Ray loaded or not."""
    notes = field.metadata or {}
    kind = getattr(column.type, "extension_name", None)
    kind = kind or notes.get(b"ARROW:extension:name", b"").decode()
    if kind == _RAY_OBJECTS:
        raise Unusable("it holds Python objects, which only unpickling could read")
    if kind not in _RAY_TENSORS:
        return column_values(column)
    if isinstance(column, pa.ExtensionArray):
        column, shape = column.storage, column.type.shape
    else:
        text = notes[b"ARROW:extension:metadata"]
        shape = json.loads(text) if text.startswith(b"[") else outline(text)
    values = column_values(column)
    return values.reshape(len(values), *shape) if math.prod(shape) else values
