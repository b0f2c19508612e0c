"""A contestant in a process and an environment of its own, which times a window when asked."""

import importlib
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection

from contestants import RIVALS
from job import Job


class Rival:
    def __init__(self, contestant, python):
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, __file__, contestant, str(theirs.fileno())],
                env=os.environ | dict(RIVALS[contestant].variables),
                pass_fds=[theirs.fileno()],
            )
        self._pipe = Connection(ours.detach())

    @contextmanager
    def side(self, job, workload):
        """Like `Job.side`, with a buffer that is filled there."""
        self._ask((vars(job), workload))
        yield lambda: self._ask(True)
        self._ask(False)

    def close(self):
        self._pipe.close()
        self._process.wait()

    def _ask(self, request):
        self._pipe.send(request)
        return self._pipe.recv()


def _obey(contestant, pipe):
    module = importlib.import_module(f"contestants.{RIVALS[contestant].module}")
    while True:
        settings, workload = pipe.recv()
        for operation in module.operations(workload, {contestant}):
            window = Job(**settings).side(operation, workload)
            pipe.send(None)
            while pipe.recv():
                pipe.send(window())
            del operation, window
        pipe.send(None)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[2]), False)
    with closing(Connection(int(sys.argv[2]))) as pipe, suppress(EOFError):
        _obey(sys.argv[1], pipe)
