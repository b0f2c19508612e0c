"""A Ray driver in a process of its own, so that a test can use a cluster of its own."""

import contextlib
import os
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from raybuffer.service.cluster.private_ray import quiet_environment

ROOT = Path(__file__).parents[2]
PATIENCE = 280  # seconds


def environment(home, **more):
    """For processes that know nothing of this run's Ray, and reach out to no one."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "RAYBUFFER_"))}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return (
        inherited
        | quiet_environment(home)
        | {"PATH": path, "PYTHONPATH": str(ROOT), "RAY_worker_niceness": "0"}
        | more
    )


@contextlib.contextmanager
def two_ports():
    """Neighbours that neither the system nor another test hands out meanwhile."""
    command = [sys.executable, ROOT / "scripts/cluster/reserve_ports.py", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        yield [int(port) for port in holder.stdout.readline().split()]


class Job:
    """`job(function, *args)` runs the function there and gives its result. So does `@job`."""

    def __init__(self, environment, prefix=()):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*prefix, sys.executable, "-m", "tests.cluster.jobs", str(theirs.fileno())]
            self._process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
        self._pipe = Connection(ours.detach())

    def __call__(self, function, *args, **kwargs):
        self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        assert self._pipe.poll(PATIENCE), f"{function.__name__} took over {PATIENCE} s"
        failure, result = self._pipe.recv()
        assert not failure, failure
        return result

    def close(self):
        self._pipe.close()
        try:
            self._process.wait(30)
        finally:
            self._process.kill()


def _obey(pipe):
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            try:
                reply = cloudpickle.dumps((None, function(*args, **kwargs)))
            except BaseException:  # pytest's own failures are no Exceptions
                reply = cloudpickle.dumps((traceback.format_exc(), None))
            pipe.send_bytes(reply)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _obey(Connection(int(sys.argv[1])))
