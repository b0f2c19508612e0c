"""What a Ray cluster has, and whether it may get more."""

from typing import Any

import ray
from ray._private.worker import global_worker
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup


def nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def homes_of(group: PlacementGroup) -> dict[int, str]:
    """Each bundle's node."""
    return ray.util.placement_group_table(group)["bundles_to_node_id"]


def was_started_here() -> bool:
    """Whether this process started Ray, for itself alone."""
    return global_worker.node is not None and global_worker.node.head


def session() -> str | None:
    """Names the cluster, unless this process reaches it through Ray Client."""
    return None if global_worker.node is None else global_worker.node.session_name


def has_node_types() -> bool:
    """KubeRay and Ray's current autoscaler give each node a type. Ray Client cannot see it."""
    head = internal_kv.internal_kv_get_gcs_client()
    return head is None or any(node.node_type_name for node in head.get_all_node_info().values())


def holds(has: Any, needs: dict[str, float]) -> bool:
    return all(has.get(name, 0) >= amount - 1e-9 for name, amount in needs.items())
