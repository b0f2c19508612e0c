"""Samples that were drawn together for several batches, and their copying into those batches."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.errors import CheckpointError, SchemaError
from raybuffer.core.memory.storage import Source
from raybuffer.core.read.parts import Part, detach
from raybuffer.core.rows.chunk import NO_BYTES, no_refs
from raybuffer.core.rows.layout import narrowed
from raybuffer.core.spec import Spec, View
from raybuffer.core.views.selection import Selection
from raybuffer.service.protocol import Fields, Samples
from raybuffer.service.shared_memory import Mapping

_RUN_BYTES = 1 << 20  # of batches that are copied at once
_TRIES_UNDER_UPDATES = 8  # after which the shards are asked to send the rows


class Read(NamedTuple):
    spec: Spec
    view: View
    n: int
    batches: int = 1  # at most
    fields: Fields = None
    newest: int | None = None
    version: int | None = None  # the latest that its handle has set
    slots: bool = False
    is_repeatable: bool = True  # whether the shards' state alone decides what it draws
    is_paid: bool = False  # whether another process has spent a ratio's credit on it
    may_map: bool = False
    device: Any = None  # the reader's, if the rows are on one
    spares: int = 0  # for mapped samples that are evicted before they are copied
    loan: tuple[int, int] | None = None  # the reader, and the samples that it has yet to use
    consumer: str | None = None
    holder: int = 0  # the iterator or the call that a consumer's samples are lent to


class Pool:
    """Samples from one shard. The first go to `places` in the block, and the rest are spares."""

    places: np.ndarray | None = None  # int32, rising; None if this is the block's only pool

    def __init__(
        self, source: Source, selection: Selection, mapping: Mapping | None = None
    ) -> None:
        """Mapped rows are reached through their mapping alone, so that it can let go of them."""
        self._source, self.selection, self.mapping = None if mapping else source, selection, mapping
        self.used = len(selection.ids)
        self.oldest = int(selection.oldest.min()) if mapping else 0

    @property
    def source(self) -> Any:
        return self._source if self.mapping is None else self.mapping.source

    @classmethod
    def of(cls, samples: Samples, mapping: Mapping | None = None, arena_bytes: int = 0) -> "Pool":
        if samples.rows is not None:
            return cls(samples.source(), samples.selection())
        assert mapping is not None
        mapping.cover(arena_bytes)
        return cls(mapping.source, samples.selection(), mapping)

    def part(self, start: int, stop: int) -> Part:
        """Its samples among those places of the block."""
        if self.places is None:
            return Part(self.source, self.selection.take(slice(start, stop)))
        first, last = self.places.searchsorted((start, stop))
        places = self.places[first:last] - np.int32(start)
        return Part(self.source, self.selection.take(slice(first, last)), places)

    def replaced(self, selection: Selection, floor: int, is_distinct: bool) -> Selection | None:
        """Puts spares in place of evicted samples, which amounts to a draw among the living."""
        dead, spares = np.flatnonzero(selection.oldest < floor), self.selection.ids[self.used :]
        usable = self.selection.oldest[self.used :] >= floor
        if is_distinct:
            usable &= ~np.isin(spares, selection.ids)
        chosen = self.used + np.flatnonzero(usable)[: len(dead)]
        if len(chosen) < len(dead):
            return None
        self.used = int(chosen[-1]) + 1
        return selection.with_samples(dead, self.selection.take(chosen))


class Block:
    def __init__(self, pools: list[Pool], read: Read, batches: int) -> None:
        self.pools, self.n, self.batches, self.version = pools, read.n, batches, read.version
        self.given = 0  # the batches that a caller has had
        self.evicted = 0  # the samples that were evicted before they were copied
        self.is_mapped = any(pool.mapping for pool in pools)
        self._spec, self._view, self._fields = read.spec, read.view, read.fields
        self._consumer = read.consumer
        layouts = {pool.source.layout for pool in pools}
        # Rows that were sent have only the fields that are wanted, and mapped ones have all.
        self._is_uneven = len(layouts) > 1
        if self._is_uneven and len({narrowed(each, read.fields) for each in layouts}) > 1:
            raise SchemaError("The buffer's fields were reset under this read.")
        self._layout: Any = pools[0].source.layout if pools else None
        self._copied: tuple[int, list[Any]] = 0, []  # the first one's index, and some batches
        self._device = next((pool.source.device for pool in pools if pool.source.device), None)

    @property
    def unused(self) -> int:
        return (self.batches - self.given) * self.n

    def peek(self) -> Any:
        """The next Batch. None if some of its rows were evicted, and the spares have run out."""
        first, batches = self._copied
        if self.given - first >= len(batches):
            batches.clear()  # first, so that their memory can be used again
            first, batches = self._copied = self.given, self._copy_run()
        return batches[self.given - first] if batches else None

    def unused_pools(self) -> list[Pool]:
        if not self.unused:
            return []
        parts = [pool.part(self.given * self.n, self.batches * self.n) for pool in self.pools]
        return [Pool(part.source, part.selection) for part in parts if len(part.selection.ids)]

    def packed(self) -> list[Samples] | None:
        """Its one batch in the form in which it travels. None if its rows were evicted."""
        if (parts := self._parts(0, self.n)) is None:
            return None
        is_plain = not self._layout.outside and not self._view.needs_neighbours
        if is_plain and (len(parts) > 1 or self.is_mapped):
            merged = Samples.of(*_merged(parts, self.n))
            return [merged] if self._is_whole(parts) else None
        return [Samples.of(*part) for part in parts]

    def run_length(self) -> int:
        """Small batches are copied many at once, so that a batch costs no step for each shard."""
        from raybuffer.core.read.slicing import can_slice  # a shard must not import torch

        columns = self._layout.select(self._fields)
        if self._device is not None or not can_slice(self._view, columns):
            return 1
        nbytes = self.n * self._view.steps * sum(column.nbytes for column in columns)
        return max(min(_RUN_BYTES // max(nbytes, 1), self.batches - self.given), 1)

    def copy(self, count: int, assemble: Callable[[list[Part]], Any]) -> Any:
        """What `assemble` makes of the next `count` batches' samples. None, as from `peek`."""
        # The host must not even look at a torn size, so rows that have sizes are copied out first.
        columns, n = self._layout.select(self._fields), self.n
        has_sizes = any(c.axes and (c.text or self._device is None) for c in columns)
        detaches = self._is_uneven or (self.is_mapped and has_sizes)
        tries = _TRIES_UNDER_UPDATES if self._layout.mutable else math.inf
        while tries and (parts := self._parts(self.given * n, (self.given + count) * n)):
            if (batch := self._try_copy(parts, assemble, detaches)) is not None:
                return batch
            tries -= 1
        return None

    def _copy_run(self) -> list[Any]:
        from raybuffer.core.read.assembling import assembler
        from raybuffer.core.read.slicing import sliced

        def assemble(parts: list[Part]) -> Any:
            make = assembler(parts[0].source.layout, self._view, count * self.n, self._fields)
            return make(parts, self._spec.sampler.beta)

        if (batch := self.copy(count := self.run_length(), assemble)) is None:
            return []
        if self._consumer is not None:  # whose blocks have one batch
            batch.consumer = self._consumer
        return [batch] if count == 1 else sliced(batch, count)

    def _try_copy(
        self, parts: list[Part], assemble: Callable[[list[Part]], Any], detaches: bool
    ) -> Any:
        """None if the rows were overwritten or updated meanwhile."""
        revisions = None
        if self._layout.mutable:
            revisions = [pool.mapping.revisions() if pool.mapping else 0 for pool in self.pools]
        copies = parts
        try:
            if detaches:
                copies = [self._detached(part) for part in parts if len(part.selection.ids)]
                if not self._is_whole(parts, revisions):
                    return None
            batch = assemble([self._on_device(part) for part in copies])
        except CheckpointError:  # compressed bytes that are overwritten look damaged
            if self._is_whole(parts, revisions):
                raise
            return None
        return batch if detaches or self._is_whole(parts, revisions) else None

    def _parts(self, start: int, stop: int) -> list[Part] | None:
        parts = [pool.part(start, stop) for pool in self.pools]
        for index, pool in enumerate(self.pools):
            if pool.mapping is None or (floor := pool.mapping.floor()) <= pool.oldest:
                continue
            selection = parts[index].selection
            if evicted := np.count_nonzero(selection.oldest < floor):
                self.evicted += int(evicted)
                mended = pool.replaced(selection, floor, self._spec.sampler.is_distinct)
                if mended is None:
                    return None
                parts[index] = parts[index]._replace(selection=mended)
        return parts

    def _is_whole(self, parts: list[Part], revisions: list[int] | None = None) -> bool:
        """Whether the shards have changed none of the rows that were just copied."""
        for index, (pool, part) in enumerate(zip(self.pools, parts, strict=True)):
            if pool.mapping is not None:
                part.source.settle()
                floor, ids = pool.mapping.floor(), part.selection.oldest
                if floor > pool.oldest and len(ids) and ids.min() < floor:
                    return False
                if revisions and pool.mapping.is_revised(part.selection, revisions[index]):
                    return False
        return True

    def _detached(self, part: Part) -> Part:
        return Part(*detach(part.source, self._view, part.selection, self._fields), part.places)

    def _on_device(self, part: Part) -> Part:
        """If some rows are mapped on a GPU, those that were sent join them there."""
        if self._device is None or part.source.device is not None:
            return part
        from raybuffer.core.memory.device import DeviceSource

        return part._replace(source=DeviceSource.copy_of(part.source, self._device))


def _merged(parts: Sequence[Part], n: int) -> tuple[Source, Selection]:
    """Plain rows in one piece, since each piece costs its receiver what a small batch does."""
    ids, chances = np.empty(n, np.int64), parts[0].selection.probabilities
    records = np.empty((n, parts[0].source.layout.row_bytes), np.uint8)
    chances = chances if isinstance(chances, float) else np.empty(n)
    for source, selection, places in parts:
        at = slice(None) if places is None else places
        ids[at], records[at] = selection.ids, source.host_records(selection.rows[:, 0])
        if not isinstance(chances, float):
            chances[at] = selection.probabilities
    rows = np.arange(n, dtype=np.int32)[:, None]
    merged = Source(parts[0].source.layout, records, no_refs(n), NO_BYTES)
    return merged, Selection(ids, rows, chances)
