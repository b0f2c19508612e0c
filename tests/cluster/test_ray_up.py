"""Ray's own `ray up` and autoscaler on ray_up.yaml. `ssh` and `rsync` are stand-ins."""

import shlex
import shutil
from pathlib import Path

import yaml

from tests.cluster.hosts import SMALL_NODE, install_stand_ins, some_hosts
from tests.cluster.jobs import ROOT


def test_ray_up_starts_every_worker_with_the_token_and_serves(tmp_path):
    # Run on the head, `ray up` would share its record of the nodes with the autoscaler there,
    # which hides faults. It also ends any Ray that it sees, so it must stay on these hosts.
    with some_hosts(tmp_path, 4) as hosts:
        head, *workers, laptop = hosts
        head.environment |= {
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAYBUFFER_CONFIG": "one_shard.yaml",
            "RAYBUFFER_RUN": "echo served on $(uname -n)",
        }
        (head.home / "one_shard.yaml").write_text("{name: replay, capacity: 10}")
        tools = install_stand_ins(hosts, "ssh", "rsync")

        config = yaml.safe_load((ROOT / "configs/cluster/ray_up.yaml").read_text())
        key = laptop.home / Path(config["auth"]["ssh_private_key"]).relative_to("~")
        key.parent.mkdir()
        for copy in (key, tools / "authorized"):
            copy.write_text("a key")
        config["provider"] |= {"head_ip": head.ip, "worker_ips": [each.ip for each in workers]}
        # The environment that these two would install is this one.
        del config["setup_commands"][:2]
        for host in (head, *workers):
            activate = host.home / "raybuffer-env/bin/activate"
            activate.parent.mkdir(parents=True)
            activate.write_text(f"export PATH={shlex.quote(host.environment['PATH'])}")
            (host.home / ".bashrc").touch()
        on_head, small = config["head_start_ray_commands"], " ".join(SMALL_NODE)
        on_head[1] += f" {small} --include-dashboard=false"
        on_head[2] = on_head[2].replace("RAYBUFFER_TIMEOUT=1800", "RAYBUFFER_TIMEOUT=120")
        config["worker_start_ray_commands"][1] += f" {small}"
        checkout = laptop.home / "checkout"
        shutil.copytree(ROOT / "scripts/cluster", checkout / "scripts/cluster")
        (checkout / "up.yaml").write_text(yaml.safe_dump(config))

        up = ["ray", "up", "--yes", "--no-config-cache", "up.yaml"]
        status, said = laptop.run("env", "--chdir", checkout, *up)
        assert status == 0, said
        assert "served on alpha" in said and "Traceback" not in said
        token = (laptop.home / ".ray/auth_token").read_text()
        for host in (head, *workers):
            assert "raylet" in host.processes()
            assert (host.home / ".ray/auth_token").read_text() == token
