"""A queue with consumers: a sample is lent to each, and leaves when all have acknowledged it."""

import logging
import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from raybuffer.core.field import label
from raybuffer.core.ring.census import Backlog, Census
from raybuffer.core.ring.eligibility import ELIGIBLE, HELD
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.samplers.ledger import DONE, LENT, OWED, RETURNED, Holder, Ledger
from raybuffer.core.samplers.queue import QueueRing
from raybuffer.core.samplers.stages import LEASED, READY, SETTLED, Stages
from raybuffer.core.stats import ConsumerStats
from raybuffer.core.views.selection import Selection

logger = logging.getLogger("raybuffer")

Array = np.ndarray


class ConsumedRing(QueueRing):
    """Each public method changes an entry of the ledger at most once, as its undoing needs."""

    _leases_due = math.inf  # no lease ends sooner

    # Counts

    @property
    def due(self) -> float:
        return min(super().due, self._leases_due)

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
        return self._stages.counts.item(self._names.index(consumer), READY)

    def arrivals(self, consumer: str, n: int) -> Array:
        """When the consumer's oldest ready samples began to arrive, at most n of them."""
        if not (n := min(n, self.ready(consumer))):
            return np.empty(0)
        return self.table.born[self._stages.oldest_ready(self._names.index(consumer), n)]

    def borrowers(self) -> list[int]:
        if self.layout is None:
            return []
        return np.unique(self._ledger.clients(self._stages.leased())).tolist()

    def _backlog(self, name: str) -> Backlog:
        if self.layout is None:
            return Backlog(wanted=self.wants.get(name, 0))
        index = self._names.index(name)
        _, ready, leased, unfilled = self._stages.counts[index].tolist()
        lacking = self._stages.lacking.tolist()
        fields = tuple(name for at, name in self._needs[index].items() if unfilled and lacking[at])
        return Backlog(ready, leased, unfilled, self.wants.get(name, 0), fields)

    # Leases

    def lease(self, consumer: str, n: int, holder: Holder) -> Selection:
        """Lends the n oldest ready samples. The caller has seen that there are enough."""
        index, deadline = self._names.index(consumer), self.state.now() + self._queue.lease
        starts = self._stages.oldest_ready(index, n)
        entries = self._ledger.entries(starts, index)
        earlier = self._ledger.deliveries(entries)
        self._tally(consumer, redelivered=np.count_nonzero(earlier))
        self._ledger.set_terms(entries, holder, deadline)
        self._move(entries, LENT, earlier + 1)
        self._leases_due = min(self._leases_due, deadline)
        self.state.sampled += n
        return self.select(starts, 1.0, self.spec.view, self.rng)

    def still_lent(self, consumer: str, holder: Holder, ids: Array) -> Selection:
        """Those of these samples that the holder still has on lease."""
        starts = (self._lent(consumer, holder, ids) // self._ledger.width).astype(np.int32)
        return self.select(starts, 1.0, self.spec.view, self.rng)

    def acknowledge(self, consumer: str, ids: Array, keep: Array) -> int:
        """Gives how many of the samples were waiting for this."""
        if self.layout is None:
            return 0
        starts, chosen = np.unique(self.locate(ids), return_index=True)
        entries = self._ledger.entries(starts, self._names.index(consumer))
        was_given = self._ledger.states(entries) != OWED
        counts = (starts >= 0) & was_given & (self._stages.of_entries[entries] != SETTLED)
        starts, entries, keep = starts[counts], entries[counts], keep[chosen][counts]
        self._move(entries, DONE, self._ledger.deliveries(entries))
        self._tally(consumer, acknowledged=len(starts), filtered=np.count_nonzero(~keep))
        self._drop(starts[~keep | self._stages.are_settled(starts)])
        return len(starts)

    def give_back(self, consumer: str, holder: Holder, ids: Array) -> None:
        """Undoes the lease of samples that no caller has seen."""
        if self.layout is not None:
            entries = self._lent(consumer, holder, ids)
            earlier = self._ledger.deliveries(entries) - 1
            self._move(entries, np.where(earlier, RETURNED, OWED), earlier)
            self._tally(consumer, redelivered=-np.count_nonzero(earlier))
            self.state.sampled -= len(entries)

    def recall(self, holder: Holder) -> None:
        if self.layout is not None:
            self._end_leases(self._ledger.held_by(holder, self._stages.leased()))

    def keep_time(self, now: float, dead: Collection[int] = ()) -> None:
        super().keep_time(now)
        if self.layout is not None:
            entries = self._stages.leased()
            is_dead = np.isin(self._ledger.clients(entries), list(dead))
            self._end_leases(entries[is_dead | (self._ledger.deadlines[entries] <= now)])
            self._find_leases_due()

    def _find_leases_due(self) -> None:
        self._leases_due = (
            self._ledger.deadlines[self._stages.leased()].min(initial=math.inf).item()
        )

    def _move(self, entries: Array, state: Array | int, deliveries: Array) -> None:
        self._ledger.move(entries, state, deliveries)
        self._stages.follow(entries)

    def _lent(self, consumer: str, holder: Holder, ids: Array) -> Array:
        starts = self.locate(ids)
        entries = self._ledger.entries(starts[starts >= 0], self._names.index(consumer))
        return self._ledger.held_by(holder, entries[self._stages.of_entries[entries] == LEASED])

    def _end_leases(self, entries: Array) -> None:
        if not len(entries):
            return
        deliveries, attempts = self._ledger.deliveries(entries), self._queue.attempts
        self._move(entries, RETURNED, deliveries)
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
        self._enter(self._stages.samples_with(slots[slots >= 0]))
        return changed

    def places_of(self, slots: Array) -> Array:
        return self._ledger.saved(slots)

    def _clear_slots(self, slots: Array, chunk: Chunk) -> None:
        super()._clear_slots(slots, chunk)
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
            settled = self._stages.note(self._rows_of(starts))
            self._drop(settled)  # as after a restore with fewer consumers

    def _remove(self, rows: Array, eligible: int) -> None:
        super()._remove(rows, eligible)
        self._stages.forget(rows[rows >= 0])

    def clear(self) -> None:
        super().clear()
        if self.layout is not None:
            self._start_empty()

    def _start_empty(self) -> None:
        super()._start_empty()
        fields = range(len(self.table.storage.layout.mutable))
        needs = np.array([[at in own for at in fields] for own in self._needs], bool)
        self._ledger, self._stages = Ledger(self.table, len(needs)), Stages(self.table, needs)

    def _undo(self) -> None:
        super()._undo()
        self._ledger.undo()

    def _rebuild(self) -> None:
        super()._rebuild()
        self._enter(self.table.live_slots())
        self._find_leases_due()

    @property
    def _queue(self) -> Any:
        return self.spec.sampler

    @cached_property
    def _names(self) -> list[str]:
        return list(self._queue.consumers)

    @cached_property
    def _needs(self) -> list[dict[int, str]]:
        """The mutable fields that each consumer waits for: their numbers and their names."""
        assert self.layout is not None
        named = [self.layout.select(fields) for fields in self._queue.consumers.values()]
        mutable = list(enumerate(self.layout.mutable))
        return [{at: label(each.key) for at, each in mutable if each in own} for own in named]
