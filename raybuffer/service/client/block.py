"""Samples that were drawn together for several batches, and their copying into those batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raybuffer.core.errors import CheckpointError, SchemaError
from raybuffer.core.memory.storage import Source
from raybuffer.core.read.parts import Part, detach
from raybuffer.core.rows.chunk import NO_BYTES, Packed, no_refs
from raybuffer.core.rows.layout import layout_from
from raybuffer.core.spec import Spec, View
from raybuffer.core.views.selection import Selection
from raybuffer.service.protocol import Samples
from raybuffer.service.shared_memory import Mapping

_RUN_BYTES = 1 << 20  # of batches that are copied at once


class Pool:
    """Samples from one shard. The first go to `places` in the block, and the rest are spares."""

    places: np.ndarray | None = None  # int32, rising; None if this is the block's only pool

    def __init__(
        self, source: Source, selection: Selection, mapping: Mapping | None = None
    ) -> None:
        """Mapped rows are reached through their mapping alone, so that it can let go of them."""
        self._source, self.selection, self.mapping = None if mapping else source, selection, mapping
        self.used = len(selection.ids)
        self.oldest = int(selection.ids.min()) if mapping else 0

    @property
    def source(self) -> Any:
        return self._source if self.mapping is None else self.mapping.source

    @classmethod
    def of(cls, samples: Samples, mapping: Mapping | None = None, arena_bytes: int = 0) -> "Pool":
        if samples.rows is not None:
            return cls(Source(layout_from(samples.layout), *samples.rows), samples.selection())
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
        dead, spares = np.flatnonzero(selection.ids < floor), self.selection.ids[self.used :]
        usable = spares >= floor
        if is_distinct:
            usable &= ~np.isin(spares, selection.ids)
        chosen = self.used + np.flatnonzero(usable)[: len(dead)]
        if len(chosen) < len(dead):
            return None
        self.used = int(chosen[-1]) + 1
        return selection.with_samples(dead, self.selection.take(chosen))


class Block:
    def __init__(self, pools: list[Pool], spec: Spec, view: View, n: int, batches: int) -> None:
        self.pools, self.n, self.batches = pools, n, batches
        self.given = 0  # the batches that a caller has had
        self.evicted = 0  # the samples that were evicted before they were copied
        self.is_mapped = any(pool.mapping for pool in pools)
        self._spec, self._view = spec, view
        self._layout: Any = pools[0].source.layout if pools else None
        if any(pool.source.layout is not self._layout for pool in pools):
            raise SchemaError("The buffer's fields were reset under this read.")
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
        text = self._layout.text
        if len(parts) == 1 and not self.is_mapped:
            source, selection, _ = parts[0]
            return [Samples.of(text, selection, Packed(source.records, source.refs, source.blobs))]
        if not self._layout.outside and not self._view.needs_neighbours:
            merged = _merged(parts, self.n)
            return [Samples.of(text, *merged)] if self._is_whole(parts) else None
        return [Samples.of(text, s, Packed(a.records, a.refs, a.blobs), at) for a, s, at in parts]

    def _copy_run(self) -> list[Any]:
        """Small batches are copied many at once, so that a batch costs no step for each shard."""
        from raybuffer.core.read.assembling import assembler  # a shard must not import torch
        from raybuffer.core.read.slicing import can_slice, sliced

        layout, n, count = self._layout, self.n, 1
        if self._device is None and can_slice(layout):
            nbytes = n * self._view.steps * sum(column.nbytes for column in layout.columns)
            count = max(min(_RUN_BYTES // max(nbytes, 1), self.batches - self.given), 1)
        assemble = assembler(layout, self._view, count * n, None)
        beta = getattr(self._spec.sampler, "beta", 0.0)
        # The host must not even look at a torn size, so rows that have sizes are copied out first.
        on_host = [column for column in layout.outside if column.text or self._device is None]
        has_sizes = self.is_mapped and any(column.axes for column in on_host)
        while (parts := self._parts(self.given * n, (self.given + count) * n)) is not None:
            copies = (
                [self._detached(part) for part in parts if len(part.selection.ids)]
                if has_sizes
                else parts
            )
            if has_sizes and not self._is_whole(parts):
                continue
            try:
                batch = assemble([self._on_device(part) for part in copies], beta)
            except CheckpointError:  # compressed bytes that are overwritten look damaged
                if self._is_whole(parts):
                    raise
                continue
            if has_sizes or self._is_whole(parts):
                return [batch] if count == 1 else sliced(batch, count)
        return []

    def _parts(self, start: int, stop: int) -> list[Part] | None:
        parts = [pool.part(start, stop) for pool in self.pools]
        for index, pool in enumerate(self.pools):
            if pool.mapping is None or (floor := pool.mapping.floor()) <= pool.oldest:
                continue
            selection = parts[index].selection
            if evicted := np.count_nonzero(selection.ids < floor):
                self.evicted += int(evicted)
                mended = pool.replaced(selection, floor, self._spec.sampler.is_distinct)
                if mended is None:
                    return None
                parts[index] = parts[index]._replace(selection=mended)
        return parts

    def _is_whole(self, parts: list[Part]) -> bool:
        """Whether the shards have overwritten none of the rows that were just copied."""
        for pool, part in zip(self.pools, parts, strict=True):
            if pool.mapping is not None:
                part.source.settle()
                floor, ids = pool.mapping.floor(), part.selection.ids
                if floor > pool.oldest and len(ids) and ids.min() < floor:
                    return False
        return True

    def _detached(self, part: Part) -> Part:
        packed, selection = detach(part.source, self._view, part.selection)
        return Part(Source(part.source.layout, *packed), selection, part.places)

    def _on_device(self, part: Part) -> Part:
        """If some rows are mapped on a GPU, those that were sent join them there."""
        if self._device is None or part.source.device is not None:
            return part
        from raybuffer.core.memory.device import DeviceSource

        return part._replace(source=DeviceSource.copy_of(part.source, self._device))


def _merged(parts: Sequence[Part], n: int) -> tuple[Selection, Packed]:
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
    return Selection(ids, rows, chances), Packed(records, no_refs(n), NO_BYTES)
