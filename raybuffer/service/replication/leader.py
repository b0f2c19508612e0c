"""A shard's side of replication: it feeds its replica, replaces it, and holds replies back."""

import asyncio
import logging
import math
import time
from typing import NoReturn

from raybuffer.service import protocol as p
from raybuffer.service.replication.line import Ended, Gone, Line
from raybuffer.service.replication.roster import Arbiter, Roster, enter_or_step_down, step_down
from raybuffer.service.replication.shipments import Shipments
from raybuffer.service.shard.shard import Shard
from raybuffer.service.wait import Signal, Wait

logger = logging.getLogger("raybuffer")

BEAT_SECONDS = 0.5  # within which changes that nobody waits for are shipped
# A shard answers only for so long after it last heard that it has no successor. A successor waits
# as long before it acknowledges a change, so that no read of the old process can miss one.
TRUST_SECONDS = 3
# That writes wait for a current copy to get a process. Ray starts none on a node that it drains.
_START_SECONDS = 15
_CATCH_UP_SECONDS = 10  # that a new replica may take over one shipment
_MOST_PAUSE_SECONDS = 30  # between tries at making a replica


class Leader:
    def __init__(self, shard: Shard, arbiter: Arbiter, roster: Roster, fenced_at: float) -> None:
        """`fenced_at` is from when nothing could vouch for any earlier process of the shard."""
        self._unrivalled_from = fenced_at + TRUST_SECONDS
        self._shard, self._durable, self._arbiter = shard, shard.durable, arbiter
        self._index = shard.ring.shard
        self._use(roster)
        self._safe = 0.0 if shard.replica_node else math.inf  # the commits that may be acknowledged
        self._wanted = 0  # and those that a reply waits for
        self._vouched_at = -math.inf  # when it was last sure to have no successor
        self._has_fed = False  # whether the replica's present process has taken a shipment
        self._is_wanted, self._has_progress = Signal(), Signal()
        self.last_failure: str | None = None  # of a replica

    async def run(self) -> None:
        try:
            await asyncio.gather(self._keep_a_replica(), self._keep_trust(), self._welcome())
        except Exception:  # or every reply would be held for ever
            logger.exception("Shard %d restarts, since its replication failed.", self._index)
            self._arbiter.resign()

    async def safeguard(self, call: p.Call) -> None:
        """Returns once the call may be answered. A repeat waits as its first try did."""
        commits = self._durable.commits if any(map(self._must_last, call.requests)) else 0
        if commits > self._wanted:
            self._wanted = commits
            self._is_wanted.notify()
        began = time.monotonic()
        if commits and (overlap := self._unrivalled_from - began) > 0:
            await asyncio.sleep(overlap)
        while self._safe < commits or time.monotonic() > self._vouched_at + TRUST_SECONDS:
            await self._has_progress.wait(p.RENEW_SECONDS)
            if time.monotonic() - began >= p.RENEW_SECONDS:
                self._shard.excuse_silence()

    def _must_last(self, request: p.Message) -> bool:
        """A reader's count of its samples is not worth a wait, unless a ratio depends on it."""
        if isinstance(request, p.Tally):
            return self._durable.ring.spec.limit.samples_per_insert is not None
        return isinstance(request, p.Change)

    async def _keep_a_replica(self) -> NoReturn:
        pause = 0.0
        while True:
            node = self._shard.replica_node or await self._spare_node(pause)
            self._has_fed = False
            try:
                await self._lead(Line(self._arbiter, self._index, node))
            except Exception as error:
                if isinstance(error, Ended) and self._has_fed:
                    continue
                if not isinstance(error, Gone):
                    logger.exception("Shard %d could not feed its replica.", self._index)
                pause = 0 if self._shard.replica_node else min(2 * pause + 1, _MOST_PAUSE_SECONDS)
                await self._go_on_without(node, str(error))

    async def _keep_trust(self) -> NoReturn:
        """Asks Ray, while no replica vouches for this process by taking its shipments."""
        while True:
            now = time.monotonic()
            if now - self._vouched_at > 1.5 * BEAT_SECONDS:
                await self._check_own_node()
                self._vouch(now)
            await asyncio.sleep(BEAT_SECONDS)

    async def _welcome(self) -> None:
        """Clients first have to find that their old connection leads nowhere."""
        await asyncio.sleep(max(self._unrivalled_from - time.monotonic(), 0))
        self._shard.excuse_silence()

    async def _check_own_node(self) -> None:
        asking, wait = asyncio.ensure_future(self._arbiter.is_alive(self._arbiter.node)), Wait(None)
        why = f"Shard {self._index} answers no call until it hears from Ray's head or a replica."
        while not (await asyncio.wait([asking], timeout=wait.check(lambda: why)))[0]:
            pass
        if not asking.result():
            await step_down(self._arbiter, self._index)

    async def _spare_node(self, pause: float) -> str:
        self._durable.trail.is_on = False
        await asyncio.sleep(pause)
        while (node := await self._arbiter.spare_node()) is None:
            await asyncio.sleep(2 * BEAT_SECONDS)
        return node

    async def _lead(self, line: Line) -> None:
        is_current = self._shard.replica_node is not None
        await self._arbiter.start_replica(line.node)
        joining = line.ask(self._roster.epoch, p.Join(keeps_files=is_current))
        holding = await line.watch(joining, _START_SECONDS if is_current else None)
        if is_current and not holding.files:
            raise Gone("it has lost its copy")
        shipments = Shipments(self._durable, holding)
        if not is_current:
            self._durable.trail.is_on = True
            await line.watch(self._catch_up(line, shipments))
            await self._enter(self._arbiter.node, line.node)
        await line.watch(self._feed(line, shipments))

    async def _catch_up(self, line: Line, shipments: Shipments) -> None:
        """Changes wait for a shipment already, so that the new replica cannot fall behind."""
        is_whole = False
        self._release(self._durable.commits)
        while not is_whole:
            commits = self._durable.commits
            try:
                is_whole = await asyncio.wait_for(self._ship(line, shipments), _CATCH_UP_SECONDS)
            except asyncio.TimeoutError:  # it does not count yet, so this needs no verdict
                raise Gone(f"it held up writes for {_CATCH_UP_SECONDS} s") from None
            self._release(commits)

    async def _feed(self, line: Line, shipments: Shipments) -> NoReturn:
        while True:
            commits, sent = self._durable.commits, time.monotonic()
            is_whole = await self._ship(line, shipments)
            self._has_fed = True
            self._vouch(sent)
            if is_whole:
                self._release(commits)
                if self._wanted <= commits:
                    await self._is_wanted.wait(BEAT_SECONDS)

    async def _ship(self, line: Line, shipments: Shipments) -> bool:
        """Gives whether the replica then has all that was committed when this began."""
        await line.ask(self._roster.epoch, shipment := shipments.next())
        shipments.arrived()
        return shipment.journal is not None

    async def _go_on_without(self, node: str, why: str) -> None:
        """Ray's head must know first, or a successor could recover from the outdated copy."""
        if was_current := self._shard.replica_node is not None:
            await self._enter(self._arbiter.node)
        self._release(math.inf)
        self.last_failure = why
        what = "has lost its other copy" if was_current else "could not make a replica"
        logger.warning("Shard %d %s on node %s: %s.", self._index, what, node, why)
        await self._check_own_node()  # or that might be a successor's replica
        await self._arbiter.end_replica(node)

    async def _enter(self, *nodes: str) -> None:
        roster = self._roster.followed_by(*nodes)
        await enter_or_step_down(self._arbiter, roster, self._index)
        self._use(roster)

    def _use(self, roster: Roster) -> None:
        self._roster = roster
        self._shard.replica_node = next(iter(roster.besides(self._arbiter.node)), None)

    def _release(self, commits: float) -> None:
        self._safe = commits
        self._has_progress.notify()

    def _vouch(self, when: float) -> None:
        self._vouched_at = max(self._vouched_at, when)
        self._has_progress.notify()
