"""Mapping memory and files so that huge pages back them, and random reads are a third faster.

Linux gives shared memory huge pages only on request, and only at addresses that are aligned to
them, which Python's own `mmap` cannot ask for.
"""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

HUGE_PAGE = 2 << 20
_MMAP_ARGUMENTS = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # from Linux 6.1


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Starts on a page, and takes memory only where it is written.

    `np.zeros` may be given a freed part of the heap, and then writes all of it.
    """
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype).reshape(shape)


def map_for_writing(file: Any, nbytes: int) -> "FileMap | WindowsMap":
    """Maps a whole file, which is first made at least that long."""
    nbytes = max(nbytes, os.fstat(file.fileno()).st_size)
    if sys.platform == "win32":
        return WindowsMap(file, nbytes)
    os.ftruncate(file.fileno(), nbytes)
    return FileMap(file, writable=True)


class WindowsMap:
    """Windows lengthens a file by mapping it, and no other process reads this one."""

    def __init__(self, file: Any, nbytes: int) -> None:
        self.array = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)

    def erase(self) -> None:
        self.array[: mmap.PAGESIZE] = 0


class FileMap:
    """A whole file as `array`. It is unmapped once no array refers to it."""

    def __init__(self, file: Any, writable: bool) -> None:
        nbytes = os.fstat(file.fileno()).st_size
        # The file is mapped over part of a reservation, whose owner then unmaps both.
        self._room = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
        base = np.frombuffer(self._room, np.uint8).ctypes.data
        self._start = -base % HUGE_PAGE
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        address, flags = base + self._start, mmap.MAP_SHARED | _MAP_FIXED
        map_at = ctypes.CDLL(None, use_errno=True).mmap
        map_at.argtypes, map_at.restype = _MMAP_ARGUMENTS, c_void_p
        if map_at(address, nbytes, access, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, not writable),
        }
        self._pages = nbytes // HUGE_PAGE
        self._asked: set[int] = set()

    @property
    def array(self) -> np.ndarray:
        return np.asarray(self)

    def ask_for_huge_pages(self, start: int, stop: int) -> None:
        """For bytes about to be written. Where the system declines, small pages serve."""
        for page in range(start // HUGE_PAGE, min((stop - 1) // HUGE_PAGE + 1, self._pages)):
            if page not in self._asked:
                self._asked.add(page)
                self.array[page * HUGE_PAGE] |= 0  # a page that is all hole is declined
                with contextlib.suppress(OSError):
                    self._room.madvise(_MADV_COLLAPSE, self._start + page * HUGE_PAGE, HUGE_PAGE)

    def erase(self) -> None:
        """Gives the bytes back, even if others still map them. They then read zeros."""
        array = self.array
        try:
            self._room.madvise(mmap.MADV_REMOVE, self._start, len(array))
        except (OSError, AttributeError):
            array[: mmap.PAGESIZE] = 0
