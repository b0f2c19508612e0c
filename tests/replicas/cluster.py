"""A Ray cluster whose workers come and go. Each is a host, and the clients run on the head."""

import contextlib
import itertools
import json
import logging
import os
import time
from types import SimpleNamespace

import psutil
import ray
from ray.core.generated.autoscaler_pb2 import DrainNodeReason
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from tests.cluster.hosts import finish, new_network
from tests.cluster.nodes import live_groups
from tests.faults.kills import eventually, is_gone
from tests.replicas.traffic import SLOT

# Ray gives up a silent node after about 7 s: later than a cut-off shard's 3 s of trust end.
QUICK_VERDICT = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "5",
}
_SETTINGS = {"RAY_AUTH_TOKEN": "a-token-for-tests", "OMP_NUM_THREADS": "1"}
_NODE = "--num-cpus=0", "--object-store-memory=200000000"

_OBJECTS, _KEYS = {}, itertools.count()  # in a job's process


class There:
    """An object that is made in a job and stays there. Its methods are called from here."""

    def __init__(self, job, kind, *arguments, **options):
        self._job, self._key = job, job(_make, kind, arguments, options)

    def __getattr__(self, method):
        return lambda *arguments: self._job(_call, self._key, method, arguments)


def _make(kind, arguments, options):
    _OBJECTS[key := next(_KEYS)] = kind(*arguments, **options)
    return key


def _call(key, method, arguments):
    return getattr(_OBJECTS[key], method)(*arguments)


class Cluster:
    def __init__(self, network, settings):
        self.network, self._settings = network, _SETTINGS | settings
        self.workers = []  # those that are powered
        self.head = network.add()
        _check(self._start_ray(self.head, "--head", "--port=6379", "--include-dashboard=false"))
        self.job = self.driver_on(self.head)

    def driver_on(self, host):
        job = host.job(**self._settings)
        job(_join, f"{self.head.ip}:6379", host.ip)
        return job

    def start(self, kind, *arguments, **options):
        """Makes an object in the head's driver."""
        return There(self.job, kind, *arguments, **options)

    def boot(self, count=1, megabits=None):
        """Gives that many new workers, once Ray has them."""
        hosts = [self.network.add() for _ in range(count)]
        for host in hosts if megabits else ():
            self.network.throttle(host, megabits)
        options = f"--address={self.head.ip}:6379", f"--resources={json.dumps({SLOT: 100})}"
        for starting in [self._start_ray(host, *options) for host in hosts]:
            _check(starting)
        eventually(
            lambda: {host.ip for host in hosts} <= self.job(_nodes).keys(), "the new workers"
        )
        self.workers += hosts
        return hosts

    def have_workers(self, count):
        for host in self.workers[count:]:
            self.stop(host)
        self.boot(count - len(self.workers))

    def host_of(self, node_id):
        nodes = self.job(_nodes)
        return next(host for host in self.network.hosts if nodes[host.ip].id == node_id)

    def holders(self, served, shard=0):
        """The hosts of a shard and of its replica, once every shard has two copies."""
        stats = served.wait_for_copies(2).shards[shard]
        return self.host_of(stats.node_id), self.host_of(stats.replica_node_id)

    def power_off(self, *hosts):
        for host in hosts:
            host.power_off()
            self.workers.remove(host)

    def verdict_on(self, host):
        """Waits until Ray calls the host dead, and gives the time at which it did."""
        return eventually(lambda: self.job(_nodes)[host.ip].died, f"{host.name}'s death") / 1000

    def drain(self, host, reason, seconds=None):
        """Asks as an autoscaler does, and gives whether Ray agreed."""
        deadline = 0 if seconds is None else int(1000 * (time.time() + seconds))
        return self.job(_drain, host.ip, f"DRAIN_NODE_REASON_{reason}", deadline)

    def stop(self, host):
        """Ends a worker's Ray gracefully, and then the host."""
        for raylet in [each for each in host.running() if _command(each).endswith("/raylet")]:
            raylet.terminate()
            eventually(lambda: is_gone(raylet), f"{host.name}'s raylet to end")  # noqa: B023
        self.power_off(host)
        self.verdict_on(host)

    def remains(self):
        """What there is of any buffer: actors, placement groups, and processes on the workers."""
        found = self.job(_actors_and_groups)
        for host in self.workers:
            found += [f"{host.name}: {_command(p)}" for p in host.running() if _is_of_a_buffer(p)]
        return found

    def _start_ray(self, host, *options):
        command = "ray", "start", f"--node-ip-address={host.ip}", *_NODE, *options
        return host.start(*command, **self._settings)


@contextlib.contextmanager
def new_cluster(directory, settings=QUICK_VERDICT):
    """It has no workers yet."""
    with new_network(directory) as network:
        cluster = Cluster(network, settings)
        with contextlib.closing(cluster.job):
            yield cluster


def _check(starting):
    status, said = finish(starting)
    assert status == 0, said


def _command(process):
    with contextlib.suppress(psutil.Error, IndexError):
        return process.cmdline()[0]
    return ""


def _is_of_a_buffer(process):
    """Whether it is a keeper, or has a buffer's memory open."""
    with contextlib.suppress(psutil.Error, OSError):
        files = [os.readlink(entry) for entry in os.scandir(f"/proc/{process.pid}/fd")]
        words = " ".join([*process.cmdline(), *files])
        return "keeper_process" in words or "memfd:raybuffer" in words
    return False


# These run in a job.


def _join(address, own_ip):
    logging.basicConfig()  # so that a failed test shows what the clients logged
    ray.init(address=address, _node_ip_address=own_ip, logging_level="ERROR")


def _nodes():
    """By their addresses, dead ones too."""
    nodes = internal_kv_get_gcs_client().get_all_node_info().values()
    return {
        node.node_manager_address: SimpleNamespace(id=node.node_id.hex(), died=node.end_time_ms)
        for node in nodes
    }


def _drain(ip, reason, deadline):
    head = internal_kv_get_gcs_client()
    return head.drain_node(_nodes()[ip].id, DrainNodeReason.Value(reason), "a test", deadline)[0]


def _actors_and_groups():
    actors = [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
    names = [f"{actor['Name']} ({actor['State']})" for actor in actors]
    return names + [f"a placement group ({group['state']})" for group in live_groups()]
