"""The actor that holds one shard. It is async, so a call that waits holds up no other."""

import asyncio
import itertools
import logging
import os
import pickle
import time
from collections.abc import Callable, Coroutine
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayTaskError

from raybuffer.core.errors import Closed, DataLost, Error
from raybuffer.core.memory.machine import Room, room_for_rows
from raybuffer.core.memory.table import State
from raybuffer.core.read.requests import Delivery, Fetch, fetched_view
from raybuffer.core.ring.limit import Census, balance, slack_of, total
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.layout import layout_from
from raybuffer.core.spec import Spec, View, device_of, with_layout
from raybuffer.core.stats import ShardStats, Stats
from raybuffer.service import notices, wire
from raybuffer.service.mapping import Whereabouts, whereabouts
from raybuffer.service.memory_files import why_unavailable
from raybuffer.service.recipe import Recipe
from raybuffer.service.shard.durable import Durable
from raybuffer.service.shard.inbox import Client
from raybuffer.service.shard.leases import Leases
from raybuffer.service.shard.metrics import Meter
from raybuffer.service.shard.peers import Peers
from raybuffer.service.shard.reading import Reading
from raybuffer.service.shard.writing import Terms, Writing
from raybuffer.service.shortcut import announce
from raybuffer.service.wire import Arriving, Caller, Draw, Share, Ticket

if TYPE_CHECKING:
    from raybuffer.service.shard.saving import Saving

logger = logging.getLogger("raybuffer")

CHORES_SECONDS = 0.5
_REPEATS_SECONDS = 20  # after a restart, for Ray to repeat the calls that were in flight


class Conditions(NamedTuple):
    """What a shard found where it started."""

    node: str
    room: Room
    crash_obstacle: str | None


class Shard:
    def __init__(self, recipe: Recipe, index: int) -> None:
        self.recipe, self.index = recipe, index
        self.peers = Peers(recipe, index, self)
        self.leases = Leases()
        self.meter = Meter(recipe.name or recipe.token, index)
        self._failure: Error | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._next_writer = 0
        self._unmapped = {why} if (why := why_unavailable()) else set()  # why readers use calls
        is_restart = recipe.noted(index, "restarts") is not None
        try:
            if device := device_of(recipe.spec.storage):
                from raybuffer.core.tensors import usable_device

                usable_device(device)
            self._durable = Durable(recipe, index, is_restart)
        except Error as error:  # raised here, it would reach the user as a dead actor
            self._failure = error
            return
        self.inbox = self._durable.inbox
        self._repeats_until = time.monotonic() + _REPEATS_SECONDS if is_restart else 0.0
        self._reading, self._writing = Reading(self), Writing(self)
        self._spawn(self._do_chores())
        if is_restart:
            self._spawn(self._rejoin())

    @property
    def ring(self) -> Ring:
        if self._failure is not None:
            raise self._failure
        return self._durable.ring

    @property
    def may_get_repeats(self) -> bool:
        return time.monotonic() < self._repeats_until

    def commit(self, ticket: Ticket | None = None, receipt: Any = None) -> None:
        self._durable.commit(ticket, receipt)
        announce(self._durable.ring)
        self.peers.notify()

    # Calls from clients

    async def describe(self, after: Ticket | None = None) -> Spec:
        if after is not None:
            await self.inbox.client(after).reach_if_coming(after.number)
        return self.ring.spec

    async def get_recipe(self) -> Recipe:
        return self.recipe

    async def conditions(self) -> Conditions:
        self._check_open()
        node = ray.get_runtime_context().get_node_id()
        return Conditions(node, room_for_rows(), self._durable.crash_obstacle)

    async def begin(self) -> None:
        """Called once all the shards exist."""
        if self.index == 0 and self.recipe.checkpoints is not None:
            self._spawn(self._saving.save_periodically(self.recipe.checkpoints))

    async def declare(self, layout: str) -> Spec:
        """Only the first shard is asked, so the first schema to reach it is every shard's."""
        if self.ring.layout is None and self.peers.count > 1:
            await self._catch_up()
        await self.adopt(
            self.ring.spec if self.ring.layout else with_layout(self.ring.spec, layout_from(layout))
        )
        await self.peers.all("adopt", self.ring.spec)
        return self.ring.spec

    async def first_shard(self, streams: int) -> int:
        """Deals new writers out among the shards."""
        self._next_writer += streams
        return self._next_writer - streams

    async def write(self, caller: Caller, ticket: Ticket, message: Any, terms: Terms) -> Arriving:
        chunk = wire.receive_chunk(message)

        async def apply(client: Client) -> tuple[int, str | None]:
            self._check_open()
            return await self._writing.write(client, ticket, chunk, terms), self._news(caller)

        first, news = await self._writing.once(ticket, apply) or (0, None)
        if news:
            self._durable.summarise()
        return Arriving(
            wire.open_receipt, terms.form, first, len(chunk), news and (caller.handle, news)
        )

    async def join(self, pieces: list[tuple[Any, np.ndarray]], want_ids: bool) -> Any:
        """The result of a store that was split over shards."""
        ids = np.empty(sum(len(index) for _, index in pieces), np.int64)
        for ref, index in pieces:
            try:
                ids[index] = await ref + np.arange(len(index))
            except RayTaskError as error:
                raise error.cause from None
        return Arriving(wire.open_ids, ids) if want_ids else None

    async def credit(self, caller: Caller, timeout: float | None) -> int:
        return await self._writing.credit(caller, timeout)

    async def change(self, sealed: bytes) -> None:
        """Any ordered call other than a write."""
        await self._change(*pickle.loads(sealed))

    async def _change(self, ticket: Ticket, name: str, *arguments: Any) -> None:
        action: Callable[..., None] = getattr(self, f"_{name}")

        async def apply(_: Client) -> None:
            self._check_open()
            action(*arguments)

        await self._writing.once(ticket, apply)

    async def remind(self, ticket: Ticket, under_way: list[int]) -> None:
        self.inbox.client(ticket).remind(ticket.number, under_way)

    async def wait_for(self, refs: list[Any]) -> None:
        for ref in refs:
            try:
                await ref
            except RayTaskError as error:
                raise error.cause from None

    async def renew(self, streams: np.ndarray | None, loan: tuple[int, int, int] | None) -> None:
        if streams is not None:
            self.leases.renew_streams(streams)
        if loan is not None:
            self.leases.renew_loan(*loan)

    async def sample(self, sealed: bytes) -> Any:
        caller, request, delivery = pickle.loads(sealed)
        shares, view = await self._draw(caller, request), request.view or self.ring.spec.view
        return wire.reply(Arriving(wire.open_batch, view, shares, delivery, 0), shares)

    async def draw(self, sealed: bytes) -> Any:
        """For `batches()`. A change may ride along."""
        caller, request, change = pickle.loads(sealed)
        if change is not None:
            await self._change(*change)
        shares = await self._draw(caller, request)
        return wire.reply(shares, shares)

    async def _draw(self, caller: Caller, request: Draw) -> list[Share]:
        if request.ticket is not None:  # so that a queue serves a client's reads in their order
            client = self.inbox.client(request.ticket)
            await client.reach_if_coming(request.ticket.number)
            client.arrive(request.ticket.number)
        return await self._reading.draw(caller, request)

    async def fetch(self, caller: Caller, request: Fetch, delivery: Delivery) -> Arriving:
        shares, evicted = await self._reading.fetch(caller, request, delivery)
        view = fetched_view(self.ring.spec.view, request)
        return Arriving(wire.open_batch, view, shares, delivery, evicted)

    async def ids(self, caller: Caller, drawable: bool) -> Arriving:
        own = await self.peers.all("own_ids", caller, drawable)
        return Arriving(wire.open_ids, np.concatenate(list(own.values())))

    async def written(self, caller: Caller) -> int:
        return sum(own["written"] for own in await self.peers.every("own_stats", caller))

    async def stats(self, caller: Caller) -> Stats:
        answers = await self.peers.all("own_stats", caller)
        down = {"shard": ShardStats(0, None, None, 0)}
        shards = tuple(answers.get(index, down)["shard"] for index in range(self.peers.count))
        names = set(Stats.__dataclass_fields__) - {"shards", "capacity"}
        sums = {name: sum(own[name] for own in answers.values()) for name in names}
        aged = sum(own["sample_age_seconds"] > 0 for own in answers.values())
        sums["sample_age_seconds"] /= max(aged, 1)
        return Stats(**sums, capacity=self.ring.spec.capacity, shards=shards)

    async def save(self, caller: Caller, path: str) -> None:
        await self.peers.every("census", caller, None, None)
        await self._saving.save(Path(path))

    async def whereabouts(self, gpu: str | None) -> Whereabouts | str | None:
        table, arena = map(self._durable.region_file, ("table", "arena"))
        return whereabouts(self.ring, table, arena, gpu)

    async def note_unmapped(self, cause_and_remedy: str) -> None:
        self._unmapped.add(cause_and_remedy)

    async def close(self) -> None:
        """Fails every waiting call, and frees the memory even if readers still map it."""
        if self._failure is None:
            self._failure = Closed("The buffer was shut down.")
            self.peers.close()
            for task in self._tasks:
                task.cancel()
            for client in self.inbox.clients.values():
                client.arrive(2**62)
            self._durable.erase()
            await asyncio.sleep(0.05)  # for their replies to leave

    # Calls from other shards

    async def census(
        self, caller: Caller | None, view: View | None, ticket: Ticket | None
    ) -> tuple[Census, int]:
        """The counts, and how many samples the queue has already given to this ticket."""
        await self._catch_up_with(caller)
        return self.ring.census(view), sum(size for size, _ in self._reading.taken(ticket))

    async def census_if_not(self, known: Census) -> Census:
        if self.ring.census() == known:
            await self.peers.changed(5)
        return self.ring.census()

    async def shares(self, request: Draw, counts: np.ndarray, fraction: float) -> list[Share]:
        return self._reading.shares(request, counts, fraction)

    async def found(self, caller: Caller, request: Fetch, delivery: Delivery) -> Any:
        await self._catch_up_with(caller)
        return self._reading.found(request, delivery)

    async def own_ids(self, caller: Caller, drawable: bool) -> np.ndarray:
        await self._catch_up_with(caller)
        return self.ring.ids(drawable)

    async def own_stats(self, caller: Caller) -> dict[str, Any]:
        await self._catch_up_with(caller)
        figures = self.meter.figures(self.ring, self._durable.restarts)
        return figures | {"shard": self._describe_self(), "written": self.ring.state.written}

    async def adopt(self, spec: Spec) -> None:
        if self.ring.layout is None and spec.schema is not None:
            wanted = self.ring.wanted
            self._durable.start(spec, self.ring.state)
            self.ring.wanted = wanted
            self.peers.notify()

    async def is_held(self, ticket: Ticket) -> bool:
        client = self.inbox.client(ticket)
        await client.reach_if_coming(ticket.number + 1)
        return ticket.number in client.held

    async def take_turn(self, holder: Any) -> None:
        await self.peers.take_turn(holder)

    async def end_turn(self, holder: Any) -> None:
        self.peers.end_turn(holder)

    async def snapshot(self, folder: str, is_periodic: bool) -> Any:
        return await self._saving.snapshot(Path(folder), is_periodic)

    # What `change` can do

    def _update(self, ids: np.ndarray, priorities: np.ndarray, bounds: list[int]) -> None:
        for start, stop in itertools.pairwise(bounds):  # apart, since a later update overrides
            self.ring.update_priorities(ids[start:stop], priorities[start:stop])

    def _refund(self, reader: int, samples: int) -> None:
        self.leases.settle_loan(reader)
        self.ring.refund(samples)

    def _count(self, rejected_writes: int, sampled: int, ids: np.ndarray | None) -> None:
        self.ring.state.rejected_writes += rejected_writes
        self.ring.state.sampled += sampled
        if sampled and ids is not None:
            self.meter.drew(ids)

    def _clear(self) -> None:
        self.ring.clear()
        self._reading.forget_unmet()

    def _reset(self, spec: Spec) -> None:
        self._durable.start(spec, State(next_id=self.ring.state.next_id))
        self._start_over()

    def _restore(self, path: str, spec: Spec | None) -> None:
        self._durable.restore(path, spec, new_era=True)
        self._start_over()

    def _start_over(self) -> None:
        self._next_writer, self.leases = 0, Leases()
        self._reading.forget_unmet()
        self.meter.restart()

    # The rest

    def _describe_self(self) -> ShardStats:
        obstacle = self._durable.crash_obstacle
        crash = [notices.no_crash_survival(obstacle)] if obstacle else []
        return ShardStats(
            self.ring.size,
            os.getpid(),
            ray.get_runtime_context().get_node_id(),
            self._durable.restarts,
            survives_crash=not obstacle,
            shares_memory=not self._unmapped,
            notices=(*crash, *map(notices.no_shared_memory, sorted(self._unmapped))),
        )

    def _check_open(self) -> None:
        if self._failure is not None:
            raise self._failure

    async def _catch_up_with(self, caller: Caller | None) -> None:
        """Waits for the caller's earlier writes, and tells it of any loss that is news to it."""
        self._check_open()
        if caller is None:
            return
        if (ticket := caller.after.get(self.index)) is not None:
            await self.inbox.client(ticket).reach_if_coming(ticket.number)
        if news := self._news(caller):
            self._durable.summarise()
            raise DataLost(news)

    def _news(self, caller: Caller) -> str | None:
        loss, told = self._durable.loss, self._durable.told
        if loss is None or caller.born > loss[0] or caller.handle in told:
            return None
        if not caller.is_relayed:
            told.add(caller.handle)
        return loss[1]

    @cached_property
    def _saving(self) -> "Saving":
        from raybuffer.service.shard.saving import Saving  # late, so that a restart is quicker

        return Saving(self)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _catch_up(self) -> None:
        for spec in (await self.peers.all("describe")).values():
            await self.adopt(spec)

    async def _rejoin(self) -> None:
        await self.begin()
        if not self._durable.has_just_lost:
            return
        await self._catch_up()
        limit = self.ring.spec.limit
        if limit.samples_per_insert is not None:
            # This shard's part of the balance went back in time, which could stall a side.
            answers = await self.peers.all("census", None, None, None)
            whole = total(census for census, _ in answers.values())
            now, slack = balance(limit, whole), slack_of(limit)
            least = min(-slack, limit.samples_per_insert * (whole.made - limit.min_size))
            self.ring.state.drawn += round(now - min(max(now, least), slack))
            self.commit()

    async def _do_chores(self) -> None:
        while True:
            announce(self.ring)
            self.meter.tick(self.ring)
            self.meter.export(self.meter.figures(self.ring, self._durable.restarts))
            self.inbox.forget_idle()
            if self.leases.expire(self.ring):
                self.commit()
            self._durable.replace_dead_keeper()
            await asyncio.sleep(CHORES_SECONDS)
