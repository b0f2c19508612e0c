"""The rows as one component of an algorithm's checkpoint."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs

COMPONENT = "replay_buffer"


@dataclass(frozen=True)
class Rows:
    """RLlib's `Checkpointable` as far as a parent uses it, over functions of a local path."""

    save: Callable[[str], None]
    restore: Callable[[str], None]

    def save_to_path(self, path: Path, *, filesystem: fs.FileSystem, **_: Any) -> None:
        if isinstance(filesystem, fs.LocalFileSystem):
            self.save(str(path))
            return
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            with suppress(FileNotFoundError):
                filesystem.delete_dir(path.as_posix())
            _copy(fs.LocalFileSystem(), folder, filesystem, path.as_posix())

    def restore_from_path(self, path: Path, *, filesystem: fs.FileSystem, **_: Any) -> None:
        if isinstance(filesystem, fs.LocalFileSystem):
            self.restore(str(path))
            return
        with tempfile.TemporaryDirectory() as folder:
            _copy(filesystem, path.as_posix(), fs.LocalFileSystem(), folder)
            self.restore(folder)


def _copy(source: fs.FileSystem, folder: str, target: fs.FileSystem, to: str) -> None:
    target.create_dir(to)
    fs.copy_files(folder, to, source_filesystem=source, destination_filesystem=target)
