"""One cluster on two hosts that share no memory, started by head.sh and worker.sh."""

import contextlib
import json
import socket
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import ray

import raybuffer as rb
from tests.cluster.hosts import SMALL_NODE, finish, two_hosts
from tests.cluster.nodes import eventually

# The second is for a Ray too old to have tokens, and must not turn them off in any other.
TOKEN = {"RAY_AUTH_TOKEN": "a-token-for-tests", "RAYBUFFER_ALLOW_NO_TOKEN": "1"}
HEAD, WORKER = "scripts/cluster/head.sh", "scripts/cluster/worker.sh"
EXAMPLE = "scripts/examples/named_buffer.py"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as (alpha, beta):
        # The worker comes first, so it has to wait for the head.
        more = '--resources={"beta": 9}', "--num-gpus=2"
        worker = beta.start(WORKER, "alpha", *SMALL_NODE, *more, **TOKEN)
        options = *SMALL_NODE, "--include-dashboard=false"
        status, said = alpha.run(HEAD, "alpha", *options, RAYBUFFER_NODES="2", **TOKEN)
        assert status == 0, said
        assert finish(worker)[0] == 0
        on_alpha, on_beta = alpha.job(**TOKEN), beta.job(**TOKEN)
        for job in (on_alpha, on_beta):
            job(lambda: bool(ray.init(address="auto")))
        yield SimpleNamespace(alpha=alpha, beta=beta, said=said, on_alpha=on_alpha, on_beta=on_beta)
        on_alpha.close()
        on_beta.close()


def test_the_scripts_end_with_the_example_running_on_both_hosts(cluster):
    assert "Workers on alpha, beta wrote; this job read 6,400 samples." in cluster.said
    assert '"replay" holds 4,000 rows on 2 node(s).' in cluster.said
    assert TOKEN["RAY_AUTH_TOKEN"] not in cluster.said


def test_the_buffer_outlives_the_scripts_and_is_found_from_the_other_host(cluster):
    status, said = cluster.beta.run("raybuffer", "stats", "replay", "--json", **TOKEN)
    assert status == 0, said
    assert json.loads(said.splitlines()[-1])["size"] == 4000


def test_the_cluster_refuses_another_token(cluster):
    status, said = cluster.beta.run("raybuffer", "ls", RAY_AUTH_TOKEN="another")
    assert status == 1
    assert "token is missing or incorrect" in said and "Traceback" not in said


def shared_files(process):
    """The inodes of the buffers' memory that a process maps."""
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:raybuffer" in line}
    return set()


def a_learner_maps(shard_pid):
    rows = shared_files(psutil.Process(shard_pid))
    learners = [each for each in psutil.process_iter(["name"]) if each.info["name"] == "ray::learn"]
    return any(shared_files(each) & rows for each in learners)


def test_the_examples_learner_reads_the_shards_memory_and_shares_its_gpu(cluster):
    """As under KubeRay: the driver is on the head, and the shard on a worker's (fake) GPU."""

    @cluster.on_alpha
    def shard_pid():
        replay = rb.serve(rb.Spec(1000), rb.Placement(gpus=0.25), name="near", detached=True)
        return ray.get(replay.stats()).shards[0].pid

    endless = "--workers=1", "--steps=100", "--batches=1000000000"
    example = cluster.alpha.start("python", EXAMPLE, "near", *endless, **TOKEN)
    try:
        assert cluster.on_beta(eventually, lambda: a_learner_maps(shard_pid), 120)
        # Between them they fill one GPU, and leave the other whole.
        assert cluster.on_beta(eventually, lambda: ray.available_resources()["GPU"] == 1, 20)
        assert cluster.on_beta(
            lambda: ray.get(ray.remote(num_gpus=1)(lambda: 1).remote(), timeout=60)
        )
    finally:
        cluster.on_alpha(lambda: rb.connect("near").shutdown())
        finish(example)


def write(name, first):
    """Steps whose every value can be worked out from the step's number."""
    with rb.connect(name).writer() as writer:
        for step in range(first, first + 200):
            writer.add({"step": step, "image": np.full(4096, step % 251, np.uint8)})


def read(name):
    """The first step of every window seen, once each window is found to be intact."""
    replay = rb.connect(name)
    stream = replay.batches(64, timeout=60)
    batches = [next(stream) for _ in range(20)] + [ray.get(replay.sample(64))]
    stream.close()
    for batch in batches:
        assert (batch["step"].diff() == 1).all()
        assert (batch["image"] == (batch["step"] % 251)[..., None]).all()
    return {step for batch in batches for step in batch["step"][:, 0].tolist()}


def serve_and_locate(name, placement):
    spec = rb.Spec(2000, view=rb.Window(4), sampler=rb.Prioritized(), seed=0)
    replay = rb.serve(spec, placement, name=name, detached=True)
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    return sorted(hosts[shard.node_id] for shard in ray.get(replay.stats()).shards)


@pytest.mark.parametrize(
    ("placement", "hosts"),
    [
        (rb.Placement(resources={"beta": 1}), ["beta"]),
        (rb.Placement(shards=2, strategy="STRICT_SPREAD"), ["alpha", "beta"]),
    ],
    ids=["one shard", "a shard on each host"],
)
def test_each_host_reads_what_both_hosts_wrote(cluster, placement, hosts):
    name = "-".join(hosts)
    assert cluster.on_beta(socket.gethostname) == "beta"
    assert cluster.on_alpha(serve_and_locate, name, placement) == hosts
    cluster.on_alpha(write, name, 0)
    cluster.on_beta(write, name, 1000)
    for job in (cluster.on_alpha, cluster.on_beta):
        seen = job(read, name)
        assert seen <= {*range(197), *range(1000, 1197)}
        assert min(seen) < 1000 <= max(seen) and len(seen) > 300

    @cluster.on_alpha
    def favour_one_window():
        replay = rb.connect(name)
        rows = ray.get(replay.get(ray.get(replay.ids()), ["step"]))
        replay.update_priorities(rows.ids, (rows["step"] == 1100) * 1e20)
        ray.get(replay.stats())

    assert cluster.on_alpha(read, name) == cluster.on_beta(read, name) == {1100}
    cluster.on_beta(lambda: rb.connect(name).shutdown())
