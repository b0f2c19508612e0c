"""When a lease ends and when it must not, on the simulation's clock."""

import contextlib

import pytest

import raybuffer as rb
from tests.simulation.cluster import served
from tests.simulation.network import Cancelled, Weather
from tests.simulation.pipeline.rollouts import columns, rollout, samples_in, schema
from tests.simulation.test_cases import at_every_point

GROUPS = [[0, 1], [2, 3], [4, 5], [6, 7]]
any_shards = pytest.mark.parametrize("shards", [1, 3])


def store(cluster, handle, serials):
    cluster.get(handle.store(columns([rollout(serial, serial // 2) for serial in serials])))


@contextlib.contextmanager
def queue_of_groups(shards, wait=None, **options):
    """Gives its cluster, and a handle of a process that stays alive."""
    queue = rb.Queue(consumers={"train": None}, **options)
    spec = rb.Spec(16 * shards, schema(()), rb.Group(2, "prompt", wait), queue)
    with served(spec, shards, most_seconds=2000) as cluster:
        handle = cluster.program("observer").handle
        for group in GROUPS:
            store(cluster, handle, group)
        yield cluster, handle


def take(cluster, handle, n=4, timeout=1):
    return cluster.get(handle.sample(n, consumer="train", timeout=timeout))


def groups_in(batch):
    return sorted([row["serial"] for row in rows] for rows in samples_in(batch))


def counts(cluster, handle, *names):
    train = cluster.get(handle.stats()).consumers["train"]
    return {name: count for name in names or vars(train) if (count := getattr(train, name))}


@any_shards
@pytest.mark.parametrize("has_sockets", [True, False])
@pytest.mark.parametrize("idle", [0, 1.7, 100])
def test_a_dead_readers_samples_come_back_within_15_seconds(shards, has_sockets, idle):
    with queue_of_groups(shards) as (cluster, handle):
        reader = cluster.program(has_sockets=has_sockets)
        take(cluster, reader.handle)
        cluster.world.sleep(idle)
        reader.kill()
        died_at = cluster.world.now
        assert groups_in(take(cluster, handle, timeout=60)) == GROUPS
        assert 5 < cluster.world.now - died_at < 15
        assert counts(cluster, handle) == {"leased": 4, "redelivered": 4}


@any_shards
@pytest.mark.parametrize("how", ["idle", "idle without sockets", "stopped"])
def test_a_living_reader_keeps_its_lease_until_that_is_over(shards, how):
    with queue_of_groups(shards, lease=200) as (cluster, handle):
        reader = cluster.program(has_sockets=how != "idle without sockets")
        late, began = take(cluster, reader.handle), cluster.world.now
        if how == "stopped":
            reader.process.pause(210)
        again = take(cluster, handle, timeout=300)
        assert 199.9 < cluster.world.now - began < 202 and groups_in(again) == GROUPS
        assert cluster.get(reader.handle.ack(late)) == 4
        assert cluster.get(handle.ack(again)) == 0
        assert counts(cluster, handle) == {"acknowledged": 4, "redelivered": 4}


@any_shards
@pytest.mark.parametrize("down", [1, 40])
def test_leases_and_acks_survive_a_killed_shard(shards, down):
    with queue_of_groups(shards) as (cluster, handle):
        reader = cluster.program()
        done, held = take(cluster, reader.handle, 1), take(cluster, reader.handle, 2)
        cluster.get(reader.handle.ack(done))
        for shard in cluster.shards:
            shard.kill(down)
        cluster.world.sleep(down + 60)
        assert counts(cluster, handle) == {"ready": 1, "leased": 2, "acknowledged": 1}
        assert groups_in(take(cluster, handle, 1)) == GROUPS[3:]
        assert cluster.get(reader.handle.ack(held)) == 2


@any_shards
def test_a_reader_that_dies_with_the_shards_loses_its_lease(shards):
    with queue_of_groups(shards) as (cluster, handle):
        take(cluster, (reader := cluster.program()).handle)
        for victim in (reader, *cluster.shards):
            victim.kill()
        assert groups_in(take(cluster, handle, timeout=16)) == GROUPS


def test_a_shard_that_is_killed_again_and_again_does_not_prolong_a_lease():
    with queue_of_groups(1, lease=30) as (cluster, handle):
        take(cluster, cluster.program().handle)
        for _ in range(4):
            cluster.shards[0].kill()
            cluster.world.sleep(9)
        assert counts(cluster, handle) == {"ready": 4}


def test_a_shard_that_was_stopped_does_not_take_its_readers_for_dead():
    with queue_of_groups(1) as (cluster, handle):
        take(cluster, cluster.program(has_sockets=False).handle)
        cluster.shards[0].pause(40)
        cluster.world.sleep(60)
        assert counts(cluster, handle) == {"leased": 4}


@any_shards
def test_a_group_that_kills_each_of_its_readers_is_dropped(shards):
    with queue_of_groups(shards, attempts=3) as (cluster, handle):
        for _ in range(3):
            reader = cluster.program()
            assert groups_in(take(cluster, reader.handle, 1)) == GROUPS[:1]
            reader.kill()
            cluster.world.sleep(15)
        assert counts(cluster, handle) == {"ready": 3, "redelivered": 2, "dropped": 1}
        logs = [line for shard in cluster.shards for line in shard.server.process.log]
        assert len(logs) == 1 and "train" in logs[0]


@any_shards
def test_what_no_caller_saw_uses_no_attempt(shards):
    with queue_of_groups(shards, attempts=1) as (cluster, handle):
        with handle.batches(1, consumer="train", prefetch=3) as batches:
            batch = next(batches)
            cluster.world.sleep(1)
            assert counts(cluster, handle)["leased"] > 1
            handle.ack(batch)  # which must not be overtaken by the close
        waiting, acknowledged, cancelled = GROUPS[1:], 1, 0
        for delay in range(48):
            ref = handle.sample(3, consumer="train", timeout=1)
            cluster.world.sleep(delay * 5e-5)
            ref.call.cancel()
            try:
                batch = cluster.get(ref)
            except Cancelled:
                cancelled += 1
            else:  # the value won the race, so new groups take its place
                assert groups_in(batch) == waiting
                acknowledged += cluster.get(handle.ack(batch))
                waiting = [[serial + 6 for serial in group] for group in waiting]
                store(cluster, handle, range(waiting[0][0], waiting[-1][-1] + 1))
            cluster.world.sleep(1)
            assert counts(cluster, handle) == {"ready": 3, "acknowledged": acknowledged}
        assert cancelled > 1 and groups_in(take(cluster, handle, 3)) == waiting


@any_shards
def test_reads_and_acks_whose_replies_are_lost_count_once(shards):
    with queue_of_groups(shards, attempts=1) as (cluster, handle):
        cluster.network.weather = Weather(drop=0.2, repeat=0.2)
        for first in range(8, 88, 2):
            store(cluster, handle, [first, first + 1])
            batch = take(cluster, handle, 1, timeout=None)
            assert groups_in(batch) == [[first - 8, first - 7]]
            assert cluster.get(handle.ack(batch)) == 1
        cluster.world.sleep(20)
        assert counts(cluster, handle) == {"ready": 4, "acknowledged": 40}


def test_ctrl_c_in_a_read_an_ack_or_a_close_leaves_no_sample_on_lease():
    with queue_of_groups(2, attempts=1000) as (cluster, handle):
        cluster.get(handle.ack(take(cluster, handle)))

        def trial(interruption):
            store(cluster, handle, range(6))
            batches, seen = handle.batches(1, consumer="train", prefetch=1), []
            with interruption:
                seen += groups_in(batch := next(batches))
                handle.ack(batch)
                batches.close()
            batches.close()
            cluster.world.sleep(0.1)
            left = counts(cluster, handle, "ready", "leased")
            assert left == {"ready": 3} or (seen and left == {"ready": 2})
            cluster.get(handle.ack(rest := take(cluster, handle, left["ready"])))
            assert {*map(tuple, seen + groups_in(rest))} == {*map(tuple, GROUPS[:3])}

        at_every_point(trial)


@any_shards
def test_a_straggler_is_given_short_on_time_though_its_shard_is_killed(shards):
    with queue_of_groups(shards, wait=20) as (cluster, handle):
        cluster.get(handle.ack(take(cluster, handle)))
        store(cluster, handle, [8])
        began = cluster.world.now
        cluster.world.sleep(10)
        for shard in cluster.shards:
            shard.kill()
        assert groups_in(take(cluster, handle, 1, timeout=60)) == [[8]]
        assert 19.9 < cluster.world.now - began < 22
        for shard in cluster.shards:
            shard.kill()
        store(cluster, handle, [9])  # too late for that group, which is still held
        assert groups_in(take(cluster, handle, 1, timeout=60)) == [[9]]
