"""Rows in one piece: the form in which they are sent, joined and saved."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.native import also_for_kernels, kernel
from raybuffer.core.rows.copying import copy_blobs
from raybuffer.core.rows.layout import ALIGNMENT, Layout

# A row's flags.
TERMINATED = 1
ENDED = 2  # its episode ends here
CUT = 4  # its stream's next row does not follow from it
FIRST = 8  # it begins an episode
OPENS, CLOSES = 16, 32  # it is the first or the last row of a group that takes no more

UNFILLED = -1  # the offset, in its reference, of a mutable field that has no value yet

NO_BYTES = np.empty(0, np.uint8)


class Packed(NamedTuple):
    """Some rows' bytes."""

    # uint8[rows, row bytes]. Until they are sent, rows may instead be a list of inline columns,
    # which a local storage copies in without packing them first.
    records: Any
    refs: np.ndarray  # int64[rows, references, 2]: offset and size in `blobs`, or (a size, 0)
    blobs: Any  # uint8, or `DeviceBlobs`


class Blobs(NamedTuple):
    """The distinct blobs that some references name, in the order of their offsets."""

    offsets: np.ndarray
    sizes: np.ndarray
    first: np.ndarray  # the flat index of each one's first reference
    users: np.ndarray  # the flat indices of the references that name a blob
    which: np.ndarray  # and the blob that each of them names

    def moved(self, refs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The references as they read once the blobs lie at these offsets."""
        moved = refs.copy()
        moved.put(2 * self.users, offsets[self.which])
        return moved


def distinct_blobs(refs: np.ndarray) -> Blobs:
    users, offsets, sizes = _named(refs.reshape(-1))
    return Blobs(*_distinct(users, offsets, sizes, offsets.argsort(kind="stable")))


@kernel
def _named(words: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The references that name a blob, with their offsets and sizes."""
    found, count = np.empty((3, len(words) // 2), np.int64), 0
    for user in range(len(words) // 2):
        found[0, count], found[1, count], found[2, count] = (
            user,
            words[2 * user],
            words[2 * user + 1],
        )
        count += words[2 * user + 1] > 0
    return found[0, :count], found[1, :count], found[2, :count]


@kernel
def _distinct(users: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, order: np.ndarray) -> Any:
    found, which, count = np.empty((3, len(users)), np.int64), np.empty(len(users), np.int64), 0
    for at in order:
        if not count or offsets[at] != found[0, count - 1]:
            found[0, count], found[1, count], found[2, count] = offsets[at], sizes[at], users[at]
            count += 1
        which[at] = count - 1
    return found[0, :count], found[1, :count], found[2, :count], users, which


@also_for_kernels
def aligned(size: Any) -> Any:
    return (size + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def expected_parts(layout: Layout) -> int:
    """The arena bytes that a row brings if its stacks overlap as declared, before compression."""
    own = [column for column in layout.outside if column.key not in layout.follows]
    return sum(aligned(column.nbytes // column.parts) for column in own)


@kernel
def end_to_end(sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """Where blobs of these sizes start when laid in a row, and the room that they take."""
    starts, total = np.empty(len(sizes), np.int64), 0
    for blob in range(len(sizes)):
        starts[blob], total = total, total + aligned(sizes[blob])
    return starts, total


def compact(refs: np.ndarray, blobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A copy of only the blobs that the references name, and the references into it."""
    if not refs.size:
        return refs, NO_BYTES
    found = distinct_blobs(refs)
    starts, total = end_to_end(found.sizes)
    kept, moved = np.empty(total, np.uint8), found.moved(refs, starts)
    clear_gaps(moved.reshape(-1, 2), kept)
    copy_blobs(blobs, found.offsets, found.sizes, kept, starts)
    return moved, kept


@kernel
def clear_gaps(refs: np.ndarray, blobs: np.ndarray) -> None:
    """Before blobs are written: their padding must not carry this process's old bytes away."""
    for offset, size in refs:
        for byte in range(offset + size, aligned(offset + size) if size > 0 else 0):
            blobs[byte] = 0


class Repeats(NamedTuple):
    """How each stream's first row in a chunk compares with the row that it wrote last."""

    positions: np.ndarray  # of those last rows, or -1
    parts: np.ndarray  # bool[streams, Layout.twins]: whether the part repeats that row's


@dataclass
class Chunk:
    """Rows on their way into a ring."""

    layout: Layout
    rows: Packed
    flags: np.ndarray  # uint8
    keys: np.ndarray  # int64: the streams that the rows belong to
    lanes: np.ndarray  # int32: each row's stream, as an index into `keys`
    priorities: np.ndarray | None = None  # float64; NaN asks for the default
    cuts: np.ndarray | None = None  # keys of streams to cut before these rows
    ids: np.ndarray | None = None  # for rows that keep the ids they had, or that it updates
    repeats: Repeats | None = None  # None leaves the ring to compare
    places: np.ndarray | None = None  # from a checkpoint: where each stood with a queue's consumers

    def __len__(self) -> int:
        return len(self.flags)

    @property
    def nbytes(self) -> int:
        return len(self) * self.layout.row_bytes + self.rows.refs.nbytes + len(self.rows.blobs)

    def records(self) -> np.ndarray:
        if not isinstance(self.rows.records, list):
            return self.rows.records
        records = np.zeros((len(self), self.layout.row_bytes), np.uint8)
        for view, column in zip(self.layout.views(records), self.rows.records, strict=True):
            view[...] = column
        return records

    def owned(self) -> "Chunk":
        """Packed, and sharing no memory with a stage or with the caller's arrays."""
        records = self.records()
        records = records.copy() if records is self.rows.records else records
        labels = self.flags, self.keys, self.lanes.copy(), self.priorities, self.cuts, self.ids
        return Chunk(self.layout, Packed(records, self.rows.refs, self.rows.blobs), *labels)

    def take(self, index: np.ndarray | slice) -> "Chunk":
        """Some of the rows, without the cuts."""
        records = self.rows.records
        records = [c[index] for c in records] if isinstance(records, list) else records[index]
        parts = self.rows.refs[index], self.rows.blobs
        return Chunk(
            self.layout,
            Packed(records, *(compact(*parts) if isinstance(parts[1], np.ndarray) else parts)),
            self.flags[index],
            self.keys,
            self.lanes[index],
            None if self.priorities is None else self.priorities[index],
            ids=None if self.ids is None else self.ids[index],
            places=None if self.places is None else self.places[index],
        )


def only_cuts(layout: Layout, keys: np.ndarray) -> Chunk:
    refs = np.empty((0, layout.references, 2), np.int64)
    rows = Packed(np.empty((0, layout.row_bytes), np.uint8), refs, NO_BYTES)
    return Chunk(layout, rows, np.empty(0, np.uint8), keys, np.empty(0, np.int32), cuts=keys)


def ending_flags(crosses_episodes: bool) -> int:
    """The flags after which a row's stream begins another trajectory."""
    return CUT if crosses_episodes else CUT | ENDED


@kernel
def mark_firsts(flags: np.ndarray, lanes: np.ndarray, last_flags: np.ndarray) -> None:
    """`last_flags` are those of each stream's row before these, and are brought up to date.

    It falls to whoever writes a stream, since a ring may have evicted that row.
    """
    for row, lane in enumerate(lanes):
        if last_flags[lane] & (ENDED | CUT):
            flags[row] |= FIRST
        last_flags[lane] = flags[row]


def no_refs(rows: int) -> np.ndarray:
    return np.empty((rows, 0, 2), np.int64)
