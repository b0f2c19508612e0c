"""A program that reaches its cluster through a `ray://` address."""

import contextlib
import socket
from pathlib import Path

import pytest
import ray

import raybuffer as rb
from raybuffer.service.cluster.launch import names
from tests.cluster.jobs import Job, two_ports
from tests.cluster.nodes import cluster_of, eventually, is_all_free
from tests.faults.kills import kill, with_memory
from tests.faults.rows import held, numbers, rows, schema

_KEPT = []


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def both():
    """A driver on the cluster, and one outside it."""
    # Without this, the process that Ray's client server forks for a client sometimes dies at once.
    steady = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    with (
        two_ports() as (port, _),
        cluster_of(steady, head={"num_cpus": 1, "ray_client_server_port": port}) as cluster,
    ):
        logs = Path(cluster.environment["RAY_TMPDIR"], "ray/session_latest/logs")
        assert eventually(lambda: is_listening(port)), (logs / "ray_client_server.err").read_text()
        outside = Job(cluster.environment | {"RAY_ADDRESS": f"ray://127.0.0.1:{port}"})
        with contextlib.closing(outside):
            yield cluster.job, outside


def test_a_client_serves_writes_reads_and_shuts_down(both, tmp_path):
    inside, outside = both

    @outside
    def _():
        spec = rb.Spec(100, schema(), rb.Window(2), rb.Prioritized(), rb.Limit(1, 100))
        replay = rb.serve(spec, rb.Placement(2), name="far")
        assert ray.util.client.ray.is_connected()
        ids = ray.get(replay.store(rows(range(10))))
        with rb.connect("far").writer() as writer:
            writer.extend(rows(range(10, 20)))
        assert sorted(held(replay).values()) == list(range(20))
        replay.update_priorities(ids[:1], [1e20])
        assert numbers(ray.get(replay.sample(3))) == [[0, 1]] * 3
        with replay.batches(3, timeout=60) as batches:
            assert [numbers(next(batches)) for _ in range(5)] == [[[0, 1]] * 3] * 5
        assert sum(len(ray.get(ref)) for ref in replay.epochs(8)) == 18
        with pytest.raises(KeyError):
            ray.get(replay.get([10_000]))
        ray.get(replay.save(tmp_path))
        replay.shutdown()
        assert names() == []

    assert inside(eventually, is_all_free) and len(rb.Buffer.load(tmp_path)) == 20


def serve_and_sample():
    replay = rb.serve(rb.Spec(100, schema()), name="lossy")
    _KEPT.append(replay)
    ray.get(replay.store(rows([7])))
    return [numbers(ray.get(replay.sample(1))) for _ in range(9)]


def write_and_then_read():
    with _KEPT.pop() as replay:
        ray.get(replay.store(rows([10])))
        with pytest.raises(rb.DataLost):
            len(replay)
        return list(held(replay).values())


def test_a_client_hears_of_a_loss_though_a_write_came_first(both):
    inside, outside = both
    assert outside(serve_and_sample) == [[7]] * 9
    inside(lambda: kill(*with_memory(rb.connect("lossy"), 0)))
    assert outside(write_and_then_read) == [10]
