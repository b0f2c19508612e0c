"""Checkpoints of a running service. The first shard leads them, and every shard writes its own."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raybuffer.core.checkpoint.manifest import MANIFEST, NUMBERED, series
from raybuffer.core.checkpoint.save import Segment, Snapshot, commit, draft, reporting
from raybuffer.core.errors import CheckpointError, Error
from raybuffer.core.ring.ring import Ring
from raybuffer.service.options import Checkpoints

if TYPE_CHECKING:
    from raybuffer.service.shard.actor import Shard

logger = logging.getLogger("raybuffer")


class Saving:
    def __init__(self, shard: "Shard") -> None:
        self._shard = shard
        self._leading, self._writing = asyncio.Lock(), asyncio.Lock()
        self._earlier: tuple[Ring, list[Segment]] | None = None
        # Each thread has a heap of its own, which would keep room for a few copies of a segment.
        self._thread = ThreadPoolExecutor(1, "raybuffer-saving")

    def _in_thread(self, work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(work, *arguments))

    async def save(self, path: Path, is_periodic: bool = False) -> None:
        shard = self._shard
        async with self._leading:
            with draft(path) as folder:
                answers = await shard.peers.every("snapshot", str(folder), is_periodic)
                specs = [spec for spec, _ in answers if spec.schema is not None] or [
                    shard.ring.spec
                ]
                if any(spec != specs[0] for spec in specs):
                    raise CheckpointError(f"The buffer was reset while {path} was being written.")
                entries = [entry for _, entry in answers]
                await self._in_thread(commit, folder, specs[0], entries, shard.recipe.token)
            shard.recipe.note(0, "saved", str(path))

    async def snapshot(self, folder: Path, is_periodic: bool) -> tuple[Any, dict[str, Any]]:
        """Reads and writes go on between segments, and while a segment's file is written."""
        async with self._writing:
            ring, earlier = self._shard.ring, self._earlier
            shared = earlier[1] if is_periodic and earlier and earlier[0] is ring else []
            snapshot = Snapshot(ring, folder, shared)
            try:
                while job := snapshot.next_job():
                    await self._in_thread(job)
            finally:
                snapshot.release()
            entry = await self._in_thread(snapshot.finish)
            if is_periodic:
                self._earlier = ring, snapshot.segments
            return ring.spec, entry

    async def save_periodically(self, plan: Checkpoints) -> None:
        directory = Path(plan.directory)
        # The clock runs on across restarts, or frequent crashes would put checkpoints off for ever.
        last = float(self._shard.recipe.noted(0, "saved at") or time.time())
        while True:
            self._shard.recipe.note(0, "saved at", str(last))
            await asyncio.sleep(last + plan.every_seconds - time.time())
            if self._shard.peers.is_closed:
                return
            try:
                with reporting(directory):
                    done = series(directory)
                    number = int(done[-1].name.split("-")[1]) + 1 if done else 1
                    await self.save(directory / f"checkpoint-{number:08}", is_periodic=True)
                    await self._in_thread(_prune, directory, plan.keep)
            except Error as error:
                logger.warning("A periodic checkpoint failed, and will be tried again: %s", error)
            last = time.time()


def _prune(directory: Path, keep: int) -> None:
    kept = series(directory)[-keep:]
    for path in directory.iterdir():
        if NUMBERED.fullmatch(path.name) and path not in kept:
            (path / MANIFEST).unlink(missing_ok=True)  # first, so that no half of one looks whole
            shutil.rmtree(path, ignore_errors=True)
