"""What replication needs from Ray: its verdicts, its store, and replicas that it has placed."""

import asyncio
import contextlib
import functools
import json
import os
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybuffer.core.errors import Closed
from raybuffer.service.carriers import Carrier
from raybuffer.service.cluster import nodes
from raybuffer.service.cluster.ray_link import RayLink
from raybuffer.service.cluster.replica_actor import ReplicaActor
from raybuffer.service.recipe import NAMESPACE, Recipe, actor_or_none
from raybuffer.service.replication.roster import Roster

Value = TypeVar("Value")


class RayArbiter:
    def __init__(self, recipe: Recipe, index: int) -> None:
        context = ray.get_runtime_context()
        self._recipe, self._index, self.node = recipe, index, context.get_node_id()
        self._actor = context.get_actor_id()
        self._group: Any = ray.util.get_current_placement_group()
        self._signature = secrets.token_hex(8)

    async def roster(self) -> Roster:
        return await _patiently(self._latest)

    async def enter(self, roster: Roster) -> bool:
        entry = json.dumps([self._signature, roster.nodes])
        note = self._index, f"roster/{roster.epoch}", entry
        return await _patiently(self._recipe.note_first, *note) == entry

    async def is_alive(self, node: str) -> bool:
        return any(each["NodeID"] == node for each in await _patiently(nodes.nodes))

    async def spare_node(self) -> str | None:
        others = [node for node in await _patiently(self._bundles) if node != self.node]
        return others[self._index % len(others)] if others else None

    async def has_replica(self, node: str) -> bool:
        return await self._find(node) is not None

    async def start_replica(self, node: str) -> None:
        await _patiently(self._start, node)

    async def end_replica(self, node: str) -> None:
        if (replica := await self._find(node)) is not None:
            await _patiently(ray.kill, replica)

    async def connect(self, node: str) -> Carrier:
        if (replica := await self._find(node)) is None:
            raise Closed("The replica has ended.")
        return await RayLink(self._recipe, {self._index: replica}).connect(self._index)

    def resign(self) -> None:
        os._exit(1)

    def _latest(self) -> Roster:
        if not (epoch := self._recipe.last_epoch(self._index)):
            return Roster()
        entry = self._recipe.noted(self._index, f"roster/{epoch}") or ""
        return Roster(epoch, tuple(json.loads(entry)[1]))

    def _bundles(self) -> dict[str, int]:
        """One of the group's on each living node."""
        homes = nodes.homes_of(self._group)
        living = {each["NodeID"] for each in nodes.nodes()}
        return {node: bundle for bundle, node in sorted(homes.items()) if node in living}

    def _start(self, node: str) -> None:
        if (bundle := self._bundles().get(node)) is None:
            return
        options = _actor_class().options(
            name=self._recipe.replica_name(self._index, node),
            namespace=NAMESPACE,
            lifetime="detached",  # or it would die with this process
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
            num_cpus=0,  # so that the shard can restart in its bundle
            enable_task_events=False,
        )
        with contextlib.suppress(ValueError):  # there is one
            options.remote(self._recipe, self._index, node, self._actor)

    async def _find(self, node: str) -> Any:
        return await _patiently(actor_or_none, self._recipe.replica_name(self._index, node))


async def _patiently(call: Callable[..., Value], *arguments: Any) -> Value:
    """Ray's own calls block, and give up if the head is silent for long."""
    while True:
        with contextlib.suppress(ray.exceptions.RayError):
            return await asyncio.to_thread(call, *arguments)
        await asyncio.sleep(1)


@functools.cache
def _actor_class() -> Any:
    return ray.remote(ReplicaActor)
