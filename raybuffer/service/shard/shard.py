"""One shard: it answers calls. It knows nothing of the other shards, nor of what carries a call."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from raybuffer.core.errors import Error
from raybuffer.core.native import generator
from raybuffer.core.read.scanning import scan
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.converting import to_ids
from raybuffer.core.stats import ShardStats
from raybuffer.service import notices, shared_memory
from raybuffer.service import protocol as p
from raybuffer.service.carriers import frames
from raybuffer.service.memory_files import why_unavailable
from raybuffer.service.shard import reading
from raybuffer.service.shard.changes import Changes
from raybuffer.service.shard.durable import Durable
from raybuffer.service.shard.mailbox import Mailbox
from raybuffer.service.shard.receipts import Ticket
from raybuffer.service.wait import Signal

logger = logging.getLogger("raybuffer")

_WATCH_SECONDS = 5
_TURN_SECONDS = 1.5  # after which a turn runs out, in case its holder has died


class Shard:
    def __init__(self, durable: Durable, mailbox: Mailbox, node: str) -> None:
        self.durable, self._mailbox, self._node = durable, mailbox, node
        self.changes = Changes(durable)
        self.unmapped = {why} if (why := why_unavailable()) else set()  # why readers cannot map it
        self.changed = Signal()
        self.replica_node: str | None = None  # where the other current copy is
        self._spare_rng = generator(None)
        self._turns: dict[int, float] = {}  # the readers in line, and when the first one began
        self._heard: set[int] = set()  # the clients that have called since the last chores

    @property
    def ring(self) -> Ring:
        return self.durable.ring

    @property
    def lacks_replica(self) -> bool:
        return self.durable.recipe.has_replicas and self.replica_node is None

    async def answer(self, call: p.Call) -> p.Reply:
        self._heard.add(call.client)
        self._keep_time([])
        account = self.durable.receipts.account(call.client, call.first)
        results: list[p.Result] = []
        if len(call.requests) == 1 and isinstance(call.requests[0], p.Vigil):
            results = [await self._keep_vigil(call.requests[0])]
        elif call.first == account.first:  # an older call is a repeat that nobody waits for
            for number, request in enumerate(call.requests, call.first):
                if not isinstance(request, p.Change):
                    results.append(self._ask(request, call.client))
                elif number in account.receipts:
                    results.append(frames.from_bytes(account.receipts[number], p.Result))
                else:
                    results.append(self.apply(request, Ticket(call.client, call.first, number)))
                if isinstance(request, p.Lease) and isinstance(lent := results[-1], p.Ids):
                    results[-1] = self._rows_on_lease(request, lent, call.client)
        ring, loss = self.ring, self.durable.loss
        sizes = ring.nbytes // max(ring.size, 1), ring.steps(ring.spec.view)
        return p.Reply(
            results, ring.census(), *sizes, loss[0] if loss else 0, None, self.lacks_replica
        )

    def excuse_silence(self) -> None:
        """For when clients cannot be heard, as while the replies to them are held back."""
        self.changes.leases.start_afresh(now := time.monotonic())
        for account in self.durable.receipts.accounts.values():
            account.heard = now

    def apply(self, change: p.Change, ticket: Ticket | None = None) -> p.Result:
        """Every change comes this way, and is committed with its receipt before it is answered."""
        try:
            result = self.changes.apply(change, ticket.client if ticket else 0)
        except Exception as error:
            result = _failure(error)
        self.durable.commit(ticket, frames.to_bytes(result))
        shared_memory.announce(self.ring)
        self.changed.notify()
        return result

    def do_chores(self, connected: Collection[int]) -> dict[str, float]:
        """Gives the figures for the metrics."""
        alive, self._heard = {*connected, *self._heard}, set()
        shared_memory.announce(self.ring)
        self.changes.meter.tick(self.ring)
        self.durable.receipts.forget_silent(connected)
        self._mailbox.expire(self.durable.receipts.accounts)
        if lapse := self.changes.leases.lapsed(self.ring, alive, time.monotonic()):
            self.apply(lapse)
        accounts = self.durable.receipts.accounts
        self._keep_time(self.changes.leases.dead_borrowers(self.ring, connected, accounts))
        self.durable.replace_dead_keeper()
        return self._figures()

    def whereabouts(self, gpu: str | None) -> shared_memory.Whereabouts | str | None:
        table, arena = map(self.durable.region_file, ("table", "arena"))
        return shared_memory.whereabouts(self.ring, table, arena, gpu)

    def _keep_time(self, dead: list[int]) -> None:
        if dead or self.ring.due <= self.ring.state.now():
            self.apply(p.KeepTime(dead))

    def _rows_on_lease(self, lease: p.Lease, lent: p.Ids, client: int) -> p.Result:
        try:
            return reading.leased(self.ring, lease, client, lent.ids)
        except Exception as error:
            return _failure(error)

    def _ask(self, question: p.Message, client: int) -> p.Result:
        try:
            return self._answer(question, client)
        except Exception as error:
            return _failure(error)

    def _answer(self, question: p.Message, client: int) -> p.Result:
        ring, changes = self.ring, self.changes
        match question:
            case p.Draw():
                if question.version is not None and question.version > ring.state.version:
                    self.apply(p.SetVersion(question.version))
                drawn = reading.draw(ring, question, self._spare_rng)
                if drawn.samples is not None:
                    changes.meter.drew(drawn.samples.columns[0])
                    self.durable.commit()  # or a restart would make the same draws again
                return drawn
            case p.Fulfil():
                self._mailbox.fulfil(question.key, question.value)
            case p.Expect():
                self._mailbox.expect(question.keys)
            case p.Peek():
                return reading.peek(ring, question)
            case p.Find():
                return reading.find(ring, question)
            case p.Scan():
                return p.Copied.of(scan(ring, question.start, question.stop, question.nbytes))
            case p.ListIds():
                return p.Ids(ring.ids(question.drawable))
            case p.GetSpec():
                return p.spec_text(ring.spec)
            case p.Report():
                figures = self._figures() | {"written": ring.state.written}
                return p.Figures(figures, self._stats(), ring.consumer_stats())
            case p.Renew():
                changes.leases.renew(client, to_ids(question.streams).tolist(), question.loans)
                return int(client in ring.borrowers())
            case p.Want():
                ring.want(question.samples, question.consumer)
                self.changed.notify()
            case p.Enlist():
                changes.enlisted += question.streams
                return (changes.enlisted - question.streams) % ring.shards
            case p.EndTurn():
                self._turns.pop(question.holder, None)
                self.changed.notify()
            case p.Unmapped():
                self.unmapped.add(question.cause_and_remedy)
        return None

    async def _keep_vigil(self, vigil: p.Vigil) -> p.Result:
        match vigil:
            case p.Watch() if self.ring.census() == vigil.known:
                await self.changed.wait(_WATCH_SECONDS)
            case p.TakeTurn():
                await self._take_turn(vigil.holder)
            case p.Survey():
                return await _or_failure(self._survey())
            case p.Snapshot():
                folder = Path(os.fsdecode(vigil.folder))
                writing = self._snapshots.write(folder, vigil.is_periodic)
                return await _or_failure(asyncio.shield(writing))
        return None

    async def _survey(self) -> p.Surveyed:
        from raybuffer.core.describing.survey import survey  # late, so that a restart is quicker

        pieces = survey(ring := self.ring)
        while self.ring is ring:
            try:
                next(pieces)
            except StopIteration as end:
                return p.Surveyed(p.spec_text(ring.spec), end.value)
            await asyncio.sleep(0)
        return await self._survey()  # the buffer was reset or restored meanwhile

    async def _take_turn(self, holder: int) -> None:
        self._turns.setdefault(holder, 0.0)
        while holder in self._turns:
            first = next(iter(self._turns))
            began = self._turns[first] = self._turns[first] or time.monotonic()
            if first == holder:
                return
            if (left := began + _TURN_SECONDS - time.monotonic()) > 0:
                await self.changed.wait(left)
            else:
                del self._turns[first]
                self.changed.notify()

    @cached_property
    def _snapshots(self) -> Any:
        from raybuffer.service.shard.saving import Snapshots  # late, so that a restart is quicker

        return Snapshots(self.durable)

    @property
    def crash_obstacle(self) -> str | None:
        return None if self.replica_node else self.durable.crash_obstacle

    @property
    def _copies(self) -> int:
        return 2 if self.replica_node else 1

    def _figures(self) -> dict[str, float]:
        return self.changes.meter.figures(self.ring, self.durable.restarts, self._copies)

    def _stats(self) -> ShardStats:
        obstacle = self.crash_obstacle
        crash = [notices.no_crash_survival(obstacle)] if obstacle else []
        crash += [notices.one_copy(self.ring.shard)] if self.lacks_replica else []
        return ShardStats(
            self.ring.size,
            os.getpid(),
            self._node,
            self.durable.restarts,
            survives_crash=not obstacle,
            shares_memory=not self.unmapped,
            notices=(*crash, *map(notices.no_shared_memory, sorted(self.unmapped))),
            replicas=self._copies,
            replica_node_id=self.replica_node,
        )


async def _or_failure(work: Awaitable[p.Result]) -> p.Result:
    try:
        return await work
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> p.Failure:
    if not isinstance(error, Error):
        logger.error("A shard could not answer a request.", exc_info=error)
    return p.Failure.of(error)
