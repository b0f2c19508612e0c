"""The two ways in to an actor that answers calls: its door, and a Ray call."""

import asyncio
import os
from collections.abc import Collection
from functools import cached_property
from typing import Any

import ray

from raybuffer.core.errors import Error
from raybuffer.core.memory.machine import room_for_rows
from raybuffer.service.carriers import Answer, frames
from raybuffer.service.carriers.sockets import Door, Listener
from raybuffer.service.protocol import Call


class Reachable:
    answer: Answer
    connected: Collection[int]

    async def door(self) -> Door | str:
        """Text says why it has none."""
        try:
            return await asyncio.shield(self._listening)
        except Error as error:
            return f"{str(error).rstrip('.')}. Change RAYBUFFER_PORTS on its node"

    async def carry(self, call: bytes) -> bytes:
        """For a client that cannot come through the door."""
        return frames.to_bytes(await self.answer(frames.from_bytes(call, Call)))

    @cached_property
    def _listening(self) -> asyncio.Future[Any]:
        return asyncio.ensure_future(self._listen())

    async def _listen(self) -> Door | str:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return "Ray's TLS is on, and a direct connection is not encrypted. Turn TLS off"
        self._listener = Listener(self.answer, room_for_rows().nbytes)
        self.connected = self._listener.connected
        await self._listener.open(ray.util.get_node_ip_address())
        return self._listener.door
