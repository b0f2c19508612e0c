"""A shard's memory as a reader on the same machine sees it.

The shard raises a floor before it overwrites any row. A reader copies first and looks at the floor
afterwards: rows at or above it cannot have been torn. An update stamps its rows likewise.
"""

import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.memory.pages import FileMap
from raybuffer.core.memory.regions import carve
from raybuffer.core.memory.storage import (
    ARENA_BYTES,
    BEAT,
    FLOOR_ID,
    FLOOR_POSITION,
    HEAD,
    REVISIONS,
    TAIL,
    TOKEN,
    Source,
    table_places,
)
from raybuffer.core.native import barrier, observe, publish
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import NO_BYTES
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.spec import Spec
from raybuffer.core.views.selection import Selection
from raybuffer.service.memory_files import OpenFile, Site, why_unavailable

EVERYTHING = 2**63 - 1  # the floor of memory that its shard has given up
_STALE_NANOSECONDS = 1_500_000_000  # memory whose shard has been silent so long may be lost


class Whereabouts(NamedTuple):
    token: tuple[int, int]
    spec: Spec
    places: dict[str, Any]
    table: OpenFile
    arena: OpenFile | None
    on_device: Any  # for rows on a GPU: its identity, and CUDA IPC handles
    site: Site


def token_of(ring: Ring) -> tuple[int, int]:
    """Names a ring's memory. A device's overflow moves when it grows, so its size counts."""
    storage = ring.table.storage
    return ring.table.header.item(TOKEN), 0 if storage.device is None else len(storage.blobs)


def announce(ring: Ring) -> None:
    """Says which rows are committed, and that their shard is alive."""
    if ring.layout is not None:
        header = ring.table.header
        header[BEAT] = time.monotonic_ns()
        # They are read in the other order, so that a torn pair spans too many rows, never too few.
        publish(header, HEAD, ring.state.head)
        publish(header, TAIL, ring.state.tail)
        if ring.layout.mutable:
            publish(header, ARENA_BYTES, len(ring.table.storage.blobs))
            publish(header, REVISIONS, ring.state.revisions)


def whereabouts(ring: Ring, table: Any, arena: Any, gpu: str | None) -> Whereabouts | str | None:
    """For a reader that has this GPU, or none. Text says why it cannot map the rows.

    None means that there are no rows yet.
    """
    if why := why_unavailable():
        return why
    if ring.layout is None:
        return None
    storage, on_device = ring.table.storage, None
    if storage.device is not None:
        from raybuffer.service import cuda_ipc

        if gpu is None or cuda_ipc.identity(storage.device) != gpu:
            return "they are on a GPU that the reader does not use. Read to the shard's GPU"
        try:
            tensors = storage.records, storage.blobs.base, storage.blobs.overflow
            on_device = tuple(map(cuda_ipc.export, tensors))
        except RuntimeError as error:
            return _why_no_ipc(error)
    places = table_places(ring.spec, ring.layout, ring.table.slots)[0]
    files = OpenFile.of(table), arena and OpenFile.of(arena)
    return Whereabouts(token_of(ring), ring.spec, places, *files, on_device, Site.here())


class Mapping:
    def __init__(self, where: Whereabouts, device: Any) -> None:
        """Raises OSError unless the memory is really there. A node's id would be no proof."""
        self.token = where.token
        with where.table.open("rb") as file:
            table = FileMap(file, writable=False).array
        if len(table) < 64 or table[:8].view(np.int64)[0] != where.token[0]:
            raise FileNotFoundError("This is not the shard's memory.")
        arrays = carve(table, where.places)
        assert where.spec.schema is not None
        self.spec, layout = where.spec, layout_of(where.spec.schema)
        self.header, self._ids, self._stamps = arrays["header"], arrays["ids"], arrays["revised"]
        self._arena = where.arena and where.arena.open("rb")
        if self._arena:
            weakref.finalize(self, self._arena.close)
        if where.on_device is None:
            self.source = Source(layout, arrays["records"], arrays["refs"], NO_BYTES)
        else:
            from raybuffer.core.memory.device import DeviceSource
            from raybuffer.core.memory.device_blobs import DeviceBlobs
            from raybuffer.service import cuda_ipc

            records, *blobs = (cuda_ipc.attach(each, device) for each in where.on_device)
            self.source = DeviceSource(layout, records, arrays["refs"], DeviceBlobs(*blobs))

    def release(self) -> None:
        """Lets go of the rows, which from now on count as evicted. A copy under way keeps them."""
        self.header, source = np.zeros_like(self.header), self.source
        no_records = np.empty((0, source.layout.row_bytes), np.uint8)
        self.source = Source(source.layout, no_records, source.refs, NO_BYTES)

    def cover(self, arena_bytes: int) -> None:
        if self._arena and arena_bytes > len(self.source.blobs):
            self.source.blobs = FileMap(self._arena, writable=False).array

    def floor(self) -> int:
        """The least id whose row is still whole."""
        floor = observe(self.header, FLOOR_ID)
        return floor if self.header.item(TOKEN) == self.token[0] else EVERYTHING

    def revisions(self) -> int:
        """How many updates are committed. Their values can then be copied. -1 if they cannot."""
        revisions, arena_bytes = observe(self.header, REVISIONS), observe(self.header, ARENA_BYTES)
        self.cover(arena_bytes)
        return revisions if arena_bytes <= len(self.source.blobs) else -1

    def is_revised(self, selection: Selection, revisions: int) -> bool:
        """Whether a later update than that has begun on any row that the samples read."""
        barrier()
        named = selection.rows, selection.lasts, selection.others
        return any(
            self._stamps[rows[rows >= 0]].max(initial=0) > revisions
            for rows in named
            if rows is not None
        )

    def is_abandoned(self) -> bool:
        is_silent = abs(time.monotonic_ns() - self.header.item(BEAT)) > _STALE_NANOSECONDS
        return is_silent or self.header.item(TOKEN) != self.token[0]

    def extent(self) -> tuple[int, int]:
        """The oldest row's position, and how many rows there are."""
        tail, head = observe(self.header, TAIL), observe(self.header, HEAD)
        tail = max(tail, observe(self.header, FLOOR_POSITION))
        return tail, max(head - tail, 0)

    def rows_at(self, positions: np.ndarray, probability: float) -> Selection:
        """A row that has been overwritten gets an id below any floor."""
        slots = positions % len(self._ids)
        ids = self._ids.take(slots)
        ids[positions < observe(self.header, FLOOR_POSITION)] = -1
        return Selection(ids, slots.astype(np.int32)[:, None], probability)


def _why_no_ipc(error: BaseException) -> str:
    return f"CUDA IPC failed ({error}). Use a driver and an allocator that offer it"


def why_unreachable(where: Whereabouts, error: OSError) -> str:
    """Raises the error again if the shard has just restarted or replaced its memory."""
    reader, shard = Site.here(), where.site
    if reader.machine != shard.machine:
        return "a shard is on another machine than its reader. Run the reader on the shard's node"
    if reader.container != shard.container:
        return "a shard is in another container than its reader. Run both in the same one"
    if reader.user != shard.user:
        return "a shard belongs to another user than its reader. Run both as the same one"
    if isinstance(error, FileNotFoundError):
        raise error
    if where.on_device is not None and error.errno is None:
        return _why_no_ipc(error)
    return (
        f"a reader could not open its shard's memory ({error.strerror}). "
        f"Lift the limit or the security policy that forbids it"
    )
