"""The launch scripts on hosts where no Ray runs yet."""

import pytest

from tests.cluster.hosts import two_hosts
from tests.cluster.jobs import ROOT

HEAD, WORKER = "scripts/cluster/head.sh", "scripts/cluster/worker.sh"
SERVE, SLURM = "scripts/cluster/serve.sh", "scripts/cluster/slurm.sbatch"


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        ([HEAD], {}, "Usage: head.sh HOST[:PORT]"),
        ([HEAD, "alpha:port"], {}, "must be HOST or HOST:PORT"),
        ([HEAD, "alpha"], {"RAY_AUTH_MODE": "disabled"}, "Without a token"),
        ([HEAD, "alpha"], {"RAYBUFFER_NODES": "$(two)"}, "not '$(two)'"),
        ([HEAD, "localhost"], {"RAYBUFFER_NODES": "2"}, "which other hosts cannot reach"),
        ([HEAD, "alpha"], {"RAYBUFFER_CONFIG": "no such.yaml"}, "no such.yaml: cannot be read"),
        ([WORKER, "beta"], {}, "there is no token here"),
        ([WORKER, "beta"], {"RAY_AUTH_TOKEN": "t", "RAYBUFFER_TIMEOUT": "1"}, "no head answered"),
        (["raybuffer", "serve", "configs/dqn.yaml"], {}, "No Ray cluster is running"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_fails_loudly_and_leaves_no_ray(hosts, command, variables, message):
    status, said = hosts[0].run(*command, **variables)
    assert status != 0
    assert message in said and "Traceback" not in said
    assert not {"gcs_server", "raylet"} & hosts[0].processes()


def test_a_command_says_so_when_its_machine_is_no_node_of_the_cluster(hosts):
    listen = "import socket, time; s = socket.create_server(('', 6379)); print(); time.sleep(600)"
    hosts[0].start("python", "-uc", listen).stdout.readline()
    status, said = hosts[1].run("raybuffer", "ls", "--address", "alpha:6379")
    assert status == 1
    assert "this machine is not one of its nodes" in said


@pytest.fixture
def old_ray(tmp_path):
    """Variables under which the installed Ray passes for the last one without tokens."""
    (tmp_path / "ray-2.51.1.dist-info").mkdir()
    (tmp_path / "ray-2.51.1.dist-info/METADATA").write_text("Name: ray\nVersion: 2.51.1\n")
    return {"PYTHONPATH": f"{tmp_path}:{ROOT}"}


@pytest.mark.parametrize(
    "command",
    [[HEAD, "alpha"], [WORKER, "alpha"], [SERVE], ["bash", SLURM]],
    ids=["head", "worker", "serve", "slurm"],
)
def test_a_ray_without_tokens_is_refused(hosts, old_ray, command):
    status, said = hosts[0].run(*command, SLURM_SUBMIT_DIR=str(ROOT), **old_ray)
    assert status == 1
    assert "Ray 2.51.1 has no token authentication, which came in Ray 2.52" in said
    assert "RAYBUFFER_ALLOW_NO_TOKEN=1" in said


def test_a_ray_without_tokens_can_be_allowed_with_a_warning(hosts, old_ray):
    allowed = old_ray | {"RAYBUFFER_ALLOW_NO_TOKEN": "1", "RAYBUFFER_TIMEOUT": "1"}
    _, said = hosts[0].run(WORKER, "beta", **allowed)
    assert "warning: Ray 2.51.1 has no token authentication" in said
    assert "no head answered" in said  # so it asked for no token
