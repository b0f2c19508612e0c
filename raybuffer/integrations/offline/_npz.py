"""The arrays of an .npz file, read a piece at a time. Nothing is ever unpickled."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from raybuffer.core.field import Key
from raybuffer.integrations.offline._source import BadDataset


@contextmanager
def npz_columns(path: Path) -> Iterator[dict[Key, Any]]:
    with zipfile.ZipFile(path) as archive, ExitStack() as files:
        yield {
            tuple(member.filename.removesuffix(".npy").split("/")): _Member(
                member, files.enter_context(archive.open(member))
            )
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }


class _Member:
    """One array. `numpy.load` would read it whole."""

    def __init__(self, member: zipfile.ZipInfo, file: IO[bytes]) -> None:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        self._file, self._start = file, file.tell()
        promised = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and promised > member.file_size - self._start:
            raise BadDataset(f'"{member.filename}" is shorter than its shape {self.shape} needs')

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_fortran:
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._start + start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

    @cached_property
    def _whole(self) -> np.ndarray:
        """In Fortran order a row is spread over the whole array."""
        self._file.seek(0)
        return npy.read_array(self._file, allow_pickle=False)
