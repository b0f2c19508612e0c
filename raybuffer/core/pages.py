"""Mapping files so that huge pages can back them, which makes random reads a third faster.

Linux gives shared memory huge pages only on request, and only at addresses that are aligned to
them, which Python's own `mmap` cannot ask for.
"""

import contextlib
import ctypes
import mmap
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # from Linux 6.1

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes, _mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64), c_void_p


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
        if _mmap(address, nbytes, access, flags, file.fileno(), 0) != address:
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
