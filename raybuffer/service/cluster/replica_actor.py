"""The Ray actor that hosts a replica. Its shard starts it, and starts another if it dies."""

import asyncio
import contextlib
import os

import ray

from raybuffer.service.cluster.reachable import Reachable
from raybuffer.service.recipe import Recipe, bearer_of
from raybuffer.service.replication.replica import Replica
from raybuffer.service.shard.keeper import Keeper

_CHORES_SECONDS = 2


class ReplicaActor(Replica, Reachable):
    def __init__(self, recipe: Recipe, index: int, node: str, shard: str) -> None:
        """`shard` is the id of the shard's actor."""
        if ray.get_runtime_context().get_node_id() != node:  # its bundle has moved meanwhile
            os._exit(0)
        super().__init__(
            recipe.spec.storage, Keeper(recipe, index, shard), recipe.last_epoch(index)
        )
        self._chores = asyncio.ensure_future(
            self._outlive_no_shard(recipe.shard_name(index), shard)
        )

    async def _outlive_no_shard(self, name: str, shard: str) -> None:
        """Ray ends it only with its placement group, which may be the caller's."""
        while True:
            with contextlib.suppress(ray.exceptions.RayError):  # only the head is silent
                if await asyncio.to_thread(bearer_of, name) != shard:
                    os._exit(0)
            self.replace_dead_keeper()
            await asyncio.sleep(_CHORES_SECONDS)
