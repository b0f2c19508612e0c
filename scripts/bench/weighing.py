"""Memory really in use, to hold against what a buffer says of itself. Linux only."""

import ctypes
import gc
from pathlib import Path

import psutil

UNRECLAIMABLE = ("AnonPages:", "Shmem:", "PageTables:", "SUnreclaim:")


def memory_in_use():
    """Bytes: this process's, and all that the system could not free without swapping."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would count, and later hide what is taken
    lines = [line.split() for line in Path("/proc/meminfo").read_text().splitlines()]
    system = sum(int(line[1]) * 1024 for line in lines if line[0] in UNRECLAIMABLE)
    return {"system": system, "resident": psutil.Process().memory_info().rss}
