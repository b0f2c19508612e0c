"""Hosts on one machine, joined to each other and connected to nothing else.

Each has its own network, processes, host name and /dev/shm. They share the disk, as on NFS.
Nodes of `ray.cluster_utils` share all of these, which hides faults.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil
import pytest

from tests.cluster.jobs import PATIENCE, ROOT, Job, environment

ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2", "gamma": "192.0.2.3", "delta": "192.0.2.4"}
MOST_HOSTS = 254
SMALL_NODE = ["--num-cpus=2", "--object-store-memory=100000000"]

_NAMESPACES = ["--net", "--pid", "--mount", "--uts"]
_UNSHARE = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
# The first process ends when its input does, and takes every other with it: even if pytest dies.
_BOOT = """
hostname "$1" && ip link set lo up && mount -t tmpfs tmpfs /dev/shm &&
mount --bind "$2" /etc/hosts && echo up && read -r
"""
_NOBODY = "02:00:00:00:00:00"  # a hardware address that no host has


class Host:
    def __init__(self, name, ip, directory, beside=None):
        self.name, self.ip = name, ip
        self._frozen = []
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

    def running(self):
        """Its processes but the first, by the pids that they have outside it."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/pid"), []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/pid") == own:
                    found.append(process)
        return found

    def kill(self, pid):
        """`kill -9`, by the pid that the process has on this host."""
        assert self.run("sh", "-c", f"kill -9 {pid}") == (0, "")

    def freeze(self):
        """Stops its processes. Its kernel still takes packets."""
        while fresh := [each for each in self.running() if each not in self._frozen]:
            self._frozen += fresh
            for process in fresh:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()

    def thaw(self):
        while self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = self._frozen.pop()
                process.parent().resume()  # nsenter stops when its child does
                process.resume()

    def lose_packets_to(self, *others):
        """In silence, and one way: it still gets theirs."""
        for other in others:
            self.ip_command(
                f"neighbour replace {other.ip} lladdr {_NOBODY} dev cable nud permanent"
            )

    def mend(self):
        """Ends `lose_packets_to`."""
        self.ip_command("neighbour flush dev cable nud permanent")

    def bytes_received(self):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "cable:")

    def power_off(self):
        """The cable goes first, or the kernel would tell its peers that their connections ended."""
        if self._process.stdin.closed:
            return
        try:
            self.ip_command("link set cable down")
        finally:
            self.thaw()
            self._process.stdin.close()
            self._process.wait(PATIENCE)


class Network:
    """Hosts that each call their interface "cable". The first is also the switch."""

    def __init__(self, directory):
        self._directory, self.hosts = directory, []
        self._powered = contextlib.ExitStack()
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (directory / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))

    def add(self):
        """Boots the next host of ADDRESSES, or after those one with a number for a name."""
        number = len(self.hosts) + 1
        if number <= len(ADDRESSES):
            name, ip = list(ADDRESSES.items())[number - 1]
        else:
            name, ip = f"host{number}", f"192.0.2.{number}"
            with open(self._directory / "hosts", "a") as names:
                names.write(f"{ip} {name}\n")
        switch = self.hosts[0] if self.hosts else None
        host = Host(name, ip, self._directory, beside=switch)
        self._powered.callback(host.power_off)
        self.hosts.append(host)
        if switch is None:
            # Left alone, a bridge changes its hardware address as hosts come and go.
            host.ip_command("link add name cable address 02:00:00:00:00:01 type bridge")
        else:
            switch.ip_command(f"link add {name} type veth peer name cable netns {host.pid}")
            switch.ip_command(f"link set {name} master cable up")
        host.ip_command(f"address add {ip}/24 dev cable")
        host.ip_command("link set cable up")
        return host

    def throttle(self, host, megabits):
        """Limits what a host other than the first receives in a second. None lifts the limit."""
        limit = f"tbf rate {megabits}mbit burst 128k latency 50ms" if megabits else ""
        command = f"tc qdisc {'add' if megabits else 'delete'} dev {host.name} root {limit}"
        assert self.hosts[0].run(*command.split()) == (0, "")

    def close(self):
        self._powered.close()


def finish(process):
    output, _ = process.communicate(timeout=PATIENCE)
    return process.returncode, output


@cache
def obstacle():
    """Why this machine cannot make hosts, if it cannot."""
    for program in ("unshare", "nsenter", "ip", "hostname"):
        if not shutil.which(program):
            return f"{program} is not installed"
    trial = "mount -t tmpfs tmpfs /dev/shm && ip link add name near type veth peer name far"
    trial += " && ip link add name switch type bridge"
    command = ["unshare", "--map-root-user", *_UNSHARE, "sh", "-c", trial]
    tried = subprocess.run(command, capture_output=True, text=True)
    return tried.returncode and f"namespaces are not allowed here ({tried.stderr.strip()})"


def new_network(directory):
    if obstacle():
        pytest.skip(f"cannot make separate hosts: {obstacle()}")
    return contextlib.closing(Network(directory))


@contextlib.contextmanager
def some_hosts(directory, count):
    with new_network(directory) as network:
        yield [network.add() for _ in range(count)]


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
