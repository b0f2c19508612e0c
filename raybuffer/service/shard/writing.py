"""A shard's part in writes: each is applied once, in its client's order, when the limit allows."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ray.exceptions import RayTaskError

from raybuffer.core.errors import Error, SchemaError
from raybuffer.core.field import nest
from raybuffer.core.ring.limit import Census, queue_takes, rows_allowed, total, why_write_waits
from raybuffer.core.rows.checking import many_values
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.rows.encoding import encode
from raybuffer.core.rows.layout import Layout
from raybuffer.service.shard.inbox import Client
from raybuffer.service.wait import Wait
from raybuffer.service.wire import Caller, Ticket

if TYPE_CHECKING:
    from raybuffer.service.shard.actor import Shard

logger = logging.getLogger("raybuffer")


class Terms(NamedTuple):
    """How a chunk is admitted."""

    form: str = "nothing"  # of the result; see `open_receipt`
    timeout: float | None = None
    has_credit: bool = False  # a writer asks before it takes rows, so its chunks need not wait
    # A store that is split over shards is admitted once, with its first piece.
    follows: tuple[int, Ticket, Any] | None = None  # that piece's shard, ticket and ref


class Writing:
    def __init__(self, shard: "Shard") -> None:
        self._shard, self._peers = shard, shard.peers

    async def once(self, ticket: Ticket, apply: Callable[[Client], Awaitable[Any]]) -> Any:
        """Runs a call in its turn and commits its result. A repeat gets the same result."""
        shard, client = self._shard, self._shard.inbox.client(ticket)
        while original := client.running.get(ticket.number):
            await asyncio.shield(original)
        if ticket.number in client.receipts or ticket.number < client.floor:
            return client.receipts.get(ticket.number)
        done = client.running[ticket.number] = asyncio.get_running_loop().create_future()
        try:
            await client.reach(ticket.number)
            receipt = await apply(client)
            shard.commit(ticket, receipt)
            return receipt
        finally:
            client.held.pop(ticket.number, None)
            client.running.pop(ticket.number)
            done.set_result(None)
            if client.arrived >= ticket.number:
                client.arrive(ticket.number)
            else:  # cancelled before its turn, which must still pass
                client.receipts[ticket.number] = None

    async def write(self, client: Client, ticket: Ticket, chunk: Chunk, terms: Terms) -> int:
        """Gives the first new id."""
        shard = self._shard
        try:
            if shard.ring.layout is None:
                await self._peers.call(0, "declare", chunk.layout.text)
            await self._admit(client, ticket.number, len(chunk), terms)
            if chunk.layout is not shard.ring.layout:
                chunk = _converted(chunk, shard.ring.layout)
            first = shard.ring.append(chunk)
        except Error:
            shard.ring.state.rejected_writes += 1
            shard.ring.leave_gap(chunk)  # the client may already have sent the rows after these
            shard.commit()
            raise
        shard.leases.renew_streams(chunk.keys)
        shard.meter.wrote(shard.ring.state.next_id)
        return first

    async def credit(self, caller: Caller, timeout: float | None) -> int:
        """Waits until writers may go on under the ratio. Gives how many rows this one may add."""
        wait = Wait(timeout)
        while (allowed := self._allowed(seen := await self._census(caller))) <= 0:
            await self._wait(lambda now: self._allowed(now) > 0, seen, wait)
        return allowed

    async def _admit(self, client: Client, number: int, rows: int, terms: Terms) -> None:
        spec, wait = self._shard.ring.spec, Wait(terms.timeout)
        has_ratio = spec.limit.samples_per_insert is not None and not terms.has_credit
        if not has_ratio and not spec.sampler.takes_rows:
            return
        earlier = [held for other, held in client.held.items() if other < number]

        def hold() -> None:
            """From here on the client's reads go ahead, but its writes queue up behind this one."""
            client.held[number] = client.running[number]
            client.arrive(number)

        if terms.follows is not None:
            shard, ticket, first = terms.follows
            if await self._peers.call(shard, "is_held", ticket):
                hold()
            try:
                await first
            except RayTaskError as error:
                raise error.cause from None
        while earlier := [held for held in earlier if not held.done()]:
            hold()
            with self._timed():
                seconds = wait.check(lambda: why_write_waits(spec, self._peers.latest()))
                await asyncio.wait(earlier[-1:], timeout=seconds)
        if not rows or (has_ratio and terms.follows is not None):
            return

        def fits(whole: Census) -> bool:
            ring = self._shard.ring
            if ring.spec.sampler.takes_rows:
                return queue_takes(ring.spec, ring.census(), whole, rows)
            return self._allowed(whole) > 0

        ring = self._shard.ring
        if not has_ratio and ring.size + rows <= ring.capacity:
            return
        while not fits(seen := await self._census(None)):
            hold()
            await self._wait(fits, seen, wait)

    def _allowed(self, whole: Census) -> int:
        limit = self._shard.ring.spec.limit
        return 1 if limit.samples_per_insert is None else rows_allowed(limit, whole)

    async def _census(self, caller: Caller | None) -> Census:
        answers = await self._peers.all("census", caller, None, None)
        return total(self._peers.heard({index: answer[0] for index, answer in answers.items()}))

    async def _wait(self, is_ready: Callable[[Census], bool], seen: Census, wait: Wait) -> None:
        spec = self._shard.ring.spec
        with self._timed():
            await self._peers.until(is_ready, seen, wait, lambda now: why_write_waits(spec, now))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._shard.meter.write_wait_seconds += time.monotonic() - began


def _converted(chunk: Chunk, layout: Layout | None) -> Chunk:
    """Rows from a client that has not yet heard that the buffer was reset to other fields."""
    if layout is None or chunk.layout.outside:
        raise SchemaError("The buffer's fields were reset under this write. Nothing was stored.")
    views = zip(chunk.layout.inline, chunk.layout.views(chunk.records()), strict=True)
    _, values = many_values(layout, nest({column.key: view for column, view in views}), 1)
    converted = encode(layout, values, chunk.keys, chunk.lanes, chunk.priorities)
    converted.flags, converted.cuts = chunk.flags, chunk.cuts
    return converted
