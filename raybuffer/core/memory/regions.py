"""Regions of bytes: private to this process, or in files that other processes can map."""

import errno
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from raybuffer.core.errors import PlacementError, StorageFull
from raybuffer.core.memory.machine import room_for_rows, size_text
from raybuffer.core.memory.pages import (
    HUGE_PAGE,
    FileMap,
    WindowsMap,
    map_for_writing,
    untouched_zeros,
)
from raybuffer.core.spec import Disk


class Region:
    """Zeroed bytes that can grow. Memory is taken as it is touched, and disk space at once.

    `expected` is the size to which it may grow without being moved or mapped again.
    """

    def __init__(
        self, nbytes: int, file: Any = None, disk: Disk | None = None, expected: int = 0
    ) -> None:
        self.file, self._disk, self._expected = file, disk, expected
        self.nbytes = 0
        self.array = np.empty(0, np.uint8)
        self._map: FileMap | WindowsMap | None = None
        self.grow(max(nbytes, os.fstat(file.fileno()).st_size if file and not expected else 1))

    def grow(self, nbytes: int) -> None:
        if nbytes <= self.nbytes:
            return
        if self._disk:
            self._reserve_disk(nbytes)
        elif nbytes > room_for_rows().nbytes:
            raise StorageFull(
                f"The buffer needs {size_text(nbytes)}, but {room_for_rows()}. "
                f"Lower the capacity, or use Disk(...)."
            )
        if nbytes > len(self.array):
            self._remap(max(nbytes, 2 * len(self.array), self._expected))
        self.nbytes = nbytes

    def _reserve_disk(self, nbytes: int) -> None:
        """Writing through a mapping of space that the disk lacks would end in SIGBUS."""
        assert self._disk is not None
        if sys.platform == "win32":  # which takes the space as it maps the file
            return
        space = os.fstatvfs(self.file.fileno())
        free = space.f_bavail * space.f_frsize
        held = max(self.nbytes, os.fstat(self.file.fileno()).st_blocks * 512)
        try:
            if nbytes - held > free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.file.fileno(), self.nbytes, nbytes - self.nbytes)
        except OSError as error:
            raise StorageFull(
                f"The buffer needs {size_text(nbytes - held)} more in {self._disk.directory}, "
                f"which has {size_text(free)} free ({error.strerror}). "
                f"Nothing was stored."
            ) from None

    def _remap(self, nbytes: int) -> None:
        try:
            if self.file is None:
                array = untouched_zeros((nbytes,), np.uint8)
                array[: self.nbytes] = self.array[: self.nbytes]
                self.array = array
            else:
                self._map = map_for_writing(self.file, nbytes)
                self.array = self._map.array
        except OSError as error:
            raise StorageFull(f"Cannot map {size_text(nbytes)}: {error.strerror}.") from None

    def will_write(self, start: int, stop: int) -> None:
        if isinstance(self._map, FileMap) and not self._disk and self.nbytes >= 4 * HUGE_PAGE:
            self._map.ask_for_huge_pages(start, stop)

    def erase(self) -> None:
        if self._map is not None:
            self._map.erase()


# Makes a region, given its name ("table" or "arena"), its size and its expected size.
Memory = Callable[[str, int, int], Region]


def private_memory(storage: str | Disk) -> Memory:
    if not isinstance(storage, Disk):
        return lambda name, nbytes, expected: Region(nbytes, expected=expected)
    disk_file(storage).close()  # so that a bad directory is refused at once
    return lambda name, nbytes, expected: Region(nbytes, disk_file(storage), storage, expected)


def disk_file(disk: Disk) -> Any:
    """A file without a name, which so cannot outlive the processes that hold it."""
    directory = os.path.expanduser(disk.directory)
    try:
        os.makedirs(directory, exist_ok=True)
        return tempfile.TemporaryFile(dir=directory, buffering=0)
    except OSError as error:
        raise PlacementError(f"Cannot keep rows in {directory}: {error.strerror}.") from None


Shapes = Iterable[tuple[str, tuple[int, ...], Any]]


def lay_out(shapes: Shapes) -> tuple[dict[str, tuple[Any, Any, int]], int]:
    """Places named arrays one after another, each on a cache line. Also gives the total size."""
    places, total = {}, 0
    for name, shape, dtype in shapes:
        places[name] = shape, dtype, total
        total += -(-int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize // 64) * 64
    return places, total


def carve(array: np.ndarray, places: dict[str, tuple[Any, Any, int]]) -> dict[str, np.ndarray]:
    return {k: np.ndarray(shape, dtype, array, at) for k, (shape, dtype, at) in places.items()}
