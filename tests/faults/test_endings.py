"""However a service ends, it leaves no process, memory, file, name, reservation or note."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest
import ray
from ray.experimental import internal_kv

import raybuffer as rb
from raybuffer.service.cluster.launch import stop
from raybuffer.service.recipe import NAMESPACE
from tests.cluster import nodes
from tests.cluster.nodes import cluster_of, is_all_free
from tests.faults.kills import (
    eventually,
    files_of,
    inside,
    is_gone,
    keeper_of,
    kill,
    shard_of,
    with_memory,
)
from tests.faults.rows import rows, schema

_SERVED = []


@pytest.fixture(scope="module")
def cluster():
    with cluster_of(head={"num_cpus": 0}) as started:
        yield started


def serve_and_read(storage="cpu"):
    """Gives the pids of this driver, its shard and its keeper, and the files that hold its rows."""
    replay = rb.serve(rb.Spec(128, schema(1024), storage=storage), name="ending")
    replay.store(rows(range(128), 1024))
    batches = replay.batches(4)
    eventually(lambda: next(batches) and batches._block.is_mapped)
    _SERVED[:] = replay, batches
    shard, keeper = inside(shard_of(replay), lambda _: os.getpid()), keeper_of(replay)
    return (os.getpid(), shard, keeper.pid), files_of(keeper)


def shut_down():
    _SERVED[0].shutdown()


def kill_through_ray():
    _SERVED.pop().close()
    ray.kill(shard_of(_SERVED[0]))


def files_in_use():
    """Those that any process has open or mapped, of the processes that we may look at."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just gone, or is not ours
            for line in (process / "maps").read_text().splitlines():
                device, inode = line.split()[3:5]
                found.add((os.makedev(*(int(part, 16) for part in device.split(":"))), int(inode)))
            for path in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    found.add((path.stat().st_dev, path.stat().st_ino))
    return found


def names_and_notes():
    notes = internal_kv._internal_kv_list("", namespace=NAMESPACE)
    return ray.util.list_named_actors(all_namespaces=True) + notes


@pytest.mark.parametrize("end", ["shutdown", "exit", "crash", "crash of both", "ray.kill"])
def test_nothing_outlives_a_service(cluster, tmp_path, end):
    with cluster.another_job() as driver:
        pids, files = driver(serve_and_read, rb.Disk(tmp_path) if end == "crash" else "cpu")
        owner, shard, keeper = map(psutil.Process, pids)
        assert len(files) == 3 and files <= files_in_use()
        assert not cluster.job(is_all_free) and len(cluster.job(names_and_notes)) > 1

        {
            "shutdown": lambda: driver(shut_down),
            "exit": driver.close,
            "crash": lambda: kill(owner),
            "crash of both": lambda: kill(owner, shard),  # so the shard never hears of the end
            "ray.kill": lambda: driver(kill_through_ray),
        }[end]()

        eventually(lambda: is_gone(shard) and is_gone(keeper))
        eventually(lambda: not cluster.job(names_and_notes))
        eventually(lambda: not files & files_in_use())
        assert not list(tmp_path.iterdir())
        if end == "ray.kill":  # the group is still its handle's
            driver(shut_down)
        eventually(lambda: cluster.job(is_all_free))


def processes_of_ray():
    (cluster,) = nodes._RUNNING
    return {name: info.process.pid for name, [info, *_] in cluster.head_node.all_processes.items()}


def test_a_keeper_ends_with_its_nodes_ray_though_no_head_is_left_to_ask():
    with cluster_of(head={"num_cpus": 0}) as doomed, doomed.another_job() as driver:
        pids, files = driver(serve_and_read)
        owner, shard, keeper = map(psutil.Process, pids)
        of_ray = doomed.job(processes_of_ray)

        kill(owner, shard, *(psutil.Process(of_ray[name]) for name in ("gcs_server", "raylet")))

        eventually(lambda: is_gone(keeper) and not files & files_in_use())


def serve_in_a_group(detached):
    group = ray.util.placement_group([{"memory": 1 << 20}])
    replay = rb.serve(rb.Spec(8, schema()), rb.Placement(2, group=group), "ending", detached)
    _SERVED[:] = replay, group
    return [keeper_of(replay, index).pid for index in range(2)]


def remove_the_group():
    ray.util.remove_placement_group(_SERVED[1])


@pytest.mark.parametrize("detached", [False, True])
def test_nothing_outlives_the_callers_group_but_a_detached_name_until_it_is_stopped(
    cluster, detached
):
    with cluster.another_job() as driver:
        keepers = list(map(psutil.Process, driver(serve_in_a_group, detached)))
        if detached:
            driver.close()  # and the group goes with its job
        else:
            driver(remove_the_group)
        eventually(lambda: all(map(is_gone, keepers)))
    if detached:
        cluster.job(stop, "ending")
    eventually(lambda: not cluster.job(names_and_notes))


def serve_detached():
    replay = rb.serve(rb.Spec(8, schema()), rb.Placement(2), "ending", detached=True)
    return [process.pid for process in with_memory(replay, 0, 1)]


def test_stop_frees_a_buffer_whose_first_shard_cannot_answer(cluster):
    processes = list(map(psutil.Process, cluster.job(serve_detached)))
    processes[0].suspend()

    cluster.job(stop, "ending")

    eventually(lambda: all(map(is_gone, processes)))
    eventually(lambda: cluster.job(is_all_free) and not cluster.job(names_and_notes))


def shut_down_a_stale_copy():
    first = rb.serve(rb.Spec(4), name="ending")
    stale = rb.connect("ending")
    first.shutdown()
    with rb.serve(rb.Spec(4), name="ending") as second:
        stale.shutdown()
        return len(second)


def test_a_handle_of_an_ended_service_cannot_end_the_next_of_its_name(cluster):
    assert cluster.job(shut_down_a_stale_copy) == 0
