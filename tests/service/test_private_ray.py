"""With no Ray running, `serve` starts one that listens on and contacts loopback only."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

DRIVER = """
import json, os, subprocess, sys, time
import psutil, ray  # Ray is imported first, as in most programs
import raybuffer as rb

with rb.serve(rb.Spec(8)) as replay:
    replay.store({"x": [1]})
    assert len(ray.get(replay.sample(2))) == 2
    home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
    second = "import sys; from raybuffer.service.cluster.private_ray import init_on_loopback as i"
    address = ray.get_runtime_context().gcs_address
    subprocess.run([sys.executable, "-c", second + "; i(address=sys.argv[1])", address], check=True)
    time.sleep(1)
    sockets = [each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"]
print(json.dumps({"home": home, "listening": sockets}))
"""

# A network that leads nowhere, but in which Ray would find an outward address if it looked.
NETWORK = """
ip link set lo up && ip link add out type veth peer name dead && ip link set out up &&
ip address add 192.0.2.1/24 dev out && ip route add default dev out && exec "$@"
"""


def in_dead_end(*command, **options):
    wrapped = ["unshare", "--net", "sh", "-c", NETWORK, "sh", *command]
    return subprocess.run(wrapped, capture_output=True, text=True, **options)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_private_ray_stays_on_loopback_and_leaves_home_alone(tmp_path):
    if not all(map(shutil.which, ("unshare", "ip", "strace"))) or in_dead_end("true").returncode:
        pytest.skip("needs strace, and the right to make a network namespace")
    settings = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    settings |= {"HOME": str(tmp_path), "RAY_ADDRESS": "local"}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "connect,sendto,sendmsg,sendmmsg"]
    log = tmp_path / "trace"

    result = in_dead_end(*trace, "-o", log, sys.executable, "-c", DRIVER, env=settings)

    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["home"] == str(tmp_path)
    assert report["listening"] and [ip for ip in report["listening"] if not is_loopback(ip)] == []
    contacted = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', log.read_text()))
    assert contacted and [ip for ip in contacted if not is_loopback(ip)] == []
