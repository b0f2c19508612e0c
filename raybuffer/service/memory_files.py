"""Files in memory that have no name, and how another process reaches them.

Such a file lasts exactly as long as some process holds it. One in /dev/shm would be left behind,
since no code runs when Ray kills an actor.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> Any:
    """Asks the C library, since conda-forge's Python is built without `os.memfd_create`."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (descriptor := create(f"raybuffer-{name}".encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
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


@cache
def why_unavailable() -> str | None:
    """What keeps this process from sharing such files, and the remedy. None if nothing does."""
    if sys.platform != "linux":
        return f"the shard runs on {sys.platform}. Put it on a Linux node"
    try:
        with memory_file("trial") as file:
            OpenFile.of(file).open("rb").close()
        Site.here()
    except (OSError, AttributeError) as error:
        return (
            f"the shard cannot share a file in memory ({error}). Give it glibc 2.27 or newer, and "
            f"a container that mounts /proc and allows memfd_create"
        )
    return None


class Site(NamedTuple):
    """Two processes can open each other's files only if all of these are the same."""

    machine: str
    container: int
    user: int

    @classmethod
    def here(cls) -> "Site":
        if sys.platform != "linux":
            return cls(sys.platform, 0, 0)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return cls(boot, os.stat("/proc/self/ns/pid").st_ino, os.getuid())
