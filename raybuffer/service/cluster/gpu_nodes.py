"""Putting rows on a GPU's node without reserving any of the GPU.

Even a sliver would keep a learner that asks for the whole GPU from ever starting.
"""

import inspect
from typing import Any

import ray

from raybuffer.core.spec import Spec, device_of
from raybuffer.service.cluster import nodes as cluster
from raybuffer.service.options import Placement

_SLIVER = 0.001
_NODE_ID, _GPU_TYPE = "ray.io/node-id", "ray.io/accelerator-type"


def gpus_to_see(spec: Spec, placement: Placement) -> int:
    """How many GPUs a shard's node must have, if its bundle does not see to that."""
    kind, _, index = (device_of(spec.storage) or "").partition(":")
    return int(index or 0) + 1 if kind == "cuda" and not placement.gpus else 0


def nodes_with(gpus: int) -> list[dict[str, Any]]:
    return [node for node in cluster.nodes() if node["Resources"].get("GPU", 0) >= gpus]


def confined(
    bundles: list[dict[str, float]], fit: list[dict[str, Any]], strategy: str, first: int = 0
) -> dict[str, Any]:
    """Arguments for a placement group whose bundles go on none of today's other nodes.

    `first` counts the bundles of earlier groups, so that all do not start at the same node.
    """
    wanted = {node["NodeID"] for node in fit}
    unfit = [node for node in cluster.nodes() if node["NodeID"] not in wanted]
    if not unfit:
        return {"bundles": bundles}
    if "bundle_label_selector" in inspect.signature(ray.util.placement_group).parameters:
        return {"bundles": bundles, "bundle_label_selector": [_selector(fit, unfit)] * len(bundles)}
    # An older Ray can only be given a node, by the resource that is named for its address.
    fit = [node for node in fit if cluster.holds(node["Resources"], bundles[0])] or fit
    turns = 1 if strategy.endswith("PACK") else len(fit)
    indices = range(first, first + len(bundles))
    addresses = (fit[index % turns]["NodeManagerAddress"] for index in indices)
    return {"bundles": [bundles[0] | {f"node:{address}": _SLIVER} for address in addresses]}


def _selector(fit: list[dict[str, Any]], unfit: list[dict[str, Any]]) -> dict[str, str]:
    """It names no node that is wanted, so that a new one can take a lost one's place."""
    selector = {_NODE_ID: f"!in({','.join(node['NodeID'] for node in unfit)})"}
    types = {node["Labels"].get(_GPU_TYPE) for node in fit}
    if types and all(types):
        selector[_GPU_TYPE] = f"in({','.join(sorted(types))})"
    return selector
