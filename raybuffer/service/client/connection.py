"""A client's requests to one shard: numbered, sent in order, and repeated until answered."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.errors import Closed, SchemaError
from raybuffer.core.ring.census import Census
from raybuffer.core.rows.chunk import NO_BYTES, no_refs
from raybuffer.service import notices
from raybuffer.service import protocol as p
from raybuffer.service.carriers import Carrier
from raybuffer.service.carriers.frames import BadFrame
from raybuffer.service.client.background import Background
from raybuffer.service.client.link import Link

logger = logging.getLogger("raybuffer")

DOWN: Any = object()  # the result of a request that did not wait for a shard that is down

_CALL_BYTES = 4 << 20  # unless one request is larger
_CALL_REQUESTS = 256
_JOINED_BYTES = 1 << 16  # a larger chunk is worth a change of its own
_RETRY_SECONDS = 0.02, 0.5
# After so long without a reply, it asks whether the shard has moved. A vigil may rightly take 5 s.
_SUSPECT_SECONDS, _SUSPECT_VIGIL_SECONDS = 2, 7


class _Entry(NamedTuple):
    request: Any
    result: asyncio.Future[Any]
    is_patient: bool  # whether it waits for a shard that is down
    may_join: bool = False


class Connection:
    """Used only in the background thread. A request's error is its result, as a `Failure`."""

    def __init__(
        self,
        index: int,
        client: int,
        link: Link,
        background: Background,
        on_use: Callable[[], None],
    ) -> None:
        self.index, self._client, self._link, self._background = index, client, link, background
        self._on_use = on_use
        self._queued: deque[_Entry] = deque()
        self._sent: list[_Entry] = []
        self._vigils: dict[asyncio.Task[None], _Entry] = {}
        self._sending: asyncio.Task[None] | None = None
        self._number = 0
        self._carrier: Carrier | None = None
        self._connecting = asyncio.Lock()
        self._silent_since: float | None = None
        self._suspecting: asyncio.Task[None] | None = None
        self.ended: str | None = None  # why no request will ever be answered
        self.failing_since: float | None = None
        self.obstacle: str | None = None  # what the shard says that it lacks
        self.is_down = False
        self.reply = p.Reply([])  # the latest, for its counts

    @property
    def is_busy(self) -> bool:
        return self._sending is not None

    @property
    def is_working(self) -> bool:
        """For any thread."""
        return self.failing_since is None and self._link.is_up(self.index)

    @property
    def census(self) -> Census:
        """As last heard."""
        return self.balance if self.is_down else self.reply.census

    @property
    def balance(self) -> Census:
        """All that a shard that is down counts for: its part of a ratio's balance."""
        return Census(made=self.reply.census.made, drawn=self.reply.census.drawn)

    def ask(
        self, request: Any, is_patient: bool = True, may_join: bool = False
    ) -> asyncio.Future[Any]:
        """`may_join` lets an Append be merged with its neighbours, and then share their result."""
        entry = _Entry(request, self._background.loop.create_future(), is_patient, may_join)
        if self.ended is not None:
            entry.result.set_result(p.Failure.of(Closed(self.ended)))
        elif self.is_down and not is_patient:
            entry.result.set_result(DOWN)
        elif isinstance(request, p.Vigil):
            self._vigils[task := self._background.spawn(self._keep_vigil(entry))] = entry
            task.add_done_callback(self._vigils.pop)
        else:
            self._queued.append(entry)
            self._sending = self._sending or self._background.spawn(self._send_all())
        return entry.result

    def look_after(self) -> None:
        """A socket to a dead node stays silent, so Ray's word must end it."""
        if (self._sending or self._vigils) and not self._link.is_up(self.index):
            self.failing_since = self.failing_since or time.monotonic()
            self.hang_up()
        self._suspect_silence()
        if self.is_down:
            for task, entry in self._vigils.items():
                if not entry.is_patient:  # or it would be granted a turn that nobody ends
                    task.cancel()
            for entry in self._entries():
                if not entry.is_patient:
                    _resolve(entry, DOWN)
        if self.failing_since is not None and not self.is_busy:
            self.ask(p.Ping())  # whose reply shows that the shard is back

    def hang_up(self) -> None:
        if self._carrier is not None and self._carrier.is_open:
            self._carrier.close()

    def end(self, reason: str) -> None:
        self.ended = reason
        for entry in self._entries():
            _resolve(entry, p.Failure.of(Closed(reason)))
        for task in filter(None, [self._sending, self._suspecting, *self._vigils]):
            task.cancel()
        self._queued.clear()
        self._sending, self._sent = None, []
        self.hang_up()

    def _suspect_silence(self) -> None:
        """This process may have been idle or stopped while Ray gave its word."""
        carrier, now = self._carrier, time.monotonic()
        if not (carrier and carrier.is_open and (self._sending or self._vigils)):
            self._silent_since = None
            return
        self._silent_since = self._silent_since or now
        seconds = _SUSPECT_SECONDS if self._sending else _SUSPECT_VIGIL_SECONDS
        if now - self._silent_since >= seconds and self._suspecting is None:
            self._suspecting = self._background.spawn(self._close_if_outdated(carrier))

    async def _close_if_outdated(self, carrier: Carrier) -> None:
        with contextlib.suppress(Closed):
            if not await self._link.leads_to(self.index, carrier) and carrier.is_open:
                carrier.close()
        self._suspecting = self._silent_since = None

    def _entries(self) -> list[_Entry]:
        return [*self._sent, *self._queued, *self._vigils.values()]

    async def _keep_vigil(self, entry: _Entry) -> None:
        _resolve(entry, *await self._exchange(p.Call(self._client, 0, [entry.request])))

    async def _send_all(self) -> None:
        while self._queued:
            await self._send_next()
        self._sending = None

    async def _send_next(self) -> None:
        groups = self._next_groups()
        self._sent = [entry for group in groups for entry in group]
        requests = [_joined(group) if len(group) > 1 else group[0].request for group in groups]
        first, self._number = self._number, self._number + len(requests)
        results = await self._exchange(p.Call(self._client, first, requests))
        for group, result in zip(groups, results, strict=True):
            for entry in group:
                _resolve(entry, result)
        self._sent = []

    def _next_groups(self) -> list[list[_Entry]]:
        """What goes in the next call. A read of rows ends it, so that its reply is bounded too."""
        groups: list[list[_Entry]] = []
        room, joinable = _CALL_BYTES, None
        while self._queued and len(groups) < _CALL_REQUESTS:
            request, nbytes = self._queued[0].request, _bytes_of(self._queued[0].request)
            if (room := room - nbytes) < 0 and groups:
                break
            entry = self._queued.popleft()
            layout = request.layout if entry.may_join and nbytes < _JOINED_BYTES else None
            if layout is not None and layout == joinable:
                groups[-1].append(entry)
            else:
                groups.append([entry])
            joinable = layout
            if isinstance(request, p.Draw | p.Find | p.Take | p.Lease):
                break
        return groups

    async def _exchange(self, call: p.Call) -> list[p.Result]:
        pause = _RETRY_SECONDS[0]
        while True:
            self._on_use()
            try:
                reply = await (await self._connected()).exchange(call)
                self.obstacle = reply.obstacle
                if reply.obstacle is None:
                    break
            except p.Unreachable:
                self.obstacle = None
            except Closed as error:
                self.end(str(error))
            except BadFrame as error:
                refusal = SchemaError(f"This is too much for one call: {error}. Nothing was done.")
                return [p.Failure.of(refusal)] * len(call.requests)
            except Exception as error:  # such as a lack of memory, which must not stop later calls
                logger.exception("A call to shard %d failed.", self.index)
                return [p.Failure.of(error)] * len(call.requests)
            self.failing_since = self.failing_since or time.monotonic()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _RETRY_SECONDS[1])
        results, reply.results = reply.results, []
        if reply.lacks_replica > self.reply.lacks_replica:
            logger.warning("%s", notices.one_copy(self.index))
        self.reply, self.is_down = reply, False
        self.failing_since = self._silent_since = None
        return results

    async def _connected(self) -> Carrier:
        if self._carrier is None or not self._carrier.is_open:
            async with self._connecting:
                if self._carrier is None or not self._carrier.is_open:
                    self._carrier = await self._link.connect(self.index)
        return self._carrier


def _resolve(entry: _Entry, result: Any) -> None:
    if not entry.result.done():
        entry.result.set_result(result)


def _bytes_of(request: Any) -> int:
    if isinstance(request, p.Append):
        return len(request.layout) + request.keys.nbytes + sum(a.nbytes for a in request.rows)
    if isinstance(request, p.Revise):
        return len(request.layout) + request.ids.nbytes + sum(a.nbytes for a in request.rows)
    if isinstance(request, p.Fulfil) and isinstance(request.value, p.Dealt):
        return sum(array.nbytes for part in request.value.parts for array in part.rows or ())
    return 24 * len(request.ids) if isinstance(request, p.Prioritize) else 0


def _joined(group: list[_Entry]) -> p.Append:
    """Many slow writers then cost the shard what one fast writer does."""
    appends: list[p.Append] = [entry.request for entry in group]
    rows = [len(each.flags) for each in appends]
    keys, places = np.unique(np.concatenate([each.keys for each in appends]), return_inverse=True)
    offsets = np.cumsum([0, *(len(each.keys) for each in appends[:-1])]).repeat(rows)
    lanes = places[np.concatenate([each.lanes for each in appends]) + offsets].astype(np.int32)
    packed = np.concatenate([each.rows[0] for each in appends]), no_refs(sum(rows)), NO_BYTES
    flags = np.concatenate([each.flags for each in appends])
    return p.Append(appends[0].layout, packed, flags, keys, lanes, None, None)
