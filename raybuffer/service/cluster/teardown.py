"""Ending a service, from any process on the cluster, whether or not its shards answer."""

import json
import time
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raybuffer.service.recipe import (
    NAMED,
    NAMESPACE,
    Identity,
    Recipe,
    actor_or_none,
    bearer_of,
    find_actor,
    is_up,
    tokens_with_note,
)

# The actors of the services that this process started. Ray would end them with their last handle.
STARTED: dict[str, list[Any]] = {}


def tear_down(
    service: Identity, shards: list[Any], own_groups: Iterable[Any], gently: bool = True
) -> None:
    count = len(shards)
    # Another handle may have ended them, or they may be of a Ray that has since been shut down.
    shards = [each for index, each in enumerate(shards) if _bears(each, service.shard_name(index))]
    if gently and (closing := [shard.close.remote() for shard in shards if is_up(shard)]):
        ray.wait(closing, num_returns=len(closing), timeout=5)
    for shard in shards:
        ray.kill(shard, no_restart=True)
    # Ray ends a replica only with its placement group, which may be the caller's.
    for index, node in replicas_of(service, count):
        if (replica := actor_or_none(service.replica_name(index, node))) is not None:
            ray.kill(replica)
    STARTED.pop(service.token, None)
    for group in own_groups:
        ray.util.remove_placement_group(group)
    service.forget_notes()
    deadline = time.monotonic() + 5  # so that the name can be taken again as soon as this returns
    while shards and _bears(shards[0], service.shard_name(0)) and time.monotonic() < deadline:
        time.sleep(0.01)


def actor_names() -> list[str]:
    """Of every service on the cluster."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]


def replicas_of(service: Identity, shards: int) -> list[tuple[int, str]]:
    """The shard and the node of each replica that runs, or is about to."""
    names = actor_names()
    prefixes = enumerate(service.replica_name(index, "") for index in range(shards))
    return [
        (index, name.removeprefix(prefix))
        for index, prefix in prefixes
        for name in names
        if name.startswith(prefix)
    ]


def note_parts(recipe: Recipe, first_shard: Any) -> None:
    """Leaves word for `tear_down_named`."""
    groups = [group.id.hex() for group in recipe.own_groups]
    recipe.note(0, _parts_key(first_shard), json.dumps([recipe.shards, groups]))


def tear_down_named(name: str) -> None:
    """Asks no shard, since Ray may be killing them for the very memory that this frees.

    Raises ValueError if there is no such service.
    """
    first = find_actor(NAMED + name)
    if not (tokens := tokens_with_note(0, _parts_key(first))):  # only its name is left
        ray.kill(first, no_restart=True)
        return
    service = Identity(tokens[0], name)
    count, groups = json.loads(service.noted(0, _parts_key(first)) or "")
    shards = [first, *(actor_or_none(service.shard_name(index)) for index in range(1, count))]
    own_groups = [PlacementGroup(ray.PlacementGroupID(bytes.fromhex(each))) for each in groups]
    tear_down(service, shards, own_groups)


def _parts_key(first_shard: Any) -> str:
    return f"parts of {first_shard._actor_id.hex()}"


def _bears(actor: Any, name: str) -> bool:
    return actor is not None and bearer_of(name) == actor._actor_id.hex()
