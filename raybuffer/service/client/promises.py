"""Getting a value to a ref. The ref is of a Ray call that waits at a shard until it is sent one."""

import asyncio
import itertools
import time
from typing import Any, NamedTuple

from raybuffer.service.client.connection import Connection
from raybuffer.service.client.link import Link
from raybuffer.service.protocol import Expect, Fulfil

_REPEAT_SECONDS = 1
_REMIND_SECONDS = 60
_MOST_REPEATS = 128  # at a time


class Promise(NamedTuple):
    key: Any
    shard: int
    ref: Any
    is_last_step: bool  # whether the ref is ready once this is kept


class _Kept(NamedTuple):
    promise: Promise
    value: Any
    sent_at: float
    answer: asyncio.Future[Any]


class Promises:
    def __init__(self, client: int, link: Link, connections: list[Connection]) -> None:
        self._link, self._connections = link, connections
        self.keys = zip(itertools.repeat(client), itertools.count())
        self.kept: dict[Any, _Kept] = {}  # by ref, until that is ready
        self.unkept: dict[Any, int] = {}  # each one's shard, by its key. Any thread may add one
        self._reminded = time.monotonic()

    def keep(self, promise: Promise, value: Any) -> None:
        self.unkept.pop(promise.key, None)
        answer = self._connections[promise.shard].ask(Fulfil(promise.key, value))
        self.kept[promise.ref] = _Kept(promise, value, time.monotonic(), answer)

    def abandon(self) -> None:
        while self.kept:
            self._link.silence(self.kept.popitem()[0])

    def forget_ready(self) -> None:
        """A ref that is held keeps its value in Ray's memory."""
        for ref in self._link.safe(list(self.kept)) if self.kept else ():
            del self.kept[ref]

    async def fall_below(self, most: int) -> None:
        """Those at a shard that is down do not count, nor do reads, which may wait for rows."""

        def is_due(promise: Promise) -> bool:
            return promise.is_last_step and not self._connections[promise.shard].failing_since

        while sum(is_due(kept.promise) for kept in self.kept.values()) >= most:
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
            self.keep(kept.promise, kept.value)
        if self._reminded < time.monotonic() - _REMIND_SECONDS:
            self._reminded, unkept = time.monotonic(), self.unkept.copy()
            for shard in set(unkept.values()):
                self._connections[shard].ask(Expect([k for k in unkept if unkept[k] == shard]))
