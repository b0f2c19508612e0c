"""No wait is endless if it was given a timeout, and none goes without an explanation."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from raybuffer.core.errors import NotReady

logger = logging.getLogger("raybuffer")

EXPLAIN_SECONDS = 10.0


class Wait:
    """One call's wait: it ends at a deadline, and says why it lasts."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self.began = timeout, time.monotonic()
        self._explain_at = EXPLAIN_SECONDS
        self.is_cancelled = False

    def left(self) -> float:
        return math.inf if self._timeout is None else self.began + self._timeout - time.monotonic()

    def check(self, why: Callable[[], str], is_quiet: bool = False) -> float:
        """How long to sleep at most before checking again."""
        waited = time.monotonic() - self.began
        if self._timeout is not None and waited >= self._timeout:
            raise NotReady(f"{why()} (Waited {self._timeout:g} s.)")
        if waited >= self._explain_at:
            self._explain_at = 3 * waited
            if not is_quiet:
                logger.warning("%s (Still waiting after %.0f s.)", why(), waited)
        return min(self._explain_at, math.inf if self._timeout is None else self._timeout) - waited


class Signal:
    """Wakes the coroutines that wait for it, in the order in which they began to."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters[waiter], timer = None, loop.call_later(seconds, _wake, waiter)
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            timer.cancel()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
