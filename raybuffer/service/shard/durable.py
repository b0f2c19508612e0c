"""A shard's ring, kept so that it outlives the shard's process.

A change is made in place and then committed by one journal entry, which holds the ring's counts
and the caller's receipt. Recovery goes back to the counts of the last entry, which undoes whatever
was under way; the caller's repeat then finds no receipt, and is applied.
"""

import dataclasses
import logging
import operator
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raybuffer.core.errors import Error, StorageFull
from raybuffer.core.memory.regions import Memory, Region, disk_file
from raybuffer.core.memory.storage import TOKEN
from raybuffer.core.memory.table import State
from raybuffer.core.ring.ids import era_of, next_era
from raybuffer.core.ring.opening import open_ring
from raybuffer.core.ring.ring import Ring
from raybuffer.core.spec import Disk, Spec, device_of, spec_from_json, spec_to_json
from raybuffer.service.memory_files import memory_file, why_unavailable
from raybuffer.service.notices import no_crash_survival
from raybuffer.service.recipe import Recipe
from raybuffer.service.shard.journal import Journal
from raybuffer.service.shard.keeper import Keeper
from raybuffer.service.shard.receipts import Receipts, Ticket

logger = logging.getLogger("raybuffer")

_JOURNALS = ("journal-0", "journal-1")
_counts = operator.attrgetter(*(field.name for field in dataclasses.fields(State)))


class Durable:
    ring: Ring

    def __init__(self, recipe: Recipe, index: int, keeper: Keeper) -> None:
        self._recipe, self._index = recipe, index
        self.keeper = keeper
        self.receipts = Receipts()
        self.restarts = 0
        self.loss: tuple[float, str] | None = None  # when, and what
        self.told: set[int] = set()  # the handles that have heard of it
        self.lapsed: dict[int, None] = {}  # streams that were cut, and whose writers do not know
        self.has_just_lost = False
        self.needs_summary = False  # set by whoever changes `told` or `lapsed`
        self._generation = self._era = 0
        is_restart = recipe.noted(index, "restarts") is not None
        kept = self.keeper.take_over()
        self.files = kept if is_restart else {}  # a first start that was cut short took no rows
        for name in _JOURNALS:
            self.files.setdefault(name, _memory_file(name))
        self._journal = Journal((self.files[_JOURNALS[0]], self.files[_JOURNALS[1]]))
        if entries := self._journal.read():
            self._recover(entries)
        elif is_restart:
            self.restarts = int(recipe.noted(index, "restarts") or 0) + 1
            self._start_after_loss(recipe.spec)
        elif recipe.restore is not None:
            self.restore(recipe.restore, recipe.spec)
        else:
            self.start(recipe.spec, None)
        self.keeper.hold(self.files)
        recipe.note(index, "restarts", str(self.restarts))

    def commit(self, ticket: Ticket | None = None, receipt: bytes = b"") -> None:
        if ticket is not None:
            self.receipts.keep(ticket, receipt)
        if self._journal.is_long or self.needs_summary:
            self.summarise()
        else:
            self._journal.append((self._counts(), ticket and tuple(ticket), receipt))

    def summarise(self) -> None:
        """Commits everything, including what ordinary entries leave out."""
        kept = self._generation, spec_to_json(self.ring.spec), self.restarts, self.loss
        clients = self.receipts.summary(), self.told, self.lapsed
        self._journal.begin((self._counts(), clients, kept))
        self.needs_summary = False

    def start(self, spec: Spec, state: State | None) -> None:
        """Replaces the ring with an empty one."""
        self._replace(
            lambda memory: open_ring(spec, memory, self._index, self._recipe.shards, state)
        )

    def restore(self, path: str, spec: Spec | None, new_era: bool = False) -> None:
        """Replaces the ring with a checkpoint's. Without a spec, it takes the checkpoint's too."""
        from raybuffer.core.checkpoint.load import load_ring
        from raybuffer.core.checkpoint.manifest import read_manifest

        manifest = read_manifest(path)
        spec = spec or dataclasses.replace(manifest.spec, storage=self._recipe.spec.storage)

        def load(memory: Memory) -> Ring:
            ring = load_ring(manifest, spec, memory, self._index, self._recipe.shards)
            ring.cut(list(ring.streams.positions()))
            if new_era:
                ring.state.next_id = self._fresh_id(ring.state.next_id)
            return ring

        self._replace(load)

    @property
    def crash_obstacle(self) -> str | None:
        """Why the rows would not survive this process, and the remedy."""
        if device_of(self._recipe.spec.storage):
            return 'they are on a GPU. Use storage="cpu" and read with device="cuda"'
        return self.keeper.obstacle

    def replace_dead_keeper(self) -> None:
        if self.keeper.is_missing():
            had_one = self.crash_obstacle is None
            self.keeper.hold(self.files)
            if had_one and self.crash_obstacle:
                logger.warning("%s", no_crash_survival(self.crash_obstacle))

    def region_file(self, name: str) -> Any:
        return self.files.get(f"{self._generation}/{name}")

    def erase(self) -> None:
        if self.ring.layout is not None:
            self.ring.table.storage.erase()

    def _counts(self) -> tuple[Any, int]:
        return _counts(self.ring.state), self.ring.rng.item()

    def _replace(self, build: Callable[[Memory], Ring]) -> None:
        """Builds a ring in new files. The old one stands until the new one is committed."""
        old, generation = getattr(self, "ring", None), self._generation + 1
        try:
            ring = build(self._memory(generation))
            self._stamp(ring)
            if (era := era_of(ring.state.next_id)) > self._era:
                self._era = era
                self._recipe.note(self._index, "era", str(era))
            self.keeper.hold(self.files)
            self._generation, self.ring = generation, ring
            ring.commit = self.commit
            self.summarise()
        finally:
            self._drop_other_generations()
            self.keeper.hold(self.files)
        if old is not None and old.layout is not None:
            if old.table.before_overwrite is not None:  # a checkpoint is still reading it
                old.table.before_overwrite(old.state.head)
            old.table.storage.erase()

    def _stamp(self, ring: Ring) -> None:
        if ring.layout is not None and not ring.table.header[TOKEN]:
            ring.table.header[TOKEN] = secrets.randbits(62) + 1

    def _drop_other_generations(self) -> None:
        ours = (*_JOURNALS, f"{self._generation}/")
        self.files = {name: file for name, file in self.files.items() if name.startswith(ours)}

    def _memory(self, generation: int, reopen: bool = False) -> Memory:
        storage = self._recipe.spec.storage
        disk = storage if isinstance(storage, Disk) else None

        def region(name: str, nbytes: int, expected: int) -> Region:
            if disk is None and why_unavailable():
                return Region(nbytes, expected=expected)
            key = f"{generation}/{name}"
            if not reopen:
                self.files[key] = _memory_file(name) if disk is None else disk_file(disk)
            return Region(nbytes, self.files[key], disk, expected)

        return region

    def _recover(self, entries: list[Any]) -> None:
        (counts, (receipts, self.told, self.lapsed), kept), *changes = entries
        self._generation, described, restarts, self.loss = kept
        self.restarts = restarts + 1
        self._drop_other_generations()
        self.receipts.restore(receipts)
        for _, ticket, receipt in changes:
            if ticket is not None:
                self.receipts.keep(Ticket(*ticket), receipt)
        counts, generator = changes[-1][0] if changes else counts
        spec = dataclasses.replace(spec_from_json(described), storage=self._recipe.spec.storage)
        state = State(*counts)
        self._era = era_of(state.next_id)
        if device_of(spec.storage) and (table := self.region_file("table")):
            os.pwrite(table.fileno(), bytes(8), 8 * TOKEN)  # readers must let go of the old tensors
        if device_of(spec.storage) and state.head > state.tail:
            self._start_after_loss(spec)  # the rows went with the process's hold on the device
            return
        memory = self._memory(self._generation, reopen=True)
        self.ring = open_ring(spec, memory, self._index, self._recipe.shards, state)
        self.ring.rng[0], self.ring.commit = generator, self.commit
        self.ring.recover()
        self._stamp(self.ring)
        self.summarise()

    def _start_after_loss(self, spec: Spec) -> None:
        if isinstance(spec.storage, Disk):  # or a good checkpoint would be passed over
            disk_file(spec.storage).close()
        self._era = max(self._era, int(self._recipe.noted(self._index, "era") or 0))
        self.has_just_lost = True
        self.told.clear()
        lost = f"Shard {self._index} lost its memory (restart {self.restarts})."
        for path, created in self._checkpoints():
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(created))
            gone = f"what it took after {when} is gone"
            self.loss = time.time(), f"{lost} It was restored from {path}, so {gone}."
            try:
                self.restore(path, spec, new_era=True)
                break
            except Error as error:
                if isinstance(error.__cause__ or error, StorageFull) and device_of(spec.storage):
                    raise  # to try again, once the readers have let go of the old rows
                logger.warning("Shard %d cannot restore itself: %s", self._index, error)
        else:
            self.loss = time.time(), f"{lost} There was no checkpoint, so all its rows are gone."
            self.start(spec, State(next_id=self._fresh_id(0)))
        logger.warning("%s", self.loss[1])

    def _fresh_id(self, loaded: int) -> int:
        return next_era(self._index, max(self._era, era_of(loaded)))

    def _checkpoints(self) -> list[tuple[str, float]]:
        """This service's own checkpoints and the one that it began with, newest first."""
        from raybuffer.core.checkpoint.manifest import read_manifest, series

        recipe, found = self._recipe, {}
        periodic = series(Path(recipe.checkpoints.directory)) if recipe.checkpoints else []
        for path in filter(None, {recipe.noted(0, "saved"), recipe.restore, *map(str, periodic)}):
            try:
                manifest = read_manifest(path)
            except Error as error:
                logger.warning("Shard %d passes over a checkpoint: %s", self._index, error)
                continue
            if manifest.service == recipe.token or path == recipe.restore:
                found[path] = manifest.created
        return sorted(found.items(), key=lambda item: -item[1])


def _memory_file(name: str) -> Any:
    return tempfile.TemporaryFile(buffering=0) if why_unavailable() else memory_file(name)
