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
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raybuffer.core.errors import Error, StorageFull
from raybuffer.core.memory.regions import Memory, Region, disk_file
from raybuffer.core.memory.spans import ARENA, RECORDS, REGIONS
from raybuffer.core.memory.storage import TOKEN
from raybuffer.core.memory.table import State
from raybuffer.core.ring.ids import era_of, next_era
from raybuffer.core.ring.opening import open_ring
from raybuffer.core.ring.ring import Ring
from raybuffer.core.spec import Disk, Spec, device_of, spec_from_json, spec_to_json
from raybuffer.service.memory_files import why_unavailable
from raybuffer.service.notices import no_crash_survival
from raybuffer.service.recipe import Recipe
from raybuffer.service.shard.journal import Journal
from raybuffer.service.shard.keeper import Keeper
from raybuffer.service.shard.kept_files import (
    JOURNALS,
    SEAL,
    TRAILS,
    Files,
    new_file,
    pieces_of,
    region_name,
)
from raybuffer.service.shard.receipts import Receipts, Ticket
from raybuffer.service.shard.trail import Trail

logger = logging.getLogger("raybuffer")

_counts = operator.attrgetter(*(field.name for field in dataclasses.fields(State)))


class Durable:
    ring: Ring
    trail: Trail  # only if the shard is to have a replica

    def __init__(
        self, recipe: Recipe, index: int, keeper: Keeper, kept: Files | None = None
    ) -> None:
        """Recovers from the files that are given, or else from the keeper's."""
        self.recipe, self._index = recipe, index
        self.keeper = keeper
        self.receipts = Receipts()
        self.restarts = 0
        self.loss: tuple[float, str] | None = None  # when, and what
        self.told: set[int] = set()  # the handles that have heard of it
        self.lapsed: dict[int, None] = {}  # streams that were cut, and whose writers do not know
        self.has_just_lost = False
        self.needs_summary = False  # set by whoever changes `told` or `lapsed`
        self.generation = self._era = 0
        self.commits = 0  # by this process
        self.on_new_ring: Callable[[], None] = lambda: None
        is_restart = recipe.noted(index, "restarts") is not None
        kept = self.keeper.take_over() if kept is None else dict(kept)
        self.files = kept if is_restart else {}  # a first start that was cut short took no rows
        self.journal = Journal(self._pair(JOURNALS))
        if recipe.has_replicas:
            self.trail = Trail(self._pair(TRAILS))
        if entries := self.journal.read():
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
        if self.journal.is_long or self.needs_summary:
            self.summarise()
        else:
            self.journal.append((self._counts(), ticket and tuple(ticket), receipt))
            self.commits += 1

    def summarise(self) -> None:
        """Commits everything, including what ordinary entries leave out."""
        kept = self.generation, spec_to_json(self.ring.spec), self.restarts, self.loss
        clients = self.receipts.summary(), self.told, self.lapsed
        self.journal.begin((self._counts(), clients, kept))
        self.needs_summary, self.commits = False, self.commits + 1

    def start(self, spec: Spec, state: State | None) -> None:
        """Replaces the ring with an empty one."""
        self._replace(
            lambda memory: open_ring(spec, memory, self._index, self.recipe.shards, state)
        )

    def restore(self, path: str, spec: Spec | None, new_era: bool = False) -> None:
        """Replaces the ring with a checkpoint's. Without a spec, it takes the checkpoint's too."""
        from raybuffer.core.checkpoint.load import load_ring
        from raybuffer.core.checkpoint.manifest import read_manifest

        manifest = read_manifest(path)
        spec = spec or dataclasses.replace(manifest.spec, storage=self.recipe.spec.storage)

        def load(memory: Memory) -> Ring:
            ring = load_ring(manifest, spec, memory, self._index, self.recipe.shards)
            ring.cut(list(ring.streams.positions()))
            if new_era:
                ring.state.next_id = self._fresh_id(ring.state.next_id)
            return ring

        self._replace(load)

    @property
    def crash_obstacle(self) -> str | None:
        """Why the rows would not survive this process, and the remedy."""
        if not device_of(self.recipe.spec.storage):
            return self.keeper.obstacle
        if self.recipe.has_replicas:
            return "they are on a GPU, and have no replica just now. Give it a second node"
        return 'they are on a GPU. Use replicas=2, or use storage="cpu" and read with device="cuda"'

    def replace_dead_keeper(self) -> None:
        if self.keeper.is_missing():
            had_one = self.crash_obstacle is None
            self.keeper.hold(self.files)
            if had_one and self.crash_obstacle:
                logger.warning("%s", no_crash_survival(self.crash_obstacle))

    def region_file(self, name: str) -> Any:
        return self.files.get(region_name(self.generation, name))

    def erase(self) -> None:
        if self.ring.layout is not None:
            self.ring.table.storage.erase()

    def _pair(self, names: tuple[str, str]) -> tuple[Any, Any]:
        for name in set(names) - self.files.keys():
            self.files[name] = new_file(name, self.recipe.spec.storage)
        return self.files[names[0]], self.files[names[1]]

    def _counts(self) -> tuple[Any, int, float]:
        return _counts(self.ring.state), self.ring.rng.item(), self.ring.state.now()

    def _replace(self, build: Callable[[Memory], Ring]) -> None:
        """Builds a ring in new files. The old one stands until the new one is committed."""
        # Not a count, since a replica may still have files of a ring that was never committed.
        old, generation = getattr(self, "ring", None), max(self.generation + 1, _microseconds())
        try:
            ring = build(self._memory(generation))
            self._stamp(ring)
            self._note_era(ring.state.next_id)
            self.keeper.hold(self.files)
            self.generation = generation
            self._adopt(ring)
            self.summarise()
        finally:
            self._drop_other_generations()
            self.keeper.hold(self.files)
        self.on_new_ring()
        if old is not None and old.layout is not None:
            if old.table.before_overwrite is not None:  # a checkpoint is still reading it
                old.table.before_overwrite(old.state.head)
            old.table.storage.erase()

    def _adopt(self, ring: Ring) -> None:
        self.ring, ring.commit = ring, self.commit
        if ring.layout is not None and self.recipe.has_replicas:
            ring.table.storage.trail = self.trail.add

    def _note_era(self, next_id: int) -> None:
        if (era := era_of(next_id)) > self._era:
            self._era = era
            self.recipe.note(self._index, "era", str(era))

    def _stamp(self, ring: Ring) -> None:
        if ring.layout is not None and not ring.table.header[TOKEN]:
            ring.table.header[TOKEN] = secrets.randbits(62) + 1

    def _drop_other_generations(self) -> None:
        ours = (*JOURNALS, *TRAILS, SEAL, region_name(self.generation, ""))
        self.files = {name: file for name, file in self.files.items() if name.startswith(ours)}

    def _memory(self, generation: int, reopen: bool = False) -> Memory:
        storage = self.recipe.spec.storage
        disk = storage if isinstance(storage, Disk) else None

        def region(name: str, nbytes: int, expected: int) -> Region:
            if disk is None and why_unavailable():
                return Region(nbytes, expected=expected)
            key = region_name(generation, name)
            if not reopen:
                self.files[key] = new_file(key, storage)
            return Region(nbytes, self.files[key], disk, expected)

        return region

    def _recover(self, entries: list[Any]) -> None:
        (counts, (receipts, self.told, self.lapsed), kept), *changes = entries
        self.generation, described, restarts, self.loss = kept
        self.restarts = restarts + 1
        self._drop_other_generations()
        self.receipts.restore(receipts)
        for _, ticket, receipt in changes:
            if ticket is not None:
                self.receipts.keep(Ticket(*ticket), receipt)
        counts, generator, then = changes[-1][0] if changes else counts
        spec = dataclasses.replace(spec_from_json(described), storage=self.recipe.spec.storage)
        state = State(*counts)
        self._era = era_of(state.next_id)
        is_on_gpu, has_moved = device_of(spec.storage), SEAL in self.files
        if (is_on_gpu or has_moved) and (table := self.region_file("table")):
            os.pwrite(table.fileno(), bytes(8), 8 * TOKEN)  # readers must let go of the old memory
        if is_on_gpu and not has_moved and state.head > state.tail:
            self._start_after_loss(spec)  # the rows went with the process's hold on the device
            return
        memory = self._memory(self.generation, reopen=True)
        self._adopt(open_ring(spec, memory, self._index, self.recipe.shards, state))
        self.ring.rng[0] = generator
        if is_on_gpu and has_moved:
            self._fill_device()
        self.ring.recover()
        if has_moved:
            self._settle_in(then)
        self._stamp(self.ring)
        self.summarise()
        self.files.pop(SEAL, None)

    def _fill_device(self) -> None:
        for region in (RECORDS, ARENA):
            file = self.files.pop(region_name(self.generation, REGIONS[region]), None)
            for offset, size in pieces_of(file) if file else ():
                storage: Any = self.ring.table.storage
                storage.put_bytes(region, offset, os.pread(file.fileno(), size, offset))

    def _settle_in(self, then: float) -> None:
        """Readers may have had ids and draws from the other node that never reached this copy.

        The ring's clock goes on from its last commit, since this machine's is another.
        """
        state = self.ring.state
        self._era = max(self._era, int(self.recipe.noted(self._index, "era") or 0))
        state.next_id, state.clock_shift = self._fresh_id(0), then - time.monotonic()
        self._note_era(state.next_id)
        self.ring.rng[0] = secrets.randbits(63)

    def _start_after_loss(self, spec: Spec) -> None:
        if isinstance(spec.storage, Disk):  # or a good checkpoint would be passed over
            disk_file(spec.storage).close()
        self._era = max(self._era, int(self.recipe.noted(self._index, "era") or 0))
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

        recipe, found = self.recipe, {}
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


def committed_regions(files: Files) -> set[str]:
    """The files of the ring that a recovery would open."""
    _, _, (generation, *_) = Journal((files[JOURNALS[0]], files[JOURNALS[1]])).read()[0]
    return {name for name in files if name.startswith(region_name(generation, ""))}


def _microseconds() -> int:
    return int(time.time() * 1e6)
