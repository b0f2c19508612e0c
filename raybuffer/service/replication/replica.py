"""A replica: it writes a shard's shipments into files of its own, and knows nothing of rows."""

import os
from typing import Any

import numpy as np

from raybuffer.core.errors import Error, PlacementError
from raybuffer.core.memory.regions import Region
from raybuffer.core.memory.spans import fit, scatter
from raybuffer.core.spec import Disk, device_of
from raybuffer.service import protocol as p
from raybuffer.service.shard import kept_files
from raybuffer.service.shard.durable import committed_regions
from raybuffer.service.shard.kept_files import JOURNALS, SEAL, TRAILS, Files, is_region, new_file
from raybuffer.service.shard.trail import left_in


class Replica:
    def __init__(self, storage: Any, keeper: Any, epoch: int) -> None:
        self._storage, self._keeper = storage, keeper
        self._latest = epoch, 0  # the number of the last request, and its result
        self._result: p.Result = None
        nothing, nowhere = np.empty(0, np.uint8), np.empty(0, np.int64)
        fit(nowhere, nowhere, 0, 0)  # loads the kernels before any write must wait for them
        scatter(nothing, nowhere, nowhere, nothing)
        self._has_joined = False
        self._files: Files = {}
        self._regions: dict[str, Region] = {}
        # The regions that its journal stands for, or None while it has no whole copy.
        self._committed: set[str] | None = None

    async def answer(self, call: p.Call) -> p.Reply:
        epoch, sequence = call.client, call.first
        if (epoch, sequence) < self._latest:
            return p.Reply([p.Failure.of(Error("It follows a newer process of its shard."))])
        if (epoch, sequence) > self._latest:
            self._latest = epoch, sequence
            try:
                self._result = self._answer(*call.requests)
            except Exception as error:
                self._result = p.Failure.of(error)
        return p.Reply([self._result])

    def replace_dead_keeper(self) -> None:
        if self._has_joined and self._keeper.is_missing():
            self._keeper.hold(self._files)

    def _answer(self, request: p.Request) -> p.Result:
        match request:
            case p.Join():
                return self._join(request.keeps_files)
            case p.Ship() if self._has_joined:
                self._write(request)
                return None
            case p.Recover() if self._has_joined:
                return _next_piece(request.file, self._files[request.file], request.start)
        raise Error("It has been started anew.")

    def _join(self, keeps_files: bool) -> p.Holding:
        """The keeper's files may be a shard's own, which has since restarted elsewhere.

        They are taken only now, since a shard that was given up may have started this process on
        the very node of its successor.
        """
        if not self._has_joined:
            self._files = self._keeper.take_over()
            if is_whole(self._files, self._storage):
                self._committed = committed_regions(self._files)
        if self._committed is None or not keeps_files:
            self._start_empty()
        else:
            self._files[SEAL] = self._files.get(SEAL) or new_file(SEAL, self._storage)
            kept_files.seal(self._files, True)
            self._keep_regions(self._committed)  # any other may be half swept
        self._keeper.hold(self._files)
        if obstacle := self._keeper.obstacle:
            raise PlacementError(f"Its rows could not pass to a shard, since {obstacle}")
        self._has_joined = True
        names = [] if self._committed is None else [*JOURNALS, *sorted(self._committed)]
        trail = left_in(self._files[name] for name in TRAILS if name in self._files)
        return p.Holding({name: kept_files.size_of(self._files[name]) for name in names}, trail)

    def _start_empty(self) -> None:
        self._drop(set(self._files))
        self._files = {name: new_file(name, self._storage) for name in (*JOURNALS, SEAL)}
        self._committed = None

    def _write(self, shipment: p.Ship) -> None:
        """What may fail comes before the seal is broken."""
        targets = [self._region_for(patch) for patch in shipment.patches]
        patched = {patch.file for patch in shipment.patches}
        kept_files.seal(self._files, False)
        for patch, target in zip(shipment.patches, targets, strict=True):
            scatter(patch.data, patch.offsets, patch.sizes, target.array)
        if shipment.journal is not None:
            self._write_journal(*shipment.journal)
            self._committed = patched
            self._drop(self._files.keys() & TRAILS)
        kept_files.seal(self._files, self._committed is not None)
        self._keep_regions(patched | (self._committed or set()))

    def _region_for(self, patch: p.Patch) -> Region:
        if not (is_region(patch.file) and is_sound(patch)):
            raise Error("A shipment's arrays do not fit each other.")
        if patch.file not in self._files:
            self._files[patch.file] = new_file(patch.file, self._storage)
            self._keeper.hold(self._files)
        if (region := self._regions.get(patch.file)) is None:
            disk = self._storage if isinstance(self._storage, Disk) else None
            region = Region(patch.nbytes, self._files[patch.file], disk, expected=1)
            self._regions[patch.file] = region
        region.grow(patch.nbytes)
        return region

    def _write_journal(self, index: int, offset: int, entries: np.ndarray) -> None:
        for name in JOURNALS if offset == 0 else ():
            self._files[name].truncate(0)
        kept_files.write_at(self._files[JOURNALS[index]], offset, entries)

    def _keep_regions(self, names: set[str]) -> None:
        self._drop(set(filter(is_region, self._files)) - names)

    def _drop(self, names: set[str]) -> None:
        if names:
            dropped = {name: self._files.pop(name) for name in names}
            self._regions = {k: v for k, v in self._regions.items() if k not in names}
            self._keeper.hold(self._files)  # first, since half-erased files would look whole
            kept_files.erase(dropped)


def is_whole(files: Files, storage: Any) -> bool:
    """A GPU shard's own files lack its rows."""
    return kept_files.is_intact(files) and (SEAL in files or not device_of(storage))


def is_sound(patch: p.Patch) -> bool:
    """The kernel that writes it checks no bounds."""
    offsets, sizes, data = patch.offsets, patch.sizes, patch.data
    forms = offsets.dtype, sizes.dtype, data.dtype, offsets.ndim, data.ndim, offsets.shape
    is_formed = forms == (np.int64, np.int64, np.uint8, 1, 1, sizes.shape)
    return is_formed and fit(offsets, sizes, patch.nbytes, len(data))


def _next_piece(name: str, file: Any, start: int) -> p.Patch | None:
    for offset, size in kept_files.pieces_of(file, start):
        data = np.frombuffer(os.pread(file.fileno(), size, offset), np.uint8)
        return p.Patch(name, offset + size, np.array([offset]), np.array([size]), data)
    return None
