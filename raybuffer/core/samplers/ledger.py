"""Where each whole sample of a queue stands with each consumer.

An *entry* is one sample and one consumer, numbered `slot * consumers + consumer`. Its *place* is
kept with the rows: its state, and how often it has been delivered. A change stamps the entry and
keeps its former place, so that a recovery can undo what was never committed.
"""

import numpy as np

from raybuffer.core.memory.storage import LEDGER
from raybuffer.core.memory.table import Table

Array = np.ndarray
Holder = tuple[int, int]  # a client, and one of its iterators or calls

# A place is `deliveries * STATES + state`. OWED has not been given since it came to this ring.
STATES = 4
OWED, LENT, RETURNED, DONE = range(STATES)


class Ledger:
    def __init__(self, table: Table, consumers: int) -> None:
        self._table, self._state, self.width = table, table.state, consumers
        arrays = table.storage.arrays
        self._places, self._former = arrays["places"], arrays["former places"]
        self._stamps, self._holders = arrays["placed"], arrays["holders"]
        self.deadlines = arrays["deadlines"]
        self._by_slot = self._places.reshape(-1, consumers)

    def entries(self, starts: Array, consumer: int) -> Array:
        return starts.astype(np.int64) * self.width + consumer

    def states(self, entries: Array) -> Array:
        return self._places[entries] % STATES

    def deliveries(self, entries: Array) -> Array:
        return self._places[entries] // STATES

    def clients(self, entries: Array) -> Array:
        """Who has each of these entries on lease."""
        return self._holders[entries, 0]

    def held_by(self, holder: Holder, entries: Array) -> Array:
        return entries[(self._holders[entries] == holder).all(axis=1)]

    def set_terms(self, entries: Array, holder: Holder, deadline: float) -> None:
        """They count only once the entries are LENT."""
        self._touch(entries)
        self._holders[entries], self.deadlines[entries] = holder, deadline

    def move(self, entries: Array, state: Array | int, deliveries: Array) -> None:
        """An entry may move only once between two commits."""
        self._touch(entries)
        self._former[entries] = self._places[entries]
        self._stamps[entries] = self._state.takes + 1
        self._places[entries] = deliveries * STATES + state
        self._state.takes += 1

    def undo(self) -> None:
        """Takes back the moves that were never committed."""
        entries = np.flatnonzero(self._stamps > self._state.takes)
        self._touch(entries)
        self._places[entries] = self._former[entries]
        self._stamps[entries] = 0

    def _touch(self, entries: Array) -> None:
        self._table.storage.touch(entries // self.width, *LEDGER)

    # Copies

    def saved(self, slots: Array) -> Array:
        """int32[rows, consumers]: the deliveries so far, or -1 once it is acknowledged."""
        places = self._by_slot[slots]
        return np.where(places % STATES == DONE, np.int32(-1), places // STATES)

    def begin(self, slots: Array, saved: Array | None, attempts: int) -> None:
        """For new rows. A saved sample that was on its last lease is given once more."""
        self._table.storage.touch(slots, "places")
        if saved is None:
            self._by_slot[slots] = OWED
        else:
            self._by_slot[slots] = np.where(saved < 0, DONE, saved.clip(0, attempts - 1) * STATES)

    def copy(self, slots: Array, to: Array) -> None:
        for array in (self._places, self._holders, self.deadlines):
            by_slot = array.reshape(self._table.slots, -1)
            by_slot[to] = by_slot[slots]
