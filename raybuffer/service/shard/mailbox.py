"""Where a Ray call waits for what its client sends directly. Ray cannot fulfil a ref from outside.

Nothing here outlives the process: Ray repeats the call, and the client its `Fulfil`.
"""

import asyncio
import time
from collections.abc import Container, Iterable
from typing import Any

from raybuffer.core.errors import Closed, Error
from raybuffer.service.protocol import SHUT_DOWN, Failure, PromiseKey, unwrap
from raybuffer.service.shard import receipts

_UNCOLLECTED_SECONDS = 30


class Mailbox:
    def __init__(self) -> None:
        self._open: dict[PromiseKey, tuple[asyncio.Future[Any], float]] = {}
        self._doubts: dict[PromiseKey, asyncio.TimerHandle] = {}

    async def value(self, key: PromiseKey) -> Any:
        try:
            return unwrap(await asyncio.shield(self._future(key)))
        finally:
            self._open.pop(key, None)
            self.expect([key])

    def doubt(self, key: PromiseKey, seconds: float, failure: Failure) -> None:
        """Fails a promise unless its client keeps it, or says that it will, within that time."""
        loop = asyncio.get_running_loop()
        self._doubts[key] = loop.call_later(seconds, self.fulfil, key, failure)

    def expect(self, keys: Iterable[PromiseKey]) -> None:
        for key in self._doubts.keys() & keys:
            self._doubts.pop(key).cancel()

    def fulfil(self, key: PromiseKey, value: Any) -> None:
        if not (future := self._future(key)).done():
            future.set_result(value)

    def expire(self, clients: Container[int]) -> None:
        for key, (future, made) in list(self._open.items()):
            age = time.monotonic() - made
            if future.done() and age > _UNCOLLECTED_SECONDS:
                del self._open[key]
            elif key[0] not in clients and age > receipts.FORGET_SECONDS:
                self.fulfil(key, Failure.of(Error("The process that made this call is silent.")))

    def close(self) -> None:
        for key in self._open:
            self.fulfil(key, Failure.of(Closed(SHUT_DOWN)))

    def _future(self, key: PromiseKey) -> asyncio.Future[Any]:
        if key not in self._open:
            self._open[key] = asyncio.get_running_loop().create_future(), time.monotonic()
        return self._open[key][0]
