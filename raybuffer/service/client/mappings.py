"""The shards' memory that this process has mapped."""

import asyncio
import contextlib
import os
import weakref
from typing import Any

from raybuffer.service import notices
from raybuffer.service.client.connection import Connection
from raybuffer.service.client.link import Link
from raybuffer.service.protocol import Token, Unmapped
from raybuffer.service.shared_memory import Mapping, Whereabouts, why_unreachable

_ANSWER_SECONDS = 2


def may_map() -> bool:
    return os.environ.get("RAYBUFFER_SHARED_MEMORY") != "0"


class Mappings:
    """By shard, and by the reader's device where the rows are on a GPU."""

    def __init__(self, link: Link, connections: list[Connection]) -> None:
        self._link, self._connections = link, connections
        self._mapped: dict[tuple[int, Any], Mapping] = {}
        self._tried: dict[tuple[int, Any], Token] = {}
        self._on_gpus: weakref.WeakSet[Mapping] = weakref.WeakSet()  # with those only a block holds

    def get(self, shard: int, device: Any = None) -> Mapping | None:
        """For any thread."""
        return self._mapped.get((shard, device))

    async def follow(self, tokens: dict[int, Token | None], device: Any) -> None:
        """Maps the memory that these tokens name, or says once why it cannot."""
        new = {i: t for i, t in tokens.items() if t and self._tried.get((i, device)) != t}
        if new:
            await asyncio.gather(*(self._map(index, token, device) for index, token in new.items()))

    def clear(self) -> None:
        self._mapped, self._tried = {}, {}
        while self._on_gpus:  # since nothing will watch their shards
            self._on_gpus.pop().release()

    def release_lost_gpus(self) -> None:
        """A dead shard's GPU memory stays taken while it is mapped, and its successor needs it."""
        for mapping in list(self._on_gpus):
            if mapping.is_abandoned():
                self._on_gpus.remove(mapping)
                mapping.release()
                for key in [key for key, each in self._mapped.items() if each is mapping]:
                    del self._mapped[key]
                    self._tried.pop(key, None)

    async def _map(self, shard: int, token: Token, device: Any) -> None:
        key, gpu = (shard, device), None
        self._mapped.pop(key, None)
        self._tried.pop(key, None)
        if device is not None:
            from raybuffer.service import cuda_ipc

            gpu = cuda_ipc.identity(device)
        with contextlib.suppress(asyncio.TimeoutError, FileNotFoundError):  # it will be tried again
            where = await asyncio.wait_for(self._link.whereabouts(shard, gpu), _ANSWER_SECONDS)
            if isinstance(where, Whereabouts):
                try:
                    self._mapped[key] = Mapping(where, device)
                    if where.on_device is not None:
                        self._on_gpus.add(self._mapped[key])
                except OSError as error:
                    where = why_unreachable(where, error)
            if isinstance(where, str):
                notices.say_once(self._link.service, notices.no_shared_memory(where))
                self._connections[shard].ask(Unmapped(where))
            if where is not None:
                self._tried[key] = token
