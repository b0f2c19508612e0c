"""A shard's process: the shard, and a client of all the shards for the reads that it leads."""

import asyncio
import logging
import math
import pickle
import time
from collections.abc import Collection
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from raybuffer.core.errors import Closed, DataLost, Error, PlacementError
from raybuffer.core.ring.limit import balance, slack_of
from raybuffer.core.spec import device_of
from raybuffer.core.stats import ConsumerStats
from raybuffer.service import protocol as p
from raybuffer.service.client.background import Background
from raybuffer.service.client.client import Client
from raybuffer.service.client.leading import Job, Leading, declare
from raybuffer.service.client.link import Link
from raybuffer.service.client.news import News
from raybuffer.service.recipe import Recipe
from raybuffer.service.replication.leader import Leader
from raybuffer.service.replication.roster import Arbiter, Roster
from raybuffer.service.replication.succession import Succession
from raybuffer.service.shard.durable import Durable
from raybuffer.service.shard.kept_files import Files
from raybuffer.service.shard.mailbox import Mailbox
from raybuffer.service.shard.receipts import FORGET_SECONDS
from raybuffer.service.shard.shard import Shard
from raybuffer.service.shared_memory import Whereabouts
from raybuffer.service.wait import Wait

logger = logging.getLogger("raybuffer")

CHORES_SECONDS = 0.5
_REOPEN_SECONDS = 1
_MOVING_IN = Error("It is taking them over from its replica.")


class Host:
    """It is made in the event loop that it then runs in."""

    def __init__(
        self,
        recipe: Recipe,
        index: int,
        keeper: Any,
        link: Link,
        node: str,
        arbiter: Arbiter | None = None,  # for a shard that is to have a replica
    ) -> None:
        self.recipe, self.index, self.keeper, self.node = recipe, index, keeper, node
        self.shard: Shard | None = None
        self.obstacle: Error | None = None  # why there is no shard
        self._arbiter = arbiter
        self._leader: Leader | None = None
        self._inherited: Files | None = None  # what a shard with replicas is to open
        self.connected: Collection[int] = ()  # the clients whose sockets are open
        self._background = Background(asyncio.get_event_loop())
        self._client, self._mailbox = Client(link, self._background, index), Mailbox()
        self._news_of = lru_cache(4096)(News)
        is_restart = recipe.noted(index, "restarts") is not None
        self._on_node_since = _note_node(recipe, index, node)
        if arbiter is None:
            self._open()
        self._tasks = [self._background.spawn(self._live(is_restart))]

    async def answer(self, call: p.Call) -> p.Reply:
        if self._client.ended is not None:
            return p.Reply([p.Failure.of(Closed(p.SHUT_DOWN))] * len(call.requests))
        if self.shard is None:
            return p.Reply([], obstacle=p.Failure.of(self.obstacle or _MOVING_IN).text)
        reply = await self.shard.answer(call)
        if self._leader is not None:
            await self._leader.safeguard(call)
        return reply

    async def started(self) -> Shard:
        """Waits for a first start to end, with its replica if it is to have one."""
        while self.shard is None or self.shard.lacks_replica:
            if self.obstacle is not None:
                raise self.obstacle
            if self._leader is not None and (why := self._leader.last_failure):
                raise PlacementError(f"Shard {self.index} could not make a replica: {why}.")
            await asyncio.sleep(0.02)
        return self.shard

    async def run(self, pickled: bytes) -> Any:
        """The job comes by a Ray call, never by a socket."""
        job = Job(*pickle.loads(pickled))
        self._client.check()
        promised = job.promise and await self._promised(job.promise, job.made)
        spec = self.recipe.spec if self.shard is None else self.shard.ring.spec
        leading = Leading(self._client, self._news_of(*job.handle), spec, promised)
        if job.verb != "save":
            return await getattr(leading, job.verb)(*job.arguments)
        await leading.written()  # which waits for every shard, and tells of any loss
        return await self._saving.save(Path(*job.arguments))

    async def whereabouts(self, gpu: str | None) -> Whereabouts | str | None:
        return None if self.shard is None else self.shard.whereabouts(gpu)

    async def begin(self) -> None:
        """Called once all the shards exist."""
        if self.index == 0 and self.recipe.checkpoints is not None:
            saving = self._saving.save_periodically(self.recipe.checkpoints)
            self._tasks.append(self._background.spawn(saving))

    async def close(self) -> None:
        """Fails every waiting call, and frees the memory even if readers still map it."""
        shard, self.shard = self.shard, None
        self._client.end(p.SHUT_DOWN)
        self._mailbox.close()
        for task in self._tasks:
            task.cancel()
        if shard is not None:
            shard.changed.notify()
            shard.durable.erase()
        self.keeper.dismiss()
        await asyncio.sleep(0.05)  # for the replies to leave

    def export(self, figures: dict[str, float], consumers: dict[str, ConsumerStats]) -> None:
        """Hears the shard's figures twice a second."""

    async def _promised(self, key: p.PromiseKey, made: float) -> Any:
        """Ray runs a finished job again if its value was lost with its node, and its client has
        forgotten the promise by then. A client repeats any other within seconds.

        With replicas it forgets none until the value is on its own node, so the doubt is slight.
        """
        if made < self._on_node_since:
            lost = p.Failure.of(DataLost(f"This ref was lost with shard {self.index}'s node."))
            seconds = FORGET_SECONDS if self.recipe.has_replicas else p.LEASE_SECONDS
            self._mailbox.doubt(key, seconds, lost)
        return await self._mailbox.value(key)

    def _open(self) -> None:
        try:
            if device := device_of(self.recipe.spec.storage):
                from raybuffer.core.tensors import usable_device

                usable_device(device)
            durable = Durable(self.recipe, self.index, self.keeper, self._inherited)
            self.shard, self.obstacle = Shard(durable, self._mailbox, self.node), None
            self._inherited = None
        except Exception as error:  # raised from the constructor, it would end the actor for good
            self.obstacle = p.Failure.of(error).error()  # whose traceback holds no half-made ring

    async def _live(self, is_restart: bool) -> None:
        wait = Wait(None)
        if self._arbiter is not None:
            roster = await self._move_in(self._arbiter)
            fenced_at = time.monotonic() if is_restart else -math.inf
            self._open()
        while self.shard is None:
            wait.check(lambda: f"Shard {self.index} cannot open its rows: {self.obstacle}")
            await asyncio.sleep(_REOPEN_SECONDS)
            if is_restart:  # a first start that fails is reported by `serve`
                self._open()
        if self._arbiter is not None:  # in the same step as the opening, so that no call slips by
            self._leader = Leader(self.shard, self._arbiter, roster, fenced_at)
            self._tasks.append(self._background.spawn(self._leader.run()))
        if is_restart:
            await self.begin()
        if self.shard.durable.has_just_lost:
            self._tasks.append(self._background.spawn(self._rejoin(self.shard)))
        while True:
            self.export(self.shard.do_chores(self.connected), self.shard.ring.consumer_stats())
            await asyncio.sleep(CHORES_SECONDS)

    async def _move_in(self, arbiter: Arbiter) -> Roster:
        succession = Succession(arbiter, self.keeper, self.index, self.recipe.spec.storage)
        while True:
            try:
                roster, self._inherited = await succession.run()
            except Exception as error:
                self.obstacle = p.Failure.of(error).error()
                await asyncio.sleep(_REOPEN_SECONDS)
            else:
                return roster

    async def _rejoin(self, shard: Shard) -> None:
        """After a loss its part of a ratio's balance is an old one, which could stall a side."""
        limit = (await declare(self._client, None, self.recipe.spec.storage)).limit
        if limit.samples_per_insert is not None:
            whole = await self._client.count()
            now, slack = balance(limit, whole), slack_of(limit)
            least = min(-slack, limit.samples_per_insert * (whole.made - limit.min_size))
            shard.apply(p.Rebalance(round(now - min(max(now, least), slack))))

    @cached_property
    def _saving(self) -> Any:
        from raybuffer.service.shard.saving import Saving  # late, so that a restart is quicker

        async def ask_all(request: p.Snapshot) -> list[p.Written]:
            return list((await self._client.ask_all(request, is_patient=True)).values())

        return Saving(self.recipe, ask_all)


def _note_node(recipe: Recipe, index: int, node: str) -> float:
    """Gives the time at which the shard moved to this node, or 0 if it began there."""
    last, _, since = (recipe.noted(index, "node") or f"{node}@0").partition("@")
    since = since if last == node else str(time.time())
    recipe.note(index, "node", f"{node}@{since}")
    return float(since)
