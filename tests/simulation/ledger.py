"""The changes that the shards really applied, in order.

Rows are evicted, taken and cleared, so what is held at the end cannot tell which of the writes
in doubt landed, or whether one landed twice.
"""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.chunk import FIRST
from raybuffer.service import protocol as p
from raybuffer.service.client.client import _CHORES_SECONDS
from raybuffer.service.client.connection import Connection
from raybuffer.service.replication.leader import TRUST_SECONDS
from raybuffer.service.shard.changes import Changes
from raybuffer.service.shard.durable import Durable

_MARK = "the ledger"  # passes for a consumer, so that it is committed and shipped with the counts
_STALE_SECONDS = TRUST_SECONDS  # that a replaced process may go on answering reads


class Landing(NamedTuple):
    serial: int
    id: int
    shard: int
    clears: int  # of its shard, before it
    is_first: bool  # of an episode, by its writer's word
    when: float


class Revision(NamedTuple):
    """One shard's part of an update."""

    stamps: dict  # the last for each serial
    written: dict  # the same, but for ids that an undone change gave
    shard: int
    changed: int
    when: float


class Counts(NamedTuple):
    """Over all shards, after a change."""

    made: int
    drawn: int
    is_outage: bool  # whether a client has lately gone on without a shard, and so by its old counts


class Event(NamedTuple):
    """A change as one process applied it."""

    parent: int  # the number of the event before it in that copy of the shard, or -1
    shard: int
    change: p.Change
    client: int
    result: Any
    has_marks: bool
    counts: Counts  # its shard's own
    when: float


class Ledger:
    """A change that had not reached the replica is *undone* if its shard goes on from there."""

    def __init__(self, world, programs):
        self._world, self._programs, self._outage_at = world, programs, -math.inf
        self._events, self._undone = [], set()
        self._rightful = {}  # each shard's latest `Durable`
        self._processes = {}  # and its process
        self.serials = {}  # by every id that was ever given, even by an undone change
        self.doubts = defaultdict(list)  # by shard: the times when readers could see undone changes
        self._start_over()
        self._down_at = {}  # when each client last found a shard down
        apply, recover, look_after = Changes.apply, Durable._recover, Connection.look_after

        def applying(changes, change, client):
            result = apply(changes, change, client)
            self._record(changes._durable, change, client, result)
            return result

        def recovering(durable, entries):
            recover(durable, entries)
            self._hear_of_recovery(durable)

        def looking_after(connection):
            look_after(connection)
            if connection.is_down:
                self._down_at[connection._client] = world.now

        world.enter_context(mock.patch.object(Connection, "look_after", looking_after))
        world.enter_context(mock.patch.object(Changes, "apply", applying))
        world.enter_context(mock.patch.object(Durable, "_recover", recovering))

    def went_on_without_a_shard(self, client, since):
        return self._down_at.get(client.id, -math.inf) + _CHORES_SECONDS >= since

    def _start_over(self):
        self.landings, self.revisions = [], []
        self.unfilled = {}  # the id of each row that no update has come for, by its serial
        self.clears = Counter()  # by shard
        self.lapses = {}  # when a shard gave up on a stream, by the stream's last row
        self.takers = {}  # the client that took each of a queue's samples, by its id
        self.taken_at = {}
        self.leases = Counter()  # by consumer and id, even those that no caller saw
        self.counts = [Counts(0, 0, False)]
        self._newest, self._censuses, self._ids = {}, {}, set()

    def _record(self, durable, change, client, result):
        ring, now, number = durable.ring, self._world.now, len(self._events)
        living = [each.client for each in self._programs if each.process.is_alive]
        if any(connection.is_down for each in living for connection in each.connections):
            self._outage_at = max(self._outage_at, now)
        counts = Counts(ring.state.made, ring.state.drawn, now < self._outage_at + 2)
        has_marks = ring.layout is not None and ("mark",) in ring.layout.by_key
        facts = change, client, result, has_marks, counts, now
        self._events.append(event := Event(_last_event(ring), ring.shard, *facts))
        ring.state.consumed[_MARK] = {"event": number}
        if isinstance(change, p.Append) and len(change.flags):
            for id_, serial in enumerate(_column(change.chunk(), "serial"), result.first_id):
                assert self.serials.setdefault(id_, serial) == serial, f"Id {id_} names two rows."
        if self._rightful.get(ring.shard, durable) is durable:
            self._processes[ring.shard] = self._world.running
            self._note(event)
        else:
            self._undone.add(number)
            self._doubt(ring.shard, since=now)

    def _doubt(self, shard, since):
        self._outage_at = self._world.now + _STALE_SECONDS
        self.doubts[shard].append((since, self._outage_at))

    def _hear_of_recovery(self, durable):
        """A process that was frozen as it started may recover after its own successor."""
        shard, process = durable.ring.shard, self._world.running
        earlier = self._processes.get(shard, process)
        if process.born >= earlier.born:
            if (
                earlier is not process and earlier.is_alive
            ):  # and lacks what is not yet acknowledged
                self._doubt(shard, since=self._world.now)
            self._processes[shard] = process
            self._go_on_from(durable)

    def _go_on_from(self, durable):
        shard, kept, number = durable.ring.shard, set(), _last_event(durable.ring)
        self._rightful[shard] = durable
        while number >= 0:
            kept.add(number)
            number = self._events[number].parent
        own = {number for number, event in enumerate(self._events) if event.shard == shard}
        if changed := (own - kept) ^ (own & self._undone):
            self._undone ^= changed
            self._doubt(shard, since=self._events[min(changed)].when)
            self._start_over()
            for number, event in enumerate(self._events):
                if number > min(changed):
                    doubtful = event.counts._replace(is_outage=True)
                    self._events[number] = event._replace(counts=doubtful)
                if number not in self._undone:
                    self._note(self._events[number])

    def _note(self, event):
        _, shard, change, client, result, has_marks, counts, now = event
        match change:
            case p.Append() if len(chunk := change.chunk()):
                serials, clears = _column(chunk, "serial"), self.clears[shard]
                firsts = (chunk.flags & FIRST > 0).tolist()
                lacks = _source(chunk).unfilled(np.arange(len(chunk))).any(axis=1)
                for row, serial in enumerate(serials):
                    id_ = result.first_id + row
                    self._ids.add(id_)
                    self.landings.append(Landing(serial, id_, shard, clears, firsts[row], now))
                    self.unfilled |= {serial: id_} if lacks[row] else {}
                for key, serial in zip(chunk.keys[chunk.lanes].tolist(), serials, strict=True):
                    self._newest[shard, key] = serial
            case p.Revise() if has_marks:
                marks = [*zip(change.ids.tolist(), _column(change.chunk(), "mark"), strict=True)]
                stamps = dict(mark for _, mark in marks if mark[0] >= 0)
                written = dict(mark for id_, mark in marks if id_ in self._ids)
                self.revisions.append(Revision(stamps, written, shard, result, now))
                for serial in written:
                    self.unfilled.pop(serial, None)
            case p.Take() if result is not None:
                ids = result.selection().ids.tolist()
                self.takers |= dict.fromkeys(ids, client)
                self.taken_at |= dict.fromkeys(ids, now)
            case p.Lease() if result is not None:
                self.leases.update((change.consumer, id_) for id_ in result.ids.tolist())
            case p.Lapse():
                self.lapses |= {self._newest[shard, key]: now for key in change.streams}
            case p.Clear():
                self.clears[shard] += 1
        self._censuses[shard] = counts[:2]
        made, drawn = map(sum, zip(*self._censuses.values(), strict=True))
        self.counts.append(Counts(made, drawn, counts.is_outage))


def _last_event(ring):
    return ring.state.consumed.get(_MARK, {"event": -1})["event"]


def _source(chunk):
    return Source(chunk.layout, chunk.records(), *chunk.rows[1:])


def _column(chunk, name):
    return _source(chunk).column(chunk.layout.by_key[(name,)], np.arange(len(chunk))).tolist()
