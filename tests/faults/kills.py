"""Ways to kill a service's processes. Each is one that this process started, through its Ray."""

import os
import signal
import time
from pathlib import Path
from stat import S_ISREG

import psutil

from raybuffer.core.checkpoint.save import Snapshot
from raybuffer.service.protocol import Append, Revise, Take
from raybuffer.service.recipe import find_actor
from tests.faults.rows import PATIENCE, get


def eventually(condition, waited_for=None):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {PATIENCE} s for {waited_for or condition}."
        time.sleep(0.05)
    return value


def inside(actor, function):
    """Runs `function(instance)` in the actor's process."""
    return get(actor.__ray_call__.remote(function))


def shard_of(replay, index=0):
    return find_actor(replay._recipe.shard_name(index))


def keeper_of(replay, index=0):
    """No child of this process, so it is known by its shard's word."""
    shard = shard_of(replay, index)
    return psutil.Process(eventually(lambda: inside(shard, _pid_of_living_keeper)))


def _pid_of_living_keeper(shard):
    keeper = shard.keeper
    return None if keeper.is_missing() else keeper.pid


def process_of(actor):
    pid = inside(actor, lambda _: os.getpid())
    (process,) = (child for child in psutil.Process().children(recursive=True) if child.pid == pid)
    return process


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(*processes):
    """`kill -9`, of all at one instant."""
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
    eventually(lambda: all(map(is_gone, processes)))


def with_memory(replay, *indices):
    """The processes whose death loses these shards' memory."""
    return [p for i in indices for p in (process_of(shard_of(replay, i)), keeper_of(replay, i))]


def files_of(process):
    """The buffer's files that a process has open, whether in memory or on a disk."""
    statuses = [path.stat() for path in Path(f"/proc/{process.pid}/fd").iterdir()]
    return {(it.st_dev, it.st_ino) for it in statuses if S_ISREG(it.st_mode) and not it.st_nlink}


def kill_after_commit(replay, index, calls):
    """Has the shard die when the last of some changes of rows is applied, but not yet answered."""

    def arm(host):
        apply, counted = host.shard.apply, []

        def apply_and_count(change, ticket=None):
            result = apply(change, ticket)
            counted.extend([change] if isinstance(change, Append | Revise | Take) else [])
            if len(counted) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        host.shard.apply = apply_and_count

    inside(shard_of(replay, index), arm)


def stall_next_save(replay, index, gate):
    """The shard's next save stops after one file, which creates `gate`, until that is removed."""

    def arm(_):
        write = Snapshot._write

        def write_and_wait(*arguments):
            Snapshot._write = write
            file = write(*arguments)
            gate.touch()
            while gate.exists():
                time.sleep(0.01)
            return file

        Snapshot._write = write_and_wait

    inside(shard_of(replay, index), arm)


def restarts(replay):
    """Each shard's, once all are up."""
    eventually(lambda: all(shard.pid for shard in get(replay.stats()).shards))
    return [shard.restarts for shard in get(replay.stats()).shards]
