"""A ring's rows as they lie in storage: writing them, finding them and copying them out."""

import bisect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.memory.arena import Arena
from raybuffer.core.memory.mutables import Mutables
from raybuffer.core.memory.storage import FLOOR_ID, FLOOR_POSITION, Storage
from raybuffer.core.native import kernel, publish
from raybuffer.core.rows.chunk import CUT, Blobs, Chunk, aligned, distinct_blobs
from raybuffer.core.rows.copying import same_bytes

Array = np.ndarray

NO_VERSION = -(2**62)
_NOWHERE = np.array([-1])


@dataclass(slots=True)
class State:
    """The counts that, with the storage, define a ring.

    Positions count up for ever. The row at a position lies in slot `position % slots`, is alive
    while `tail <= position < head`, and its record is never edited.
    """

    next_id: int
    head: int = 0
    tail: int = 0
    written: int = 0  # rows since the last clear
    stored: int = 0
    sampled: int = 0
    made: int = 0  # samples made drawable since the last clear
    drawn: int = 0  # and samples drawn since then
    stale_updates: int = 0
    rejected_writes: int = 0
    takes: int = 0  # changes of a queue, other than writes
    spent: int = 0  # bytes of immutable parts ever put in the arena
    revisions: int = 0  # updates of mutable fields
    version: int = NO_VERSION  # the policy's
    expired: int = 0
    consumed: dict[str, dict[str, int]] = field(default_factory=dict)  # each consumer's totals
    clock_shift: float = 0.0  # since a ring may have begun on a machine with another clock

    def now(self) -> float:
        """The time by which rows are born and leases end."""
        return time.monotonic() + self.clock_shift


class Arrivals(NamedTuple):
    """A chunk's immutable blobs, and each one's offset in the arena if it is there, or -1."""

    blobs: Blobs
    homes: Array
    costs: Array  # the new bytes that each row brings in those
    nbytes: int  # that the chunk brings, with its mutable values


class Table:
    def __init__(self, storage: Storage, state: State) -> None:
        self.storage, self.state = storage, state
        self.header, self.ids = storage.arrays["header"], storage.arrays["ids"]
        self.streams, self.flags = storage.arrays["streams"], storage.arrays["flags"]
        self.priorities, self.taken = storage.arrays["priorities"], storage.arrays["taken"]
        self.spent, self.born = storage.arrays["spent"], storage.born
        self.slots = len(self.ids)
        self.arena = Arena(storage.wall)
        self.mutables = Mutables(storage, self.arena, state) if storage.layout.mutable else None
        # Told the position below which rows are about to be overwritten.
        self.before_overwrite: Callable[[int], None] | None = None

    def slots_of(self, start: int, stop: int) -> Array:
        return _slots_between(start, stop, self.slots)

    def live_slots(self) -> Array:
        return self.slots_of(self.state.tail, self.state.head)

    def positions_of(self, slots: Array) -> Array:
        return (slots.astype(np.int64) - self.state.tail) % self.slots + self.state.tail

    def id_offset(self) -> int | None:
        """What a live row's id exceeds its position by, if that is the same for all of them."""
        state = self.state
        offset = state.next_id - state.head
        return offset if self.ids.item(state.tail % self.slots) == state.tail + offset else None

    def ids_of(self, slots: Array) -> Array:
        """Padding, a slot of -1, has the id -1."""
        offset = self.id_offset()
        if offset is None:
            return np.where(slots < 0, -1, self.ids[slots])
        ids = np.empty(slots.shape, np.int64)  # worked out, which spares a cache miss for each
        _count_ids(slots, self.state.tail, self.slots, offset, ids)
        return ids

    def locate(self, ids: Array) -> Array:
        """The slot of each id, or -1 where no live row has it."""
        slots = np.empty(len(ids), np.int32)
        _locate(self.ids, self.state.tail, self.state.head, ids, slots)
        return slots

    def arena_bytes(self, tail: int) -> int:
        """The arena bytes that the rows from `tail` on brought."""
        if not len(self.spent) or tail >= self.state.head:
            return 0
        parts = self.state.spent - self.spent.item(tail % self.slots)
        return parts + (self.mutables.nbytes(tail) if self.mutables else 0)

    def arena_cost(self, slots: Array) -> int:
        """The part of that which these rows brought."""
        mutable = _blank(self.storage.refs[slots], self.storage.layout.mutable_parts)
        return int(self._immutable_costs(slots).sum()) + mutable

    def _immutable_costs(self, slots: Array) -> Array:
        return _steps(self.spent, slots, self.state.head, self.state.spent)

    def tail_within(self, tail: int, row_bytes: int, budget: int) -> int:
        """The first position from `tail` on whose rows together take no more than the budget."""
        head = self.state.head

        def fits(position: int) -> bool:
            return (head - position) * row_bytes + self.arena_bytes(position) <= budget

        most = 1  # it is near, and counting mutable values takes time in proportion to how far
        while tail + most < head and not fits(tail + most):
            most *= 4
        return tail + bisect.bisect_left(range(tail, min(tail + most, head)), True, key=fits)

    def refs_at(self, positions: Array) -> Array:
        """The references of these rows, and zeros for a position of -1."""
        refs = self.storage.refs[positions % self.slots]
        refs[positions < 0] = 0
        return refs

    def arrivals(self, chunk: Chunk, last: Array) -> Arrivals | None:
        """Compares a chunk's parts with those of the rows that its streams wrote last."""
        if not chunk.layout.outside:
            return None
        immutable = chunk.rows.refs.copy()
        changing = _blank(immutable, chunk.layout.mutable_parts)
        blobs = distinct_blobs(immutable)
        homes = _NOWHERE.repeat(len(blobs.sizes))
        if chunk.layout.shares_parts and last.max(initial=-1) >= 0:
            held, refs, twins = self.refs_at(last), chunk.rows.refs, chunk.layout.twins
            if chunk.repeats is not None:  # a queue may have moved or dropped a row since
                repeats = chunk.repeats.parts & (chunk.repeats.positions == last)[:, None]
            else:
                theirs = self.storage.comparable_blobs(held)
                repeats = _find_repeats(refs, chunk.rows.blobs, chunk.lanes, *theirs, twins)
            _share_homes(refs, chunk.lanes, blobs.offsets, held, twins, repeats, homes)
        costs, nbytes = _costs(blobs.first, blobs.sizes, homes, *immutable.shape[:2])
        return Arrivals(blobs, homes, costs, nbytes + changing)

    def write(self, chunk: Chunk, last: Array, arrivals: Arrivals | None, tail: int) -> Array:
        """Writes rows at the head, over any before `tail`. Gives their predecessors' positions.

        `last` is the position of each stream's last row, and is brought up to date. The caller
        moves the head and the tail. Running out of room raises before anything is overwritten.
        """
        head, rows = self.state.head, len(chunk)
        ids = (
            np.arange(self.state.next_id, self.state.next_id + rows)
            if chunk.ids is None
            else chunk.ids
        )
        if self.storage.trail is not None:
            self.storage.touch(self.slots_of(head, head + rows))
        if arrivals is None:
            self.raise_floor(tail)
        else:
            with self._tidying_up():
                self._write_parts(chunk, arrivals, tail)
        first = self.write_records(chunk.rows.records, rows)
        _label(self.ids, self.streams, self.flags, first, ids, chunk.keys, chunk.lanes, chunk.flags)
        if len(self.born):
            self.born[self.slots_of(head, head + rows)] = self.state.now()
        return predecessors(chunk.lanes, chunk.flags, last, head, tail)

    def move_to_head(self, slots: Array, flags: Array) -> None:
        """Copies live rows to free slots, and leaves their parts where they are.

        The caller then drops the originals, and rebuilds the arena.
        """
        state, storage = self.state, self.storage
        self.raise_floor(state.tail)
        to = self.slots_of(state.head, state.head + len(slots))
        storage.touch(to)
        self.write_records(storage.host_records(slots), len(slots))
        self.flags[to] = flags
        for array in (self.ids, self.streams, storage.refs, self.born):
            if len(array):
                array[to] = array[slots]
        if len(self.spent):
            self._spend(to, self._immutable_costs(slots))

    def revise(self, slots: Array, chunk: Chunk, chosen: Array, is_shared: bool) -> None:
        """Gives rows the values of the chunk's `chosen` rows, or raises and changes none."""
        assert self.mutables is not None
        self.raise_floor(self.state.tail)
        with self._tidying_up():
            refs, blobs = chunk.rows.refs[chosen], chunk.rows.blobs
            self.mutables.revise(slots, chunk.layout, refs, blobs, is_shared)

    def rebuild_arena(self) -> None:
        if self.mutables and self.before_overwrite is not None:
            self.before_overwrite(self.state.head)  # the cells that it needs will be forgotten
        positions = np.arange(self.state.tail, self.state.head)
        self.arena.rebuild(self.storage.refs[self.live_slots()], positions)
        if self.mutables:
            self.mutables.rebuild()

    @contextmanager
    def _tidying_up(self) -> Iterator[None]:
        """A write that fails may have taken cells, and freed those of rows that now stay."""
        try:
            yield
        except BaseException:
            if self.mutables:
                self.rebuild_arena()
            raise

    def write_records(self, records: Any, rows: int) -> int:
        """Copies them to the head, around the end of the table if need be. Gives the first slot."""
        first = self.state.head % self.slots
        fitting = min(rows, self.slots - first)
        self.storage.write_records(first, records, 0, fitting)
        if fitting < rows:
            self.storage.write_records(0, records, fitting, rows)
        return first

    def _write_parts(self, chunk: Chunk, arrivals: Arrivals, tail: int) -> None:
        blobs, homes, costs, _ = arrivals
        state, new = self.state, homes < 0
        positions = np.arange(state.head, state.head + len(chunk))
        if mutables := self.mutables:
            mutables.release(tail)
            cells, write_cells = mutables.place(chunk.rows.refs, chunk.rows.blobs, chunk.layout)
        if chunk.layout.shares_parts and not new.all():  # this very write may evict their owners
            kept = np.stack([homes[~new], blobs.sizes[~new]], axis=1)
            self.arena.pin(kept[None], positions[:1])
        sizes = blobs.sizes[new]
        starts, end = self.arena.place(sizes, state.head, tail)
        self.storage.grow_arena(self.arena.size_for(end))
        source, offsets = self.storage.ready_blobs(chunk.rows.blobs, blobs.offsets[new], sizes)
        self.arena.claim(end)
        self.raise_floor(tail)
        homes[new] = starts
        self.storage.touch_blobs(starts, sizes)
        self.storage.write_blobs(source, offsets, sizes, starts)
        refs, slots = blobs.moved(chunk.rows.refs, homes), positions % self.slots
        if mutables:
            write_cells()
            refs[:, chunk.layout.mutable_parts] = cells
        self.arena.pin(refs, positions)
        self.storage.refs[slots] = refs
        self._spend(slots, costs)

    def _spend(self, slots: Array, costs: Array) -> None:
        self.spent[slots], self.state.spent = _running_totals(costs, self.state.spent)

    def raise_floor(self, tail: int) -> None:
        """Tells readers, and a later recovery, that the rows before `tail` are gone."""
        if tail <= self.header.item(FLOOR_POSITION):
            return
        if self.before_overwrite is not None:
            self.before_overwrite(tail)
        is_empty = tail >= self.state.head
        floor_id = self.state.next_id if is_empty else self.ids.item(tail % self.slots)
        publish(self.header, FLOOR_ID, floor_id)
        publish(self.header, FLOOR_POSITION, tail)  # second, or a repeat could skip the id

    def export(self, slots: Array, flags: Array, priorities: Array | None) -> Chunk:
        """A copy of these rows that another ring can take, ids and all."""
        keys, lanes = np.unique(self.streams[slots], return_inverse=True)
        packed, ids = self.storage.pack(slots), self.ids[slots]
        layout = self.storage.layout
        return Chunk(layout, packed, flags, keys, lanes.astype(np.int32), priorities, ids=ids)


def last_of_each(slots: Array) -> tuple[Array, Array]:
    """The distinct slots other than -1, and where each of them comes last."""
    distinct, from_end = np.unique(slots[::-1], return_index=True)
    is_found = distinct >= 0
    return distinct[is_found], len(slots) - 1 - from_end[is_found]


@kernel
def _slots_between(start: int, stop: int, size: int) -> Array:
    slots, first = np.empty(max(stop - start, 0), np.int32), start % size
    for row in range(len(slots)):
        slots[row] = first + row - (size if first + row >= size else 0)
    return slots


@kernel
def _label(
    ids: Array,
    streams: Array,
    flags: Array,
    first: int,
    new_ids: Array,
    keys: Array,
    lanes: Array,
    new_flags: Array,
) -> None:
    slot = first
    for row in range(len(lanes)):
        ids[slot], streams[slot], flags[slot] = new_ids[row], keys[lanes[row]], new_flags[row]
        slot = 0 if slot + 1 == len(ids) else slot + 1


@kernel
def _blank(refs: Array, parts: Array) -> int:
    """Makes these parts of each row empty. Gives the room that they took."""
    nbytes = 0
    for row in range(len(refs)):
        for part in parts:
            nbytes, refs[row, part, 1] = nbytes + aligned(refs[row, part, 1]), 0
    return nbytes


@kernel
def _costs(first: Array, sizes: Array, homes: Array, rows: int, width: int) -> tuple[Array, int]:
    costs, total = np.zeros(rows, np.int64), 0
    for blob in range(len(sizes)):
        if homes[blob] < 0:
            costs[first[blob] // width] += aligned(sizes[blob])
            total += aligned(sizes[blob])
    return costs, total


@kernel
def _running_totals(costs: Array, total: int) -> tuple[Array, int]:
    """Before each, and after them all."""
    before = np.empty(len(costs), np.int64)
    for row, cost in enumerate(costs):
        before[row], total = total, total + cost
    return before, total


@kernel
def _steps(totals: Array, slots: Array, head: int, last: int) -> Array:
    """Undoes `_running_totals`, for these slots of a ring."""
    steps = np.empty(len(slots), np.int64)
    for row, slot in enumerate(slots):
        after = (slot + 1) % len(totals)
        steps[row] = (last if after == head % len(totals) else totals[after]) - totals[slot]
    return steps


@kernel
def predecessors(lanes: Array, flags: Array, last: Array, head: int, tail: int) -> Array:
    """For each row, the position of the live row that it follows, or -1."""
    previous = np.empty(len(lanes), np.int64)
    for row in range(len(lanes)):
        previous[row] = last[lanes[row]] if last[lanes[row]] >= tail else -1
        last[lanes[row]] = -1 if flags[row] & CUT else head + row
    return previous


@kernel
def _count_ids(slots: Array, tail: int, size: int, offset: int, ids: Array) -> None:
    first = tail % size
    slots, ids, base = slots.ravel(), ids.ravel(), tail + offset - first
    for index in range(len(slots)):
        slot = slots[index]
        ids[index] = -1 if slot < 0 else base + slot + (size if slot < first else 0)


@kernel
def _locate(held: Array, tail: int, head: int, ids: Array, slots: Array) -> None:
    oldest, newest = held[tail % len(held)], held[(head - 1) % len(held)]
    for index in range(len(ids)):
        slots[index] = -1
        if head == tail or not oldest <= ids[index] <= newest:
            continue
        # Ids rise with position, usually by one, and then these bounds already meet.
        low = max(tail, head - 1 - (newest - ids[index]))
        high = min(head - 1, tail + (ids[index] - oldest))
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (middle + 1, high) if held[middle % len(held)] < ids[index] else (low, middle)
            )
        if newest - oldest == head - 1 - tail or held[low % len(held)] == ids[index]:
            slots[index] = low % len(held)


@kernel
def _find_repeats(
    refs: Array, blobs: Array, lanes: Array, held: Array, held_blobs: Array, twins: Array
) -> Array:
    """Works out `Repeats.parts`."""
    repeats, seen = np.zeros((len(held), len(twins)), np.bool_), np.zeros(len(held), np.bool_)
    for row, lane in enumerate(lanes):
        for twin in range(0 if seen[lane] else len(twins)):
            part, earlier = refs[row, twins[twin, 0]], twins[twin, 1]
            if earlier >= 0:
                repeats[lane, twin] = same_bytes(blobs, part, held_blobs, held[lane, earlier])
        seen[lane] = True
    return repeats


@kernel
def _share_homes(
    refs: Array,
    lanes: Array,
    offsets: Array,
    held: Array,
    twins: Array,
    repeats: Array,
    homes: Array,
) -> None:
    seen = np.zeros(len(held), np.bool_)
    for row, lane in enumerate(lanes):
        for twin in range(0 if seen[lane] else len(twins)):
            home = held[lane, twins[twin, 1]]
            if repeats[lane, twin] and home[1] > 0:
                homes[np.searchsorted(offsets, refs[row, twins[twin, 0], 0])] = home[0]
        seen[lane] = True
