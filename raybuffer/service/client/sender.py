"""Getting one handle's or one writer's changes to the shards, in the order in which they were made.

The caller puts each in `_new`, and everything after that happens in the background thread.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from raybuffer.core.memory.machine import size_text
from raybuffer.core.memory.storage import Source
from raybuffer.core.read.splitting import by_owner
from raybuffer.core.ring.budget import row_costs
from raybuffer.core.ring.ids import shards_of
from raybuffer.core.rows.chunk import Chunk, ending_flags
from raybuffer.core.spec import Spec
from raybuffer.core.write.router import Router
from raybuffer.service import protocol as p
from raybuffer.service.client.admission import Admission, is_limited
from raybuffer.service.client.background import Bell
from raybuffer.service.client.client import Client
from raybuffer.service.client.news import News
from raybuffer.service.wait import Wait

logger = logging.getLogger("raybuffer")

_WHILE_DOWN = 4  # times a bound may be unacknowledged while a shard is down


@dataclass(eq=False)
class Parcel:
    """A chunk, or a change for every shard that it concerns. A chunk with ids is an update.

    `on_done` is given a `Failure`, or else `Ids`, a count or None.
    """

    content: Chunk | p.Change | None  # None once it has been started
    on_done: Callable[[Any], None]
    nbytes: int = 0
    wait: Wait | None = None  # of a store, at a limit
    wants_ids: bool = False


class Update(NamedTuple):
    ids: np.ndarray
    priorities: np.ndarray
    nbytes: int


class Sender:
    def __init__(self, client: Client, news: News, spec: Spec, is_writer: bool = False) -> None:
        self._client, self._news, self._spec, self._is_writer = client, news, spec, is_writer
        self.router: Router | None = None  # with several shards, from the first chunk on
        self.version: int | None = None  # the latest that its handle has set
        self.open_streams: list[set[int]] = [set() for _ in range(client.shards)]
        self._new: deque[Parcel | Update] = deque()
        self._tallies: deque[p.Tally] = deque()
        self._under_way: dict[asyncio.Future[Any], tuple[int, int]] = {}  # shards and bytes
        self._bytes = 0
        self._tallied: asyncio.Future[Any] | None = None
        self._bell = Bell()
        # A writer asks for a ratio's credit before it takes rows, so its chunks need not wait.
        may_wait = spec.sampler.takes_rows if is_writer else is_limited(spec)
        self._admission = Admission(client, spec, self.tally) if may_wait else None

    # For any thread

    @property
    def is_idle(self) -> bool:
        return not (self._new or self._under_way)

    @property
    def has_tallies(self) -> bool:
        return bool(self._tallies) or not (self._tallied is None or self._tallied.done())

    def send(self, parcel: Parcel) -> None:
        """May be repeated, by a caller that was interrupted."""
        self._new.append(parcel)
        self._client.background.soon(self.flush)

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Updates and tallies linger until the next draw, so that they cost no call each."""
        self._new.append(Update(ids, priorities, 16 * len(ids)))
        self._client.linger(self.flush)

    def tally(self, tally: p.Tally) -> None:
        self._tallies.append(tally)
        self._client.linger(self.flush)

    def wait_below(self, calls: float, nbytes: float, timeout: float | None) -> None:
        """Waits until fewer changes than that, and fewer bytes, are unacknowledged."""
        if self._is_below(calls, nbytes):
            return
        client, wait = self._client, Wait(timeout)

        def why() -> str:
            count, size = self._unacknowledged()
            is_held = self._admission is not None and self._admission.held
            cause = client.why_write_waits(self._spec) if is_held else client.why_silent()
            return f"{count:,} writes ({size_text(size)}) are unacknowledged. {cause}"

        is_over = partial(self._is_below, calls, nbytes)
        while not is_over():
            client.check()
            client.background.block(self._bell, is_over, min(wait.check(why), 1))
            if self._new:  # its caller was interrupted before it could say so
                client.background.soon(self.flush)

    def _unacknowledged(self) -> tuple[int, int]:
        new = list(self._new)  # first, since each joins those under way before it leaves here
        count = len(self._under_way) + sum(type(each) is Parcel for each in new)
        return count, self._bytes + sum(each.nbytes for each in new)

    def _is_below(self, calls: float, nbytes: float) -> bool:
        """What went to a shard that is down counts for little, so that the others get rows."""
        if (is_idle := self.is_idle) or calls == 1:
            return is_idle
        count, size = self._unacknowledged()
        if count < calls and size < nbytes:
            return True
        if count >= _WHILE_DOWN * calls or size >= _WHILE_DOWN * nbytes:
            return False
        connections, sent = self._client.connections, list(self._under_way.values())
        stuck = [each for shard, each in sent if connections[shard].failing_since]
        return count - len(stuck) < calls and size - sum(stuck) < nbytes

    # For the background thread

    def flush(self) -> None:
        if not self._new and not self._tallies:
            return
        new = list(self._new)
        for kind, run in itertools.groupby(new, type):
            if kind is Update:
                self._start_updates(list(run))
            else:
                for parcel in run:
                    self._start(parcel)
        for _ in new:
            self._new.popleft()
        if tallies := list(self._tallies):
            self._tallied = self._client.bookkeeper().ask(_summed(tallies))
        for _ in tallies:
            self._tallies.popleft()
        self._bell.ring()

    async def pass_held(self) -> None:
        """After this, a request comes after each change so far, unless a limit holds that back."""
        self.flush()
        if self._admission is not None:
            await self._admission.all_tried()

    async def settle(self) -> None:
        """After this, so does a request from any other process."""
        await self.pass_held()
        busy = [each.index for each in self._client.connections if each.is_busy]
        await self._client.ask_each(dict.fromkeys(busy, p.Ping()))

    def _start(self, parcel: Any) -> None:
        content, parcel.content = parcel.content, None
        if content is None:
            return
        if isinstance(content, p.Acknowledge | p.GiveBack):
            sent = [(self._submit(i, piece, 0), None) for i, piece in self._by_sample(content)]
        elif not isinstance(content, Chunk):
            sent = [(self._submit(i, content, 0), None) for i in range(self._client.shards)]
        elif content.ids is not None:
            sent = [(self._revise(i, piece), None) for i, piece in self._by_owner(content)]
        elif self._admission is None:
            sent = [(self._append(i, piece), rows) for i, rows, piece in self._route(content)]
        else:
            sent = self._start_limited(content, parcel.wait)
        waiting, rows = set(dict(sent)), len(content) if parcel.wants_ids else None

        def finish(result: asyncio.Future[Any]) -> None:
            waiting.remove(result)
            if not waiting:
                parcel.on_done(_outcome(sent, rows))
            self._release(result)

        for result in list(waiting):
            result.add_done_callback(finish)

    def _start_limited(self, chunk: Chunk, wait: Wait | None) -> list[tuple[Any, Any]]:
        sent: list[tuple[Any, Any]] = []
        for part in (
            _in_parts(chunk, self._spec, self._client.shards) if self._is_writer else [chunk]
        ):
            for shard, rows, piece in self._route(part):
                # A store that is split over shards is admitted once, with its first piece.
                first = sent[0][0] if sent and not self._is_writer else None
                sent.append((self._append(shard, piece, None if first else wait, first), rows))
        return sent

    def _route(self, chunk: Chunk) -> list[tuple[int, Any, Chunk]]:
        if self.router is None:
            return [(0, None, chunk)]
        up = np.array([each.is_working for each in self._client.connections])
        return self.router.split(chunk, up) or [(self._client.lead(), None, chunk)]

    def _append(
        self, shard: int, chunk: Chunk, wait: Wait | None = None, first: Any = None
    ) -> asyncio.Future[Any]:
        append = p.Append.of(chunk)
        is_bare = chunk.priorities is None and chunk.cuts is None and not chunk.layout.outside
        result = self._submit(shard, append, chunk.nbytes, self._is_writer and is_bare, wait, first)
        result.add_done_callback(partial(self._appended, shard, append))
        return result

    def _by_owner(self, chunk: Any) -> list[tuple[int, Chunk]]:
        if self._client.shards == 1:
            return [(0, chunk)]
        owners = shards_of(chunk.ids, self._client.shards)
        shards = np.unique(owners[chunk.ids != -1]).tolist()
        if len(shards) < 2:
            return [(shards[0] if shards else self._client.lead(), chunk)]
        return [(shard, chunk.take(np.flatnonzero(owners == shard))) for shard in shards]

    def _by_sample(self, change: Any) -> list[tuple[int, Any]]:
        """Divides a change whose arrays have an entry for each sample."""
        if self._client.shards == 1:
            return [(0, change)]
        owners = shards_of(change.ids, self._client.shards)
        arrays = {k: v for k, v in asdict(change).items() if isinstance(v, np.ndarray)}
        return [
            (shard, replace(change, **{k: v[owners == shard] for k, v in arrays.items()}))
            for shard in np.unique(owners).tolist()
        ]

    def _revise(self, shard: int, chunk: Any) -> asyncio.Future[Any]:
        return self._submit(shard, p.Revise(chunk.layout.text, chunk.rows, chunk.ids), chunk.nbytes)

    def _start_updates(self, updates: list[Any]) -> None:
        ids, priorities = (np.concatenate([each[i] for each in updates]) for i in range(2))
        starts = np.cumsum([0, *(len(each.ids) for each in updates[:-1])])
        if (shards := self._client.shards) == 1:
            changes = {0: p.Prioritize(ids, priorities, starts)}
        else:
            places = by_owner(shards_of(ids, shards).astype(np.int32), shards).places
            changes = {
                shard: p.Prioritize(ids[own], priorities[own], np.searchsorted(own, starts))
                for shard, own in enumerate(places)
                if len(own)
            }
        for shard, change in changes.items():
            self._submit(shard, change, 16 * len(change.ids)).add_done_callback(self._release)

    def _submit(
        self,
        shard: int,
        change: Any,
        nbytes: int,
        may_join: bool = False,
        wait: Wait | None = None,
        first: Any = None,
    ) -> asyncio.Future[Any]:
        if self._admission is None:
            result = self._client.connections[shard].ask(change, may_join=may_join)
        else:
            result = self._admission.submit(shard, change, wait or Wait(None), first)
        self._under_way[result] = shard, nbytes
        self._bytes += nbytes
        return result

    def _release(self, result: asyncio.Future[Any]) -> None:
        self._bytes -= self._under_way.pop(result)[1]
        self._bell.ring()

    def _appended(self, shard: int, append: p.Append, result: asyncio.Future[Any]) -> None:
        stored = result.result()
        self._news.claim(self._client.connections[shard])
        if isinstance(stored, p.Stored) and stored.was_cut:
            logger.warning(
                "A writer could not be reached for over %d s, so shard %d took it for dead and "
                "ended its trajectories. Its later steps start new ones.",
                p.LEASE_SECONDS,
                shard,
            )
        if p.needs_cuts(self._spec):
            self._client.note_streams(self, shard)
            _note_open(self.open_streams[shard], append, self._spec)


def _note_open(streams: set[int], append: p.Append, spec: Spec) -> None:
    if append.cuts is not None:
        streams.difference_update(append.cuts.tolist())
    newest = np.full(len(append.keys), -1)
    newest[append.lanes] = np.arange(len(append.lanes))
    keys, flags = append.keys[newest >= 0], append.flags[newest[newest >= 0]]
    is_over = flags & ending_flags(spec.view.crosses_episodes) > 0
    streams.difference_update(keys[is_over].tolist())
    streams.update(keys[~is_over].tolist())


def _in_parts(chunk: Chunk, spec: Spec, shards: int) -> list[Chunk]:
    """Parts that a queue can take as it drains."""
    most = max(spec.capacity // shards // 4, 1)
    starts: Any = range(0, len(chunk), most)
    if spec.max_bytes is not None and len(chunk):
        # A row that ends in another quarter of the budget than the last begins a part.
        quarters = np.cumsum(row_costs(spec, chunk)) // max(spec.max_bytes // shards // 4, 1)
        starts = np.union1d(starts, np.flatnonzero(np.diff(quarters)) + 1)
    if spec.view.is_timed and len(chunk):
        # A group's wait runs while its other rows wait for room. So no part ends inside a group,
        # and the first, which may end a group of the last chunk, goes alone.
        borders = spec.view.borders(Source.of(chunk))
        starts = np.union1d(borders[borders.searchsorted(starts, "right") - 1], borders[:2])
    if len(starts) < 2:
        return [chunk]
    parts = [chunk.take(slice(*span)) for span in itertools.pairwise([*starts, len(chunk)])]
    parts[0].cuts = chunk.cuts
    return parts


def _outcome(sent: list[tuple[Any, Any]], rows: int | None) -> p.Failure | p.Ids | int | None:
    for result, _ in sent:
        if isinstance(result.result(), p.Failure):
            return result.result()
    if rows is None:
        counts = [result.result() for result, _ in sent]
        return sum(counts) if type(counts[0]) is int else None
    ids = np.empty(rows, np.int64)
    for result, index in sent:
        places = np.arange(rows) if index is None else index
        ids[places] = result.result().first_id + np.arange(len(places))
    return p.Ids(ids)


def _summed(tallies: list[p.Tally]) -> p.Tally:
    names = "sampled", "rejected_writes", "read_wait_seconds", "write_wait_seconds", "expired"
    sums: Any = {name: sum(getattr(each, name) for each in tallies) for name in names}
    return p.Tally(**sums, ids=next((t.ids for t in reversed(tallies) if t.ids is not None), None))
