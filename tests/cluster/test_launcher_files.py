"""What can be checked in the launchers' files without running them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import tomlkit
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config, validate_config

import raybuffer as rb
from tests.cluster.jobs import ROOT

CONFIGS = ROOT / "configs" / "cluster"


def read(name):
    return yaml.safe_load((CONFIGS / name).read_text())


def exactly(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


# The part of KubeRay's ray.io/v1 API that kuberay.yaml uses. Pods have Kubernetes' own schema.
TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0}
GROUP = {"rayStartParams": {"additionalProperties": TEXT}, "template": {"type": "object"}}
WORKERS = exactly(groupName=TEXT, replicas=COUNT, minReplicas=COUNT, maxReplicas=COUNT, **GROUP)
RAY_JOB = exactly(
    apiVersion={"const": "ray.io/v1"},
    kind={"const": "RayJob"},
    metadata=exactly(name=TEXT),
    spec=exactly(
        entrypoint=TEXT,
        shutdownAfterJobFinishes={"type": "boolean"},
        rayClusterSpec=exactly(
            rayVersion=TEXT,
            authOptions=exactly(mode={"const": "token"}),
            headGroupSpec=exactly(**GROUP),
            workerGroupSpecs={"type": "array", "items": WORKERS},
        ),
    ),
)


def test_the_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("scripts/cluster/*.sh"), ROOT / "scripts/cluster/slurm.sbatch"]
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent) or "shellcheck"
    checked = subprocess.run([shellcheck, "-x", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("name", ["replay.yaml", "replay_gpu.yaml", "replay_replicated.yaml"])
def test_a_launchers_buffer_has_the_name_that_the_example_is_given(name):
    assert rb.load_config(CONFIGS / name).name == "replay"


def test_every_launcher_names_the_replicated_buffer_and_has_the_nodes_for_it():
    plain, replicated = (rb.load_config(CONFIGS / f"replay{x}.yaml") for x in ("", "_replicated"))
    assert (replicated.spec, replicated.placement.replicas) == (plain.spec, 2)
    slurm = ROOT / "scripts/cluster/slurm.sbatch"
    groups = read("kuberay.yaml")["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    for file, nodes in {
        CONFIGS / "kuberay.yaml": sum(group["replicas"] for group in groups),
        CONFIGS / "ray_up.yaml": 1 + read("ray_up.yaml")["min_workers"],
        slurm: int(re.findall(r"^#SBATCH --nodes=(\d+)", slurm.read_text(), re.MULTILINE)[0]),
    }.items():
        assert "configs/cluster/replay_replicated.yaml" in file.read_text()
        assert nodes >= replicated.placement.least_nodes


def test_the_kuberay_job_fits_its_schemas():
    job = read("kuberay.yaml")
    jsonschema.validate(job, RAY_JOB)
    cluster = job["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", **group["template"]}
        kubernetes_validate.validate(pod, "1.33", strict=True)


def test_the_kuberay_job_waits_for_its_own_pods_and_has_a_gpu_for_its_buffer():
    cluster = read("kuberay.yaml")["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]
    settings = {each["name"]: each["value"] for each in head["env"]}
    groups = cluster["workerGroupSpecs"]
    assert int(settings["RAYBUFFER_NODES"]) == 1 + sum(group["replicas"] for group in groups)
    placement = rb.load_config(CONFIGS / Path(settings["RAYBUFFER_CONFIG"]).name).placement
    limits = [group["template"]["spec"]["containers"][0]["resources"]["limits"] for group in groups]
    assert 0 < placement.gpus <= max(int(each.get("nvidia.com/gpu", 0)) for each in limits)


def test_the_kuberay_image_has_a_ray_that_raybuffer_accepts():
    version = read("kuberay.yaml")["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"rayproject/ray:{version}-" in (CONFIGS / "Dockerfile").read_text()
    needs = tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert version in next(each for each in map(Requirement, needs) if each.name == "ray").specifier


def test_the_kuberay_image_has_the_tested_torch_unless_told_otherwise():
    dockerfile = (CONFIGS / "Dockerfile").read_text()
    [version] = re.findall(r"^ARG TORCH_VERSION=(.+)", dockerfile, re.MULTILINE)
    assert f"torch=={version}" in (ROOT / "constraints.txt").read_text().splitlines()
    assert re.search(rf"TORCH_VERSION={version} +CUDA [\d.]+, NVIDIA driver \d+", dockerfile)
    assert re.search(r'^RUN pip install .*"torch==\$TORCH_VERSION"', dockerfile, re.MULTILINE)


def test_no_kuberay_pod_offers_ray_more_memory_than_its_processes_leave():
    cluster = read("kuberay.yaml")["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        [container] = group["template"]["spec"]["containers"]
        limits, given = container["resources"]["limits"], group["rayStartParams"]
        offered = int(given["memory"]) + int(given["object-store-memory"])
        processes = 1 + 0.5 * int(limits["cpu"])  # Gi: Ray's own, and one with torch for each CPU
        assert offered / 2**30 + processes <= int(limits["memory"].removesuffix("Gi"))


def test_the_ray_up_file_fits_rays_schema_and_waits_for_its_own_hosts():
    config = read("ray_up.yaml")
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"
    nodes = 1 + len(config["provider"]["worker_ips"])
    assert f"RAYBUFFER_NODES={nodes} " in config["head_start_ray_commands"][-1]


@pytest.mark.parametrize("name", ["kuberay.yaml", "ray_up.yaml"])
def test_a_launcher_names_only_files_that_exist(name):
    named = re.findall(r"/raybuffer/([\w/.]+)", (CONFIGS / name).read_text())
    assert "scripts/cluster/serve.sh" in named
    assert [path for path in named if not (ROOT / path).is_file()] == []
