"""Finding what a source is, checking it, and streaming it into a buffer."""

from __future__ import annotations

import logging
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.checkpoint.save import draft
from raybuffer.core.field import Name, field_names, label, name_of
from raybuffer.core.verbs import Verbs
from raybuffer.integrations._common import open_buffer
from raybuffer.integrations._rehearsal import Rehearsal
from raybuffer.integrations._steps import require_room
from raybuffer.integrations.offline._choosing import Options
from raybuffer.integrations.offline._exported import described_spec
from raybuffer.integrations.offline._files import files_in, reading
from raybuffer.integrations.offline._imports import ExportImport, Import, Piece, StepsImport
from raybuffer.integrations.offline._layouts import LAYOUTS
from raybuffer.integrations.offline._lerobot import is_lerobot, lerobot_dataset
from raybuffer.integrations.offline._minari import (
    installed_directory,
    minari_dataset,
    minari_directory,
)
from raybuffer.integrations.offline._progress import progress_bar
from raybuffer.integrations.offline._source import BadDataset
from raybuffer.integrations.offline._tables import file_dataset

logger = logging.getLogger("raybuffer")

# What zipfile, NumPy, h5py, Arrow, msgpack and Minari raise on a damaged file.
_DAMAGE = (
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    msgspec.DecodeError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_dataset(
    source: Any,
    buffer: rb.Buffer | rb.Handle | rb.Spec | str | None = None,
    *,
    progress: bool = True,
    names: Mapping[Name, Name] | None = None,
    skip: Sequence[Name] = (),
    extras: Sequence[Name] = (),
    layout: str | None = None,
    max_episode_steps: int | None = None,
    timeout: float | None = None,
) -> rb.Buffer | rb.Handle:
    """Streams a dataset into a buffer, and returns that buffer. None makes one for it.

    `source` is an HDF5, .npz or Parquet file, a folder of them, or a Minari dataset: its directory,
    its id if it is on this machine, or the object. Rows get `obs`, `action`, `reward`, `next_obs`,
    `terminated`, `truncated`, and the arrays or groups that `extras` names. `names` gives the array
    for a field, as in `{"obs": "pixels"}`, and `skip` leaves arrays or fields out. What else is
    left out is logged. `layout` overrides the one recognised, `max_episode_steps` supplies the time
    limit of a file that does not mark it, and `timeout` is the writer's.

    A dataset that is ambiguous or damaged raises `SchemaError`. One that goes into a buffer of the
    caller's is read through first, so that it changes nothing then.
    """
    options = _options(names, skip, extras, max_episode_steps)
    layout = checks.one_of("layout", layout, (None, *(n for n in LAYOUTS if n != "minari")))
    timeout = checks.seconds("timeout", timeout)
    if not _is_minari_object(source):
        source = checks.path("source", source)
    name = getattr(source, "id", source)
    with _blaming(name):
        opened = _open(source, options, layout)
    given = open_buffer(buffer) if isinstance(buffer, str | Verbs) else None
    with progress_bar(progress) as bar:
        rows = opened.rows
        if rows is None or given is not None:
            pieces = _read(name, opened, with_fields=given is not None)
            rows, task = 0, bar.add_task("Checking", total=opened.rows)
            for piece in pieces if given is None else _fitting(name, pieces, opened, given):
                rows += len(piece.streams)
                bar.update(task, completed=rows)
            bar.remove_task(task)
        with _blaming(name):
            doubts = opened.doubts()
        for doubt in doubts:
            checks.warn(doubt)
        target = given or _new_buffer(buffer, opened, rows)
        require_room(target, rows, name)
        task = bar.add_task("Importing", total=rows)
        with opened.writing(target, timeout) as write:
            for piece in _read(name, opened, with_fields=True, is_stored=True):
                write(piece)
                bar.advance(task, len(piece.streams))
    for note in opened.notes():
        logger.warning("%s: %s", name, note)
    if not target.spec.sampler.takes_rows and len(target) < rows:
        checks.warn(
            f"The buffer kept {len(target):,} of the {rows:,} rows of {name}: max_bytes, "
            f"or a shard's part of the capacity, was reached."
        )
    return target


def import_dataset(
    source: Any,
    directory: str | os.PathLike[str],
    *,
    progress: bool = True,
    spec: rb.Spec | None = None,
    names: Mapping[Name, Name] | None = None,
    skip: Sequence[Name] = (),
    extras: Sequence[Name] = (),
    layout: str | None = None,
    max_episode_steps: int | None = None,
) -> int:
    """Turns a dataset into a checkpoint, whole or not at all, and returns its number of rows.

    `spec` describes the checkpoint's buffer. One with `Disk` storage imports more than memory
    holds. The other arguments are those of `load_dataset`.
    """
    directory = checks.absolute("directory", directory)
    if spec is not None:
        checks.instance("spec", spec, rb.Spec)
    with draft(Path(directory)) as folder:  # refuses a bad directory before the long read
        buffer = load_dataset(
            source,
            spec,
            progress=progress,
            names=names,
            skip=skip,
            extras=extras,
            layout=layout,
            max_episode_steps=max_episode_steps,
        )
        folder.rmdir()
    buffer.save(directory)
    return len(buffer)


def _options(names: Any, skip: Any, extras: Any, limit: Any) -> Options:
    if not isinstance(names, Mapping | None):
        raise rb.ConfigError(
            f'names must be a dict such as {{"obs": "pixels"}}, not {checks.shown(names)}.'
        )
    pairs = (names or {}).items()
    return Options(
        {label(name_of("names", field)): label(name_of("names", array)) for field, array in pairs},
        tuple(map(label, field_names("skip", skip))),
        tuple(map(label, field_names("extras", extras))),
        None if limit is None else checks.whole("max_episode_steps", limit),
    )


def _is_minari_object(source: Any) -> bool:
    return hasattr(source, "iterate_episodes")


def _open(source: Any, options: Options, layout: str | None) -> Import:
    if not _is_minari_object(source):
        path = Path(source).expanduser()
        directory = minari_directory(path)
        if not path.exists() and re.fullmatch(r"[-\w]+(/[-\w]+)*-v\d+", source):
            directory = installed_directory(source)
        if directory is None:
            return _open_files(path, options, layout)
        source = directory
    if options.max_episode_steps is not None or layout is not None:
        raise rb.ConfigError(
            "A Minari dataset marks its own episodes: drop max_episode_steps and layout."
        )
    return StepsImport(minari_dataset(source), options)


def _open_files(path: Path, options: Options, layout: str | None) -> Import:
    if layout in (None, "lerobot") and is_lerobot(path):
        return StepsImport(lerobot_dataset(path), options)
    is_folder = path.is_dir()
    names = files_in(path) if is_folder else [path.name] * path.is_file()
    if not names:
        raise rb.ConfigError(
            f"{path} is neither a file nor a Minari dataset on this machine, nor a folder with "
            f'.npz, HDF5 or Parquet files. ("minari download ID" fetches a Minari dataset.)'
        )
    folder = path if is_folder else path.parent
    with reading(folder / names[0]) as container:
        spec = described_spec(container)
    if spec is None:
        return StepsImport(file_dataset(folder, names, layout, is_folder), options)
    if len(names) > 1 or layout is not None:
        raise rb.ConfigError(
            f"{folder / names[0]} was exported by raybuffer. Import it by itself, without layout."
        )
    return ExportImport(folder / names[0], spec, options)


def _new_buffer(spec: Any, opened: Import, rows: int) -> rb.Buffer | rb.Handle:
    return open_buffer(spec, opened.spec(rows) if spec is None else rb.Spec(1, opened.schema))


def _read(name: str, opened: Import, with_fields: bool, is_stored: bool = False) -> Iterator[Piece]:
    pieces, count = opened.pieces(with_fields), 0
    while True:
        with _blaming(name, count * is_stored):
            piece = next(pieces, None)
            if piece is None and opened.rows not in (None, count):
                raise BadDataset(f"it says that it has {opened.rows:,} steps, but does not")
        if piece is None:
            return
        yield piece
        count += len(piece.streams)


def _fitting(
    name: str, pieces: Iterator[Piece], opened: Import, target: rb.Buffer | rb.Handle
) -> Iterator[Piece]:
    """Refuses rows that the buffer would refuse."""
    rehearsal = Rehearsal(target.spec, opened.schema)
    for piece in pieces:
        try:
            rehearsal.store(piece.fields)
        except rb.SchemaError as error:
            raise rb.SchemaError(f"{name}: {error}") from None
        yield piece


@contextmanager
def _blaming(name: str, written: int = 0) -> Iterator[None]:
    """Says which dataset a failure to read came from, and how far it got."""
    try:
        yield
    except _DAMAGE as error:
        is_ours = isinstance(error, BadDataset)
        if isinstance(error, rb.Error) and not is_ours:
            raise
        cause = str(error) if is_ours else f"it cannot be read ({type(error).__name__}: {error})"
        outcome = f"{written:,} rows were read before that" if written else "Nothing was stored"
        raise rb.SchemaError(f"{name}: {cause}. {outcome}.") from error
