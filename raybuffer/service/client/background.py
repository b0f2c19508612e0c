"""The one thread in a process that talks to shards, and how other threads wait for it.

Ctrl-C can stop a caller between any two steps. So a caller shares no lock with this thread: it
hands work over by one `append`, and waits on a queue of its own.
"""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from functools import cache
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_STOPPING_SECONDS = 5


class Bell(set[Callable[[], Any]]):
    """Wakes the other threads that wait for something that the background thread does."""

    def ring(self, *_: Any) -> None:
        for wake in list(self):
            wake()


class Background:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop itself keeps none alive

    def soon(self, work: Callable[..., Any], *arguments: Any) -> None:
        """From any thread."""
        is_inside = asyncio._get_running_loop() is self.loop
        (self.loop.call_soon if is_inside else self.loop.call_soon_threadsafe)(work, *arguments)

    def spawn(self, work: Coroutine[Any, Any, Value]) -> "asyncio.Task[Value]":
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def block(self, bell: Bell, is_over: Callable[[], bool], seconds: float) -> None:
        """Holds the calling thread until the wait is over, which is asked when the bell rings."""
        rung: queue.SimpleQueue[None] = queue.SimpleQueue()

        def wake() -> None:
            if is_over():
                rung.put(None)

        bell.add(wake)
        try:
            if not is_over():
                rung.get(timeout=seconds)
        except queue.Empty:
            pass
        finally:
            bell.discard(wake)


class Errand(Generic[Value]):
    """A coroutine that the background thread runs for a caller, even if the caller gives up."""

    def __init__(
        self, background: Background, work: Callable[[], Coroutine[Any, Any, Value]]
    ) -> None:
        self._background, self._work, self._bell = background, work, Bell()
        self._task: asyncio.Task[Value] | None = None

    def start(self) -> None:
        """May be repeated, by a caller that was interrupted."""
        if self._task is None:
            self._background.soon(self.task)

    def task(self) -> "asyncio.Task[Value]":
        """For the background thread."""
        if self._task is None:
            self._task = self._background.spawn(self._work())
            self._task.add_done_callback(self._bell.ring)
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._task

    def is_done(self) -> bool:
        return self._task is not None and self._task.done()

    def result(self) -> Value:
        assert self._task is not None
        return self._task.result()

    def outcome(self) -> Value | None:
        """The result, or None if it is under way or has failed."""
        task = self._task
        is_good = task is not None and task.done() and not (task.cancelled() or task.exception())
        return self.result() if is_good else None

    def wait(self, seconds: float) -> bool:
        self.start()
        self._background.block(self._bell, self.is_done, seconds)
        return self.is_done()

    async def wait_async(self, seconds: float) -> bool:
        """For a caller with an event loop of its own."""
        self.start()
        loop, rung = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # that loop may have been closed
                loop.call_soon_threadsafe(rung.set)

        self._bell.add(wake)
        timer = loop.call_later(seconds, rung.set)
        try:
            if not self.is_done():
                await rung.wait()
        finally:
            timer.cancel()
            self._bell.discard(wake)
        return self.is_done()


@cache
def of_this_process() -> Background:
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="raybuffer", daemon=True).start()
    return Background(loop)


def stand_still_until(is_over: Callable[[], bool]) -> None:
    """Returns once this process's background thread, if it has one, has stopped."""
    has_stopped = threading.Event()

    def stand_still() -> None:
        has_stopped.set()
        while not is_over():
            time.sleep(0.005)

    if of_this_process.cache_info().currsize:
        of_this_process().soon(stand_still)
        has_stopped.wait(_STOPPING_SECONDS)


if hasattr(os, "register_at_fork"):  # a child has no threads but its own
    os.register_at_fork(after_in_child=of_this_process.cache_clear)
