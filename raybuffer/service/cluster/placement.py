"""Reserving a bundle for each shard, or saying what the cluster lacks."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from raybuffer.core.errors import ConfigError, Error, NotReady, PlacementError
from raybuffer.core.footprint import footprint
from raybuffer.core.memory.machine import Room, size_text
from raybuffer.core.spec import Spec, device_of
from raybuffer.service.cluster import nodes as cluster
from raybuffer.service.cluster.gpu_nodes import confined, gpus_to_see, nodes_with
from raybuffer.service.cluster.nodes import holds
from raybuffer.service.options import Placement
from raybuffer.service.wait import Wait

# Ray refuses an empty bundle, and a sliver of a CPU would block tasks that need whole ones.
_LEAST_MEMORY = 1 << 20
_ANY_BUNDLE = -1


class Seat(NamedTuple):
    group: PlacementGroup
    bundle: int


def bundle_for(spec: Spec, placement: Placement) -> dict[str, float]:
    """What each copy of a shard reserves."""
    bundle = {"CPU": placement.cpus, "GPU": placement.gpus, **(placement.resources or {})}
    bundle["memory"] = max(_bytes_a_shard(spec, placement), _LEAST_MEMORY)
    return {name: amount for name, amount in bundle.items() if amount}


def reserve(spec: Spec, placement: Placement, detached: bool, timeout: float | None) -> list[Seat]:
    """Where each shard goes. A failure leaves no group behind."""
    if (obstacle := _obstacle(spec, placement)) and not _may_wait_for_nodes(timeout):
        raise obstacle
    wait, gpus = Wait(timeout), gpus_to_see(spec, placement)

    def until(is_ready: Callable[[], Any]) -> None:
        try:
            while not is_ready():
                wait.check(lambda: str(_obstacle(spec, placement) or _shortfall(spec, placement)))
        except NotReady as error:
            raise type(_obstacle(spec, placement) or PlacementError())(str(error)) from None

    if placement.group is not None:
        _bundle_indices(spec, placement, range(placement.group.bundle_count))  # to refuse at once
        until(lambda: placement.group.wait(1))  # Ray takes whole seconds only
        return _seats_in_callers_group(spec, placement)
    if not nodes_with(gpus):
        demand = ray.util.placement_group([{"GPU": gpus}])  # which an autoscaler answers
        try:
            until(lambda: demand.wait(1) or nodes_with(gpus))
        finally:
            ray.util.remove_placement_group(demand)
    bundle, groups = bundle_for(spec, placement), list[PlacementGroup]()

    def add_group(count: int, strategy: str, taken: Collection[str] = ()) -> PlacementGroup:
        fit = [node for node in nodes_with(gpus) if node["NodeID"] not in taken]
        bundles, lifetime = (
            confined([bundle] * count, fit, strategy),
            "detached" if detached else None,
        )
        groups.append(ray.util.placement_group(**bundles, strategy=strategy, lifetime=lifetime))
        until(lambda: groups[-1].wait(1))
        return groups[-1]

    try:
        if placement.replicas == 1:
            group = add_group(placement.shards, placement.strategy)
            return [Seat(group, index) for index in range(placement.shards)]
        # Only a group of its own keeps a shard's copies apart, also when Ray replaces a bundle.
        taken: set[str] = set()
        for _ in range(placement.shards):
            group = add_group(placement.replicas, "STRICT_SPREAD", taken)
            taken.update(_homes(group).values() if placement.strategy == "STRICT_SPREAD" else ())
        return [Seat(group, _ANY_BUNDLE) for group in groups]
    except BaseException:
        for group in groups:
            ray.util.remove_placement_group(group)
        raise


def check_rooms(spec: Spec, placement: Placement, rooms: list[tuple[str, Room]]) -> None:
    """Given each shard's node and its room there. Ray may offer a container's whole limit."""
    for (_, room), shards in Counter(rooms).items():
        if (needed := shards * _bytes_a_shard(spec, placement)) > room.nbytes:
            raise PlacementError(
                f"The rows on one node need {size_text(needed)}, but {room}. Lower the capacity, "
                f"use more shards on more nodes, or use Disk(...)."
            )


def _bytes_a_shard(spec: Spec, placement: Placement) -> int:
    """Of host memory, which is also where the replica of rows on a GPU is."""
    if spec.storage != "cpu" and not (device_of(spec.storage) and placement.replicas > 1):
        return 0
    # How well rows compress is unknown until they are written.
    nbytes = (spec.max_bytes or 0) if spec.schema is None else footprint(spec).least
    return math.ceil(nbytes / placement.shards)


def _may_wait_for_nodes(timeout: float | None) -> bool:
    """A node may join any real cluster. To wait without an end, one must be likely to."""
    return not cluster.was_started_here() and (timeout is not None or cluster.has_node_types())


def _obstacle(spec: Spec, placement: Placement) -> Error | None:
    """What only a new node could mend."""
    gpus, bundle = gpus_to_see(spec, placement), bundle_for(spec, placement)
    if not (nodes := [node["Resources"] for node in nodes_with(gpus)]):
        wanted = "a CUDA GPU" if gpus == 1 else f"a node with {gpus} CUDA GPUs"
        return ConfigError(f'storage="{spec.storage}" needs {wanted}, but the cluster has none.')
    others = {name: amount for name, amount in bundle.items() if name != "memory"}
    most = max((node.get("memory", 0) for node in nodes if holds(node, others)), default=0)
    if placement.group is None and bundle["memory"] > most > 0:
        return PlacementError(
            f"Each shard needs {size_text(bundle['memory'])} of memory, but the largest node "
            f"offers {size_text(most)}. Lower the capacity, use more shards, or use Disk(...)."
        )
    suitable = sum(holds(node, bundle) for node in nodes)
    needed = placement.replicas * (placement.shards if placement.strategy == "STRICT_SPREAD" else 1)
    if placement.group is None and placement.replicas > 1 and suitable < needed:
        return PlacementError(
            f"replicas={placement.replicas} needs {needed} nodes, and on each "
            f"{_needs(spec, placement, bundle)}, but the cluster has {suitable} such "
            f"node{'s' * (suitable != 1)} among its {len(cluster.nodes())}."
        )
    return None


def _homes(group: PlacementGroup) -> dict[int, str]:
    """Each bundle's node."""
    return ray.util.placement_group_table(group)["bundles_to_node_id"]


def _seats_in_callers_group(spec: Spec, placement: Placement) -> list[Seat]:
    """A shard keeps its bundle. Its replica finds one on another node, and reserves nothing."""
    homes = _homes(placement.group)
    if (spanned := len(set(homes.values()))) < placement.replicas:
        raise PlacementError(
            f"replicas={placement.replicas} needs {placement.replicas} nodes, but the bundles of "
            f'the given group are on {spanned}. Make it with strategy="STRICT_SPREAD".'
        )
    fit = {node["NodeID"] for node in nodes_with(gpus_to_see(spec, placement))}
    bundles = _bundle_indices(spec, placement, [i for i in homes if homes[i] in fit])
    return [Seat(placement.group, bundle) for bundle in bundles]


def _bundle_indices(spec: Spec, placement: Placement, allowed: Iterable[int]) -> list[int]:
    """In the caller's group, shards go round the allowed bundles that have room."""
    needs = {k: v for k, v in bundle_for(spec, placement).items() if k != "memory"}
    left = {index: Counter(placement.group.bundle_specs[index]) for index in sorted(allowed)}
    chosen: list[int] = []
    for _ in range(placement.shards):
        fitting = [index for index, bundle in left.items() if holds(bundle, needs)]
        if not fitting:
            raise PlacementError(
                f"{_asked(spec, placement, needs)}, but the bundles of the given group are "
                f"{placement.group.bundle_specs}."
            )
        chosen.append(min(fitting, key=chosen.count))
        left[chosen[-1]].subtract(needs)
    return chosen


def _amounts(resources: dict[str, float]) -> str:
    return ", ".join(
        f"{size_text(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _needs(spec: Spec, placement: Placement, bundle: dict[str, float]) -> str:
    gpu = f' on a node that has "{spec.storage}"' if gpus_to_see(spec, placement) else ""
    return (_amounts(bundle) or "a bundle") + gpu


def _asked(spec: Spec, placement: Placement, bundle: dict[str, float]) -> str:
    needs = _needs(spec, placement, bundle)
    if placement.replicas > 1:
        needs += f" on {placement.replicas} nodes"
    if placement.shards == 1:
        return f"1 shard needs {needs}"
    return f"{placement.shards} shards need {needs} each"


def _shortfall(spec: Spec, placement: Placement) -> str:
    if placement.group is not None:
        return f"The given placement group, of {placement.group.bundle_specs}, is not ready."
    bundle, nodes = bundle_for(spec, placement), len(cluster.nodes())
    total, free = ray.cluster_resources(), ray.available_resources()
    return (
        f"{_asked(spec, placement, bundle)} (strategy {placement.strategy}), but the cluster has "
        f"{_amounts({name: total.get(name, 0) for name in bundle})} on {nodes} "
        f"node{'s' * (nodes != 1)}, with "
        f"{_amounts({name: free.get(name, 0) for name in bundle})} free."
    )
