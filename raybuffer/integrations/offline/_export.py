"""Writing a buffer or a checkpoint to one file that other tools can read."""

from __future__ import annotations

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.checkpoint.manifest import MANIFEST, read_manifest, series
from raybuffer.core.checkpoint.segments import read_chunks
from raybuffer.core.field import Key, flatten, is_text, label, nest
from raybuffer.core.memory.storage import Source
from raybuffer.core.read.assembling import deliver
from raybuffer.core.read.parts import Part
from raybuffer.core.read.requests import Delivery
from raybuffer.core.rows.chunk import CUT, FIRST, Chunk
from raybuffer.core.rows.converting import to_array
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.views.selection import Selection
from raybuffer.integrations._common import open_buffer
from raybuffer.integrations.offline import _exported
from raybuffer.integrations.offline._files import SUFFIXES, writing
from raybuffer.integrations.offline._progress import progress_bar

PIECE_BYTES = 2**22
_OBJECT_BYTES = 512  # what a value whose size varies takes beyond its own, as a Python object


class _Rows(NamedTuple):
    spec: rb.Spec
    total: int
    chunks: Iterator[Chunk | None]  # None is a break that no trajectory runs across


def export_dataset(source: Any, file: str | os.PathLike[str], *, progress: bool = True) -> int:
    """Writes rows to an .npz, HDF5 or Parquet file, whole or not at all, and gives their number.

    `source` is a Buffer, a Handle, a served buffer's name or a checkpoint's directory. The rows
    are those held at the start; any that a served buffer evicts meanwhile are left out, with a
    warning. `load_dataset` reads the file back, with its trajectories and priorities.
    """
    path = Path(checks.absolute("file", file))
    kind = format_for(path)
    rows = _saved(source) if means_checkpoint(source) else _held(open_buffer(source))
    notes, written = {_exported.DESCRIPTION: _exported.description(rows.spec)}, 0
    with (
        _replacing(path) as draft,
        writing(draft, kind, notes) as append,
        progress_bar(progress) as bar,
    ):
        task = bar.add_task("Exporting", total=rows.total)
        append(_arrays(rows.spec, None, np.empty(0, np.int64), kind))  # names, even with no rows
        for chunk, streams in _pieces(rows.chunks):
            append(_arrays(rows.spec, chunk, streams, kind))
            bar.advance(task, len(chunk))
            written += len(chunk)
    if written < rows.total:
        checks.warn(
            f"{rows.total - written:,} of the {rows.total:,} rows left the buffer before they were "
            f"exported. To have every row, save a checkpoint and export that."
        )
    return written


def format_for(path: Path) -> str:
    if (kind := SUFFIXES.get(path.suffix.lower())) is None or path.is_dir():
        raise rb.ConfigError(f"{path} must be a file whose name ends in {', '.join(SUFFIXES)}.")
    return kind


def means_checkpoint(source: Any) -> bool:
    """A string is a buffer's name, unless it is spelled as a path or leads to a checkpoint."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if os.path.isabs(source) or source.startswith(("./", "../", "~")):
        return True
    return os.path.isdir(source) and (Path(source, MANIFEST).exists() or bool(series(Path(source))))


def _saved(path: Any) -> _Rows:
    manifest = read_manifest(checks.absolute("source", path))

    def chunks() -> Iterator[Chunk | None]:
        for index, shard in enumerate(manifest.shards if manifest.spec.schema else ()):
            assert manifest.spec.schema is not None
            yield from read_chunks(manifest, index, layout_of(manifest.spec.schema), shard.rows)
            yield None

    return _Rows(manifest.spec, manifest.rows, chunks())


def _held(buffer: rb.Buffer | rb.Handle) -> _Rows:
    ranges = [buffer._scan(shard, 0, None, 0) for shard in range(buffer._shards)]
    spec = buffer._current_spec()

    def chunks() -> Iterator[Chunk | None]:
        for shard, (_, expected, start, stop) in enumerate(ranges):
            while expected:
                chunk, held, start, stop = buffer._scan(shard, start, stop, PIECE_BYTES)
                if chunk is None:
                    break
                if chunk.layout.schema != spec.schema:
                    raise rb.Error("The buffer was reset while it was being exported.")
                if held != expected:
                    yield None
                yield chunk
                expected = held - len(chunk)
            yield None

    return _Rows(spec, sum(each.held for each in ranges), chunks())


def _pieces(chunks: Iterator[Chunk | None]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Chunks that are small once expanded, and a number for each row's stream."""
    numbers: dict[int, int] = {}  # of the streams that are open
    issued = 0
    for chunk in chunks:
        if chunk is None:
            numbers.clear()
            continue
        keys = chunk.keys.tolist()
        for key in keys:
            if key not in numbers:
                numbers[key], issued = issued, issued + 1
        streams = np.array([numbers[key] for key in keys], np.int64)[chunk.lanes]
        ends = np.zeros(len(keys), np.uint8)
        ends[chunk.lanes] = chunk.flags & CUT  # each stream's last row is assigned last
        for lane in np.flatnonzero(ends):
            del numbers[keys[lane]]
        groups = np.cumsum(_expanded_sizes(chunk)) // PIECE_BYTES
        start = 0
        for stop in (*(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(chunk)):
            yield chunk.take(slice(start, stop)), streams[start:stop]
            start = stop


def _expanded_sizes(chunk: Chunk) -> np.ndarray:
    sizes = np.full(len(chunk), chunk.layout.row_bytes + 16, np.int64)
    for column in chunk.layout.outside:
        if column.axes:
            lengths = chunk.rows.refs[:, column.references][:, column.parts :, 0]
            fixed = int(np.prod([size for size in column.shape if size is not None]))
            sizes += lengths.prod(axis=1) * fixed * column.dtype.itemsize + _OBJECT_BYTES
        sizes += column.nbytes
    return sizes


def _arrays(spec: rb.Spec, chunk: Chunk | None, streams: np.ndarray, kind: str) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    values = {} if chunk is None else _values(chunk)
    for key, field in _exported.fields_of(spec).items():
        shape: Any = field.shape
        is_list = is_text(field.dtype) or None in shape
        nothing: Any = [] if is_list else np.empty((0, *shape), field.dtype)
        try:
            arrays |= _exported.arrays_of(key, field, values.get(key, nothing), kind == "parquet")
        except UnicodeEncodeError:
            raise rb.SchemaError(
                f'field "{label(key)}" holds a lone surrogate, which Parquet\'s strings cannot. '
                f"Export to .npz or HDF5."
            ) from None
    arrays[_exported.STREAM] = streams
    flags = np.empty(0, np.uint8) if chunk is None else chunk.flags
    arrays[_exported.CUT], arrays[_exported.FIRST] = flags & CUT > 0, flags & FIRST > 0
    if spec.sampler.uses_priorities:
        given = None if chunk is None else chunk.priorities
        arrays[_exported.PRIORITY] = np.ones(len(streams)) if given is None else given
    return arrays


def _values(chunk: Chunk) -> dict[Key, Any]:
    """Each field as an array, or as a list without padding."""
    fields = {k: dataclasses.replace(v, pad=None) for k, v in flatten(chunk.layout.schema).items()}
    rows = np.arange(len(chunk), dtype=np.int32)
    unfilled = Source(chunk.layout, *chunk.rows).unfilled(rows)
    for column in itertools.compress(chunk.layout.mutable, map(np.any, unfilled.T)):
        raise rb.SchemaError(
            f'field "{label(column.key)}" is unfilled in some rows, which a dataset cannot say. '
            f"Write it with update(), or save a checkpoint."
        )
    selection = Selection(rows.astype(np.int64), rows[:, None])
    part = Part(Source(layout_of(nest(fields)), *chunk.rows), selection)
    values = dict(deliver(rb.Rows(), [part], Delivery())._fields)
    for key, field in fields.items():
        if None in field.shape:
            values[key] = [to_array(row) for row in values[key]]
        elif not is_text(field.dtype):
            values[key] = to_array(values[key])
    return values


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file that takes the path's place if the block succeeds, and is removed if not."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            os.replace(draft, path)
    except OSError as error:
        if isinstance(error, rb.Error):
            raise
        raise rb.CheckpointError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file there is unchanged."
        ) from None
