"""Overload takes bounded memory. The object store has 100 MB."""

import os
import threading
import time

import psutil
import pytest
import ray
from ray._private import internal_api

import raybuffer as rb
from tests.cluster.nodes import cluster_of
from tests.faults.kills import eventually, inside, shard_of
from tests.faults.rows import PATIENCE, get, numbers, rows, schema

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
