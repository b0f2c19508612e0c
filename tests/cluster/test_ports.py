"""Which ports a shard opens: those of a given range, and none under Ray's TLS."""

import logging
import shutil
import subprocess
from contextlib import closing

import pytest
import ray

import raybuffer as rb
from raybuffer.service.cluster import private_ray
from tests.cluster.jobs import Job, environment, two_ports


def served_rows_and_doors(shards):
    notices, handler = [], logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("raybuffer").addHandler(handler)
    if not ray.is_initialized():
        private_ray.start(num_cpus=1, object_store_memory=100_000_000)
    with rb.serve(rb.Spec(64), rb.Placement(shards)) as replay:
        with replay.writer() as writer:
            writer.extend({"x": list(range(20))})
        rows = ray.get(replay.get(ray.get(replay.ids())))["x"]
        doors = ray.get([actor.door.remote() for actor in replay._actors])
    return sorted(rows.tolist()), doors, notices


def why_three_shards_cannot_start():
    with pytest.raises(rb.PlacementError) as caught:
        rb.serve(rb.Spec(64), rb.Placement(3))
    return str(caught.value)


@pytest.fixture
def ports():
    with two_ports() as reserved:
        yield reserved


def test_shards_keep_to_their_range_and_one_too_many_says_so(tmp_path, ports):
    first, last = ports
    with closing(Job(environment(tmp_path, RAYBUFFER_PORTS=f"{first}-{last}"))) as job:
        rows, doors, notices = job(served_rows_and_doors, 2)
        assert (rows, sorted(door.port for door in doors), notices) == (list(range(20)), ports, [])
        assert f"no port from {first} to {last}" in job(why_three_shards_cannot_start)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_under_rays_tls_no_shard_has_a_door_and_rows_go_by_ray_calls(tmp_path):
    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-keyout", key, "-out", certificate], check=True)
    tls = {"RAY_USE_TLS": "1", "RAY_TLS_SERVER_KEY": key}
    tls |= {"RAY_TLS_SERVER_CERT": certificate, "RAY_TLS_CA_CERT": certificate}

    with closing(Job(environment(tmp_path, **tls))) as job:
        rows, doors, (notice,) = job(served_rows_and_doors, 2)

    assert rows == list(range(20))
    assert ["TLS is on" in door for door in doors] == [True, True]
    assert "Rows travel in Ray calls" in notice and "TLS is on" in notice
