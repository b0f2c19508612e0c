"""A shard's requests to one replica: repeated until answered, or until Ray's verdict."""

import asyncio
import contextlib
import itertools
from collections.abc import Coroutine
from typing import Any, TypeVar

from raybuffer.core.errors import Closed
from raybuffer.service import protocol as p
from raybuffer.service.carriers import Carrier
from raybuffer.service.replication.roster import Arbiter
from raybuffer.service.wait import Wait

Value = TypeVar("Value")

_LOOK_SECONDS = 0.25
_SEQUENCE = itertools.count(1)


class Gone(Exception):
    """A replica is of no more use. The text says why."""


class Ended(Gone):
    """Only its process has gone, so its keeper may have its files."""


class Line:
    def __init__(self, arbiter: Arbiter, shard: int, node: str) -> None:
        self._arbiter, self._shard, self.node = arbiter, shard, node
        self._carrier: Carrier | None = None
        self._wait: Wait | None = None  # for the request under way

    async def ask(self, epoch: int, request: Any) -> Any:
        """Only within `watch`."""
        call = p.Call(epoch, next(_SEQUENCE), [request])
        self._wait = Wait(None)
        while (reply := await self._try(call)) is None:
            await asyncio.sleep(_LOOK_SECONDS)
        self._wait = None
        if isinstance(result := reply.results[0], p.Failure):
            raise Gone(result.text.rstrip("."))
        return result

    async def watch(self, work: Coroutine[Any, Any, Value], seconds: float | None = None) -> Value:
        """Runs work that asks the replica. By default no silence ends it: only Ray's word."""
        tasks = asyncio.ensure_future(work), asyncio.ensure_future(self._await_verdict())
        try:
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            for task in filter(asyncio.Future.done, tasks):
                return task.result()
            raise Gone(f"it did not start within {seconds} s")
        finally:
            for task in tasks:
                if not task.cancel():
                    task.exception()  # or asyncio would report the error that came second
            if self._carrier is not None and self._carrier.is_open:
                self._carrier.close()

    async def _try(self, call: p.Call) -> p.Reply | None:
        with contextlib.suppress(p.Unreachable, Closed):
            if self._carrier is None or not self._carrier.is_open:
                self._carrier = await self._arbiter.connect(self.node)
            return await self._carrier.exchange(call)
        return None

    async def _await_verdict(self) -> Any:
        """Ray is asked only while a request goes unanswered."""
        while True:
            wait = self._wait
            await asyncio.sleep(_LOOK_SECONDS)
            if wait is not None and wait is self._wait:
                wait.check(self._why_silent)
                if not await self._arbiter.is_alive(self.node):
                    raise Gone("Ray has found its node dead")
                if not await self._arbiter.has_replica(self.node):
                    raise Ended("its process has ended")

    def _why_silent(self) -> str:
        return (
            f"Shard {self._shard} waits for its replica on node {self.node} to answer, or for Ray "
            f"to find that node dead. Can the two nodes reach each other?"
        )
