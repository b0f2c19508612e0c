"""A node in a container whose whole memory limit Ray offers, as under KubeRay."""

import subprocess

import pytest

import raybuffer as rb
from tests.cluster.nodes import cluster_of

LIMIT = 8 << 30
# The files of either version of cgroups, in a mount namespace. Nothing enforces the limit.
CONTAINER = f"""
mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory &&
echo {LIMIT} | tee memory.max >memory/memory.limit_in_bytes && cd "$OLDPWD" && exec "$@"
"""
PREFIX = ["unshare", "--map-root-user", "--mount", "sh", "-c", CONTAINER, "sh"]
PLAIN = {"x": rb.Field((1 << 20,), "uint8")}
STACKS = {"x": rb.Field((4, 1 << 20), "uint8", frames=4)}  # whose memory is taken only as it fills


@pytest.fixture(scope="module")
def nodes():
    if subprocess.run([*PREFIX, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    unmonitored = {"RAY_memory_monitor_refresh_ms": "0"}  # there are no figures of use to monitor
    with cluster_of(unmonitored, PREFIX, pod={"num_cpus": 0, "memory": LIMIT}) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("schema", "shards"), [(PLAIN, 1), (STACKS, 1), (PLAIN, 2)], ids=["plain", "stacks", "shards"]
)
def test_rows_that_leave_no_room_for_the_processes_are_refused(job, schema, shards):
    @job
    def _():
        with pytest.raises(rb.PlacementError, match=r"7\.\d+ GiB.* limit of 8 GiB leaves 6.6 GiB"):
            rb.serve(rb.Spec(7500, schema), rb.Placement(shards))


def test_rows_that_leave_room_are_served(job):
    @job
    def _():
        with rb.serve(rb.Spec(6500, PLAIN)) as replay:
            assert len(replay) == 0
