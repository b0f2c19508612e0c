"""The changes that the shards really applied, in order.

Rows are evicted, taken and cleared, so what is held at the end cannot tell which of the writes
in doubt landed, or whether one landed twice.
"""

from collections import Counter
from typing import NamedTuple
from unittest import mock

from raybuffer.service import protocol as p
from raybuffer.service.shard.changes import Changes


class Landing(NamedTuple):
    serial: int
    id: int
    shard: int
    clears: int  # of its shard, before it


class Ledger:
    def __init__(self, world):
        self._world = world
        self.landings = []
        self.clears = Counter()  # by shard
        self.lapses = {}  # when a shard gave up on a stream, by the stream's last row
        self.takers = {}  # the client that took each of a queue's samples, by its id
        self.counts = []  # the samples made and drawn, over all shards, after each change
        self._newest, self._censuses = {}, {}
        apply = Changes.apply

        def noting(changes, change, client):
            result = apply(changes, change, client)
            self._note(changes._durable.ring, change, client, result)
            return result

        world.enter_context(mock.patch.object(Changes, "apply", noting))

    def _note(self, ring, change, client, result):
        shard = ring.shard
        match change:
            case p.Append() if len(chunk := change.chunk()):
                names = [column.key for column in chunk.layout.inline]
                serials = chunk.layout.views(chunk.records())[names.index(("serial",))].tolist()
                for id_, serial in enumerate(serials, result.first_id):
                    self.landings.append(Landing(serial, id_, shard, self.clears[shard]))
                for key, serial in zip(chunk.keys[chunk.lanes].tolist(), serials, strict=True):
                    self._newest[shard, key] = serial
            case p.Take() if result is not None:
                self.takers |= dict.fromkeys(result.selection().ids.tolist(), client)
            case p.Lapse():
                self.lapses |= {self._newest[shard, key]: self._world.now for key in change.streams}
            case p.Clear():
                self.clears[shard] += 1
        self._censuses[shard] = ring.state.made, ring.state.drawn
        self.counts.append(tuple(map(sum, zip(*self._censuses.values(), strict=True))))
