"""Ending a service, from any process on the cluster."""

import contextlib
import time
from typing import Any

import ray

from raybuffer.service.recipe import Recipe, find_actor, is_up

# The actors of the services that this process started. Ray would end them with their last handle.
STARTED: dict[str, list[Any]] = {}


def tear_down(recipe: Recipe, gently: bool = True) -> None:
    shards = _existing([recipe.shard_name(index) for index in range(recipe.shards)])
    if gently and (closing := [shard.close.remote() for shard in shards if is_up(shard)]):
        ray.wait(closing, num_returns=len(closing), timeout=5)
    keepers = STARTED.pop(recipe.token, [])
    if shards and not keepers:  # else the name may by now be another service's
        keepers = _existing([recipe.keeper_name(index) for index in range(recipe.shards)])
    for actor in shards + keepers:
        ray.kill(actor, no_restart=True)
    if recipe.own_group is not None:
        ray.util.remove_placement_group(recipe.own_group)
    recipe.forget_notes()
    deadline = time.monotonic() + 5  # so that the name can be taken again as soon as this returns
    while shards and _existing([recipe.keeper_name(0)]) and time.monotonic() < deadline:
        time.sleep(0.01)


def _existing(names: list[str]) -> list[Any]:
    actors = []
    for name in names:
        with contextlib.suppress(ValueError):
            actors.append(find_actor(name))
    return actors
