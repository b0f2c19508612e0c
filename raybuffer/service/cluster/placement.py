"""Reserving a bundle for each copy of a shard, or saying what the cluster lacks."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybuffer.core.errors import ConfigError, Error, NotReady, PlacementError
from raybuffer.core.footprint import footprint
from raybuffer.core.memory.machine import Room, room_for_rows, size_text
from raybuffer.core.spec import Spec, device_of
from raybuffer.service.cluster import nodes as cluster
from raybuffer.service.cluster.gpu_nodes import confined, gpus_to_see, nodes_with
from raybuffer.service.cluster.nodes import holds
from raybuffer.service.options import Placement
from raybuffer.service.wait import Wait

logger = logging.getLogger("raybuffer")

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
    reservation = _Reservation(spec, placement, detached, Wait(timeout))
    if placement.group is not None:
        return reservation.in_callers_group()
    try:
        reservation.wait_for_nodes()
        if placement.replicas == 1:
            return reservation.in_one_group()
        return list(reservation.in_a_group_each())
    except BaseException:
        for group in reservation.groups:
            ray.util.remove_placement_group(group)
        raise


class _Reservation:
    """The steps of `reserve`, which share one deadline."""

    def __init__(self, spec: Spec, placement: Placement, detached: bool, wait: Wait) -> None:
        self._spec, self._placement, self._wait = spec, placement, wait
        self._bundle, self._gpus = bundle_for(spec, placement), gpus_to_see(spec, placement)
        self._lifetime = "detached" if detached else None
        self.groups: list[PlacementGroup] = []  # made so far

    def in_callers_group(self) -> list[Seat]:
        spec, placement, group = self._spec, self._placement, self._placement.group
        _bundle_indices(spec, placement, range(group.bundle_count))  # to refuse at once
        self._until(lambda: group.wait(1))  # Ray takes whole seconds only
        return _seats_in_callers_group(spec, placement)

    def wait_for_nodes(self) -> None:
        """A group can be confined only to nodes that exist, so an autoscaler is asked first."""
        wanted: dict[str, float] = {"GPU": self._gpus} if self._gpus else {}
        count = 1
        if self._placement.replicas > 1:
            wanted, count = wanted | self._bundle, self._placement.least_nodes

        def are_there() -> bool:
            return sum(holds(node["Resources"], wanted) for node in cluster.nodes()) >= count

        if are_there():
            return
        demand = ray.util.placement_group([wanted] * count, "STRICT_SPREAD")
        try:
            self._until(lambda: demand.wait(1) or are_there())
        finally:
            ray.util.remove_placement_group(demand)

    def in_one_group(self) -> list[Seat]:
        shards = self._placement.shards
        group = self._add_group(shards, self._placement.strategy, nodes_with(self._gpus))
        return [Seat(group, index) for index in range(shards)]

    def in_a_group_each(self) -> Iterator[Seat]:
        """Only a group of its own keeps a shard's copies apart, also when Ray replaces a bundle."""
        replicas, taken = self._placement.replicas, set[str]()
        for index in range(self._placement.shards):
            fit = [node for node in nodes_with(self._gpus) if node["NodeID"] not in taken]
            group = self._add_group(replicas, "STRICT_SPREAD", fit, first=index * replicas)
            if self._placement.strategy == "STRICT_SPREAD":
                taken.update(cluster.homes_of(group).values())
            yield Seat(group, _ANY_BUNDLE)
        if any(group.bundle_specs[0].keys() - self._bundle.keys() for group in self.groups):
            logger.warning(
                "This Ray can keep a bundle off some nodes only by tying it to one address, so a "
                "lost copy is made again only when a node at that address joins. Upgrade Ray, or "
                'use strategy="SPREAD" and reserve a GPU with gpus=.'
            )

    def _add_group(
        self, count: int, strategy: str, fit: list[dict[str, Any]], first: int = 0
    ) -> PlacementGroup:
        bundles = confined([self._bundle] * count, fit, strategy, first)
        group = ray.util.placement_group(**bundles, strategy=strategy, lifetime=self._lifetime)
        self.groups.append(group)
        self._until(lambda: group.wait(1))
        return group

    def _until(self, is_ready: Callable[[], Any]) -> None:
        spec, placement = self._spec, self._placement
        try:
            while not is_ready():
                self._wait.check(
                    lambda: str(_obstacle(spec, placement) or _shortfall(spec, placement))
                )
        except NotReady as error:
            raise type(_obstacle(spec, placement) or PlacementError())(str(error)) from None


def check_rooms(
    spec: Spec, placement: Placement, rooms: list[tuple[str, Room]], replicas: Iterable[str] = ()
) -> None:
    """Given each shard's node and its room there, and each replica's node.

    Ray may offer a container's whole limit.
    """
    if not (nbytes := _bytes_a_shard(spec, placement)):
        return
    known = dict(rooms)
    for node, copies in Counter([*(node for node, _ in rooms), *replicas]).items():
        room = known.get(node) or _room_on(node)
        if (needed := copies * nbytes) > room.nbytes:
            whose = ", replicas included," if placement.replicas > 1 else ""
            raise PlacementError(
                f"The rows on one node{whose} need {size_text(needed)}, but {room}. Lower the "
                f"capacity, use more shards on more nodes, or use Disk(...)."
            )


def _room_on(node: str) -> Room:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task: Any = ray.remote(lambda: room_for_rows())  # Ray takes no cached function
    try:
        return ray.get(task.options(num_cpus=0, scheduling_strategy=there).remote())
    except ray.exceptions.RayError as error:
        raise PlacementError(f"A replica's node, {node}, did not answer: {error}") from None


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
    if placement.group is None and placement.replicas > 1 and suitable < placement.least_nodes:
        return PlacementError(_too_few_nodes(spec, placement, suitable))
    return None


def _too_few_nodes(spec: Spec, placement: Placement, suitable: int) -> str:
    what, remedy = f"replicas={placement.replicas}", "replicas=1"
    if placement.least_nodes > placement.replicas:
        what += f' of {placement.shards} shards with strategy="STRICT_SPREAD"'
        remedy = 'strategy="SPREAD"' if suitable >= placement.replicas else remedy
    gpu = f'"{spec.storage}", ' if gpus_to_see(spec, placement) else ""
    return (
        f"{what} needs {placement.least_nodes} nodes that each have "
        f"{gpu}{_amounts(bundle_for(spec, placement))}, but the cluster has {suitable} such "
        f"node{'s' * (suitable != 1)}, of {len(cluster.nodes())} in all. "
        f"Add nodes, or use {remedy}."
    )


def _seats_in_callers_group(spec: Spec, placement: Placement) -> list[Seat]:
    """A shard keeps its bundle. Its replica finds one on another node, and reserves nothing."""
    homes = cluster.homes_of(placement.group)
    if (spanned := len(set(homes.values()))) < placement.replicas:
        raise PlacementError(
            f"replicas={placement.replicas} needs {placement.replicas} nodes, but the bundles of "
            f"the given group are on {spanned}. Give it {placement.replicas} bundles or more, and "
            f'strategy="STRICT_SPREAD".'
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


def _asked(spec: Spec, placement: Placement, bundle: dict[str, float]) -> str:
    gpu = f' on a node that has "{spec.storage}"' if gpus_to_see(spec, placement) else ""
    needs = (_amounts(bundle) or "a bundle") + gpu
    if placement.shards == 1:
        return f"1 shard needs {needs}"
    return f"{placement.shards} shards need {needs} each"


def _shortfall(spec: Spec, placement: Placement) -> str:
    if placement.group is not None:
        return f"The given placement group, of {placement.group.bundle_specs}, is not ready."
    bundle, nodes = bundle_for(spec, placement), len(cluster.nodes())
    total, free = ray.cluster_resources(), ray.available_resources()
    again = ", and as much on a second node for replicas=2" if placement.replicas > 1 else ""
    return (
        f"{_asked(spec, placement, bundle)}{again} (strategy {placement.strategy}), "
        f"but the cluster has {_amounts({name: total.get(name, 0) for name in bundle})} "
        f"on {nodes} node{'s' * (nodes != 1)}, with "
        f"{_amounts({name: free.get(name, 0) for name in bundle})} free."
    )
