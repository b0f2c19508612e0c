"""A shard's end of the line to its keeper, the process that holds its files through a crash."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from typing import Any

import ray

from raybuffer.service import memory_files
from raybuffer.service.recipe import NAMESPACE, Recipe
from raybuffer.service.shard import keeper_process
from raybuffer.service.shard.keeper_process import Orders, check_user, receive, send
from raybuffer.service.wait import Wait

_RETRY_SECONDS = 10
_REAPED = (
    "this Ray kills what a dead worker started, and so the process that holds the shard's memory. "
    "Start Ray without RAY_kill_child_processes_on_worker_exit_with_raylet_subreaper"
)


class Keeper:
    def __init__(self, recipe: Recipe, index: int, shard: str) -> None:
        """`shard` is the id of the shard's actor. On one node, it and a replica have one keeper."""
        self._shard, self._notes = shard, (NAMESPACE, recipe.notes_of(index))
        # The node is in the name, since several of Ray's nodes may share a machine.
        node = ray.get_runtime_context().get_node_id()
        self._address = f"\0raybuffer/{recipe.token}/{index}/{node[:16]}"
        self._line: socket.socket | None = None
        self._retry_at = 0.0
        self.pid: int | None = None
        # Why the files would not outlive this process, and the remedy.
        self.obstacle = memory_files.why_unavailable()

    def take_over(self) -> dict[str, Any]:
        """The files that the shard's last process left with its keeper, if there is one."""
        if memory_files.why_unavailable():
            return {}
        try:
            self._call()
            return self._answer()[0]
        except OSError:
            self._hang_up()
            return {}

    def hold(self, files: dict[str, Any]) -> None:
        """Returns once a keeper holds exactly these files, or `obstacle` says why none does."""
        if memory_files.why_unavailable():
            return
        if self._line is not None:
            with contextlib.suppress(OSError):
                return self._hand_over(files)
        try:
            self._reach()
            self._hand_over(files)
        except (OSError, subprocess.CalledProcessError) as error:
            self._hang_up()
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self.obstacle = (
                f"the process that would hold the shard's memory could not start ({error}). "
                f"Allow Ray's workers to start processes and to open Unix sockets"
            )

    def is_missing(self) -> bool:
        """Whether it is time to start another. An idle keeper sends nothing but its own end."""
        if self._line is None:
            return time.monotonic() >= self._retry_at
        return keeper_process.is_readable(self._line, 0)

    def dismiss(self) -> None:
        if self._line is not None:
            with contextlib.suppress(OSError):
                send(self._line, {}, end=True)

    def _reach(self) -> None:
        try:
            self._call()
        except ConnectionRefusedError:
            self._start()
        self._answer()

    def _start(self) -> None:
        context = ray.get_runtime_context()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(self._address)
            listener.listen()
            self._call()
            shard = context.gcs_address, self._shard, self._notes
            orders = Orders(listener.fileno(), _raylet(), *shard, sys.path)
            subprocess.run(
                [sys.executable, "-I", "-S", keeper_process.__file__, json.dumps(orders)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                cwd="/",
                start_new_session=True,  # out of the process group that Ray kills with a worker
                check=True,
            )

    def _call(self) -> None:
        self._hang_up()
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.connect(self._address)
        check_user(self._line)

    def _hand_over(self, files: dict[str, Any]) -> None:
        assert self._line is not None
        send(self._line, files)
        facts = self._answer()[1]
        is_adopted = facts["parent"] in (os.getpid(), _raylet())
        self.pid, self.obstacle = facts["pid"], _REAPED if is_adopted else None

    def _answer(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A keeper answers one process at a time, so two never write the same memory."""
        assert self._line is not None
        wait, why = Wait(None), lambda: "A shard's keeper has not answered. Is its process stopped?"
        while not keeper_process.is_readable(self._line, wait.check(why)):
            pass
        return receive(self._line)

    def _hang_up(self) -> None:
        if self._line is not None:
            self._line.close()
        self._line = self.pid = None


def _raylet() -> int:
    """Not always this process's parent: a runtime environment may put a launcher between them."""
    return int(os.environ["RAY_RAYLET_PID"])
