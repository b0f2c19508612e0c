"""A client's numbered calls to the shards, and the bound on what is unacknowledged."""

import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from raybuffer.core.errors import Closed, Error
from raybuffer.core.memory.machine import size_text
from raybuffer.service import ticker
from raybuffer.service.recipe import is_up
from raybuffer.service.shard.inbox import REMIND_SECONDS
from raybuffer.service.wait import Wait
from raybuffer.service.wire import Ticket, seal

SHUT_DOWN = "The buffer was shut down."
WHY_SILENT = "Is its node down, or so short of memory that Ray keeps killing it?"
_DOWN = 4  # times the bound may be unacknowledged while a shard is down


def plain(error: BaseException) -> BaseException:
    """A shard's error without Ray's wrapping, which would bury the message under a traceback."""
    if isinstance(error, RayTaskError) and isinstance(error.cause, Error):
        return error.cause
    return Closed(SHUT_DOWN) if isinstance(error, RayActorError) else error


def result_of(ref: Any, timeout: float | None = None, hint: str = WHY_SILENT) -> Any:
    """As `ray.get`, but with plain errors, and saying so if the shard is slow to answer."""
    wait, why = Wait(timeout), lambda: f"A shard has not answered. {hint}"
    while True:
        try:
            return ray.get(ref, timeout=wait.check(why))
        except (RayTaskError, RayActorError) as error:
            raise plain(error) from None
        except ray.exceptions.GetTimeoutError:
            continue


class Channel:
    """For writes. Their outcomes are watched, so a failure shows even if its ref is dropped."""

    def __init__(self, actors: list[Any], on_failure: Callable[[BaseException], None]) -> None:
        self._actors, self._on_failure = actors, on_failure
        self._client = secrets.randbits(63)
        self._next = [0] * len(actors)
        self._under_way: dict[int, dict[int, int]] = {}  # each shard's calls, and their bytes
        self._calls = self._bytes = 0
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._oldest: dict[int, int] | None = None  # each shard's floor at the last reminder

    def send(
        self, shard: int, call: Callable[[Any, Ticket], Any], nbytes: int = 0, is_read: bool = False
    ) -> tuple[Any, Ticket]:
        """`call` is given the shard's actor and a ticket, and gives a ref.

        The failure of a read that merely carries a change is left to its reader.
        """
        with self._sending:
            with self._changed:
                ticket = self._ticket(shard)
            ref = call(self._actors[shard], ticket)  # if it raises, the number was not used
            with self._changed:
                self._next[shard] += 1
                self._under_way.setdefault(shard, {})[ticket.number] = nbytes
                self._calls, self._bytes = self._calls + 1, self._bytes + nbytes
                if self._oldest is None:
                    self._oldest = {}
                    ticker.later(REMIND_SECONDS, self._remind)
        ref.future().add_done_callback(partial(self._finish, shard, ticket.number, is_read))
        return ref, ticket

    def change(self, shard: int, name: str, *arguments: Any) -> Any:
        return self.send(
            shard, lambda actor, ticket: actor.change.remote(seal(ticket, name, *arguments))
        )[0]

    def after(self) -> dict[int, Ticket]:
        """What a read must wait for, to see every call so far."""
        if not self._under_way:
            return {}
        with self._changed:
            return {shard: self._ticket(shard) for shard in self._under_way}

    def wait_below(self, calls: int, nbytes: float, timeout: float | None, why_held: str) -> None:
        """Waits until fewer calls than that, and fewer bytes, are unacknowledged."""
        if self._calls < calls and self._bytes < nbytes:
            return

        def is_over() -> bool:
            """What went to a shard that is down counts for little, so that the others get rows."""
            if calls == 1 or self._calls >= _DOWN * calls or self._bytes >= _DOWN * nbytes:
                return self._calls > 0
            up = [each for shard, each in self._under_way.items() if is_up(self._actors[shard])]
            return sum(map(len, up)) >= calls or sum(sum(each.values()) for each in up) >= nbytes

        def why() -> str:
            down = [shard for shard in self._under_way if not is_up(self._actors[shard])]
            cause = f"Shard {down[0]} is down." if down else why_held
            return f"{self._calls:,} writes ({size_text(self._bytes)}) are unacknowledged. {cause}"

        wait = Wait(timeout)
        with self._changed:
            while is_over():
                self._changed.wait(min(wait.check(why), 1))

    def _ticket(self, shard: int) -> Ticket:
        number = self._next[shard]
        return Ticket(self._client, number, next(iter(self._under_way.get(shard, ())), number))

    def _remind(self) -> None:
        """Tells each shard that has kept a call for long which others it should still expect."""
        with self._changed:
            calls = {i: (self._ticket(i), list(each)) for i, each in self._under_way.items()}
            before = self._oldest or {}
            self._oldest = {shard: ticket.floor for shard, (ticket, _) in calls.items()} or None
        if calls:
            ticker.later(REMIND_SECONDS, self._remind)
        for shard, (ticket, numbers) in calls.items():
            if before.get(shard) == ticket.floor and is_up(self._actors[shard]):
                self._actors[shard].remind.remote(ticket, numbers)

    def _finish(self, shard: int, number: int, is_read: bool, future: Future[Any]) -> None:
        if (error := future.exception()) is not None and not is_read:
            self._on_failure(plain(error))
        with self._changed:
            self._calls, self._bytes = (
                self._calls - 1,
                self._bytes - self._under_way[shard].pop(number),
            )
            if not self._under_way[shard]:
                del self._under_way[shard]
            self._changed.notify_all()


class ReadTickets:
    """For reads that spend credit or take rows. Watching these would unpack every batch twice."""

    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors
        self._clients = [secrets.randbits(63) for _ in actors]
        self._next = [0] * len(actors)
        self._under_way: list[dict[Any, int]] = [{} for _ in actors]
        self._floors: dict[int, int] = {}  # of the leads being watched, at the last reminder
        self._lock = threading.Lock()

    def send(self, lead: int, call: Callable[[Ticket], Any], takes_rows: bool) -> Any:
        with self._lock:
            ticket = self._ticket(lead)
            ref = call(ticket)
            self._under_way[lead][ref] = ticket.number
            self._next[lead] += 1
            if takes_rows and lead not in self._floors:
                self._floors[lead] = -1
                ticker.later(REMIND_SECONDS, partial(self._remind, lead))
            return ref

    def _ticket(self, lead: int) -> Ticket:
        under_way, number = self._under_way[lead], self._next[lead]
        if refs := list(under_way):
            for ref in ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[0]:
                del under_way[ref]
        return Ticket(self._clients[lead], number, next(iter(under_way.values()), number))

    def _remind(self, lead: int) -> None:
        """Shards keep the rows that a read took until they hear that it has ended."""
        with self._lock:
            ticket, numbers = self._ticket(lead), list(self._under_way[lead].values())
            is_still = self._floors.pop(lead) == ticket.floor
            if numbers or not is_still:
                self._floors[lead] = ticket.floor
                ticker.later(REMIND_SECONDS, partial(self._remind, lead))
        for actor in filter(is_up, self._actors if is_still else ()):
            actor.remind.remote(ticket, numbers)
