"""The actor that keeps a shard's memory alive while the shard's own process restarts.

The memory is files without names. They last exactly as long as some process has them open, so
they survive `kill -9` of the shard, and nothing can leak once both actors are gone.
"""

import ctypes
import os
import sys
from typing import Any, NamedTuple

from raybuffer.service.recipe import Recipe

CAN_SHARE = sys.platform == "linux"


def memory_file(name: str) -> Any:
    """Asks the C library, since conda-forge's Python is built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(f"raybuffer-{name}".encode(), 1)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "r+b", buffering=0)


class OpenFile(NamedTuple):
    """How another process on the machine reaches a file that one process has open."""

    path: str
    device: int
    inode: int

    @classmethod
    def of(cls, file: Any) -> "OpenFile":
        status = os.fstat(file.fileno())
        return cls(f"/proc/{os.getpid()}/fd/{file.fileno()}", status.st_dev, status.st_ino)

    def open(self, mode: str) -> Any:
        """Raises OSError if the path now means another file, as after a pid's reuse."""
        status = os.stat(self.path)  # first, since opening a stranger's pipe could block
        if (status.st_dev, status.st_ino) != (self.device, self.inode):
            raise FileNotFoundError(self.path)
        return open(self.path, mode, buffering=0)


class Keeper:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._files: dict[str, Any] = {}

    def recipe(self) -> Recipe:
        return self._recipe

    def hold(self, files: dict[str, OpenFile]) -> None:
        """Holds exactly these files from now on. If one cannot be opened, nothing changes."""
        held = {}
        for name, file in files.items():
            mine = self._files.get(name)
            held[name] = mine if mine and OpenFile.of(mine)[1:] == file[1:] else file.open("r+b")
        self._files = held

    def held(self) -> dict[str, OpenFile]:
        return {name: OpenFile.of(file) for name, file in self._files.items()}
