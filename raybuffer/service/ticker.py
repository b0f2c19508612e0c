"""One background thread a process, for what clients must send even if no further call comes."""

import heapq
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import ray

logger = logging.getLogger("raybuffer")

# How long steps and priority updates may stay unsent.
LINGER_SECONDS = 0.05


class _Ticker:
    def __init__(self) -> None:
        self._due: list[tuple[float, int, Callable[[], Any]]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def later(self, seconds: float, work: Callable[[], Any]) -> None:
        with self._changed:
            heapq.heappush(self._due, (time.monotonic() + seconds, next(self._order), work))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="raybuffer", daemon=True)
                self._thread.start()
            self._changed.notify()

    def _run(self) -> None:
        while True:
            try:
                self._do_next()
            except Exception:
                if ray.is_initialized():
                    logger.exception("A background send failed.")

    def _do_next(self) -> None:
        with self._changed:
            while not self._due or self._due[0][0] > time.monotonic():
                self._changed.wait(self._due[0][0] - time.monotonic() if self._due else None)
            work = heapq.heappop(self._due)[2]
        if ray.is_initialized():  # or a call would start a new Ray
            work()


_ticker = _Ticker()
os.register_at_fork(after_in_child=lambda: _Ticker.__init__(_ticker))
later = _ticker.later


def repeat(seconds: float, method: Callable[[], bool]) -> None:
    """Calls a method while it returns True, without keeping its object alive."""
    reference = weakref.WeakMethod(method)

    def work() -> None:
        if (bound := reference()) is not None and bound():
            later(seconds, work)

    later(seconds, work)
