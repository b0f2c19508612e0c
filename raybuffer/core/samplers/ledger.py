"""Where each whole sample of a queue stands with each consumer.

An *entry* is one sample and one consumer, numbered `slot * consumers + consumer`. Its *place* is
kept with the rows: its state, and how often it has been delivered. A change stamps the entry and
keeps its former place, so that a recovery can undo what was never committed. Its *stage* follows
from its place and the sample's unfilled fields, and is worked out again after a recovery.
"""

import math

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.memory.table import Table
from raybuffer.core.ring.eligibility import ELIGIBLE
from raybuffer.core.samplers.queue import oldest_eligible

Array = np.ndarray
Holder = tuple[int, int]  # a client, and one of its iterators or calls

# A place is `deliveries * _STATES + state`. OWED has not been given since it came to this ring.
OWED, LENT, RETURNED, DONE = range(_STATES := 4)
SETTLED, READY, LEASED, UNFILLED = range(_STAGES := 4)  # SETTLED is done, or no whole sample
assert READY == ELIGIBLE

_STAGE_OF_STATE = np.array([READY, LEASED, READY, SETTLED], np.uint8)


class Ledger:
    def __init__(self, table: Table, needs: Array) -> None:
        """`needs` is bool[consumers, mutable fields]: those that each consumer waits for."""
        self._table, self._state, self._needs = table, table.state, needs
        self.width, arrays = len(needs), table.storage.arrays
        self._places, self._former = arrays["places"], arrays["former places"]
        self._stamps, self._holders = arrays["placed"], arrays["holders"]
        self._deadlines = arrays["deadlines"]
        self._by_slot = self._places.reshape(-1, self.width)
        self._stages = untouched_zeros((table.slots, self.width), np.uint8)
        self._lacks = untouched_zeros((table.slots, needs.shape[1] + 1), np.bool_)[:, 1:]
        self._first = np.full(self.width, self._state.head)  # no ready sample is before it
        self._leased: set[int] = set()
        self.counts = np.zeros((self.width, _STAGES), np.int64)
        self.lacking = np.zeros(needs.shape[1], np.int64)  # the samples in which each is unfilled
        self.due = math.inf  # no lease ends sooner

    # Samples

    def note(self, starts: Array, lacks: Array) -> None:
        """Hears of samples that are whole, or that were updated, each once."""
        self._note_lacks(starts, lacks)
        self._restage(starts)

    def forget(self, slots: Array) -> None:
        self._note_lacks(slots, np.zeros((len(slots), len(self.lacking)), bool))
        self._set_stages(slots, np.zeros((len(slots), self.width), np.uint8))

    def is_done(self, starts: Array) -> Array:
        return (self._by_slot[starts] % _STATES == DONE).all(axis=1)

    def oldest(self, consumer: int, n: int) -> Array:
        """The slots of that many ready samples. There must be enough, and n is not 0."""
        first = max(self._first.item(consumer), self._state.tail)
        starts = oldest_eligible(self._stages[:, consumer], first, n)
        self._first[consumer] = self._table.positions_of(starts[:1]).item()
        return starts

    # Entries

    def entries(self, starts: Array, consumer: int) -> Array:
        return starts.astype(np.int64) * self.width + consumer

    def deliveries(self, entries: Array) -> Array:
        return self._places[entries] // _STATES

    def was_given(self, entries: Array) -> Array:
        """Whether each is waiting for an acknowledgement."""
        state = self._places[entries] % _STATES
        return (self._stages.reshape(-1)[entries] != SETTLED) & (state != OWED)

    def leases(self) -> tuple[Array, Array, Array]:
        """The entries on lease, their holders and their deadlines."""
        entries = np.sort(np.fromiter(self._leased, np.int64, len(self._leased)))
        return entries, self._holders[entries], self._deadlines[entries]

    def lend(self, entries: Array, holder: Holder, deadline: float) -> None:
        self._holders[entries], self._deadlines[entries] = holder, deadline
        self.move(entries, LENT, self.deliveries(entries) + 1)
        self.due = min(self.due, deadline)

    def move(self, entries: Array, state: Array | int, deliveries: Array) -> None:
        """An entry may move only once between two commits."""
        self._former[entries] = self._places[entries]
        self._stamps[entries] = self._state.takes + 1
        self._places[entries] = deliveries * _STATES + state
        self._state.takes += 1
        self._restage(np.unique(entries // self.width))

    def find_due(self) -> None:
        self.due = self.leases()[2].min(initial=math.inf).item()

    # Copies

    def saved(self, slots: Array) -> Array:
        """int32[rows, consumers]: the deliveries so far, or -1 once it is acknowledged."""
        places = self._by_slot[slots]
        return np.where(places % _STATES == DONE, np.int32(-1), places // _STATES)

    def begin(self, slots: Array, saved: Array | None, attempts: int) -> None:
        """For new rows. A saved sample that was on its last lease is given once more."""
        if saved is None:
            self._by_slot[slots] = OWED
        else:
            self._by_slot[slots] = np.where(saved < 0, DONE, saved.clip(0, attempts - 1) * _STATES)

    def copy(self, slots: Array, to: Array) -> None:
        for array in (self._places, self._holders, self._deadlines):
            by_slot = array.reshape(self._table.slots, -1)
            by_slot[to] = by_slot[slots]

    def undo(self) -> None:
        """Takes back the moves that were never committed."""
        entries = np.flatnonzero(self._stamps > self._state.takes)
        self._places[entries] = self._former[entries]
        self._stamps[entries] = 0

    def _note_lacks(self, slots: Array, lacks: Array) -> None:
        self.lacking += lacks.sum(axis=0) - self._lacks[slots].sum(axis=0)
        self._lacks[slots] = lacks

    def _restage(self, starts: Array) -> None:
        stages = _STAGE_OF_STATE[self._by_slot[starts] % _STATES]
        stages[(stages == READY) & (self._lacks[starts] @ self._needs.T)] = UNFILLED
        self._set_stages(starts, stages)
        if (is_ready := (stages == READY).any(axis=0)).any():
            oldest = self._table.positions_of(starts).min()
            np.minimum(self._first, oldest, out=self._first, where=is_ready)

    def _set_stages(self, slots: Array, stages: Array) -> None:
        old, self._stages[slots] = self._stages[slots], stages
        consumers = np.arange(self.width)
        np.add.at(self.counts, (consumers, stages), 1)
        np.add.at(self.counts, (consumers, old), -1)
        rows, columns = np.nonzero((old == LEASED) != (stages == LEASED))
        self._leased.symmetric_difference_update((self.entries(slots[rows], 0) + columns).tolist())
