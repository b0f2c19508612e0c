"""Turning the shares of one reply into batches, none of which holds a torn row."""

import numpy as np

from raybuffer.core.batch import Batch
from raybuffer.core.errors import CheckpointError
from raybuffer.core.memory.device import DeviceSource
from raybuffer.core.memory.storage import Source
from raybuffer.core.read.assembling import assembler
from raybuffer.core.read.selection import Part, Selection, detach
from raybuffer.core.spec import Spec
from raybuffer.core.tensors import as_tensor
from raybuffer.service.mapping import Mapping
from raybuffer.service.wire import Share


class _Supply:
    """One share, and where its rows are."""

    def __init__(self, share: Share, mapping: Mapping | None, n: int) -> None:
        self.selection, self.places, self.spares = share.selection, share.places, share.spares
        self.mapping = mapping
        if mapping is not None:
            mapping.cover(share.arena_bytes)
        self.source = share.source() if mapping is None else mapping.source
        samples = len(share.selection.ids)
        self.bounds = range(0, samples + 1, n) if share.bounds is None else share.bounds.tolist()
        self.oldest = int(share.selection.ids.min())  # of any sample that it has given or may give

    def part(self, batch: int) -> Part:
        span = slice(self.bounds[batch], self.bounds[batch + 1])
        places = None if self.places is None else self.places[span]
        return Part(self.source, self.selection.take(span), places)

    def replace(
        self, selection: Selection, dead: np.ndarray, floor: int, distinct: bool
    ) -> Selection | None:
        """Puts spares in place of evicted samples, which amounts to a draw among the living."""
        if self.spares is None:
            return None
        usable = self.spares.ids >= floor
        if distinct:
            usable &= ~np.isin(self.spares.ids, selection.ids)
        chosen = np.flatnonzero(usable)[: len(dead)]
        if len(chosen) < len(dead):
            return None
        mended = selection.with_samples(dead, self.spares.take(chosen))
        self.spares = self.spares.take(slice(chosen[-1] + 1, None))
        return mended


class Block:
    def __init__(
        self, shares: list[Share], mappings: dict[int, Mapping], spec: Spec, n: int, beta: float
    ) -> None:
        self._supplies = [
            _Supply(share, mappings[share.shard] if share.packed is None else None, n)
            for share in shares
        ]
        self._mapped = [(i, s, s.mapping) for i, s in enumerate(self._supplies) if s.mapping]
        self.is_mapped = bool(self._mapped)
        self.batches = self.left = len(self._supplies[0].bounds) - 1
        self.casualties = 0
        self._view, self._beta, self._distinct = spec.view, beta, spec.sampler.is_distinct
        layout = self._supplies[0].source.layout
        self._assemble = assembler(layout, spec.view, n, None)
        # A torn size must not even be looked at, so rows that have sizes are copied out first.
        self._has_sizes = any(column.axes for column in layout.outside)
        device = next((s.source.device for s in self._supplies if s.source.device), None)
        self._device = device
        for supply in self._supplies:
            supply.source = self._on_device(supply.source)

    def next(self) -> Batch | None:
        """None if its rows were evicted, and there are no spares to stand in for them."""
        parts = [supply.part(self.batches - self.left) for supply in self._supplies]
        while self._mend(parts):
            if (batch := self._read(parts)) is not None:
                self.left -= 1
                return batch
        return None

    def _read(self, parts: list[Part]) -> Batch | None:
        if self._has_sizes and self._mapped:
            copies = [self._copy(part) for part in parts if len(part.selection.ids)]
            return self._assemble(copies, self._beta) if self._is_whole(parts) else None
        try:
            batch = self._assemble(parts, self._beta)
        except CheckpointError:  # compressed bytes that are overwritten look damaged
            if self._is_whole(parts):
                raise
            return None
        return batch if self._is_whole(parts) else None

    def _mend(self, parts: list[Part]) -> bool:
        for index, supply, mapping in self._mapped:
            if (floor := mapping.floor()) <= supply.oldest:
                continue
            selection = parts[index].selection
            if len(dead := (selection.ids < floor).nonzero()[0]):
                self.casualties += len(dead)
                if (mended := supply.replace(selection, dead, floor, self._distinct)) is None:
                    return False
                parts[index] = parts[index]._replace(selection=mended)
        return True

    def _is_whole(self, parts: list[Part]) -> bool:
        for index, supply, mapping in self._mapped:
            supply.source.settle()
            floor, ids = mapping.floor(), parts[index].selection.ids
            if floor > supply.oldest and len(ids) and ids.min() < floor:
                return False
        return True

    def _copy(self, part: Part) -> Part:
        packed, selection = detach(part.source, self._view, part.selection)
        return Part(self._on_device(Source(part.source.layout, *packed)), selection, part.places)

    def _on_device(self, source: Source) -> Source:
        """If some rows are mapped on a GPU, those that came by call join them there."""
        if self._device is None or source.device is not None:
            return source
        records, blobs = (as_tensor(a).to(self._device) for a in (source.records, source.blobs))
        return DeviceSource(source.layout, records, source.refs, blobs)
