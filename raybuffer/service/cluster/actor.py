"""The Ray actor that hosts a shard. It is async, so a call that waits holds up no other."""

import asyncio
from typing import Any, NamedTuple

import ray

from raybuffer.core.memory.machine import Room, room_for_rows
from raybuffer.core.spec import Spec
from raybuffer.core.stats import ConsumerStats
from raybuffer.service.carriers import InMemory
from raybuffer.service.cluster.arbiter import RayArbiter
from raybuffer.service.cluster.ray_link import RayLink
from raybuffer.service.cluster.reachable import Reachable
from raybuffer.service.host import Host
from raybuffer.service.recipe import Recipe
from raybuffer.service.shard.keeper import Keeper
from raybuffer.service.shard.metrics import Exporter


class Conditions(NamedTuple):
    """What a shard found where it started."""

    node: str
    room: Room
    crash_obstacle: str | None


class Shard(Host, Reachable):
    def __init__(self, recipe: Recipe, index: int) -> None:
        link = RayLink(recipe, {}, (index, InMemory(self.answer)))
        context = ray.get_runtime_context()
        keeper = Keeper(recipe, index, str(context.get_actor_id()))
        arbiter = RayArbiter(recipe, index) if recipe.has_replicas else None
        super().__init__(recipe, index, keeper, link, context.get_node_id(), arbiter)
        self._exporter = Exporter(recipe.name or recipe.token, index)

    @ray.method(num_returns=2)
    async def run_witnessed(self, pickled: bytes) -> tuple[Any, None]:
        """The second ref shows whether the first has failed, without fetching a batch."""
        return await self.run(pickled), None

    async def conditions(self) -> Conditions:
        shard = await self.started()
        await self._listening
        return Conditions(self.node, room_for_rows(), shard.crash_obstacle)

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def introduce(self) -> tuple[Recipe, Spec]:
        return self.recipe, self.recipe.spec if self.shard is None else self.shard.ring.spec

    def export(self, figures: dict[str, float], consumers: dict[str, ConsumerStats]) -> None:
        self._exporter.export(figures, consumers)
