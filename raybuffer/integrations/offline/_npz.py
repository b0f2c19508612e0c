"""The arrays of an .npz file, read and written a piece at a time. Nothing is ever unpickled."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from raybuffer.core.field import Key, label
from raybuffer.integrations.offline._source import BadDataset, Column, key_of, unreadable


@contextmanager
def read_npz(path: Path) -> Iterator["_Archive"]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        yield _Archive(archive)


@contextmanager
def write_npz(path: Path, notes: dict[str, str]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that lengthens arrays. Each waits in a file, as a zip takes them in turn."""
    headers: dict[str, dict[str, Any]] = {}
    spools: dict[str, Path] = {}

    def append(arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            before = headers[name]["shape"][0] if name in headers else 0
            headers[name] = {
                "descr": array.dtype.str,
                "fortran_order": False,
                "shape": (before + len(array), *array.shape[1:]),
            }
            with spools.setdefault(name, Path(folder, str(len(spools)))).open("ab") as spool:
                spool.write(array.tobytes())

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield append
        with zipfile.ZipFile(path, "w") as archive:
            for name, spool in spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, headers[name])
                    with spool.open("rb") as data:
                        shutil.copyfileobj(data, member, 2**20)
                spool.unlink()
            for name, text in notes.items():
                with archive.open(f"{name}.npy", "w") as member:
                    npy.write_array(member, np.array(text), allow_pickle=False)


class _Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def scan(self, visit: Callable[[Key], Any]) -> None:
        for name in self._archive.namelist():
            if name.endswith(".npy"):
                visit(key_of(name.removesuffix(".npy")))

    def column(self, key: Key) -> Column | None:
        try:
            member = self._archive.getinfo(f"{label(key)}.npy")
        except KeyError:
            return None
        column = _Member(key, member.file_size, self._archive.open(member))
        return column if column.shape else column.whole


class _Member:
    """One array. `numpy.load` would read it whole."""

    def __init__(self, key: Key, size: int, file: IO[bytes]) -> None:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_fortran, self._dtype = read_header(file)
        self._key, self._file, self._start = key, file, file.tell()
        promised = math.prod(self.shape) * self._dtype.itemsize
        if not self._dtype.hasobject and promised > size - self._start:
            raise BadDataset(f'"{label(key)}" is shorter than its shape {self.shape} needs')

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_fortran or self._dtype.hasobject:
            return self.whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        self._file.seek(self._start + start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        return _plain(np.ndarray((stop - start, *self.shape[1:]), self._dtype, data))

    @cached_property
    def whole(self) -> np.ndarray:
        """In Fortran order a row is spread over the whole array."""
        if self._dtype.hasobject:
            raise unreadable(self._key, "holds object values, which only unpickling could read")
        self._file.seek(0)
        return _plain(npy.read_array(self._file, allow_pickle=False))


def _plain(array: np.ndarray) -> np.ndarray:
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return array.astype(object) if array.dtype.kind in "US" else array
