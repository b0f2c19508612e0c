"""One shard's rows: what is written, evicted and drawn. It holds nothing back by itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable

import numpy as np

from raybuffer.core.errors import ConfigError, Missing, SchemaError
from raybuffer.core.memory.regions import Memory
from raybuffer.core.memory.storage import FLOOR_ID, FLOOR_POSITION, Source, Storage
from raybuffer.core.memory.table import State, Table, last_of_each, predecessors
from raybuffer.core.native import generator
from raybuffer.core.ring.budget import (
    bookkeeping_bytes,
    check_max_bytes,
    is_gated,
    row_costs,
    slots_for,
)
from raybuffer.core.ring.census import Census, total
from raybuffer.core.ring.chains import Chains
from raybuffer.core.ring.eligibility import ELIGIBLE, EXPIRED, GONE, HELD, Eligibility
from raybuffer.core.ring.gate import Gate
from raybuffer.core.ring.ids import first_id
from raybuffer.core.ring.limit import Load, admits_write
from raybuffer.core.ring.streams import OpenStreams
from raybuffer.core.rows.chunk import CUT, Chunk
from raybuffer.core.rows.layout import Layout, layout_of, references_of
from raybuffer.core.spec import Spec, View, device_of, share
from raybuffer.core.stats import ConsumerStats
from raybuffer.core.views.selection import Selection

Array = np.ndarray

MAX_SLOTS = 2**31 - 1
AT_ONCE = np.zeros(1, np.int64)
_NONE_TAKEN = np.empty(0, bool)


def _open_storage(spec: Spec, layout: Layout, slots: int, memory: Memory) -> Storage:
    if device_of(spec.storage) is None:
        return Storage(spec, layout, slots, memory)
    from raybuffer.core.memory.device import DeviceStorage  # only now: it imports torch

    return DeviceStorage(spec, layout, slots, memory)


class Ring(ABC):
    """Holds no rows until its spec has a schema; a ring with one then takes its place.

    Each sampler has a subclass, which chooses among the eligible samples.
    """

    def __init__(
        self,
        spec: Spec,
        memory: Memory,
        shard: int = 0,
        shards: int = 1,
        state: State | None = None,
    ) -> None:
        self.spec, self.shard, self.shards = spec, shard, shards
        self.state = state or State(next_id=first_id(shard))
        self.rng = generator(spec.seed, shard)
        self.capacity = share(spec.capacity, shard, shards)
        self.max_bytes = None if spec.max_bytes is None else share(spec.max_bytes, shard, shards)
        self._evicts_at = None if spec.sampler.takes_rows else self.max_bytes
        self.wanted = 0  # the samples that a reader is waiting for
        self.wants: dict[str, int] = {}  # the same for each consumer
        self.eligibility: Eligibility | None = None  # None: every row is eligible
        self.gate: Gate | None = None  # None: no row is unfilled or stale
        self.streams = OpenStreams()
        self.commit: Callable[[], None] = lambda: None  # for a step that must not be undone
        self.layout = None if spec.schema is None else layout_of(spec.schema)
        slots = self._most_rows = slots_for(spec, self.capacity)
        if slots > MAX_SLOTS:
            raise ConfigError(f"One shard holds at most {MAX_SLOTS:,} rows. Use more shards.")
        if self.layout is not None:
            self.table = Table(_open_storage(spec, self.layout, slots, memory), self.state)
            self._row_bytes = self.layout.row_bytes + bookkeeping_bytes(spec, self.layout)
            self._start_empty()

    # Counts

    @property
    def size(self) -> int:
        gone = self.eligibility.gone if self.eligibility else 0
        return self.state.head - self.state.tail - gone

    @property
    def nbytes(self) -> int:
        if not self.size:
            return 0
        return self.size * self._row_bytes + self.table.arena_bytes(self.state.tail)

    @property
    def mass(self) -> float:
        """The eligible samples' total weight, under a sampler that weighs them."""
        return 0.0

    @property
    def due(self) -> float:
        """When `keep_time` may next have something to do, by `State.now`."""
        return self.eligibility.due if self.eligibility else math.inf

    @property
    def incomplete(self) -> int:
        return self.eligibility.incomplete if self.eligibility else 0

    def consumer_stats(self) -> dict[str, ConsumerStats]:
        return {}

    def borrowers(self) -> list[int]:
        """The clients that have samples on lease."""
        return []

    def recall(self, holder: tuple[int, int]) -> None:  # noqa: B027
        """Ends the leases of an iterator that has closed."""

    def drawable(self, view: View | None = None) -> int:
        if self.eligibility is None:
            return self.size
        if view is None or view is self.spec.view:
            return self.eligibility.eligible
        gated = self._gated_starts(view)
        return gated[1] if gated else self.eligibility.count(view.span, self.size)

    def steps(self, view: View) -> int:
        """How many rows a sample may have in a batch."""
        return max(view.steps, self.eligibility.longest) if self.eligibility else view.steps

    def census(self, view: View | None = None, newest: int | None = None) -> Census:
        state, gate, drawable = self.state, self.gate, self.drawable()
        asked = drawable if view is self.spec.view else self.drawable(view)
        held, stale = (gate.held, gate.expired) if gate else (0, 0)
        counts = self.size, self.capacity, drawable, asked, self.mass, state.made, state.drawn
        census = Census(*counts, self.rng.item(), 0, held, stale, wanted=self.wanted)
        if (eligibility := self.eligibility) and (short := eligibility.incomplete):
            census = census._replace(incomplete=short, stragglers=eligibility.stragglers())
        return census if newest is None else self._of_newest(census, view or self.spec.view, newest)

    def _of_newest(self, census: Census, view: View, newest: int) -> Census:
        """Sets `beyond` and `mass`, for a sampler that can draw among the newest."""
        return census

    def _gated_starts(self, view: View) -> tuple[Array, int] | None:
        if self.gate is None or view.span == self.spec.view.span:
            return None
        return self.gate.for_span(view.span, self.state.tail, self.state.head)

    # Writing

    def takes(self, chunk: Chunk, elsewhere: Census | None) -> bool:
        """Whether a write may go ahead. Without the other shards' counts, no ratio is checked."""
        if elsewhere is None:
            return True
        own = self.census()
        return admits_write(self.spec, own, total([own, elsewhere]), Load(len(chunk)))

    def append(self, chunk: Chunk) -> int:
        """Stores the rows, or raises and changes nothing. Gives the first of their new ids."""
        state, rows, first = self.state, len(chunk), self.state.next_id
        kept = self._fitting(chunk)
        if chunk.cuts is not None:
            self.cut(chunk.cuts.tolist())
        if self.spec.limit.max_lag is not None and self.incomplete:
            assert self.gate and self.eligibility
            self._release(self.eligibility.close_replaced(self.gate.is_stale, Source.of(chunk)))
        if kept < rows:  # as if the newer rows had evicted the older at once
            newest = chunk.take(slice(rows - kept, None))
            if newest.ids is None:
                newest.ids = np.arange(first + rows - kept, first + rows)
            self._append(newest, evict_all=True)
            state.made += rows - kept
        elif rows:
            self._append(chunk, evict_all=False)
        state.written += rows
        state.stored += rows
        return first

    def _fitting(self, chunk: Chunk) -> int:
        """How many of a chunk's newest rows the ring can hold at once."""
        kept = min(len(chunk), self._most_rows)
        if self._evicts_at is None or not kept:
            return kept
        check_max_bytes(self.spec, self.shards, chunk.layout, chunk.rows.refs)
        costs = row_costs(self.spec, chunk, newest_first=True)
        return min(kept, int(np.searchsorted(np.cumsum(costs), self._evicts_at, "right")))

    def _append(self, chunk: Chunk, evict_all: bool) -> None:
        state, table, rows = self.state, self.table, len(chunk)
        head, keys = state.head, chunk.keys
        oldest = head if evict_all else state.tail
        last = self.streams.last(keys, oldest)
        arrivals = table.arrivals(chunk, last)
        tail = max(oldest, head + rows - self._most_rows)
        if self._evicts_at is not None:
            budget = self._evicts_at - rows * self._row_bytes
            budget -= arrivals.nbytes if arrivals else 0
            tail = table.tail_within(tail, self._row_bytes, budget)

        previous = table.write(chunk, last, arrivals, tail)
        self._evict(tail)
        state.head += rows
        state.next_id = state.next_id + rows if chunk.ids is None else int(chunk.ids[-1]) + 1
        self.streams.remember(keys, last, tail)
        if self.eligibility:
            new = self.eligibility.append(head, previous, chunk.flags, len(keys), _NONE_TAKEN)
            if self.gate:
                self.gate.append(table.slots_of(head, state.head), previous)
            self._release(new)
        else:
            state.made += rows

    def _release(self, starts: Array) -> None:
        """Takes note of samples that the view has just called whole."""
        if self.gate is None:
            self._admit(starts)
        else:
            self._sort(*self.gate.sift(starts))

    def _sort(self, eligible: Array, expired: Array) -> None:
        self._admit(eligible)
        if len(expired):
            self.state.expired += len(expired)
            self._withdraw(expired)

    def _withdraw(self, slots: Array) -> None:  # noqa: B027
        """Takes note of samples that have expired."""

    def _admit(self, slots: Array) -> None:
        """Takes note of samples that have become eligible."""
        self.state.made += len(slots)

    def _evict(self, tail: int) -> None:
        if tail > self.state.tail:
            if self.gate:
                self.gate.evict(self.table.slots_of(self.state.tail, tail))
            if self.eligibility:
                self.eligibility.evict(self.state.tail, tail)
            self.state.tail = tail

    def cut(self, keys: Iterable[int]) -> None:
        """Ends these streams' trajectories."""
        positions = self.streams.positions()
        ends = [p for key in keys if (p := positions.pop(key, -1)) >= self.state.tail]
        if not ends:
            return
        slots = (np.array(ends) % self.table.slots).astype(np.int32)
        self.table.storage.touch(slots, "flags")
        self.table.flags[slots] |= CUT
        if self.eligibility:
            self._release(self.eligibility.cut(slots))

    def is_open(self, key: int, ending: int) -> bool:
        """Whether a stream's last row is held, and has none of those flags."""
        position = self.streams.positions().get(key, -1)
        if position < self.state.tail:
            return False
        return not self.table.flags[position % self.table.slots] & ending

    def leave_gap(self, chunk: Chunk) -> None:
        """After a chunk was dropped, its streams' next rows do not follow from their last."""
        self.cut(chunk.keys[np.unique(chunk.lanes)].tolist())
        self.cut([] if chunk.cuts is None else chunk.cuts.tolist())

    def update(self, chunk: Chunk, is_shared: bool = False) -> int:
        """Writes a chunk's fields to the rows that have its ids, or raises and changes nothing.

        Gives how many rows it changed. `is_shared` says that other processes read this memory.
        """
        assert chunk.ids is not None
        state, layout = self.state, self.layout
        if layout is None or not chunk.layout.fields.items() <= layout.fields.items():
            raise SchemaError("The buffer's fields were reset under this update.")
        found = self.locate(chunk.ids)
        slots, chosen = last_of_each(found)
        if self.spec.max_bytes is not None:
            refs = self.table.storage.refs[slots]
            refs[:, references_of(chunk.layout, layout)] = chunk.rows.refs[chosen]
            check_max_bytes(self.spec, self.shards, layout, refs)
        if len(slots):
            assert self.gate is not None
            self.table.revise(slots, chunk, chosen, is_shared)
            self._admit(self.gate.fill(slots))
        state.stale_updates += int(np.count_nonzero((found < 0) & (chunk.ids != -1)))
        if self._evicts_at is not None:
            tail = self.table.tail_within(state.tail, self._row_bytes, self._evicts_at)
            self.table.raise_floor(tail)
            self._evict(tail)
        return len(slots)

    def set_version(self, version: int) -> None:
        if version > self.state.version:
            self._expire_incomplete()  # first: their late rows have had a whole version to come
            self.state.version = version
            if self.gate and (least := self._least_version()) is not None:
                self._sort(*self.gate.require(least))

    def keep_time(self, now: float, dead: Collection[int] = ()) -> None:
        """Does what has fallen due. `dead` are clients whose leases end."""
        if self.eligibility:
            self._release(self.eligibility.close_overdue(now))

    def _expire_incomplete(self) -> None:
        """Gives up on incomplete samples that would expire as soon as they were whole."""
        if self.gate and self.eligibility and self.spec.limit.max_lag is not None:
            self._release(self.eligibility.close_hopeless(self.gate.is_stale))

    def _least_version(self) -> int | None:
        lag = self.spec.limit.max_lag
        return None if lag is None else self.state.version - lag

    def update_priorities(self, ids: Array, priorities: Array, starts: Array = AT_ONCE) -> None:
        """Several updates may come together, each from one of `starts`. A later one overrides."""
        self.state.stale_updates += len(ids)

    def refund(self, samples: int) -> None:
        """Takes back the charge for samples that were drawn ahead and never used."""
        state = self.state
        state.sampled -= samples
        # A clear may have dropped the charge already. Without one, another shard may hold it.
        if state.written < state.stored:
            samples = min(samples, max(state.drawn, 0))
        state.drawn -= samples

    def clear(self) -> None:
        if self.layout is not None:
            self.table.raise_floor(self.state.head)
            self._evict(self.state.head)
        self.state.written = self.state.made = self.state.drawn = self.wanted = 0
        self.wants = {}

    # Reading

    @abstractmethod
    def draw(self, n: int, view: View, rng: Array, newest: int | None = None) -> Selection:
        """Chooses n samples. The caller has seen that enough are drawable."""

    def want(self, samples: int, consumer: str | None) -> None:
        """Hears that one of a service's readers waits for so many, or with 0 that it has them."""
        if consumer is None:
            self.wanted = samples and max(self.wanted, samples)
        elif consumer in (self.spec.sampler.consumers or ()):
            self.wants[consumer] = samples and max(self.wants.get(consumer, 0), samples)

    def put_back(self, tail: int, takes: int) -> None:  # noqa: B027
        """Undoes the last draw, given those two counts from before it."""

    def select(self, starts: Array, chances: Array | float, view: View, rng: Array) -> Selection:
        """Expands the rows in these slots into samples of the view."""
        table, eligibility = self.table, self.eligibility
        if not view.needs_neighbours:
            return Selection(table.ids_of(starts), starts[:, None], chances)
        rows = view.rows_of(eligibility, starts)
        if view.shape:
            labels = {"_row_ids": (row_ids := table.ids_of(rows))}
            if view.is_padded:
                labels["mask"] = rows >= 0
            return Selection(row_ids[:, 0], rows, chances, None, None, (), labels)
        selection = Selection(table.ids_of(starts), rows, chances)
        return view.arrange(table.storage, eligibility, selection, rng)

    def count_lost(self, ids: Array) -> int:
        """How many of these samples are gone or have expired. One that is unfilled is refused."""
        is_lost = (slots := self.locate(ids)) < 0
        if self.gate and self.eligibility:
            status = self.eligibility.status[slots]
            if len(waiting := ids[~is_lost & (status == HELD)]):
                raise Missing(
                    f"The sample of id {waiting[0]} has a row with an unfilled field. To read its "
                    f"other fields, use get(ids, fields=...)."
                )
            is_lost |= status == EXPIRED
        return int(np.count_nonzero(is_lost))

    def locate(self, ids: Array, drawable: bool = False) -> Array:
        """The slot of each id, or -1 where no row, or no drawable sample, has it."""
        if self.layout is None:
            return np.full(len(ids), -1, np.int32)
        slots = self.table.locate(ids)
        if self.eligibility:
            status = self.eligibility.status[slots]
            slots[status != ELIGIBLE if drawable else status == GONE] = -1
        return slots

    def held(self, drawable: bool = False) -> Array:
        """The slots of all rows, or of all drawable samples, oldest first."""
        if self.layout is None:
            return np.empty(0, np.int32)
        slots = self.table.live_slots()
        if self.eligibility is None:
            return slots
        status = self.eligibility.status[slots]
        return slots[status == ELIGIBLE if drawable else status != GONE]

    def ids(self, drawable: bool = False) -> Array:
        slots = self.held(drawable)
        return self.table.ids[slots] if len(slots) else np.empty(0, np.int64)

    def flags_of(self, slots: Array) -> Array:
        """The flags that a copy of these rows needs."""
        return self.table.flags[slots]

    def places_of(self, slots: Array) -> Array | None:
        """What it needs to know of their consumers."""
        return None

    # Recovery

    def recover(self) -> None:
        """Makes the storage agree with a state saved earlier, undoing whatever came after it."""
        if self.layout is None:
            return
        state, table = self.state, self.table
        state.tail = max(state.tail, table.header.item(FLOOR_POSITION))
        state.head = max(state.head, state.tail)
        state.next_id = max(state.next_id, table.header.item(FLOOR_ID))
        self._undo()
        self._rebuild()

    def _undo(self) -> None:
        if self.table.mutables:
            self.table.mutables.undo()

    def _start_empty(self) -> None:
        self.streams = OpenStreams()
        storage, takes_rows = self.table.storage, self.spec.sampler.takes_rows
        self.eligibility = self.spec.view.eligibility(storage, takes_rows)
        if is_gated(self.spec):
            if self.eligibility is None:  # the gate needs a status for each row
                self.eligibility = Chains(storage.slots, 1, tails=True, crosses=True, tiles=False)
            self.gate = Gate(self.eligibility, storage, takes_rows, self._least_version())

    def _rebuild(self) -> None:
        self._start_empty()
        state, table, slots = self.state, self.table, self.table.live_slots()
        keys, lanes = np.unique(table.streams[slots], return_inverse=True)
        flags, last = table.flags[slots], np.full(len(keys), -1)
        previous = predecessors(lanes.astype(np.int32), flags, last, state.tail, state.tail)
        self.streams.remember(keys, last, state.tail)
        if table.storage.layout.outside:
            table.rebuild_arena()
        if self.eligibility:
            taken = table.taken[slots] > 0 if len(table.taken) else _NONE_TAKEN
            starts = self.eligibility.append(state.tail, previous, flags, len(keys), taken)
            if self.gate:
                self.gate.append(slots, previous)
                self._withdraw(self.gate.sift(starts)[1])
