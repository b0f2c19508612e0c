"""How much memory this process may use: its machine's, or less in a container or a SLURM job."""

import contextlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

# Ray starts to kill workers at 95% of a limit, and a node's Ray with a shard takes about a GiB.
_USABLE_SHARE = 0.95
_PROCESS_BYTES = 1 << 30


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.1f} TiB"


class Room(NamedTuple):
    """The most memory that rows may take, and the container's limit if that is what sets it."""

    nbytes: int
    limit: int | None = None

    def __str__(self) -> str:
        if self.limit is None:
            return f"the machine has {size_text(self.nbytes)} of memory"
        return (
            f"the container's limit of {size_text(self.limit)} leaves {size_text(self.nbytes)} "
            f"beside its processes"
        )


@cache
def room_for_rows() -> Room:
    total = psutil.virtual_memory().total
    limit = min(control_group_limits(), default=total)
    if limit >= total:
        return Room(total)
    return Room(max(int(_USABLE_SHARE * limit) - _PROCESS_BYTES, limit // 2), limit)


def control_group_limits(root: Path = Path("/")) -> list[int]:
    """Those of this process's group and of the groups around it, in either version of cgroups."""
    limits, listing = [], root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(name.lstrip("/"))
        # A container may be told its group's full name, but see that group mounted at the top.
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / file).read_text()))
    return limits
