"""What each consumer can do with each whole sample of a queue, and how many are at each stage.

A *stage* follows from the sample's place in the ledger and from its unfilled fields. So none of
this is saved: it is worked out again after a recovery.
"""

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.memory.table import Table
from raybuffer.core.native import kernel
from raybuffer.core.ring.eligibility import ELIGIBLE
from raybuffer.core.rows.chunk import UNFILLED
from raybuffer.core.samplers.ledger import DONE, LENT, STATES
from raybuffer.core.samplers.queue import oldest_eligible

Array = np.ndarray
# Each entry's stage, their counts, the fields that each sample lacks, and their counts.
Tallies = tuple[Array, Array, Array, Array]
# The ledger's places, the fields that each consumer needs, and `Stages._first`.
Terms = tuple[Array, Array, Array]

_STAGES = 4
SETTLED, READY, LEASED, LACKING = range(_STAGES)  # SETTLED is done, or no whole sample
assert READY == ELIGIBLE  # so that `oldest_eligible` finds the ready


class Stages:
    def __init__(self, table: Table, needs: Array) -> None:
        """`needs` is bool[consumers, mutable fields]: those that each consumer waits for."""
        self._table, self._state, (consumers, fields) = table, table.state, needs.shape
        self._stages = untouched_zeros((table.slots, consumers), np.uint8)
        self.of_entries = self._stages.reshape(-1)
        self.counts = np.zeros((consumers, _STAGES), np.int64)
        self.lacking = np.zeros(fields, np.int64)  # the samples in which each field is unfilled
        self._first = np.full(consumers, self._state.head)  # no ready sample is before it
        # One more than the first slot of each row's sample, or 0 while that is not whole.
        self._samples = untouched_zeros((table.slots,), np.int32)
        lacks = untouched_zeros((table.slots, max(fields, 1)), np.bool_)
        self._tallies = self._stages, self.counts, lacks, self.lacking
        self._terms = table.storage.arrays["places"].reshape(-1, consumers), needs, self._first

    def note(self, rows: Array) -> Array:
        """Hears of whole samples, new or updated. Gives those that every consumer is done with."""
        storage = self._table.storage
        fields = storage.refs, storage.layout.mutable_parts
        return _note(self._tallies, self._terms, self._state.tail, rows, self._samples, *fields)

    def follow(self, entries: Array) -> None:
        """Hears that these have moved in the ledger."""
        _follow(self._tallies, self._terms, self._state.tail, entries)

    def forget(self, slots: Array) -> None:
        _forget(self._tallies, slots, self._samples)

    def samples_with(self, slots: Array) -> Array:
        """The first slots of the whole samples that have any of these rows."""
        starts = np.unique(self._samples[slots]) - 1
        return starts[starts >= 0]

    def are_settled(self, starts: Array) -> Array:
        return ~self._stages[starts].any(axis=1)

    def oldest_ready(self, consumer: int, n: int) -> Array:
        """The slots of that many samples. There must be enough, and n is not 0."""
        first = max(self._first.item(consumer), self._state.tail)
        starts = oldest_eligible(self._stages[:, consumer], first, n)
        self._first[consumer] = first + (starts.item(0) - first) % self._table.slots
        return starts

    def leased(self) -> Array:
        """The entries on lease, oldest first."""
        first, count = self._state.tail * len(self.counts), sum(self.counts[:, LEASED].tolist())
        return _leased(self.of_entries, first, count)


@kernel
def _note(
    tallies: Tallies,
    terms: Terms,
    tail: int,
    rows: Array,
    samples: Array,
    refs: Array,
    parts: Array,
) -> Array:
    _, needs, _ = terms
    settled = []
    for own in rows:
        start, is_owed = own[0], False
        for field, part in enumerate(parts):
            lacks = False
            for row in own:
                lacks |= row >= 0 and refs[row, part, 0] == UNFILLED
            _set_lack(tallies, start, field, lacks)
        for row in own:
            if row >= 0:
                samples[row] = start + 1
        for consumer in range(len(needs)):
            is_owed |= _restage(tallies, terms, tail, start, consumer) != SETTLED
        if not is_owed:
            settled.append(np.int32(start))
    return np.array(settled, np.int32)


@kernel
def _follow(tallies: Tallies, terms: Terms, tail: int, entries: Array) -> None:
    _, needs, _ = terms
    for entry in entries:
        _restage(tallies, terms, tail, entry // len(needs), entry % len(needs))


@kernel
def _forget(tallies: Tallies, slots: Array, samples: Array) -> None:
    _, counts, _, lacking = tallies
    for slot in slots:
        samples[slot] = 0
        for field in range(len(lacking)):
            _set_lack(tallies, slot, field, False)
        for consumer in range(len(counts)):
            _set_stage(tallies, slot, consumer, SETTLED)


@kernel
def _restage(tallies: Tallies, terms: Terms, tail: int, slot: int, consumer: int) -> int:
    places, needs, first = terms
    _, _, lacks, _ = tallies
    state = places[slot, consumer] % STATES
    stage = SETTLED if state == DONE else LEASED if state == LENT else READY
    for field, is_needed in enumerate(needs[consumer]):
        if stage == READY and is_needed and lacks[slot, field]:
            stage = LACKING
    if stage == READY:
        first[consumer] = min(first[consumer], tail + (slot - tail) % len(places))
    _set_stage(tallies, slot, consumer, stage)
    return stage


@kernel
def _set_stage(tallies: Tallies, slot: int, consumer: int, stage: int) -> None:
    stages, counts, _, _ = tallies
    counts[consumer, stages[slot, consumer]] -= 1
    counts[consumer, stage] += 1
    stages[slot, consumer] = stage


@kernel
def _set_lack(tallies: Tallies, slot: int, field: int, is_lacking: bool) -> None:
    _, _, lacks, lacking = tallies
    lacking[field] += np.int64(is_lacking) - np.int64(lacks[slot, field])
    lacks[slot, field] = is_lacking


@kernel
def _leased(stages: Array, entry: int, count: int) -> Array:
    entries, found = np.empty(count, np.int64), 0
    while found < count:
        entries[found] = entry % len(stages)
        found += stages[entries[found]] == LEASED
        entry += 1
    return entries
