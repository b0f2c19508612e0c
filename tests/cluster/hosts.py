"""Hosts on one machine, joined to each other and connected to nothing else.

Each has its own network, processes, host name and /dev/shm. They share the disk, as on NFS.
Nodes of `ray.cluster_utils` share all of these, which hides faults.
"""

import contextlib
import shlex
import shutil
import subprocess
import sys
from functools import cache

import psutil
import pytest

from tests.cluster.jobs import PATIENCE, ROOT, Job, environment

ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2", "gamma": "192.0.2.3", "delta": "192.0.2.4"}
SMALL_NODE = ["--num-cpus=2", "--object-store-memory=100000000"]

_NAMESPACES = ["--net", "--pid", "--mount", "--uts"]
_UNSHARE = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
# The first process ends when its input does, and takes every other with it: even if pytest dies.
_BOOT = """
hostname "$1" && ip link set lo up && mount -t tmpfs tmpfs /dev/shm &&
mount --bind "$2" /etc/hosts && echo up && read -r
"""


class Host:
    def __init__(self, name, directory, beside=None):
        self.name, self.ip = name, ADDRESSES[name]
        self.home = directory / name
        self.environment = environment(
            self.home, RAY_TMPDIR="/dev/shm", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1"
        )
        # One user namespace owns all hosts, so that no one needs to be root.
        as_owner = beside._entering() if beside else ["unshare", "--map-root-user"]
        command = [*as_owner, *_UNSHARE, "bash", "-c", _BOOT, "boot", name, directory / "hosts"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._process.pid).children()[0].pid
        self.prefix = [*self._entering(*_NAMESPACES), f"--wd={ROOT}"]

    def _entering(self, *namespaces):
        return ["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials", *namespaces]

    def start(self, *command, **variables):
        return subprocess.Popen(
            [*self.prefix, *command],
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **variables):
        """The command's exit status and output."""
        return finish(self.start(*command, **variables))

    def job(self, **variables):
        return Job(self.environment | variables, self.prefix)

    def processes(self):
        return set(self.run("sh", "-c", "cat /proc/[0-9]*/comm")[1].splitlines())

    def ip_command(self, arguments):
        subprocess.run([*self._entering("--net"), "ip", *arguments.split()], check=True)

    def give_only_on_request(self, ports):
        """Keeps Linux from picking these for a program that asks for any free port."""
        setting = "/proc/sys/net/ipv4/ip_local_reserved_ports"
        assert self.run("sh", "-c", f"echo {','.join(map(str, ports))} >{setting}") == (0, "")

    def power_off(self):
        self._process.stdin.close()
        self._process.wait(PATIENCE)


def finish(process):
    output, _ = process.communicate(timeout=PATIENCE)
    return process.returncode, output


@cache
def _obstacle():
    for program in ("unshare", "nsenter", "ip", "hostname"):
        if not shutil.which(program):
            return f"{program} is not installed"
    trial = "mount -t tmpfs tmpfs /dev/shm && ip link add name near type veth peer name far"
    trial += " && ip link add name switch type bridge"
    command = ["unshare", "--map-root-user", *_UNSHARE, "sh", "-c", trial]
    tried = subprocess.run(command, capture_output=True, text=True)
    return tried.returncode and f"namespaces are not allowed here ({tried.stderr.strip()})"


@contextlib.contextmanager
def some_hosts(directory, count):
    """The first `count` hosts of ADDRESSES. Each calls its interface "cable"."""
    if _obstacle():
        pytest.skip(f"cannot make separate hosts: {_obstacle()}")
    names = {"localhost": "127.0.0.1"} | ADDRESSES
    (directory / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
    with contextlib.ExitStack() as stack:
        hosts = []
        for name in list(ADDRESSES)[:count]:
            hosts.append(Host(name, directory, beside=hosts[0] if hosts else None))
            stack.callback(hosts[-1].power_off)
        first, *others = hosts
        first.ip_command("link add name cable type bridge")
        for host in others:
            first.ip_command(f"link add {host.name} type veth peer name cable netns {host.pid}")
            first.ip_command(f"link set {host.name} master cable up")
        for host in hosts:
            host.ip_command(f"address add {host.ip}/24 dev cable")
            host.ip_command("link set cable up")
        yield hosts


def two_hosts(directory):
    return some_hosts(directory, 2)


def install_stand_ins(hosts, *programs):
    """Puts these programs of stand_ins.py on the hosts' PATH, able to reach each of the hosts."""
    tools = hosts[0].home.parent / "tools"
    tools.mkdir()
    stand_in = [sys.executable, "-I", str(ROOT / "tests/cluster/stand_ins.py"), str(tools)]
    for program in programs:
        (tools / program).write_text(f'#!/bin/sh\nexec {shlex.join(stand_in)} {program} "$@"\n')
        (tools / program).chmod(0o755)
    for host in hosts:
        host.environment["PATH"] = f"{tools}:{host.environment['PATH']}"
        assert host.start(*stand_in, "daemon", host.name, host.ip).stdout.readline() == "up\n"
    return tools
