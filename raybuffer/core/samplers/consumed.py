"""A queue with consumers: a sample is lent to each, and leaves when all have acknowledged it."""

import logging
import math
import time
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from raybuffer.core.field import label
from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.ring.census import Backlog, Census
from raybuffer.core.ring.eligibility import ELIGIBLE, HELD
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.samplers import ledger
from raybuffer.core.samplers.ledger import Holder, Ledger
from raybuffer.core.samplers.queue import QueueRing
from raybuffer.core.stats import ConsumerStats
from raybuffer.core.views.selection import Selection

logger = logging.getLogger("raybuffer")

Array = np.ndarray


class ConsumedRing(QueueRing):
    """Each public method changes an entry of the ledger at most once, as its undoing needs."""

    # Counts

    @property
    def due(self) -> float:
        return math.inf if self.layout is None else min(super().due, self._ledger.due)

    def census(self, view: Any = None, newest: int | None = None) -> Census:
        backlogs = {name: self._backlog(name) for name in self._names}
        nbytes, most = (self.nbytes, self.max_bytes) if self.max_bytes else (0, 0)
        return super().census()._replace(nbytes=nbytes, max_bytes=most, backlogs=backlogs)

    def consumer_stats(self) -> dict[str, ConsumerStats]:
        return {
            name: ConsumerStats(*self._backlog(name)[:3], **self.state.consumed.get(name, {}))
            for name in self._names
        }

    def ready(self, consumer: str) -> int:
        if self.layout is None:
            return 0
        return self._ledger.counts.item(self._names.index(consumer), ledger.READY)

    def arrivals(self, consumer: str, n: int) -> Array:
        """When the consumer's oldest ready samples began to arrive, at most n of them."""
        if not (n := min(n, self.ready(consumer))):
            return np.empty(0)
        return self.table.born[self._ledger.oldest(self._names.index(consumer), n)]

    def borrowers(self) -> list[int]:
        return [] if self.layout is None else np.unique(self._ledger.leases()[1][:, 0]).tolist()

    def _backlog(self, name: str) -> Backlog:
        if self.layout is None:
            return Backlog(wanted=self.wants.get(name, 0))
        index = self._names.index(name)
        _, ready, leased, unfilled = self._ledger.counts[index].tolist()
        lacks = np.flatnonzero(self._needs[index] & (self._ledger.lacking > 0)) if unfilled else ()
        fields = tuple(label(self.layout.mutable[each].key) for each in lacks)
        return Backlog(ready, leased, unfilled, self.wants.get(name, 0), fields)

    # Leases

    def lease(self, consumer: str, n: int, holder: Holder) -> Selection:
        """Lends the n oldest ready samples. The caller has seen that there are enough."""
        index, queue = self._names.index(consumer), self._queue
        starts = self._ledger.oldest(index, n)
        entries = self._ledger.entries(starts, index)
        self._tally(consumer, redelivered=np.count_nonzero(self._ledger.deliveries(entries)))
        self._ledger.lend(entries, holder, time.monotonic() + queue.lease)
        self.state.sampled += n
        return self.select(starts, 1.0, self.spec.view, self.rng)

    def leased(self, consumer: str, holder: Holder, ids: Array) -> Selection:
        """Those of these samples that the holder still has on lease."""
        starts = (self._lent(consumer, holder, ids) // self._ledger.width).astype(np.int32)
        return self.select(starts, 1.0, self.spec.view, self.rng)

    def acknowledge(self, consumer: str, ids: Array, keep: Array) -> int:
        """Gives how many of the samples were waiting for this."""
        if self.layout is None:
            return 0
        starts, chosen = np.unique(self.locate(ids), return_index=True)
        entries = self._ledger.entries(starts, self._names.index(consumer))
        counts = (starts >= 0) & self._ledger.was_given(entries)
        starts, entries, keep = starts[counts], entries[counts], keep[chosen][counts]
        self._ledger.move(entries, ledger.DONE, self._ledger.deliveries(entries))
        self._tally(consumer, acknowledged=len(starts), filtered=np.count_nonzero(~keep))
        self._drop(starts[~keep | self._ledger.is_done(starts)])
        return len(starts)

    def give_back(self, consumer: str, holder: Holder, ids: Array) -> None:
        """Undoes the lease of samples that no caller has seen."""
        if self.layout is not None:
            entries = self._lent(consumer, holder, ids)
            earlier = self._ledger.deliveries(entries) - 1
            self._ledger.move(entries, np.where(earlier, ledger.RETURNED, ledger.OWED), earlier)
            self._tally(consumer, redelivered=-np.count_nonzero(earlier))
            self.state.sampled -= len(entries)

    def recall(self, holder: Holder) -> None:
        if self.layout is not None:
            entries, holders, _ = self._ledger.leases()
            self._end_leases(entries[(holders == holder).all(axis=1)])

    def keep_time(self, now: float, dead: Collection[int] = ()) -> None:
        super().keep_time(now)
        if self.layout is not None:
            entries, holders, deadlines = self._ledger.leases()
            self._end_leases(entries[(deadlines <= now) | np.isin(holders[:, 0], list(dead))])
            self._ledger.find_due()

    def _lent(self, consumer: str, holder: Holder, ids: Array) -> Array:
        starts, (leased, holders, _) = self.locate(ids), self._ledger.leases()
        entries = self._ledger.entries(starts[starts >= 0], self._names.index(consumer))
        return entries[np.isin(entries, leased[(holders == holder).all(axis=1)])]

    def _end_leases(self, entries: Array) -> None:
        deliveries, attempts = self._ledger.deliveries(entries), self._queue.attempts
        self._ledger.move(entries, ledger.RETURNED, deliveries)
        starts, consumers = np.divmod(entries[deliveries >= attempts], self._ledger.width)
        starts, chosen = np.unique(starts.astype(np.int32), return_index=True)
        for index in np.unique(consumers[chosen]).tolist():
            ids = self.table.ids[starts[consumers[chosen] == index]]
            self._tally(self._names[index], dropped=len(ids))
            logger.warning(
                "%d samples, such as id %d, are dropped: consumer %r was given each %d times, "
                "and never called ack(). Does it fail on them, or need a longer lease?",
                *(len(ids), ids[0], self._names[index], attempts),
            )
        self._drop(starts)

    def _drop(self, starts: Array) -> None:
        assert self.gate is not None and self.eligibility is not None
        if len(starts):
            held = int(np.count_nonzero(self.eligibility.status[starts] == HELD))
            self.gate.held -= held
            self._remove(self._rows_of(starts), len(starts) - held)
            self._skip_gone()

    def _tally(self, consumer: str, **changes: Any) -> None:
        counts = self.state.consumed.setdefault(consumer, {})
        for name, change in changes.items():
            counts[name] = counts.get(name, 0) + int(change)

    # Keeping the ledger in step with the rows

    def update(self, chunk: Chunk, is_shared: bool = False) -> int:
        changed = super().update(chunk, is_shared)
        assert chunk.ids is not None
        slots = self.locate(chunk.ids)
        starts = np.unique(self._starts[slots[slots >= 0]]) - 1
        self._note(starts[starts >= 0])
        return changed

    def places_of(self, slots: Array) -> Array:
        return self._ledger.saved(slots)

    def _clear_slots(self, slots: Array, chunk: Chunk) -> None:
        super()._clear_slots(slots, chunk)
        self._starts[slots] = 0
        self._ledger.begin(slots, chunk.places, self._queue.attempts)

    def _move_slots(self, slots: Array, to: Array) -> None:
        super()._move_slots(slots, to)
        self._ledger.copy(slots, to)

    def _release(self, starts: Array) -> None:
        super()._release(starts)
        self._enter(starts)

    def _enter(self, starts: Array) -> None:
        """Takes note of samples that are whole, unless they have left already."""
        assert self.eligibility is not None
        status = self.eligibility.status[starts]
        if len(starts := starts[(status == ELIGIBLE) | (status == HELD)]):
            rows = self._rows_of(starts)
            self._starts[rows[rows >= 0]] = np.repeat(starts + 1, (rows >= 0).sum(axis=1))
            self._note(starts)
            self._drop(starts[self._ledger.is_done(starts)])  # restored with fewer consumers

    def _note(self, starts: Array) -> None:
        rows = self._rows_of(starts)
        lacks = self.table.storage.unfilled(rows.ravel()).reshape(*rows.shape, len(self._needs.T))
        self._ledger.note(starts, np.logical_or.reduce(lacks & (rows[..., None] >= 0), axis=1))

    def _remove(self, rows: Array, eligible: int) -> None:
        super()._remove(rows, eligible)
        self._ledger.forget(rows[rows >= 0])

    def clear(self) -> None:
        super().clear()
        if self.layout is not None:
            self._start_empty()

    def _start_empty(self) -> None:
        super()._start_empty()
        self._ledger = Ledger(self.table, self._needs)
        # One more than the first slot of each row's sample, or 0 while that is not whole.
        self._starts = untouched_zeros((self.table.slots,), np.int32)

    def _undo(self) -> None:
        super()._undo()
        self._ledger.undo()

    def _rebuild(self) -> None:
        super()._rebuild()
        self._enter(self.table.live_slots())
        self._ledger.find_due()

    @property
    def _queue(self) -> Any:
        return self.spec.sampler

    @cached_property
    def _names(self) -> list[str]:
        return list(self._queue.consumers)

    @cached_property
    def _needs(self) -> Array:
        assert self.layout is not None
        named = [self.layout.select(fields) for fields in self._queue.consumers.values()]
        return np.array([[each in own for each in self.layout.mutable] for own in named], bool)
