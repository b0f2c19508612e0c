"""A cluster of `ray.cluster_utils` nodes. Their GPUs are only numbers."""

import contextlib
import tempfile
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from tests.cluster.jobs import Job, environment

_RUNNING = []


class Nodes:
    """`job` runs functions on the cluster, and `another_job()` is a second driver."""

    def __init__(self, variables, nodes, prefix=()):
        self.job = Job(variables, prefix)
        self.environment = variables | {"RAY_ADDRESS": self.job(_start, nodes)}

    def another_job(self):
        return contextlib.closing(Job(self.environment))


@contextlib.contextmanager
def cluster_of(variables=(), prefix=(), /, **nodes):
    """Each keyword names a node and gives its options. The first is the head.

    The cluster runs with those `variables` in its environment, under the command `prefix`.
    """
    # Not under pytest's tmp_path, which is too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="rb", ignore_cleanup_errors=True) as directory:
        settings = {
            "RAY_AUTH_TOKEN": "a-token-for-tests",
            "RAY_TMPDIR": directory,
            **dict(variables),
        }
        cluster = Nodes(environment(Path(directory), **settings), nodes, prefix)
        with contextlib.closing(cluster.job):
            yield cluster


def _start(nodes):
    cluster = Cluster()  # which ends its nodes when the job exits
    _RUNNING.append(cluster)
    head = {"include_dashboard": False, "_system_config": {"metrics_report_interval_ms": 500}}
    for name, options in nodes.items():
        cluster.add_node(node_name=name, object_store_memory=100_000_000, **options, **head)
        if head:  # before any other node exists, or an older Ray may attach this driver to that
            ray.init(address=cluster.address)
        head = {}
    return cluster.address


def nodes_of(replay):
    """The name of each shard's node."""
    names = {node["NodeID"]: node["NodeName"] for node in ray.nodes()}
    return [names[shard.node_id] for shard in ray.get(replay.stats()).shards]


def homes_of(group):
    """The name of each bundle's node."""
    names = {node["NodeID"]: node["NodeName"] for node in ray.nodes()}
    homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return [names.get(homes[index]) for index in sorted(homes)]


def live_groups():
    table = ray.util.placement_group_table()
    return [group for group in table.values() if group["state"] != "REMOVED"]


def eventually(is_so, seconds=60):
    """Ray frees and reports things a little after the fact."""
    deadline = time.monotonic() + seconds
    while not (result := is_so()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def is_all_free():
    total, free = ray.cluster_resources(), ray.available_resources()
    names = ("CPU", "GPU", "memory", "ssd")
    return not live_groups() and all(total.get(name) == free.get(name) for name in names)
