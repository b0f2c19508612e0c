"""The only code that changes a shard. Each change is applied whole, and waits for nothing."""

import os
import time

import numpy as np

from raybuffer.core.errors import ConfigError, Error, NotReady, SchemaError
from raybuffer.core.field import nest
from raybuffer.core.memory.table import State
from raybuffer.core.ring.census import Census, total
from raybuffer.core.ring.ids import shards_of
from raybuffer.core.ring.opening import consumed
from raybuffer.core.ring.reasons import why_write_waits
from raybuffer.core.rows.checking import many_values
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.rows.converting import to_ids, to_mask, to_priorities
from raybuffer.core.rows.encoding import encode
from raybuffer.core.rows.layout import Layout, layout_from
from raybuffer.core.rows.soundness import is_sound
from raybuffer.core.spec import with_layout
from raybuffer.service import protocol as p
from raybuffer.service.shard import reading
from raybuffer.service.shard.durable import Durable
from raybuffer.service.shard.leases import Leases
from raybuffer.service.shard.metrics import Meter

_MOST_LAPSED = 1 << 16  # streams whose writers may yet come back, and must then be told


class Changes:
    def __init__(self, durable: Durable) -> None:
        self._durable = durable
        self._start_over()

    def apply(self, change: p.Change, client: int) -> p.Result:
        durable, ring = self._durable, self._durable.ring
        match change:
            case p.Append():
                return self._append(change, client)
            case p.Revise():
                return self._revise(change)
            case p.SetVersion():
                ring.set_version(change.version)
            case p.Prioritize():
                ids = to_ids(change.ids)
                priorities = to_priorities(change.priorities, ids.shape)
                starts = np.minimum(np.maximum(to_ids(change.starts, True), 0), len(ids))
                ring.update_priorities(ids, priorities, starts)
            case p.Tally():
                self._tally(change, client)
            case p.Take():
                return self._take(change)
            case p.Lease():
                return self._lease(change, client)
            case p.Acknowledge():
                ids = to_ids(change.ids)
                keep = to_mask(change.keep, len(ids), "keep", "sample")
                return consumed(ring, change.consumer).acknowledge(change.consumer, ids, keep)
            case p.GiveBack():
                holder, ids = (client, change.holder), to_ids(change.ids)
                consumed(ring, change.consumer).give_back(change.consumer, holder, ids)
            case p.Recall():
                ring.recall((client, change.holder))
            case p.KeepTime():
                ring.keep_time(ring.state.now(), change.dead)
            case p.Declare():
                self._declare(layout_from(change.layout))
                return p.spec_text(durable.ring.spec)
            case p.Lapse():
                ring.cut(change.streams)
                ring.refund(change.samples)
                lapsed = [*durable.lapsed, *change.streams][-_MOST_LAPSED:]
                durable.lapsed, durable.needs_summary = dict.fromkeys(lapsed), True
            case p.Rebalance():
                ring.state.drawn += change.drawn
            case p.Claim() if durable.loss and change.handle not in durable.told:
                durable.told.add(change.handle)
                durable.needs_summary = True
                return durable.loss[1]
            case p.Clear():
                ring.clear()
            case p.Reset():
                spec = p.spec_from(change.spec, ring.spec.storage)
                durable.start(spec, State(next_id=ring.state.next_id))
                self._start_over()
            case p.Restore():
                given = None if change.spec is None else p.spec_from(change.spec, ring.spec.storage)
                durable.restore(os.fsdecode(change.path), given, new_era=True)
                self._start_over()
        return None

    def _start_over(self) -> None:
        self.leases, self.meter = Leases(time.monotonic()), Meter()
        self.enlisted = 0  # the streams of the writers so far

    def _declare(self, layout: Layout) -> None:
        if (ring := self._durable.ring).layout is None:
            self._durable.start(with_layout(ring.spec, layout), ring.state)
            self._durable.ring.wanted, self._durable.ring.wants = ring.wanted, ring.wants

    def _append(self, append: p.Append, client: int) -> p.Stored:
        durable, chunk = self._durable, append.chunk()
        if not is_sound(chunk):
            raise SchemaError("A write's arrays do not fit each other. Nothing was stored.")
        self._admit(chunk, append.elsewhere)
        try:
            self._declare(chunk.layout)
            if chunk.layout is not durable.ring.layout:
                chunk = _converted(chunk, durable.ring.layout)
            first = durable.ring.append(chunk)
        except Error:
            durable.ring.state.rejected_writes += 1
            durable.ring.leave_gap(chunk)  # the client may already have sent the rows after these
            raise
        self.meter.wrote(durable.ring.state.next_id)
        if not len(chunk) or not p.needs_cuts(durable.ring.spec):
            return p.Stored(first)
        self.leases.hold(client, chunk.keys.tolist())
        for key in (lapsed := durable.lapsed.keys() & chunk.keys.tolist()):
            del durable.lapsed[key]
            durable.needs_summary = True
        return p.Stored(first, was_cut=bool(lapsed))

    def _revise(self, revise: p.Revise) -> int:
        chunk = revise.chunk()
        chunk.ids, layout = to_ids(revise.ids), chunk.layout
        if layout.mutable != layout.columns or not is_sound(chunk) or (chunk.rows.refs < 0).any():
            raise SchemaError("An update's arrays do not fit each other. Nothing was stored.")
        return self._durable.ring.update(chunk, is_shared=True)

    def _admit(self, chunk: Chunk, elsewhere: Census | None) -> None:
        ring = self._durable.ring
        if not ring.takes(chunk, elsewhere):
            raise NotReady(
                why_write_waits(ring.spec, total([ring.census(), elsewhere or Census()]))
            )

    def _take(self, take: p.Take) -> p.Samples | None:
        """The rows are in the receipt, so that a repeat gets the same ones."""
        ring = self._durable.ring
        if not ring.spec.sampler.takes_rows or ring.spec.sampler.consumers:
            raise ConfigError(
                "The buffer was reset under this read, and is no longer such a queue."
            )
        if not (samples := min(take.samples, ring.drawable())):
            return None
        reading.check_size(ring, ring.spec.view, samples)
        selection = ring.draw(samples, ring.spec.view, ring.rng)
        ring.state.sampled += samples
        self.meter.drew(selection.ids)
        return reading.copied(ring, ring.spec.view, selection)

    def _lease(self, lease: p.Lease, client: int) -> p.Ids | None:
        ring = consumed(self._durable.ring, lease.consumer)
        if lease.version is not None:
            ring.set_version(lease.version)
        if ring.layout is None or not 0 < lease.samples <= lease.least <= ring.ready(
            lease.consumer
        ):
            return None
        ring.layout.select(lease.fields)  # so that a wrong name takes nothing
        reading.check_size(ring, ring.spec.view, lease.samples)
        ids = ring.lease(lease.consumer, lease.samples, (client, lease.holder)).ids
        self.meter.drew(ids)
        return p.Ids(ids.copy())

    def _tally(self, tally: p.Tally, client: int) -> None:
        ring = self._durable.ring
        if tally.sampled < 0:
            ring.refund(-tally.sampled)
        else:
            ring.state.sampled += tally.sampled
            ring.state.drawn += tally.sampled
        ring.state.rejected_writes += tally.rejected_writes
        ring.state.expired += tally.expired
        self.meter.read_wait_seconds += tally.read_wait_seconds
        self.meter.write_wait_seconds += tally.write_wait_seconds
        if tally.loan is not None:
            self.leases.lend(client, *tally.loan)
        if tally.ids is not None:
            ids = to_ids(tally.ids)
            if len(own := ids[shards_of(ids, ring.shards) == ring.shard]):
                self.meter.drew(own)


def _converted(chunk: Chunk, layout: Layout | None) -> Chunk:
    """Rows from a client that has not yet heard that the buffer was reset to other fields."""
    if layout is None or chunk.layout.outside:
        raise SchemaError("The buffer's fields were reset under this write. Nothing was stored.")
    views = zip(chunk.layout.inline, chunk.layout.views(chunk.records()), strict=True)
    _, values = many_values(layout, nest({column.key: view for column, view in views}), 1)
    converted = encode(layout, values, chunk.keys, chunk.lanes, chunk.priorities)
    converted.flags, converted.cuts = chunk.flags, chunk.cuts
    return converted
