"""The Ray actor that hosts a shard. It is async, so a call that waits holds up no other."""

import asyncio
import os
from functools import cached_property
from typing import Any, NamedTuple

import ray

from raybuffer.core.errors import Error
from raybuffer.core.memory.machine import Room, room_for_rows
from raybuffer.core.spec import Spec
from raybuffer.core.stats import ConsumerStats
from raybuffer.service.carriers import InMemory, frames
from raybuffer.service.carriers.sockets import Door, Listener
from raybuffer.service.cluster.ray_link import RayLink
from raybuffer.service.host import Host
from raybuffer.service.protocol import Call
from raybuffer.service.recipe import Recipe
from raybuffer.service.shard.keeper import Keeper
from raybuffer.service.shard.metrics import Exporter


class Conditions(NamedTuple):
    """What a shard found where it started."""

    node: str
    room: Room
    crash_obstacle: str | None


class Shard(Host):
    def __init__(self, recipe: Recipe, index: int) -> None:
        link = RayLink(recipe, {}, (index, InMemory(self.answer)))
        node = ray.get_runtime_context().get_node_id()
        super().__init__(recipe, index, Keeper(recipe, index), link, node)
        self._exporter = Exporter(recipe.name or recipe.token, index)

    async def door(self) -> Door | str:
        """Text says why it has none."""
        try:
            return await asyncio.shield(self._listening)
        except Error as error:
            return f"{str(error).rstrip('.')}. Change RAYBUFFER_PORTS on its node"

    async def carry(self, call: bytes) -> bytes:
        """For a client that cannot come through the door."""
        return frames.to_bytes(await self.answer(frames.from_bytes(call, Call)))

    @ray.method(num_returns=2)
    async def run_witnessed(self, pickled: bytes) -> tuple[Any, None]:
        """The second ref shows whether the first has failed, without fetching a batch."""
        return await self.run(pickled), None

    async def conditions(self) -> Conditions:
        if self.shard is None:
            raise self.obstacle or Error()
        await self._listening
        return Conditions(self.node, room_for_rows(), self.shard.durable.crash_obstacle)

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def introduce(self) -> tuple[Recipe, Spec]:
        return self.recipe, self.recipe.spec if self.shard is None else self.shard.ring.spec

    def export(self, figures: dict[str, float], consumers: dict[str, ConsumerStats]) -> None:
        self._exporter.export(figures, consumers)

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
