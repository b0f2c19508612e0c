"""Finding a dataset's format, and streaming it into a buffer."""

from __future__ import annotations

import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.checkpoint.save import draft
from raybuffer.core.field import Name, field_names
from raybuffer.integrations._common import open_buffer
from raybuffer.integrations._steps import Arrays, StepWriter, require_room
from raybuffer.integrations.offline._flat import flat_source
from raybuffer.integrations.offline._hdf5 import hdf5_columns
from raybuffer.integrations.offline._minari import (
    installed_directory,
    minari_directory,
    minari_source,
)
from raybuffer.integrations.offline._npz import npz_columns
from raybuffer.integrations.offline._source import BadDataset, Source

# What zipfile, NumPy, h5py, Arrow and Minari raise on a damaged file.
_DAMAGE = (
    AssertionError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_dataset(
    source: Any,
    buffer: rb.Buffer | rb.Handle | rb.Spec | str | None = None,
    *,
    progress: bool = True,
    extras: Sequence[Name] = (),
    max_episode_steps: int | None = None,
    timeout: float | None = None,
) -> rb.Buffer | rb.Handle:
    """Streams a dataset into a buffer, and returns that buffer. None makes one that just fits.

    `source` is an HDF5 or .npz file, or a Minari dataset: its directory, its id if it is on this
    machine, or the object. Rows get `obs`, `action`, `reward`, `next_obs`, `terminated`,
    `truncated`, and the arrays or groups that `extras` names. `max_episode_steps` supplies the
    time limit of a file that does not mark it. `timeout` is the writer's.

    A dataset that is ambiguous or damaged raises `SchemaError`. If that shows only part of the way
    through, the message says how many rows were written.
    """
    extras = field_names("extras", extras)
    if max_episode_steps is not None:
        max_episode_steps = checks.whole("max_episode_steps", max_episode_steps)
    if not _is_minari_object(source):
        source = checks.path("source", source)
    name = getattr(source, "id", source)
    with ExitStack() as stack:
        with _blaming(name):
            opened = _open(source, extras, max_episode_steps, stack)
            if not opened.rows:
                raise BadDataset("it has no step whose next observation is known")
        target = open_buffer(buffer, rb.Spec(opened.rows))
        require_room(target, opened.rows, name)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        bar = Progress(*columns, console=Console(stderr=True), disable=not progress)
        steps = StepWriter(target, 1, timeout)
        with bar, steps.writer:
            task = bar.add_task("Importing", total=opened.rows)
            for rows, labels in _read(name, opened):
                steps.extend(rows, labels)
                bar.advance(task, len(labels))
    if not target.spec.sampler.takes_rows and len(target) < opened.rows:
        warnings.warn(
            f"The buffer kept {len(target):,} of the {opened.rows:,} rows of {name}: max_bytes, "
            f"or a shard's part of the capacity, was reached.",
            stacklevel=2,
        )
    return target


def import_dataset(
    source: Any,
    directory: str | os.PathLike[str],
    *,
    progress: bool = True,
    spec: rb.Spec | None = None,
    extras: Sequence[Name] = (),
    max_episode_steps: int | None = None,
) -> int:
    """Turns a dataset into a checkpoint, whole or not at all, and returns its number of rows.

    `spec` describes the checkpoint's buffer, which otherwise just fits the rows. One with `Disk`
    storage imports more than memory holds. The other arguments are those of `load_dataset`.
    """
    directory = checks.absolute("directory", directory)
    if spec is not None:
        checks.instance("spec", spec, rb.Spec)
    with draft(Path(directory)) as folder:  # refuses a bad directory before the long read
        buffer = load_dataset(
            source, spec, progress=progress, extras=extras, max_episode_steps=max_episode_steps
        )
        folder.rmdir()
    buffer.save(directory)
    return len(buffer)


def _is_minari_object(source: Any) -> bool:
    return hasattr(source, "iterate_episodes")


def _open(source: Any, extras: tuple[Name, ...], limit: int | None, stack: ExitStack) -> Source:
    if not _is_minari_object(source):
        path = Path(source).expanduser()
        directory = minari_directory(path)
        if directory is None and path.is_file():
            return flat_source(stack.enter_context(_reader(path)(path)), extras, limit)
        if not path.exists() and re.fullmatch(r"[-\w]+(/[-\w]+)*-v\d+", source):
            directory = installed_directory(source)
        if directory is None:
            raise rb.ConfigError(
                f"{source} is neither a file nor a Minari dataset on this machine. "
                f'("minari download ID" fetches one.)'
            )
        source = directory
    if limit is not None:
        raise rb.ConfigError("A Minari dataset marks its own episodes: drop max_episode_steps.")
    return minari_source(source, extras)


def _reader(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(b"PK"):
        return npz_columns
    if start == b"\x89HDF" or path.suffix in (".h5", ".hdf5"):  # the signature may come later
        return hdf5_columns
    raise BadDataset("it is neither an HDF5 nor an .npz file")


def _read(name: str, source: Source) -> Iterator[tuple[Arrays, np.ndarray]]:
    """The pieces in the shapes that a `StepWriter` of one stream takes."""
    written = 0
    while True:
        with _blaming(name, written):
            piece = next(source.pieces, None)
            if piece is None and written != source.rows:
                raise BadDataset(f"it says that it has {source.rows:,} steps, but does not")
        if piece is None:
            return
        rows, trajectory = piece
        count = len(rows[("reward",)])
        yield {key: array[:, None] for key, array in rows.items()}, np.full((count, 1), trajectory)
        written += count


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
