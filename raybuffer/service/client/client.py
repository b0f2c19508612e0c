"""A process's connections to one service, which all its handles, writers and readers share.

Unless it says otherwise, a method is for the background thread.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

import numpy as np

from raybuffer.core.errors import Closed
from raybuffer.core.ring.census import Census, total
from raybuffer.core.ring.reasons import why_write_waits
from raybuffer.core.spec import Spec
from raybuffer.service import protocol as p
from raybuffer.service.client.background import Background, Errand
from raybuffer.service.client.connection import DOWN, Connection
from raybuffer.service.client.link import Link
from raybuffer.service.client.mappings import Mappings
from raybuffer.service.client.promises import Promises
from raybuffer.service.wait import Signal, Wait

Value = TypeVar("Value")

LINGER_SECONDS = 0.05  # that steps and priority updates may stay unsent
# A shard that only crashed is back sooner than this. After it, reads go on without that shard.
PATIENCE_SECONDS = 5
SILENCE_SECONDS = 2  # that a shard has to answer in, however short a read's timeout
_CHORES_SECONDS = 0.25
_IDLE_SECONDS = 30  # after which connections are closed and memory is unmapped


class Client:
    def __init__(self, link: Link, background: Background, own_shard: int | None = None) -> None:
        self.link, self.background, self.shards = link, background, link.shards
        self.id = secrets.randbits(63)
        self.rng = np.random.default_rng(self.id)
        self.connections = [
            Connection(index, self.id, link, background, self._note_use)
            for index in range(self.shards)
        ]
        self.mappings = Mappings(link, self.connections)
        self.promises = Promises(self.id, link, self.connections)
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.leftovers: list[Any] = []  # samples taken from a queue that no caller has had
        self.draws: set[int] = set()  # a number for each that is under way
        self.ended: str | None = None
        self._senders: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have had open streams
        self._own_shard = self.id % self.shards if own_shard is None else own_shard
        # Loans stay at one shard. One that was left at a stand-in would lapse, and be refunded.
        self.lender = self.connections[self._own_shard]
        self._lingering: dict[Callable[[], None], None] = {}
        self._is_linger_due = False
        self._turns = asyncio.Lock()
        self.changed = Signal()  # has `until` look again
        self._watched: set[int] = set()
        self._leased: set[int] = set()  # the shards at which it may have a lease
        self.borrowed: set[int] = set()  # and those whose samples it may have on lease
        self._chores: asyncio.Task[None] | None = None
        self._used = 0.0

    # For any thread

    def check(self) -> None:
        if self.ended is not None:
            raise Closed(self.ended)
        self.link.check()

    def end(self, reason: str) -> None:
        """Fails every call, now and later."""
        self.ended = self.ended or reason
        self.background.soon(self._end)

    def call(self, work: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
        self.check()
        errand, wait = Errand(self.background, work), Wait(None)
        while not errand.wait(SILENCE_SECONDS):
            wait.check(self.why_silent)
        return errand.result()

    def linger(self, work: Callable[[], None]) -> None:
        """Has the background thread do something within `LINGER_SECONDS`."""
        self._lingering[work] = None
        if not self._is_linger_due:
            self.background.soon(self._start_lingering)

    def lead(self) -> int:
        """The shard for this client's refs. Clients choose at random, which spreads the work."""
        order = self.connections[self._own_shard :] + self.connections[: self._own_shard]
        return next((each for each in order if each.is_working), order[0]).index

    def why_silent(self) -> str:
        waited_for = [each for each in self.connections if each.is_busy] or self.connections
        shard = next((each for each in waited_for if each.failing_since), waited_for[0])
        if shard.obstacle is not None:
            return f"Shard {shard.index} cannot open its rows, and keeps trying: {shard.obstacle}"
        if shard.failing_since is not None:
            return (
                f"Shard {shard.index} is down. Has its node gone, or is it so short of memory "
                f"that Ray keeps killing the shard?"
            )
        return (
            f"Shard {shard.index} is running, but has not answered. It may be compiling its loops "
            f"for their first use, loading rows, short of processor time, or stopped. With "
            f"replicas, it may be waiting for its replica or for Ray's head."
        )

    # Asking

    def first_up(self, start: int = 0) -> Connection:
        """From 0, it is the shard that every client turns to."""
        order = self.connections[start:] + self.connections[:start]
        return next((each for each in order if not each.is_down), order[0])

    def bookkeeper(self) -> Connection:
        """The shard that counts this client's samples."""
        return self.first_up(self._own_shard)

    async def ask_each(self, requests: dict[int, Any], is_patient: bool = False) -> dict[int, Any]:
        """Asks several shards at once. Unless it is patient, those that are down are left out."""
        asked = {i: self.connections[i].ask(each, is_patient) for i, each in requests.items()}
        results = {index: await result for index, result in asked.items()}
        return {index: p.unwrap(each) for index, each in results.items() if each is not DOWN}

    async def ask_all(self, request: Any, is_patient: bool = False) -> dict[int, Any]:
        requests = dict.fromkeys(range(self.shards), request)
        while not (results := await self.ask_each(requests, is_patient)):
            await asyncio.sleep(_CHORES_SECONDS)
        return results

    async def ask_first(self, request: Any) -> Any:
        """Asks the first shard that is not down."""
        result = DOWN
        while result is DOWN:
            connection = self.first_up()
            result = await connection.ask(request, is_patient=connection.is_down)
        return p.unwrap(result)

    async def answered(self, task: "asyncio.Future[Value]", wait: Wait) -> Value:
        """Awaits what needs only answers, until a silent shard makes the wait run out.

        It counts turns rather than time, in case it was this process that stood still.
        """
        for turns in itertools.count(1):
            if (await asyncio.wait([task], timeout=SILENCE_SECONDS / 4))[0]:
                break
            if turns >= 4:
                wait.check(self.why_silent)
        return task.result()

    # Counts

    def known(self) -> Census:
        """The sum of the shards' counts, as last heard."""
        return total(each.census for each in self.connections)

    def why_write_waits(self, spec: Spec) -> str:
        return why_write_waits(spec, self.known(), [each.census for each in self.connections])

    async def count(self) -> Census:
        await self.ask_all(p.Ping())
        return self.known()

    async def until(self, is_ready: Callable[[Census], Any], seconds: float) -> None:
        """Waits, for at most that long, until the counts look right."""
        began = time.monotonic()
        while not is_ready(self.known()) and (left := began + seconds - time.monotonic()) > 0:
            if self.ended is not None:
                raise Closed(self.ended)
            for each in self.connections:
                if each.index not in self._watched:
                    self._watched.add(each.index)
                    self.background.spawn(
                        self._watch(each, each.reply.census, (seconds - left) / 8)
                    )
            await self.changed.wait(left)

    async def _watch(self, connection: Connection, seen: Census, pause: float) -> None:
        """The longer a wait has lasted, the less often it hears of a busy shard's changes."""
        await asyncio.sleep(min(pause, LINGER_SECONDS))
        await connection.ask(p.Watch(seen))
        if connection.ended is not None:
            self.end(connection.ended)
        self._watched.discard(connection.index)
        self.changed.notify()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Keeps other readers from deciding on a read meanwhile."""
        async with self._turns:
            await self.ask_first(p.TakeTurn(holder := secrets.randbits(62)))
            granter = self.first_up()
            try:
                yield
            finally:
                granter.ask(p.EndTurn(holder))

    # Chores

    def note_streams(self, sender: Any, shard: int) -> None:
        """Their leases are renewed for as long as the sender lives."""
        self._senders.add(sender)
        self._leased.add(shard)

    def _start_lingering(self) -> None:
        if not self._is_linger_due:
            self._is_linger_due = True
            self.background.loop.call_later(LINGER_SECONDS, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._is_linger_due = False
        if self._lingering:  # more is likely to come, and then need not wake this thread
            self._start_lingering()
        for work in list(self._lingering):
            del self._lingering[work]
            work()

    def _note_use(self) -> None:
        self._used = time.monotonic()
        self._chores = self._chores or self.background.spawn(self._do_chores())

    async def _do_chores(self) -> None:
        renewed = time.monotonic()
        while self._is_in_use():
            await asyncio.sleep(_CHORES_SECONDS)
            try:
                self.check()
                self._look_after_connections()
                self.mappings.release_lost_gpus()
                self.promises.repeat()
            except Closed as error:
                self.end(str(error))
                return
            if time.monotonic() - renewed >= p.RENEW_SECONDS:
                renewed = time.monotonic()
                self._renew_leases()
        self._chores = None
        self.mappings.clear()
        for each in self.connections:
            each.hang_up()

    def _is_in_use(self) -> bool:
        is_waiting = self._watched or any(each.is_busy for each in self.connections)
        is_owing = self._leased or self.leftovers or self.promises.kept or self._turns.locked()
        return (
            bool(is_waiting or is_owing or self.borrowed)
            or time.monotonic() - self._used < _IDLE_SECONDS
        )

    def _look_after_connections(self) -> None:
        """With no shard left to go on with, none counts as down."""
        has_others = any(each.failing_since is None for each in self.connections)
        since = time.monotonic() - PATIENCE_SECONDS
        for each in self.connections:
            if each.ended is not None:
                raise Closed(each.ended)
            is_down = has_others and each.failing_since is not None and each.failing_since <= since
            if is_down != each.is_down:
                each.is_down = is_down
                self.changed.notify()
            each.look_after()

    def _renew_leases(self) -> None:
        loans = [loan for reader in self.readers if (loan := reader.loan())]
        for each in self.connections:
            streams = [key for sender in self._senders for key in sender.open_streams[each.index]]
            own = loans if each is self.lender else []
            if (streams or own or each.index in self._leased | self.borrowed) and not each.is_down:
                renewal = each.ask(p.Renew(np.array(streams, np.int64), own))
                renewal.add_done_callback(partial(self._note_renewal, each.index))
                (self._leased.add if streams or own else self._leased.discard)(each.index)

    def _note_renewal(self, shard: int, renewal: "asyncio.Future[Any]") -> None:
        if renewal.result() == 0:
            self.borrowed.discard(shard)

    def _end(self) -> None:
        assert self.ended is not None
        for each in self.connections:
            each.end(self.ended)
        for reader in self.readers:
            reader.release()
        self.mappings.clear()
        self.promises.abandon()
        self.changed.notify()
