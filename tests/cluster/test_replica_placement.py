"""Where replicas go, on four nodes of 1 GiB. `a` has an "ssd" and a GPU, and `b` two GPUs."""

import json
import math
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import ray

import raybuffer as rb
from raybuffer.core.memory.machine import room_for_rows
from raybuffer.service.cluster.placement import check_rooms, reserve
from raybuffer.service.cluster.teardown import actor_names
from raybuffer.service.recipe import find_actor
from tests.cluster import nodes as running
from tests.cluster.nodes import cluster_of, eventually, homes_of, is_all_free, live_groups
from tests.cluster.test_metrics import NAME, PREFIX, scrape
from tests.cluster.test_named import has_ended
from tests.faults.kills import inside

SPEC = rb.Spec(100)
KIBIBYTE_ROWS = {"obs": rb.Field((1024,), "uint8")}
TWO = rb.Placement(replicas=2)


@pytest.fixture(scope="module")
def nodes():
    def node(number, **more):  # an older Ray tells nodes apart by their addresses
        address = {"node_ip_address": f"127.0.0.{number}"} if number > 1 else {}
        return {"num_cpus": 0, "memory": 2**30, **address, **more}

    with cluster_of(
        a=node(1, num_gpus=1, resources={"ssd": 1}), b=node(2, num_gpus=2), c=node(3), d=node(4)
    ) as cluster:
        yield cluster


def shards_of(replay):
    return ray.get(replay.stats()).shards


def copies_of(replay):
    """For each shard, the names of its own node and of its replica's."""
    names = {node["NodeID"]: node["NodeName"] for node in ray.nodes()}
    return [(names[each.node_id], names[each.replica_node_id]) for each in shards_of(replay)]


def pids_with_replica(replay):
    """The first shard's replica's, and its keeper's."""
    name = replay._recipe.replica_name(0, shards_of(replay)[0].replica_node_id)
    return inside(find_actor(name), lambda replica: (os.getpid(), replica._keeper.pid))


def refusal(spec, placement):
    """The message. Nothing may be left behind."""
    before = live_groups()
    with pytest.raises(rb.PlacementError) as caught:
        rb.serve(spec, placement, name="unplaced", detached=True, timeout=0.5)
    assert (live_groups(), actor_names()) == (before, [])
    return str(caught.value)


def test_one_node_is_too_few_until_a_second_joins():
    with cluster_of(only={"num_cpus": 0}) as cluster:

        @cluster.job
        def _():
            assert refusal(SPEC, TWO) == (
                "replicas=2 needs 2 nodes that each have 1 MiB of memory, but the cluster has 1 "
                "such node, of 1 in all. Add nodes, or use replicas=1. (Waited 0.5 s.)"
            )
            with pytest.raises(rb.PlacementError, match=r"1 such node.*replicas=1\.$"):
                rb.serve(SPEC, TWO, timeout=None)  # no autoscaler is in sight

            seats = []
            waiting = threading.Thread(target=lambda: seats.extend(reserve(SPEC, TWO, False, 60)))
            waiting.start()
            assert eventually(live_groups)  # which is what an autoscaler would see
            options = {"num_cpus": 0, "object_store_memory": 100_000_000}
            running._RUNNING[0].add_node(node_name="late", **options)
            waiting.join()
            assert sorted(homes_of(seats[0].group)) == ["late", "only"]
            assert len(live_groups()) == 1


@pytest.mark.parametrize(
    ("spec", "placement", "message"),
    [
        (
            SPEC,
            rb.Placement(resources={"ssd": 1}, replicas=2),
            "needs 2 nodes that each have 1 ssd, 1 MiB of memory, but the cluster has 1 such "
            "node, of 4 in all.",
        ),
        (SPEC, rb.Placement(gpus=2, replicas=2), "each have 2 GPU, 1 MiB of memory, but the"),
        (
            rb.Spec(100, storage="cuda:1"),
            TWO,
            'each have "cuda:1", 1 MiB of memory, but the cluster has 1 such node, of 4 in all.',
        ),
        (
            SPEC,
            rb.Placement(3, strategy="STRICT_SPREAD", replicas=2),
            'replicas=2 of 3 shards with strategy="STRICT_SPREAD" needs 6 nodes that each have '
            "1 MiB of memory, but the cluster has 4 such nodes, of 4 in all. Add nodes, or use "
            'strategy="SPREAD".',
        ),
        (
            SPEC,
            rb.Placement(2, gpus=1, replicas=2),
            "2 shards need 1 GPU, 1 MiB of memory each, and as much on a second node for "
            "replicas=2 (strategy SPREAD), but the cluster has 3 GPU",
        ),
    ],
    ids=["resource", "gpus", "cuda", "strict", "second-shard"],
)
def test_too_few_suitable_nodes_are_counted_and_nothing_is_left(job, spec, placement, message):
    assert message in job(refusal, spec, placement)


def test_a_callers_group_on_one_node_is_refused_and_stays(job):
    @job
    def _():
        group = ray.util.placement_group([{"ssd": 0.5}] * 2)
        assert group.wait(30)
        said = refusal(SPEC, rb.Placement(group=group, replicas=2))
        assert "needs 2 nodes, but the bundles of the given group are on 1." in said
        ray.util.remove_placement_group(group)


def test_a_shards_copies_are_on_two_nodes_and_both_reserve_its_memory(job):
    @job
    def _():
        spec = rb.Spec(200_000, KIBIBYTE_ROWS)
        memory = math.ceil(rb.footprint(spec).least / 2)
        with rb.serve(spec, rb.Placement(2, gpus=0.5, replicas=2)) as replay:
            assert [set(pair) for pair in copies_of(replay)] == [{"a", "b"}] * 2
            assert [each.replicas for each in shards_of(replay)] == [2, 2]
            bundles = [list(group["bundles"].values()) for group in live_groups()]
            assert bundles == [[{"GPU": 0.5, "memory": memory}] * 2] * 2
            assert eventually(lambda: ray.available_resources()["memory"] == 2**32 - 4 * memory)
        assert actor_names() == []


@pytest.mark.parametrize("strategy", ["SPREAD", "PACK", "STRICT_SPREAD"])
def test_every_strategy_keeps_copies_apart_and_a_strict_one_shards_too(job, strategy):
    @job
    def _():
        seats = reserve(SPEC, rb.Placement(2, strategy=strategy, replicas=2), False, 30)
        first, second = (set(homes_of(seat.group)) for seat in seats)
        assert len(first) == len(second) == 2
        assert strategy != "STRICT_SPREAD" or not first & second
        for seat in seats:
            ray.util.remove_placement_group(seat.group)


def test_copies_can_fill_every_node(job):
    @job
    def _():
        spec = rb.Spec(10**7, max_bytes=2**31)  # eight copies, of half a node each
        seats = reserve(spec, rb.Placement(4, replicas=2), False, 30)
        assert sorted(home for seat in seats for home in homes_of(seat.group)) == [*"aabbccdd"]
        for seat in seats:
            ray.util.remove_placement_group(seat.group)


def test_rows_on_a_gpu_reserve_host_memory_beside_two_gpus_and_rows_on_disk_none(job, tmp_path):
    @job
    def _():
        spec = rb.Spec(100_000, KIBIBYTE_ROWS, storage="cuda")
        [(group, _)] = reserve(spec, TWO, False, 30)
        assert sorted(homes_of(group)) == ["a", "b"]
        reserved = [(each["memory"], "GPU" in each) for each in group.bundle_specs]
        assert reserved == [(rb.footprint(spec).least, False)] * 2
        ray.util.remove_placement_group(group)

        spec = rb.Spec(100_000, KIBIBYTE_ROWS, storage=rb.Disk(tmp_path))
        [(group, _)] = reserve(spec, TWO, False, 30)
        assert group.bundle_specs == [{"memory": 2**20}] * 2
        ray.util.remove_placement_group(group)


def test_replicas_count_against_the_room_of_their_nodes(job):
    @job
    def _():
        a, b, c, d = (node["NodeID"] for node in ray.nodes())
        room, placement = room_for_rows(), rb.Placement(2, replicas=2)
        spec = rb.Spec(10**7, max_bytes=room.nbytes * 3 // 2)  # a node has room for one copy
        shards = [(a, room), (b, room)]
        check_rooms(spec, placement, shards, [c, d])
        for replicas in ([b, a], [c, c]):
            with pytest.raises(rb.PlacementError, match="on one node, replicas included, need"):
                check_rooms(spec, placement, shards, replicas)


@pytest.mark.parametrize("is_shard_stopped", [False, True], ids=["closed", "stopped"])
def test_a_callers_group_holds_both_copies_and_is_left_empty(job, is_shard_stopped):
    @job
    def _():
        group = ray.util.placement_group([{"ssd": 1}, {"GPU": 2}])
        placement = rb.Placement(resources={"ssd": 1}, group=group, replicas=2)
        with rb.serve(SPEC, placement) as replay:
            ray.get(replay.store({"step": np.arange(10)}))
            assert copies_of(replay) == [("a", "b")]
            pid, pids = shards_of(replay)[0].pid, pids_with_replica(replay)
            if is_shard_stopped:
                os.kill(pid, signal.SIGSTOP)
        try:
            assert [name for name in actor_names() if name.startswith("replica/")] == []
        finally:
            if is_shard_stopped and not has_ended(pid):
                os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: all(map(has_ended, pids)), 20)
        assert [each["state"] for each in live_groups()] == ["CREATED"]
        ray.util.remove_placement_group(group)


def test_a_detached_buffer_replaces_its_replica_after_its_job_until_it_is_stopped(nodes, job):
    def command(*arguments):
        line = [sys.executable, "-m", "raybuffer", *arguments]
        return subprocess.check_output(line, env=nodes.environment, text=True)

    with nodes.another_job() as first:

        @first
        def _():
            replay = rb.serve(SPEC, TWO, name=NAME, detached=True)
            ray.get(replay.store({"step": np.arange(40)}))

    @job
    def pids():
        replay = rb.connect(NAME)
        assert eventually(lambda: scrape().get(PREFIX + "replicas") == 2, 30)
        old, keeper = pids_with_replica(replay)
        os.kill(old, signal.SIGSTOP)  # or it might start another keeper
        for pid in (keeper, old):
            os.kill(pid, signal.SIGKILL)
        ray.get(replay.store({"step": np.arange(1)}))  # which waits until the shard has noticed
        assert eventually(lambda: shards_of(replay)[0].replicas == 2)
        assert pids_with_replica(replay)[0] != old
        ray.get(replay.store({"step": np.arange(2)}))
        assert len(replay) == 43
        [(own, other)] = copies_of(replay)
        assert own != other
        return [shards_of(replay)[0].pid, *pids_with_replica(replay)]

    [listed] = json.loads(command("ls", "--json"))
    assert listed["replicas"] == listed["shards"][0]["replicas"] == 2
    command("stop", NAME)
    assert job(actor_names) == []
    assert job(eventually, is_all_free, 20)
    assert eventually(lambda: all(map(has_ended, pids)), 20)
