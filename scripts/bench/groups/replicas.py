"""Two replicas in turns with one, on two `ray.cluster_utils` nodes of this machine.

On both sides the shard is on the client's node, and is read through shared memory. The replica is
on the other node, and shares the machine's cores. Two cases have no second side:

- `memory` weighs a full buffer's shard and its replica: the files of their rows, and all the rest,
  which is the process's own memory and its journal and other small files.
- `catch-up` ends the replica of a full buffer, and the keeper that would hand its copy on. From
  when the shard has given that copy up until it has a new one, one thread adds and flushes single
  steps, another has the shard draw single rewards, and a third watches the shard's resident memory.
  Those reads are small, or pages of Ray's object store would count as growth. Last, it ends the
  process alone, and times the next write.
"""

import copy
import dataclasses
import os
import re
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event
from unittest import mock

import psutil
import ray
from contestants import UNSHARED, local, served
from ray.cluster_utils import Cluster
from workloads import Operation

import raybuffer as rb
from raybuffer.core.memory.spans import REGIONS
from raybuffer.service.recipe import find_actor

COUNTS = (2, 1)  # of replicas
NODES = ("near", "far")  # each has a resource of its name
MEGABYTE = 1e6
PATIENCE = 300  # seconds for a catch-up


def measure(job):
    with _two_nodes() as group:
        for held, cases in CASES.items():
            if chosen := [name for name in cases if job.arguments["only"] in name]:
                _measure_on(job, group, job.workload(held), {name: cases[name] for name in chosen})


def _measure_on(job, group, workload, cases):
    with ExitStack() as stack:
        services = {}
        for count in COUNTS:
            placement = rb.Placement(resources={NODES[0]: 0.1}, group=group, replicas=count)
            replay = stack.enter_context(rb.serve(local.spec_of(workload), placement))
            services[count] = local.filled(replay, workload)
        for name, case in cases.items():
            case(job, f"replicas/{name}", workload, services)


@contextmanager
def _two_nodes():
    """Gives a group with a bundle on each. This process is on the first."""
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    cluster, options = Cluster(), {"num_cpus": 2, "object_store_memory": 10**9}
    try:
        cluster.add_node(resources={NODES[0]: 1}, include_dashboard=False, **options)
        ray.init(address=cluster.address)  # before the other exists, or it might attach to that
        cluster.add_node(resources={NODES[1]: 1}, **options)
        yield ray.util.placement_group([{name: 1} for name in NODES])
    finally:
        ray.shutdown()
        cluster.shutdown()


def _shard(replay):
    return ray.get(replay.stats()).shards[0]


def _replica_pids(replay):
    """Its own, and its keeper's."""
    replica = find_actor(replay._recipe.replica_name(0, _shard(replay).replica_node_id))
    return ray.get(replica.__ray_call__.remote(lambda own: (os.getpid(), own._keeper.pid)))


def _compare(operation_on, job, name, workload, services, reads=False):
    with ExitStack() as stack:
        sides = {}
        for count, replay in services.items():
            operation = stack.enter_context(operation_on(replay, workload))
            verify = partial(_verify, replay, count, operation.verify)
            operation = dataclasses.replace(operation, verify=verify)
            sides[count] = job.side(operation, workload if reads else None, length=1)
        job.compare(name, sides)


def _verify(replay, count, verify_more):
    shard = _shard(replay)
    if shard.replicas != count:
        raise RuntimeError(f"The shard had {shard.replicas} copies, and was meant to have {count}.")
    if shard.node_id != ray.get_runtime_context().get_node_id():
        raise RuntimeError("The shard was not on the client's node.")
    if verify_more:
        verify_more()


@contextmanager
def _adding(replay, workload):
    step = workload.step()
    with replay.writer() as writer:
        yield Operation("raybuffer", lambda: writer.add(step), writer.flush)


@contextmanager
def _adding_and_flushing(replay, workload):
    with _adding(replay, workload) as adding:
        yield Operation("raybuffer", lambda: (adding.run(), adding.finish()))


@contextmanager
def _storing(replay, workload):
    block = next(workload.blocks())  # a few megabytes
    yield Operation("raybuffer", lambda: ray.get(replay.store(block)))


def _memory(job, name, workload, services):
    replay = local.filled(services[2], workload)  # it wraps round, so that all has been touched
    pids = {"replica": _replica_pids(replay)[0], "shard": _shard(replay).pid}
    weights = {whose: _weigh(pid) for whose, pid in pids.items()}
    for part in ("files", "process"):
        for whose in pids:
            job.record(f"{name}/{part}/{whose}", weights[whose][part] / MEGABYTE, "MB")
        ratio = weights["replica"][part] / weights["shard"][part]
        job.record(f"{name}/{part}/replica:shard", ratio, "x")


def _weigh(pid):
    rows, others = {}, {}  # by inode, since a file may be open more than once
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # closed meanwhile
            if kind := re.match(r"/memfd:raybuffer-(\w+)", os.readlink(path)):
                status = path.stat()
                (rows if kind[1] in REGIONS else others)[status.st_ino] = status.st_blocks * 512
    memory = psutil.Process(pid).memory_info()
    own = memory.rss - memory.shared
    return {"files": sum(rows.values()), "process": own + sum(others.values())}


def _catch_up(job, name, workload, services):
    replay = services[2]
    shard, pids = psutil.Process(_shard(replay).pid), _replica_pids(replay)
    # Each thread has its own copy of the handle, or a read would wait behind the other's writes.
    reader = copy.copy(replay)
    with (
        mock.patch.dict(os.environ, UNSHARED),  # or a read would not ask the shard at all
        _adding_and_flushing(copy.copy(replay), workload) as writing,
    ):
        probes = {
            "write": partial(_seconds, writing.run),
            "read": partial(_seconds, lambda: ray.get(reader.sample(1, fields=["reward"]))),
        }
        for probe in probes.values():
            probe()  # the first call may compile or connect
        probes["resident"] = lambda: shard.memory_info().rss
        with _peaks(probes) as before:
            time.sleep(5 * job.seconds)
        resident = shard.memory_info().rss
        _end_copy(*pids)
        _await_copies(replay, 1)
        with _peaks(probes) as during:
            seconds = _seconds(partial(_await_copies, replay, 2))
        os.kill(_replica_pids(replay)[0], signal.SIGKILL)
        job.record(f"{name}/write-after-process-alone", probes["write"]() * 1000, "ms")
    job.record(f"{name}/copied", ray.get(replay.stats()).bytes / MEGABYTE, "MB")
    job.record(f"{name}/until-two-copies", seconds, "s")
    job.record(f"{name}/shard-growth", (during["resident"] - resident) / MEGABYTE, "MB")
    for what in ("write", "read"):
        job.record(f"{name}/longest-{what}", during[what] * 1000, "ms")
        job.record(f"{name}/longest-{what}-before", before[what] * 1000, "ms")


def _end_copy(replica, keeper):
    os.kill(replica, signal.SIGSTOP)  # or it might start another keeper
    for pid in (keeper, replica):
        os.kill(pid, signal.SIGKILL)


def _await_copies(replay, count):
    deadline = time.monotonic() + PATIENCE
    while _shard(replay).replicas != count:
        if time.monotonic() > deadline:
            raise RuntimeError(f"The shard did not come to {count} copies in {PATIENCE} s.")
        time.sleep(0.02)


@contextmanager
def _peaks(probes):
    """Calls each over and over in a thread. Afterwards the dict has the largest that each gave."""
    peaks, is_over = {}, Event()

    def watch(probe):
        peak = probe()
        while not is_over.wait(0.005):
            peak = max(peak, probe())
        return peak

    with ThreadPoolExecutor(len(probes)) as pool:
        watchers = {name: pool.submit(watch, probe) for name, probe in probes.items()}
        try:
            yield peaks
        finally:
            is_over.set()
    peaks |= {name: watcher.result() for name, watcher in watchers.items()}


def _seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


_reading = partial(_compare, partial(served.streamed, "raybuffer"), reads=True)
# By the workload whose rows are held.
CASES = {
    "control": {
        "control": _reading,
        "add": partial(_compare, _adding),
        "add-and-flush": partial(_compare, _adding_and_flushing),
        "store": partial(_compare, _storing),
    },
    "prioritized": {"prioritized": _reading},
    "atari": {
        "atari": _reading,
        "add-atari": partial(_compare, _adding),
        "memory": _memory,
        "catch-up": _catch_up,
    },
}
