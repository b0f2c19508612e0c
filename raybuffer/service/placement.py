"""Reserving a bundle for each shard, or saying what the cluster lacks."""

import math
from collections import Counter
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raybuffer.core.errors import ConfigError, PlacementError
from raybuffer.core.footprint import footprint
from raybuffer.core.memory import size_text
from raybuffer.core.spec import Spec, device_of
from raybuffer.service.options import Placement
from raybuffer.service.wait import Wait

# Ray refuses an empty bundle, and a sliver of a CPU would block tasks that need whole ones.
_LEAST_MEMORY = 1 << 20


def bundle_for(spec: Spec, placement: Placement) -> dict[str, float]:
    """What each shard reserves."""
    memory = 0
    if spec.storage == "cpu" and spec.schema is not None:
        memory = footprint(spec).least  # how well rows compress is unknown until they are written
    elif spec.storage == "cpu":
        memory = spec.max_bytes or 0
    bundle = {"CPU": placement.cpus, "GPU": placement.gpus, **(placement.resources or {})}
    bundle["memory"] = max(math.ceil(memory / placement.shards), _LEAST_MEMORY)
    return {name: amount for name, amount in bundle.items() if amount}


def check_cluster(spec: Spec, placement: Placement) -> None:
    """Refuses at once what no wait would bring about."""
    nodes, bundle = _nodes(), bundle_for(spec, placement)
    wants_cuda = (device_of(spec.storage) or "").startswith("cuda")
    if wants_cuda and not placement.gpus and not any(node.get("GPU") for node in nodes):
        raise ConfigError(f'storage="{spec.storage}" needs a CUDA GPU, but the cluster has none.')
    if placement.group is not None:
        return
    # An autoscaler may yet bring other resources, but not a larger node of a kind that is here.
    others = {name: amount for name, amount in bundle.items() if name != "memory"}
    suitable = [node.get("memory", 0) for node in nodes if _holds(node, others)]
    if suitable and bundle["memory"] > max(suitable) > 0:
        raise PlacementError(
            f"Each shard needs {size_text(bundle['memory'])} of memory, but the largest node "
            f"offers {size_text(max(suitable))}. Lower the capacity, use more shards, "
            f"or use Disk(...)."
        )


def reserve(
    spec: Spec, placement: Placement, detached: bool, timeout: float | None
) -> PlacementGroup:
    """The group that the shards go in. If it cannot be had, none is left behind."""
    bundle, group = bundle_for(spec, placement), placement.group
    if group is None:
        lifetime = "detached" if detached else None
        group = ray.util.placement_group(
            [bundle] * placement.shards, placement.strategy, lifetime=lifetime
        )
    wait = Wait(timeout)
    try:
        while not group.wait(1):  # Ray takes whole seconds only
            wait.check(lambda: _shortfall(placement, bundle))
    except BaseException as error:
        if placement.group is None:
            ray.util.remove_placement_group(group)
        if isinstance(error, TimeoutError):
            raise PlacementError(str(error)) from None
        raise
    return group


def bundle_indices(spec: Spec, placement: Placement) -> list[int]:
    """Each shard's bundle. In the caller's group, shards go round the bundles that have room."""
    if placement.group is None:
        return list(range(placement.shards))
    needs = {k: v for k, v in bundle_for(spec, placement).items() if k != "memory"}
    left = [Counter(bundle) for bundle in placement.group.bundle_specs]
    chosen: list[int] = []
    for _ in range(placement.shards):
        fitting = [index for index, bundle in enumerate(left) if _holds(bundle, needs)]
        if not fitting:
            raise PlacementError(
                f"{_asked(placement, needs)}, but the bundles of the given group are "
                f"{placement.group.bundle_specs}."
            )
        chosen.append(min(fitting, key=chosen.count))
        left[chosen[-1]].subtract(needs)
    return chosen


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _holds(has: Any, needs: dict[str, float]) -> bool:
    return all(has.get(name, 0) >= amount - 1e-9 for name, amount in needs.items())


def _amounts(resources: dict[str, float]) -> str:
    return ", ".join(
        f"{size_text(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _asked(placement: Placement, bundle: dict[str, float]) -> str:
    if placement.shards == 1:
        return f"1 shard needs {_amounts(bundle)}"
    return f"{placement.shards} shards need {_amounts(bundle)} each"


def _shortfall(placement: Placement, bundle: dict[str, float]) -> str:
    if placement.group is not None:
        return f"The given placement group, of {placement.group.bundle_specs}, is not ready."
    nodes, total, free = len(_nodes()), ray.cluster_resources(), ray.available_resources()
    return (
        f"{_asked(placement, bundle)} (strategy {placement.strategy}), but the cluster has "
        f"{_amounts({name: total.get(name, 0) for name in bundle})} on {nodes} "
        f"node{'s' * (nodes != 1)}, with "
        f"{_amounts({name: free.get(name, 0) for name in bundle})} free."
    )
