"""The changes that the shards really applied, in order.

Rows are evicted, taken and cleared, so what is held at the end cannot tell which of the writes
in doubt landed, or whether one landed twice.
"""

import math
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np

from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.chunk import FIRST
from raybuffer.service import protocol as p
from raybuffer.service.shard.changes import Changes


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
    shard: int
    changed: int
    when: float


class Counts(NamedTuple):
    """Over all shards, after a change."""

    made: int
    drawn: int
    is_outage: bool  # whether a client has lately gone on without a shard, and so by its old counts


class Ledger:
    def __init__(self, world, programs):
        self._world, self._programs, self._outage_at = world, programs, -math.inf
        self.landings, self.revisions = [], []
        self.unfilled = {}  # the id of each row that no update has come for, by its serial
        self.clears = Counter()  # by shard
        self.lapses = {}  # when a shard gave up on a stream, by the stream's last row
        self.takers = {}  # the client that took each of a queue's samples, by its id
        self.taken_at = {}
        self.leases = Counter()  # by consumer and id, even those that no caller saw
        self.counts = [Counts(0, 0, False)]
        self._newest, self._censuses = {}, {}
        apply = Changes.apply

        def noting(changes, change, client):
            result = apply(changes, change, client)
            self._note(changes._durable.ring, change, client, result)
            return result

        world.enter_context(mock.patch.object(Changes, "apply", noting))

    def _note(self, ring, change, client, result):
        shard, now = ring.shard, self._world.now
        match change:
            case p.Append() if len(chunk := change.chunk()):
                serials, clears = _column(chunk, "serial"), self.clears[shard]
                firsts = (chunk.flags & FIRST > 0).tolist()
                lacks = _source(chunk).unfilled(np.arange(len(chunk))).any(axis=1)
                for row, serial in enumerate(serials):
                    id_ = result.first_id + row
                    self.landings.append(Landing(serial, id_, shard, clears, firsts[row], now))
                    self.unfilled |= {serial: id_} if lacks[row] else {}
                for key, serial in zip(chunk.keys[chunk.lanes].tolist(), serials, strict=True):
                    self._newest[shard, key] = serial
            case p.Revise() if ("mark",) in ring.layout.by_key:
                stamps = dict(each for each in _column(change.chunk(), "mark") if each[0] >= 0)
                self.revisions.append(Revision(stamps, shard, result, now))
                for serial in stamps:
                    self.unfilled.pop(serial, None)
            case p.Take() if result is not None:
                ids = result.selection().ids.tolist()
                self.takers |= dict.fromkeys(ids, client)
                self.taken_at |= dict.fromkeys(ids, now)
            case p.Lease() if result is not None:
                self.leases.update((change.consumer, id_) for id_ in result.ids.tolist())
            case p.Lapse():
                self.lapses |= {self._newest[shard, key]: self._world.now for key in change.streams}
            case p.Clear():
                self.clears[shard] += 1
        self._censuses[shard] = ring.state.made, ring.state.drawn
        living = [each.client for each in self._programs if each.process.is_alive]
        if any(connection.is_down for each in living for connection in each.connections):
            self._outage_at = self._world.now
        made, drawn = map(sum, zip(*self._censuses.values(), strict=True))
        self.counts.append(Counts(made, drawn, self._world.now < self._outage_at + 2))


def _source(chunk):
    return Source(chunk.layout, chunk.records(), *chunk.rows[1:])


def _column(chunk, name):
    return _source(chunk).column(chunk.layout.by_key[(name,)], np.arange(len(chunk))).tolist()
