"""Ending a service, from any process on the cluster."""

import time
from typing import Any

import ray

from raybuffer.service.recipe import Recipe, find_actor, is_up

# The actors of the services that this process started. Ray would end them with their last handle.
STARTED: dict[str, list[Any]] = {}


def tear_down(recipe: Recipe, shards: list[Any], gently: bool = True) -> None:
    if gently and (closing := [shard.close.remote() for shard in shards if is_up(shard)]):
        ray.wait(closing, num_returns=len(closing), timeout=5)
    for shard in shards:
        ray.kill(shard, no_restart=True)
    STARTED.pop(recipe.token, None)
    if recipe.own_group is not None:
        ray.util.remove_placement_group(recipe.own_group)
    recipe.forget_notes()
    deadline = time.monotonic() + 5  # so that the name can be taken again as soon as this returns
    while shards and _bears(shards[0], recipe.shard_name(0)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _bears(actor: Any, name: str) -> bool:
    """The name may by now be another service's."""
    try:
        return find_actor(name)._actor_id == actor._actor_id
    except ValueError:
        return False
