"""The `away` group across two hosts, which are namespaces joined by a link with a delay.

The client is on one, and the shard, the socket's sender and the empty call's actor on the other.
"""

import dataclasses
import json
import os
import secrets
import sys
import tempfile
from pathlib import Path

import delay
import job as job_script

SECOND_HOST = {"second-host": 0.01}
_NODE = ("--num-cpus=2", "--object-store-memory=1000000000")


def measure(job):
    from tests.cluster.hosts import two_hosts

    with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as (near, far):
        # Workers get Ray's usual priority, as in the other groups.
        del near.environment["RAY_worker_niceness"], far.environment["RAY_worker_niceness"]
        variables = {"RAY_AUTH_TOKEN": secrets.token_hex(), "PYTHONPATH": os.environ["PYTHONPATH"]}
        near.environment |= variables
        far.environment |= variables
        slow_down(near, far, job.arguments["delay"] / 1000)
        job.record("link/delay-each-way", job.arguments["delay"], "ms")
        _start_ray(near, "--head", "--port=6379", "--include-dashboard=false")
        resources = json.dumps(dict.fromkeys(SECOND_HOST, 1))
        _start_ray(far, f"--address={near.ip}:6379", f"--resources={resources}")
        arguments = job.arguments | {"host": far.ip}
        inner = dataclasses.replace(job, function=f"{__name__}:client", arguments=arguments)
        _run(near, sys.executable, job_script.__file__, json.dumps(vars(inner)))


def client(job):
    import ray

    from groups import away

    ray.init(address="auto")
    away.measure(job, job.arguments["host"], SECOND_HOST)


def slow_down(near, far, seconds):
    """Routes all that the two hosts send each other through `delay.py`, which ends with `near`."""
    relay = near.start(
        sys.executable, delay.__file__, str(seconds), near.name + "0", far.name + "0"
    )
    if (said := relay.stdout.readline()) != "up\n":
        raise RuntimeError(f"The delay needs /dev/net/tun: {said}{relay.stdout.read()}")
    near.ip_command(f"link set {far.name}0 netns {far.pid}")
    for host in (near, far):
        # Without an IPv6 address it sends nothing by itself, so both ends are up before a packet.
        host.ip_command(f"link set {host.name}0 addrgenmode none mtu {delay.MTU}")
        host.ip_command(f"link set {host.name}0 up")
    for host, other in ((near, far), (far, near)):
        host.ip_command(f"route add {other.ip}/32 dev {host.name}0 src {host.ip}")


def _start_ray(host, *options):
    _run(host, "ray", "start", f"--node-ip-address={host.ip}", *_NODE, *options)


def _run(host, *command):
    status, said = host.run(*command)
    if status:
        raise RuntimeError(f"{command[0]} ended with status {status} on {host.name}:\n{said}")
