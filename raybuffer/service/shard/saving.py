"""Checkpoints of a running service. The first shard leads them, and every shard writes its own."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from raybuffer.core.checkpoint.manifest import MANIFEST, NUMBERED, series
from raybuffer.core.checkpoint.save import Segment, Snapshot, commit, draft, reporting
from raybuffer.core.errors import CheckpointError, Error
from raybuffer.core.ring.ring import Ring
from raybuffer.service import protocol as p
from raybuffer.service.options import Checkpoints
from raybuffer.service.recipe import Recipe
from raybuffer.service.shard.durable import Durable

logger = logging.getLogger("raybuffer")

# Each thread has a heap of its own, which would keep room for a few copies of a segment.
_THREAD = ThreadPoolExecutor(1, "raybuffer-saving")


class Snapshots:
    """A shard's own part."""

    def __init__(self, durable: Durable) -> None:
        self._durable, self._lock = durable, asyncio.Lock()
        self._earlier: tuple[Ring, list[Segment]] | None = None

    async def write(self, folder: Path, is_periodic: bool) -> p.Written:
        """Reads and writes go on between segments, and while a segment's file is written."""
        async with self._lock:
            ring, earlier = self._durable.ring, self._earlier
            shared = earlier[1] if is_periodic and earlier and earlier[0] is ring else []
            snapshot = Snapshot(ring, folder, shared)
            try:
                while job := snapshot.next_job():
                    await _in_thread(job)
            finally:
                snapshot.release()
            entry = await _in_thread(snapshot.finish)
            if is_periodic:
                self._earlier = ring, snapshot.segments
            return p.Written(p.spec_text(ring.spec), entry)


class Saving:
    """The first shard's part. `ask_all` gives every shard's result."""

    def __init__(self, recipe: Recipe, ask_all: Callable[[p.Snapshot], Awaitable[Any]]) -> None:
        self._recipe, self._ask_all, self._lock = recipe, ask_all, asyncio.Lock()

    async def save(self, path: Path, is_periodic: bool = False) -> None:
        async with self._lock:
            with draft(path) as folder:
                written = await self._ask_all(p.Snapshot(os.fsencode(folder), is_periodic))
                specs = [p.spec_from(each.spec, "cpu") for each in written]
                specs = [spec for spec in specs if spec.schema is not None] or specs
                if any(spec != specs[0] for spec in specs):
                    raise CheckpointError(f"The buffer was reset while {path} was being written.")
                entries = [each.entry for each in written]
                await _in_thread(commit, folder, specs[0], entries, self._recipe.token)
            self._recipe.note(0, "saved", str(path))

    async def save_periodically(self, plan: Checkpoints) -> None:
        directory = Path(plan.directory)
        # The clock runs on across restarts, or frequent crashes would put checkpoints off for ever.
        last = float(self._recipe.noted(0, "saved at") or time.time())
        while True:
            self._recipe.note(0, "saved at", str(last))
            await asyncio.sleep(last + plan.every_seconds - time.time())
            try:
                with reporting(directory):
                    done = series(directory)
                    number = int(done[-1].name.split("-")[1]) + 1 if done else 1
                    await self.save(directory / f"checkpoint-{number:08}", is_periodic=True)
                    await _in_thread(_prune, directory, plan.keep)
            except Error as error:
                logger.warning("A periodic checkpoint failed, and will be tried again: %s", error)
            last = time.time()


def _in_thread(work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future(_THREAD.submit(work, *arguments))


def _prune(directory: Path, keep: int) -> None:
    kept = series(directory)[-keep:]
    for path in directory.iterdir():
        if NUMBERED.fullmatch(path.name) and path not in kept:
            (path / MANIFEST).unlink(missing_ok=True)  # first, so that no half of one looks whole
            shutil.rmtree(path, ignore_errors=True)
