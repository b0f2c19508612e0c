"""A replica: it writes a shard's shipments into files of its own, and knows nothing of rows."""

import os
from typing import Any

import numpy as np

from raybuffer.core.errors import Error, PlacementError
from raybuffer.core.memory.regions import Region
from raybuffer.core.memory.spans import scatter
from raybuffer.core.spec import Disk, device_of
from raybuffer.service import protocol as p
from raybuffer.service.shard import kept_files
from raybuffer.service.shard.kept_files import JOURNALS, SEAL, TRAILS, Files, is_region, new_file
from raybuffer.service.shard.trail import left_in


class Replica:
    """A call's `client` is its shard's epoch, and `first` rises from call to call."""

    def __init__(self, storage: Any, keeper: Any, epoch: int) -> None:
        self._storage, self._keeper, self._latest = storage, keeper, (epoch, 0)
        self._has_joined = self._is_whole = False
        self._files: Files = {}
        self._regions: dict[str, Region] = {}
        self._whole: set[str] = set()  # the regions that its journal stands for
        self._result: p.Result = None

    async def answer(self, call: p.Call) -> p.Reply:
        number = call.client, call.first
        if number < self._latest:
            return p.Reply([p.Failure.of(Error("It follows a newer process of its shard."))])
        if number > self._latest:
            self._latest = number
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
            self._is_whole = is_whole(self._files, self._storage)
            self._whole = set(filter(is_region, self._files))
        if not (keeps_files and self._is_whole):
            self._keeper.hold({})  # first, since half-erased files would look whole
            kept_files.erase(self._files)
            self._files = {name: new_file(name, self._storage) for name in (*JOURNALS, SEAL)}
            self._regions, self._whole, self._is_whole = {}, set(), False
        elif SEAL not in self._files:
            self._files[SEAL] = new_file(SEAL, self._storage)
            kept_files.seal(self._files, True)
        self._keeper.hold(self._files)
        if self._keeper.obstacle:
            raise PlacementError(
                f"Its rows could not pass to a shard, since {self._keeper.obstacle}"
            )
        self._has_joined = True
        names = sorted([*JOURNALS, *self._whole]) if self._is_whole else []
        trail = left_in(self._files[name] for name in TRAILS if name in self._files)
        return p.Holding({name: kept_files.size_of(self._files[name]) for name in names}, trail)

    def _write(self, shipment: p.Ship) -> None:
        """What may fail comes before the seal is broken."""
        targets = [self._region_for(patch) for patch in shipment.patches]
        names = {patch.file for patch in shipment.patches}
        kept_files.seal(self._files, False)
        for patch, target in zip(shipment.patches, targets, strict=True):
            scatter(patch.data, patch.offsets, patch.sizes, target.array)
        if shipment.journal is not None:
            self._write_journal(*shipment.journal)
            self._whole, self._is_whole = names, True
        kept_files.seal(self._files, self._is_whole)
        self._keep_only(
            {*JOURNALS, SEAL, *names, *self._whole, *(() if shipment.journal else TRAILS)}
        )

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
        write_at(self._files[JOURNALS[index]], offset, entries)

    def _keep_only(self, names: set[str]) -> None:
        if outdated := self._files.keys() - names:
            dropped = {name: self._files.pop(name) for name in outdated}
            self._regions = {k: v for k, v in self._regions.items() if k in names}
            self._keeper.hold(self._files)
            kept_files.erase(dropped)


def is_whole(files: Files, storage: Any) -> bool:
    """A GPU shard's own files lack its rows."""
    return kept_files.is_intact(files) and (SEAL in files or not device_of(storage))


def is_sound(patch: p.Patch) -> bool:
    """The kernel that writes it checks no bounds."""
    offsets, sizes, data = patch.offsets, patch.sizes, patch.data
    forms = offsets.dtype, sizes.dtype, data.dtype, offsets.ndim, data.ndim, offsets.shape
    if forms != (np.int64, np.int64, np.uint8, 1, 1, sizes.shape):
        return False
    is_outside = (
        (offsets < 0) | (sizes < 0) | (sizes > len(data)) | (offsets > patch.nbytes - sizes)
    )
    return not is_outside.any() and sizes.sum() == len(data)


def write_at(file: Any, offset: int, data: np.ndarray) -> None:
    while len(data):
        written = os.pwrite(file.fileno(), data.data, offset)
        data, offset = data[written:], offset + written


def _next_piece(name: str, file: Any, start: int) -> p.Patch | None:
    for offset, size in kept_files.pieces_of(file, start):
        data = np.frombuffer(os.pread(file.fileno(), size, offset), np.uint8)
        return p.Patch(name, offset + size, np.array([offset]), np.array([size]), data)
    return None
