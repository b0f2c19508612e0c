"""What a restarted shard does before it opens its files: it sees that they are a current copy.

Ray may have started it on its old node, on its replica's, or on one that has neither. Only the
roster says which copies count, so an outdated or an empty one never replaces a good one.
"""

import asyncio
import contextlib
import logging
from typing import Any

from raybuffer.service import protocol as p
from raybuffer.service.replication.line import Gone, Line
from raybuffer.service.replication.replica import is_whole
from raybuffer.service.replication.roster import Arbiter, Roster, enter_or_step_down
from raybuffer.service.shard import kept_files
from raybuffer.service.shard.kept_files import SEAL, TRAILS, Files, new_file

logger = logging.getLogger("raybuffer")

_RETRY_SECONDS = 1


class Succession:
    def __init__(self, arbiter: Arbiter, keeper: Any, shard: int, storage: Any) -> None:
        self._arbiter, self._keeper, self._shard, self._storage = arbiter, keeper, shard, storage
        self._node = arbiter.node
        self._roster = Roster()
        self._files: Files = {}

    async def run(self) -> tuple[Roster, Files]:
        """Gives the best files that there are, and their roster. It may be tried again."""
        if not self._roster.epoch:  # or an earlier try has done this
            self._roster = await self._arbiter.roster()
            await self._enter(*self._roster.nodes)  # from now on, no predecessor can enter one
        await self._relieve_replica()
        self._files, others = self._keeper.take_over(), self._roster.besides(self._node)
        if self._node not in self._roster.nodes or not kept_files.is_intact(self._files):
            self._discard_own()
        if not is_whole(self._files, self._storage):
            others = await self._fetch_from_any(others)
        for name in set(TRAILS) - self._files.keys():  # kept from now, since a recovery adds to it
            self._files[name] = new_file(name, self._storage)
        self._keeper.hold(self._files)
        await self._enter(self._node, *others)
        return self._roster, self._files

    async def _enter(self, *nodes: str) -> None:
        self._roster = self._roster.followed_by(*nodes)
        await enter_or_step_down(self._arbiter, self._roster, self._shard)

    async def _relieve_replica(self) -> None:
        """The new epoch stops any shipment, so it is not ended in the middle of one."""
        if await self._arbiter.has_replica(self._node):
            line = Line(self._arbiter, self._shard, self._node)
            with contextlib.suppress(Gone):
                await line.watch(line.ask(self._roster.epoch, p.Join(keeps_files=True)))
            await self._arbiter.end_replica(self._node)

    async def _fetch_from_any(self, nodes: list[str]) -> list[str]:
        """Gives the node that it copied. While one lives, its memory may outlast any failure."""
        for node in nodes:
            while await self._arbiter.is_alive(node):
                await self._arbiter.start_replica(node)
                line = Line(self._arbiter, self._shard, node)
                try:
                    if await line.watch(self._fetch(line)):
                        return [node]
                    break
                except Gone as why:
                    logger.warning("Shard %d cannot yet copy its replica: %s.", self._shard, why)
                    await self._arbiter.end_replica(node)
                    await asyncio.sleep(_RETRY_SECONDS)
        return []

    async def _fetch(self, line: Line) -> bool:
        epoch = self._roster.epoch
        if not (sizes := (await line.ask(epoch, p.Join(keeps_files=True))).files):
            return False
        self._discard_own()
        files = {name: new_file(name, self._storage) for name in (*sizes, SEAL)}
        for name, size in sizes.items():
            files[name].truncate(size)
            start = 0
            while piece := await line.ask(epoch, p.Recover(name, start)):
                kept_files.write_at(files[name], piece.offsets.item(0), piece.data)
                start = piece.nbytes
        kept_files.seal(files, True)
        self._files = files
        return True

    def _discard_own(self) -> None:
        self._keeper.hold({})
        kept_files.erase(self._files)
        self._files = {}
