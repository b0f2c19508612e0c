"""The files that make up one copy of a shard, as its keeper holds them.

Each region of the ring is a file, under the number of the ring's *generation*. Beside those are
the journal, and either a shard's trail or a replica's seal.
"""

import errno
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from raybuffer.core.memory.pages import FileMap
from raybuffer.core.memory.regions import disk_file
from raybuffer.core.spec import Disk
from raybuffer.service.memory_files import memory_file, why_unavailable

Files = dict[str, Any]

JOURNALS = "journal-0", "journal-1"
TRAILS = "trail-0", "trail-1"
SEAL = "seal"  # of files that came from another node. Its one byte says whether they are whole
PIECE_BYTES = 2 << 20  # that are copied at a time, so that nothing waits long for a copy


def region_name(generation: int, region: str) -> str:
    return f"{generation}/{region}"


def is_region(name: str) -> bool:
    return "/" in name


def new_file(name: str, storage: Any) -> Any:
    if is_region(name) and isinstance(storage, Disk):
        return disk_file(storage)
    if why_unavailable():
        return tempfile.TemporaryFile(buffering=0)
    return memory_file(name.rpartition("/")[2])


def size_of(file: Any) -> int:
    return os.fstat(file.fileno()).st_size


def write_at(file: Any, offset: int, data: Any) -> int:
    """Writes all of some flat bytes. Gives the offset after them."""
    left = memoryview(data)
    while left:
        written = os.pwrite(file.fileno(), left, offset)
        left, offset = left[written:], offset + written
    return offset


def seal(files: Files, is_whole: bool) -> None:
    os.pwrite(files[SEAL].fileno(), bytes([is_whole]), 0)


def is_intact(files: Files) -> bool:
    """Whether a shard can recover from them, but for any rows that were on a GPU."""
    if SEAL in files:
        return os.pread(files[SEAL].fileno(), 1, 0) == b"\1"
    return any(size_of(files[name]) for name in JOURNALS if name in files)


def pieces_of(file: Any, start: int = 0) -> Iterator[tuple[int, int]]:
    """The offsets and sizes of what was ever written. Copying the rest would take memory."""
    while True:
        try:
            start = os.lseek(file.fileno(), start, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # there is no more
                return
            raise
        stop = os.lseek(file.fileno(), start, os.SEEK_HOLE)
        yield from pieces_between(start, stop)
        start = stop


def pieces_between(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((at, min(PIECE_BYTES, stop - at)) for at in range(start, stop, PIECE_BYTES))


def erase(files: Files) -> None:
    """Frees the memory of an outdated copy, which also tells any reader that still maps it."""
    for name, file in files.items():
        if is_region(name) and size_of(file):
            FileMap(file, writable=True).erase()
