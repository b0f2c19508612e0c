"""Where a ring's bytes are: a table of slots, and an arena for the parts that are not inline."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from raybuffer.core.memory.machine import room_for_rows
from raybuffer.core.memory.regions import Memory, carve, lay_out
from raybuffer.core.memory.spans import ARENA, TABLE, gathered, spans_of_blobs, spans_of_slots
from raybuffer.core.rows.chunk import (
    NO_BYTES,
    TERMINATED,
    UNFILLED,
    Chunk,
    Packed,
    aligned,
    compact,
)
from raybuffer.core.rows.compression import EXPANDER, damaged
from raybuffer.core.rows.copying import (
    IN_ORDER,
    copy_blobs,
    gather_inline,
    gather_parts,
    transpose_each,
)
from raybuffer.core.rows.layout import Column, Layout, gather_table
from raybuffer.core.spec import Spec, device_of, is_timed

# The header's words. A floor is published before any row below it is overwritten.
TOKEN, FLOOR_ID, FLOOR_POSITION, HEAD, TAIL, BEAT, REVISIONS, ARENA_BYTES = range(8)
HEADER_BYTES = 64
LEDGER = "places", "placed", "former places", "holders", "deadlines"


def table_places(spec: Spec, layout: Layout, slots: int) -> tuple[dict[str, Any], int]:
    """The arrays that define a ring's rows. Everything else about them can be worked out again."""
    weighted, queued = spec.sampler.uses_priorities, spec.sampler.takes_rows
    changing, entries = slots * bool(layout.mutable), slots * len(spec.sampler.consumers or ())
    return lay_out(
        [
            ("header", (8,), np.int64),
            ("records", (0 if device_of(spec.storage) else slots, layout.row_bytes), np.uint8),
            ("refs", (slots, layout.references, 2), np.int64),
            ("ids", (slots,), np.int64),
            ("streams", (slots,), np.int64),
            ("flags", (slots,), np.uint8),
            ("priorities", (-(-slots // 8) * 8 * weighted,), np.float64),
            ("taken", (slots * queued,), np.int64),  # by which read of the queue, or 0
            ("spent", (slots * bool(layout.outside),), np.int64),  # arena bytes of earlier rows
            ("revised", (changing,), np.int64),  # by which update, or 0
            ("former", (changing, len(layout.mutable_references), 2), np.int64),  # before it
            ("born", (slots * is_timed(spec),), np.float64),  # by `State.now`
            # A queue's ledger, for each row and consumer.
            ("places", (entries,), np.int32),
            ("placed", (entries,), np.int64),  # by which change of the queue, or 0
            ("former places", (entries,), np.int32),
            ("holders", (entries, 2), np.int64),
            ("deadlines", (entries,), np.float64),
        ]
    )


@lru_cache(maxsize=256)
def _table_of(column: Column) -> np.ndarray:
    return gather_table([column], [0])


class Source:
    """Rows in host memory that can be read: a ring's own, a mapping of them, or a packed copy."""

    device: Any = None

    def __init__(self, layout: Layout, records: Any, refs: np.ndarray, blobs: Any) -> None:
        self.layout, self.records, self.refs, self.blobs = layout, records, refs, blobs

    @staticmethod
    def of(chunk: Chunk) -> "Source":
        return Source(chunk.layout, chunk.records(), chunk.rows.refs, chunk.rows.blobs)

    def column(self, column: Column, rows: np.ndarray) -> np.ndarray:
        """A fixed-size field of these rows, on the host. Padding gives zeros."""
        out = np.empty(rows.size * column.nbytes, np.uint8)
        each, table = rows.astype(np.int32).reshape(-1, 1), _table_of(column)
        if column.is_inline:
            gather_inline(self.records, each, IN_ORDER, table, out)
        elif not gather_parts(self.refs, self.blobs, each, IN_ORDER, table, out, EXPANDER):
            raise damaged()
        if column.run:
            transpose_each(out, column.parts, column.pixels, column.run)
        return np.ndarray((*rows.shape, *column.shape), column.dtype, out)

    def unfilled(self, rows: np.ndarray) -> np.ndarray:
        """bool[rows, mutable fields]."""
        return self.refs[rows[:, None], self.layout.mutable_parts, 0] == UNFILLED

    def host_records(self, rows: np.ndarray) -> np.ndarray:
        return self.records.take(rows, axis=0)

    def host_blobs(self, refs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A host copy of the blobs that these references name, and the references into it."""
        return compact(refs, self.blobs)

    def comparable_blobs(self, refs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `host_blobs`, but without a copy where none is needed."""
        return refs, self.blobs

    def settle(self) -> None:
        """Returns once every copy to or from these rows has ended."""

    def pack(self, rows: np.ndarray) -> Packed:
        return Packed(self.host_records(rows), *self.host_blobs(self.refs[rows]))


class Storage(Source):
    """A ring's rows in host memory.

    Whoever changes any bytes but the header's must first `touch` them, or a replica misses them.
    """

    wall = 0  # an offset in the arena that no write may cross, if there is one
    trail: Callable[[np.ndarray], None] | None = None  # is told the spans that are touched

    def __init__(self, spec: Spec, layout: Layout, slots: int, memory: Memory) -> None:
        places, nbytes = table_places(spec, layout, slots)
        self.slots, self.table = slots, memory("table", nbytes, 0)
        self.arrays = carve(self.table.array, places)
        self.ids, self.flags, self.born = (self.arrays[name] for name in ("ids", "flags", "born"))
        self.arena = None
        if layout.outside and not device_of(spec.storage):
            unshared = 2 * slots * sum(column.nbytes for column in layout.outside)
            self.arena = memory(
                "arena", 1, min(max(unshared, 1 << 24), room_for_rows().nbytes // 2)
            )
        blobs = NO_BYTES if self.arena is None else self.arena.array
        super().__init__(layout, self.arrays["records"], self.arrays["refs"], blobs)
        self._records_at = places["records"][2]
        self._views = layout.views(self.records)
        consumers = len(spec.sampler.consumers or ())
        self._by_slot = {
            name: (TABLE, places[name][2], array.strides[0] * (consumers if name in LEDGER else 1))
            for name, array in self.arrays.items()
            if array.size and name != "header"
        }
        self._touched: dict[tuple[str, ...], np.ndarray] = {}  # those, for each set of names

    @property
    def region_sizes(self) -> dict[int, int]:
        return {TABLE: self.table.nbytes} | ({ARENA: len(self.blobs)} if self.arena else {})

    def touch(self, slots: np.ndarray, *names: str) -> None:
        """These slots of the named arrays, or of all of them, are about to change."""
        if self.trail is not None and len(slots):
            if (arrays := self._touched.get(names)) is None:
                named = [self._by_slot[name] for name in names or self._by_slot]
                arrays = self._touched[names] = np.array(named, np.int64)
            self.trail(spans_of_slots(arrays, slots.astype(np.int32, copy=False)))

    def touch_blobs(self, offsets: np.ndarray, sizes: np.ndarray) -> None:
        if self.trail is not None:
            self.trail(spans_of_blobs(offsets, aligned(sizes)))

    def bytes_at(self, region: int, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """A copy of some spans, on the host and end to end."""
        return gathered(self.table.array if region == TABLE else self.blobs, offsets, sizes)

    def terminated(self, rows: np.ndarray) -> np.ndarray:
        return self.flags.take(rows) & TERMINATED > 0

    def write_records(self, slot: int, records: Any, start: int, stop: int) -> None:
        """Copies records[start:stop], packed or as a list of columns, to the slots from `slot`."""
        end, width = slot + stop - start, self.layout.row_bytes
        self.table.will_write(self._records_at + slot * width, self._records_at + end * width)
        if isinstance(records, list):
            for view, column in zip(self._views, records, strict=True):
                view[slot:end] = column[start:stop]
        else:
            self.records[slot:end] = records[start:stop]

    def grow_arena(self, nbytes: int) -> None:
        assert self.arena is not None
        self.arena.grow(nbytes)
        self.blobs = self.arena.array

    def ready_blobs(
        self, source: Any, offsets: np.ndarray, sizes: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """The source and offsets for `write_blobs`. What may fail is done here, not there."""
        return source, offsets

    def write_blobs(
        self, source: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, starts: np.ndarray
    ) -> None:
        if len(starts) and self.arena is not None:
            self.arena.will_write(int(starts[0]), int(starts[-1] + sizes[-1]))
        copy_blobs(source, offsets, sizes, self.blobs, starts)

    def ready_cells(
        self, source: Any, offsets: np.ndarray, sizes: np.ndarray, cells: np.ndarray
    ) -> Callable[[], None]:
        """As `ready_blobs`, for places that are scattered. Gives the function that writes them."""
        return lambda: copy_blobs(source, offsets, sizes, self.blobs, cells)

    def erase(self) -> None:
        for region in (self.table, self.arena):
            if region is not None:
                region.erase()
