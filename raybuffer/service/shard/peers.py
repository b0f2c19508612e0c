"""A shard's view of all the shards: calling them, counting them, and waiting for them to change."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from ray.exceptions import RayActorError, RayTaskError

from raybuffer.core.errors import Closed, DataLost
from raybuffer.core.ring.limit import Census, total
from raybuffer.service.recipe import Recipe, find_actor, is_up
from raybuffer.service.wait import Wait
from raybuffer.service.wire import Caller

# A shard that only crashed is back sooner than this. After it, the others go on without that shard.
PATIENCE_SECONDS = 5
_TURN_SECONDS = 3


class Peers:
    def __init__(self, recipe: Recipe, index: int, shard: Any) -> None:
        self._recipe, self._index, self._shard = recipe, index, shard
        self.count = recipe.shards
        self._actors: dict[int, Any] = {}
        self._down_since: dict[int, float] = {}
        self._known = [Census()] * self.count  # as last heard
        self._waiters: list[asyncio.Future[None]] = []
        self._watchers: dict[int, asyncio.Task[None]] = {}
        self._watching = 0
        self._turn: tuple[Any, float] | None = None
        self.is_closed = False

    async def call(self, index: int, method: str, *arguments: Any) -> Any:
        """Calls a shard, which may be this one, and waits for as long as it takes."""
        if index == self._index:
            return await getattr(self._shard, method)(*arguments)
        caller = arguments[0] if arguments and isinstance(arguments[0], Caller) else None
        if caller is None:
            return await self._call(index, method, *arguments)
        try:
            return await self._call(index, method, caller._replace(is_relayed=True), *arguments[1:])
        except DataLost:  # only now is it sure that the news will reach the caller
            return await self._call(index, method, *arguments)

    async def _call(self, index: int, method: str, *arguments: Any) -> Any:
        try:
            result = await getattr(self._actor(index), method).remote(*arguments)
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError:
            raise Closed("The buffer was shut down.") from None
        self._down_since.pop(index, None)
        return result

    async def each(self, method: str, calls: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Calls several shards at once. Those that are down are missing from the result."""
        if len(calls) == 1 and self._index in calls:
            return {self._index: await getattr(self._shard, method)(*calls[self._index])}
        # This shard's own call comes last, so that the others are on their way while it works.
        order = sorted((i for i in calls if not self.is_down(i)), key=lambda i: i == self._index)
        tasks = {i: asyncio.ensure_future(self.call(i, method, *calls[i])) for i in order}
        try:
            while any(not task.done() and not self.is_down(i) for i, task in tasks.items()):
                await asyncio.wait(tasks.values(), timeout=0.5)
            _raise_any([task.exception() for task in tasks.values() if task.done()])
            return {i: tasks[i].result() for i in sorted(tasks) if tasks[i].done()}
        finally:
            for task in tasks.values():
                task.cancel()

    async def all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return await self.each(method, dict.fromkeys(range(self.count), arguments))

    async def every(self, method: str, *arguments: Any) -> list[Any]:
        return await self.gather(method, dict.fromkeys(range(self.count), arguments))

    async def gather(self, method: str, calls: dict[int, Any]) -> list[Any]:
        """As `each`, but waits for shards that are down, and for all to end before it raises."""
        under_way = (self.call(index, method, *arguments) for index, arguments in calls.items())
        results = await asyncio.gather(*under_way, return_exceptions=True)
        _raise_any(results)
        return results

    def is_down(self, index: int) -> bool:
        if index == self._index or is_up(self._actor(index)):
            self._down_since.pop(index, None)
            return False
        since = self._down_since.setdefault(index, time.monotonic())
        return time.monotonic() - since > PATIENCE_SECONDS

    # Counting and waiting

    def heard(self, censuses: dict[int, Census]) -> list[Census]:
        """Takes note of fresh counts. A shard that is down keeps only its part of the balance."""
        self._known = [
            censuses.get(index) or Census(made=old.made, drawn=old.drawn)
            for index, old in enumerate(self._known)
        ]
        return self._known

    def latest(self) -> Census:
        self._known[self._index] = self._shard.ring.census()
        return total(self._known)

    def notify(self) -> None:
        """Wakes whatever waits, in the order in which it began to."""
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                _wake(waiter)

    async def changed(self, seconds: float) -> None:
        """Waits for the next `notify`, for at most that long."""
        if self.is_closed:
            raise Closed("The buffer was shut down.")
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters.append(waiter)
        timer = loop.call_later(seconds, _wake, waiter)
        try:
            await waiter
        finally:
            timer.cancel()

    async def until(
        self,
        is_ready: Callable[[Census], Any],
        seen: Census,
        wait: Wait,
        why: Callable[[Census], str],
    ) -> None:
        """Waits until the counts, as last heard, look right. `seen` are the ones that did not."""
        wait.check(lambda: why(seen))
        self._watching += 1
        try:
            for index in set(range(self.count)) - {self._index, *self._watchers}:
                self._watchers[index] = asyncio.ensure_future(self._watch(index))
            while not is_ready(self.latest()):
                await self.changed(wait.check(lambda: why(self.latest())))
        finally:
            self._watching -= 1

    async def _watch(self, index: int) -> None:
        """However many calls wait here, each other shard is asked one question at a time."""
        try:
            while self._watching:
                self._known[index] = await self.call(index, "census_if_not", self._known[index])
                self.notify()
                await asyncio.sleep(0.002)
        except Closed:
            self.close()
        finally:
            del self._watchers[index]

    def close(self) -> None:
        self.is_closed = True
        self.notify()

    # Taking turns

    @contextlib.asynccontextmanager
    async def turn(self, holder: Any) -> AsyncIterator[None]:
        """Keeps other shards from deciding on a read meanwhile. No row passes through the turn."""
        while True:
            granter = next(index for index in range(self.count) if not self.is_down(index))
            asking = asyncio.ensure_future(self.call(granter, "take_turn", holder))
            try:
                while not asking.done() and not self.is_down(granter):
                    await asyncio.wait([asking], timeout=0.5)
                if asking.done():
                    asking.result()
                    yield
                    return
            finally:
                if asking.done():
                    self._give_up_turn(granter, holder, asking)
                else:  # it will still be granted, once that shard is back
                    asking.add_done_callback(partial(self._give_up_turn, granter, holder))

    def _give_up_turn(self, granter: int, holder: Any, asking: asyncio.Future[Any]) -> None:
        if asking.cancelled() or asking.exception():
            return
        if granter == self._index:
            self.end_turn(holder)
        else:
            self._actor(granter).end_turn.remote(holder)

    async def take_turn(self, holder: Any) -> None:
        """A turn runs out, in case its holder has died. That costs at most an overshoot."""
        while self._turn and self._turn[0] != holder and time.monotonic() < self._turn[1]:
            await self.changed(1)
        self._turn = holder, time.monotonic() + _TURN_SECONDS

    def end_turn(self, holder: Any) -> None:
        if self._turn and self._turn[0] == holder:
            self._turn = None
            self.notify()

    def _actor(self, index: int) -> Any:
        if index not in self._actors:
            try:
                self._actors[index] = find_actor(self._recipe.shard_name(index))
            except ValueError:
                raise Closed("The buffer was shut down.") from None
        return self._actors[index]


def _raise_any(outcomes: list[Any]) -> None:
    """Each shard tells a handle of its loss only once, so none of that news may be dropped."""
    if losses := [str(outcome) for outcome in outcomes if isinstance(outcome, DataLost)]:
        raise DataLost(" ".join(losses))
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
