"""Getting a value to a ref. The ref is of a Ray call that waits at a shard until it is sent one."""

import asyncio
import itertools
import time
from typing import Any, NamedTuple

from raybuffer.service.client.connection import Connection
from raybuffer.service.client.link import Link
from raybuffer.service.protocol import Fulfil

_REPEAT_SECONDS = 1
_MOST_REPEATS = 128  # at a time


class Promise(NamedTuple):
    key: Any
    shard: int
    ref: Any


class _Kept(NamedTuple):
    connection: Connection
    fulfil: Fulfil
    sent_at: float
    answer: asyncio.Future[Any]


class Promises:
    def __init__(self, client: int, link: Link, connections: list[Connection]) -> None:
        self._link, self._connections = link, connections
        self.keys = zip(itertools.repeat(client), itertools.count())
        self.kept: dict[Any, _Kept] = {}  # by ref, until that is ready

    def keep(self, promise: Promise, value: Any) -> None:
        self._send(promise.ref, self._connections[promise.shard], Fulfil(promise.key, value))

    def abandon(self) -> None:
        while self.kept:
            self._link.silence(self.kept.popitem()[0])

    def forget_ready(self) -> None:
        """A ref that is held keeps its value in Ray's memory."""
        for ref in self._link.ready(list(self.kept)) if self.kept else ():
            del self.kept[ref]

    async def fall_below(self, most: int) -> None:
        """Those at a shard that is down do not count."""
        while sum(kept.connection.failing_since is None for kept in self.kept.values()) >= most:
            await asyncio.sleep(0.02)
            self.forget_ready()

    def repeat(self) -> None:
        """For a shard that has restarted since it was sent a value. It may only be slow, though."""
        self.forget_ready()
        since = time.monotonic() - _REPEAT_SECONDS
        late = [
            ref for ref, kept in self.kept.items() if kept.sent_at < since and kept.answer.done()
        ]
        for ref in late[:_MOST_REPEATS]:
            kept = self.kept.pop(ref)
            self._send(ref, kept.connection, kept.fulfil)

    def _send(self, ref: Any, connection: Connection, fulfil: Fulfil) -> None:
        self.kept[ref] = _Kept(connection, fulfil, time.monotonic(), connection.ask(fulfil))
