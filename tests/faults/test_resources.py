"""Overload takes bounded memory, and a service that ends leaves nothing. The store has 100 MB."""

import os
import threading
import time
from pathlib import Path

import psutil
import pytest
import ray
from ray._private import internal_api

import raybuffer as rb
from raybuffer.service.keeper import CAN_SHARE
from tests.cluster.nodes import cluster_of, is_all_free
from tests.faults.kills import eventually, inside, is_gone, keeper_of, kill, shard_of
from tests.faults.rows import PATIENCE, get, numbers, rows, schema

pytestmark = pytest.mark.skipif(not CAN_SHARE, reason="it reads /proc")

WORDS, MIB = 1024, 1 << 20
ROWS_A_MIB = MIB // (8 * WORDS)


@pytest.fixture(scope="module")
def cluster():
    with cluster_of(head={"num_cpus": 0}) as started:
        yield started


def mebibyte(number):
    return rows(range(number * ROWS_A_MIB, (number + 1) * ROWS_A_MIB), WORDS)


def object_store():
    """The bytes in use, and those ever spilled to disk."""
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    stats = internal_api.get_memory_info_reply(state).store_stats
    return stats.object_store_bytes_used, stats.spilled_bytes_total


def pid_of(actor):
    return inside(actor, lambda _: os.getpid())


def private_bytes(pid):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def store_300_mebibytes():
    with rb.serve(rb.Spec(20 * ROWS_A_MIB, schema(WORDS))) as replay:
        for holds_refs in (True, False):
            refs = []
            for number in range(300):
                refs += [replay.store(mebibyte(number))][:holds_refs]
            newest = get(replay.get(get(replay.ids())[-1:]))
            assert numbers(newest) == [300 * ROWS_A_MIB - 1]
            eventually(lambda: object_store()[0] < MIB)
            assert object_store()[1] == 0
            assert sum(map(len, get(refs))) == 300 * ROWS_A_MIB * holds_refs


def test_stores_pin_nothing_and_spill_nothing_whether_their_refs_are_held_or_dropped(cluster):
    cluster.job(store_300_mebibytes)


def outrun_a_stalled_consumer():
    total, queued = 400, 8
    with rb.serve(rb.Spec(queued * ROWS_A_MIB, schema(WORDS), sampler=rb.Queue())) as replay:
        pids = os.getpid(), pid_of(shard_of(replay))
        for through_writer in (False, True):
            writer, sent = replay.writer(), []

            def produce(write=writer.extend if through_writer else replay.store, sent=sent):
                for number in range(total):
                    write(mebibyte(number))
                    sent.append(number)

            before = list(map(private_bytes, pids))
            producer = threading.Thread(target=produce, daemon=True)
            producer.start()
            eventually(lambda: len(replay) == queued * ROWS_A_MIB)
            while True:  # until the producer stands still
                count = len(sent)
                time.sleep(0.5)
                if len(sent) == count:
                    break
            assert len(sent) <= queued + 33, len(sent)
            growth = [private_bytes(pid) - b for pid, b in zip(pids, before, strict=True)]
            assert max(growth) < 64 * MIB, growth

            batches = replay.batches(ROWS_A_MIB, timeout=PATIENCE)
            for number in range(total):
                assert numbers(next(batches)) == mebibyte(number)["number"].tolist()
            batches.close()
            producer.join()
            growth = [private_bytes(pid) - b for pid, b in zip(pids, before, strict=True)]
            assert max(growth) < 100 * MIB, growth
            assert object_store()[1] == 0


def test_a_fast_producer_waits_for_a_stalled_consumer_in_bounded_memory(cluster):
    cluster.job(outrun_a_stalled_consumer)


_SERVED = []


def serve_and_read(directory):
    """Gives the pids of this driver and of its actors, and the files that hold its rows."""
    storage = "cpu" if directory is None else rb.Disk(directory)
    replay = rb.serve(rb.Spec(ROWS_A_MIB, schema(WORDS), storage=storage))
    replay.store(mebibyte(0))
    batches = replay.batches(4)
    eventually(lambda: next(batches) and batches._block.is_mapped)
    _SERVED[:] = replay, batches
    files = {(file.device, file.inode) for file in get(keeper_of(replay).held.remote()).values()}
    return os.getpid(), [pid_of(shard_of(replay)), pid_of(keeper_of(replay))], files


def shut_down():
    _SERVED[0].shutdown()


def files_in_use():
    """Those that any process started from here has open or mapped."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            opened = [path.stat() for path in Path(f"/proc/{process.pid}/fd").iterdir()]
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        except OSError:  # it, or one of its files, has just gone
            return None
        found |= {(status.st_dev, status.st_ino) for status in opened}
        for device, inode in (line.split()[3:5] for line in maps):
            found.add((os.makedev(*(int(part, 16) for part in device.split(":"))), int(inode)))
    return found


def actors_left():
    return ray.util.list_named_actors(all_namespaces=True)


@pytest.mark.parametrize("end", ["shutdown", "exit", "crash"])
def test_no_actor_group_or_memory_outlives_a_service(cluster, tmp_path, end):
    with cluster.another_job() as other:
        driver = cluster.job if end == "shutdown" else other
        pid, actors, files = driver(serve_and_read, tmp_path if end == "crash" else None)
        ours = {child.pid: child for child in psutil.Process().children(recursive=True)}
        assert files <= eventually(files_in_use)
        assert not cluster.job(is_all_free)

        if end == "shutdown":
            driver(shut_down)
        elif end == "exit":
            driver.close()
        else:
            kill(ours[pid])

        eventually(lambda: all(is_gone(ours[actor]) for actor in actors))
        eventually(lambda: cluster.job(is_all_free) and not cluster.job(actors_left))
        eventually(lambda: not files & eventually(files_in_use))
        assert not list(tmp_path.iterdir())
