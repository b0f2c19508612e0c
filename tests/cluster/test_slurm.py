"""slurm.sbatch on two hosts. `srun` and `scontrol` are stand-ins, which clear up after no job."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.cluster.hosts import finish, install_stand_ins, two_hosts
from tests.cluster.jobs import PATIENCE, ROOT
from tests.cluster.nodes import eventually

RESERVE = "scripts/cluster/reserve_ports.py"
REPLICATED = "configs/cluster/replay_replicated.yaml"
# A host sees only its own processes.
END_RAYLET = """
import psutil
[raylet] = [each for each in psutil.process_iter(["name"]) if each.info["name"] == "raylet"]
raylet.kill()
"""
RAYS_HIGH_PORTS = (44217, 44227, 52365)
LISTENERS = """
import json, psutil
found = [each for each in psutil.net_connections() if each.status == "LISTEN"]
print(json.dumps([each.laddr.port for each in found]))
"""


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        install_stand_ins(both, "srun", "scontrol")
        yield both


def sbatch(head, job, **variables):
    """Starts a copy of the script on the first host, as SLURM would. It prints its pid first."""
    script = shutil.copy(ROOT / "scripts/cluster/slurm.sbatch", head.home / f"slurm_script{job}")
    slurm = {"SUBMIT_DIR": ROOT, "JOB_ID": job, "JOB_NODELIST": "nodes[1-2]"}
    slurm |= {"CPUS_PER_TASK": 2, "MEM_PER_NODE": 1024}
    variables |= {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    variables["HOSTNAME"] = head.name
    variables["RAYBUFFER_ALLOW_NO_TOKEN"] = "1"  # so that these run on an older Ray too
    # Through a file, since anything that a job left running would hold a pipe open.
    return head.start(
        "bash", "-c", 'echo $$; exec "$1" &>"$0"', log(head, job), script, **variables
    )


def log(head, job):
    return head.home / f"slurm-{job}.out"


def in_temp(host):
    """The names and modes of Ray's directories in the host's RAY_TMPDIR."""
    listed = host.run("find", "/dev/shm", "-maxdepth", "1", "-name", "ray*", "-printf", "%f %m\n")
    return dict(line.split() for line in listed[1].splitlines())


def assert_nothing_is_left(hosts):
    def running():
        names = set().union(*(host.processes() for host in hosts))
        return {name for name in names if name.startswith(("ray", "gcs_server"))}

    assert [in_temp(host) for host in hosts] == [{}, {}]
    assert not running() & {"raylet", "gcs_server"}
    assert eventually(lambda: not running(), 30), running()  # workers follow their raylet


@pytest.mark.timeout(600)  # two clusters
def test_two_jobs_share_their_nodes_and_nothing_else(hosts, tmp_path):
    head, logs, jobs = hosts[0], tmp_path / "Ray's logs", {}
    for host in hosts:
        host.give_only_on_request(RAYS_HIGH_PORTS)
    (tmp_path / "small.yaml").write_text("{name: small, capacity: 10}")
    # Each job waits to be released, and then needs its Ray. The ids have the same last digits.
    pause = 'touch "$HOME/ready$SLURM_JOB_ID" && read -r <"$HOME/go$SLURM_JOB_ID"'
    example = "python scripts/examples/named_buffer.py replay --workers 1"
    for job, variables in {
        12345: {"RAYBUFFER_RUN": pause, "RAYBUFFER_CONFIG": str(tmp_path / "small.yaml")},
        22345: {"RAYBUFFER_RUN": f"{pause} && {example} && raybuffer ls && exit 7"},
    }.items():
        os.mkfifo(head.home / f"go{job}")
        # In turn: a raylet gives up if its agent takes 15 s to start, as it may among four.
        jobs[job] = process = sbatch(head, job, RAYBUFFER_LOGS=str(logs), **variables)
        ready = head.home / f"ready{job}"
        eventually(lambda r=ready, p=process: r.exists() or p.poll() is not None, PATIENCE)
        assert ready.exists(), log(head, job).read_text()

    for host in hosts:
        modes = {name.split(".")[0]: mode for name, mode in in_temp(host).items()}
        assert modes == {"ray-12345": "700", "ray-22345": "700"}
        # The loser of a port may only note it in a log, so no job may take one of Ray's own.
        ports = json.loads(host.run("python", "-c", LISTENERS)[1])
        assert ports and [p for p in ports if p < 20_000 or p in RAYS_HIGH_PORTS] == []

    # The first is cancelled, and the second goes on.
    head.run("bash", "-c", f"kill {jobs[12345].stdout.readline()}")
    assert finish(jobs[12345])[0] != 0
    for host in hosts:
        assert [name.split(".")[0] for name in in_temp(host)] == ["ray-22345"]
    (head.home / "go22345").write_text("\n")
    status, said = finish(jobs[22345])[0], log(head, 22345).read_text()
    assert status == 7, said
    assert '"replay" holds 2,000 rows on 2 node(s).' in said
    assert "small" not in said and "ray stop'" not in said

    assert_nothing_is_left(hosts)
    kept = {each.parent.name for each in logs.glob("*/raylet.out")}
    assert kept == {f"{job}-{host.name}" for job in jobs for host in hosts}


def test_jobs_that_start_together_get_different_ports(hosts):
    first, second = (hosts[0].start("python", RESERVE, "4") for _ in range(2))
    assert len({*first.stdout.readline().split(), *second.stdout.readline().split()}) == 8
    for job in (first, second):
        job.stdout.close()
        assert job.wait(PATIENCE) == 0


def test_a_job_fails_when_a_worker_does(hosts, tmp_path):
    (tmp_path / "tools/srun").write_text("#!/bin/sh\nexit 1\n")
    assert finish(sbatch(hosts[0], 1))[0] == 1
    assert "the Ray worker on beta stopped" in log(hosts[0], 1).read_text()
    assert_nothing_is_left(hosts)


def test_a_job_with_replicas_goes_on_without_a_worker_and_keeps_its_rows(hosts):
    head, other = hosts
    example = "python scripts/examples/named_buffer.py replay --workers 1"
    pause = 'touch "$HOME/ready" && read -r <"$HOME/go"'
    count = "import raybuffer as rb; print(len(rb.connect('replay')), 'rows are left')"
    run = f'{example} && {pause} && python -c "{count}"'
    os.mkfifo(head.home / "go")
    job = sbatch(head, 1, RAYBUFFER_CONFIG=REPLICATED, RAYBUFFER_RUN=run)
    eventually(lambda: (head.home / "ready").exists() or job.poll() is not None, PATIENCE)
    assert "in 2 shards of 2 copies on 2 nodes" in log(head, 1).read_text()
    assert job.poll() is None, log(head, 1).read_text()

    other.run("python", "-c", END_RAYLET)
    assert eventually(lambda: "The job goes on" in log(head, 1).read_text())
    (head.home / "go").write_text("\n")
    status, said = finish(job)[0], log(head, 1).read_text()
    assert status == 0 and "2000 rows are left" in said, said
    assert_nothing_is_left(hosts)


def test_a_job_with_too_few_nodes_for_its_replicas_starts_nothing(hosts, tmp_path):
    (tmp_path / "tools/scontrol").write_text("#!/bin/sh\necho alpha\n")
    assert finish(sbatch(hosts[0], 1, RAYBUFFER_CONFIG=REPLICATED, RAYBUFFER_RUN="true"))[0] == 1
    assert "needs 2 nodes, but the job has 1" in log(hosts[0], 1).read_text()
    assert_nothing_is_left(hosts)


def test_a_job_avoids_a_directory_too_deep_for_sockets(hosts, tmp_path):
    deep = "/dev/shm/" + "é" * 12  # short enough in letters, but not in bytes
    (tmp_path / "tools/srun").write_text('#!/bin/sh\necho "$RAY_TMPDIR" >"$HOME/used"\n')
    finish(sbatch(hosts[0], 1, RAY_TMPDIR=deep, LC_ALL="C.UTF-8"))
    assert "too long a path for Ray's sockets" in log(hosts[0], 1).read_text()
    used = Path((hosts[0].home / "used").read_text().strip())
    assert used.parent == Path("/tmp") and not used.exists()
