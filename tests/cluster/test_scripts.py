"""The launch scripts on hosts where no Ray runs yet. SLURM's commands are stand-ins."""

import os
import shlex
import shutil

import pytest

from tests.cluster.hosts import two_hosts
from tests.cluster.jobs import ROOT

HEAD, WORKER = "scripts/cluster/head.sh", "scripts/cluster/worker.sh"


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


def processes(host):
    return host.run("sh", "-c", "cat /proc/[0-9]*/comm")[1].split()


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
    assert not {"gcs_server", "raylet"} & set(processes(hosts[0]))


def test_a_command_says_so_when_its_machine_is_no_node_of_the_cluster(hosts):
    listen = "import socket, time; s = socket.create_server(('', 6379)); print(); time.sleep(600)"
    hosts[0].start("python", "-uc", listen).stdout.readline()
    status, said = hosts[1].run("raybuffer", "ls", "--address", "alpha:6379")
    assert status == 1
    assert "this machine is not one of its nodes" in said


def sbatch(hosts, directory, srun, *options, **variables):
    """Runs a copy of the script on the first host, as SLURM would."""
    tools = directory / "slurm"
    tools.mkdir()
    scontrol = '[ "$*" = "show hostnames nodes[1-2]" ] && printf "alpha\\nbeta\\n"'
    for name, body in {"scontrol": scontrol, "srun": srun}.items():
        (tools / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tools / name).chmod(0o755)
    script = shutil.copy(ROOT / "scripts/cluster/slurm.sbatch", tools / "slurm_script")
    job = {"SUBMIT_DIR": ROOT, "JOB_ID": 12345, "JOB_NODELIST": "nodes[1-2]", "CPUS_PER_TASK": 2}
    variables |= {f"SLURM_{name}": str(value) for name, value in job.items()}
    variables |= {"SLURM_MEM_PER_NODE": "1024", "PATH": f"{tools}:{hosts[0].environment['PATH']}"}
    # Through a file, since what a failed job leaves running would hold a pipe open.
    status, _ = hosts[0].run(
        "bash", "-c", '"$@" &>"$0"', tools / "log", script, *options, **variables
    )
    return status, (tools / "log").read_text()


def test_the_slurm_script_serves_on_both_nodes_and_exits_as_its_command_does(hosts, tmp_path):
    # srun hands its command and environment to a daemon on the other host, and ends as that does.
    step, ended = (shlex.quote(str(tmp_path / name)) for name in ("step", "ended"))
    os.mkfifo(tmp_path / "step")
    os.mkfifo(tmp_path / "ended")
    srun = f"""
        [[ $* == *--nodelist=beta* ]] || exit 1
        while [[ $1 == --* ]]; do shift; done
        {{ export -p; printf '%q ' "$@"; }} >{step}
        read -r status <{ended} && exit "$status"
    """
    hosts[1].start("bash", "-c", f"(. {step}) &>>{step}.log; echo $? >{ended}")
    command = "python scripts/examples/named_buffer.py replay --workers 1 && exit 7"
    status, said = sbatch(hosts, tmp_path, srun, RAYBUFFER_RUN=command)
    assert status == 7, said
    assert '"replay" holds 2,000 rows on 2 node(s).' in said


def test_the_slurm_script_fails_when_a_worker_does(hosts, tmp_path):
    status, said = sbatch(hosts, tmp_path, srun="exit 1")
    assert status == 1
    assert "the Ray worker on beta stopped" in said
