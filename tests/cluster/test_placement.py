"""Placement on three nodes: `plain` (with an "ssd"), `one_gpu` and `two_gpus`, of 1 GiB each."""

import math
import os

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raybuffer as rb
from raybuffer.service.cluster.placement import reserve
from tests.cluster.nodes import cluster_of, eventually, homes_of, live_groups, nodes_of

SPEC = rb.Spec(100)
KIBIBYTE_ROWS = {"obs": rb.Field((1024,), "uint8")}


@pytest.fixture(scope="module")
def nodes():
    with cluster_of(  # an older Ray tells nodes apart by their addresses
        plain={"num_cpus": 1, "memory": 2**30, "resources": {"ssd": 1}},
        one_gpu={"num_cpus": 0, "num_gpus": 1, "memory": 2**30, "node_ip_address": "127.0.0.2"},
        two_gpus={"num_cpus": 0, "num_gpus": 2, "memory": 2**30, "node_ip_address": "127.0.0.3"},
    ) as cluster:
        yield cluster


def visible_gpus(replay):
    def ask(shard):
        return os.environ.get("CUDA_VISIBLE_DEVICES")

    return ray.get([shard.__ray_call__.remote(ask) for shard in replay._actors])


@pytest.mark.parametrize(
    ("strategy", "gpus", "expected"),
    [
        ("STRICT_PACK", 1, ["two_gpus", "two_gpus"]),
        ("STRICT_SPREAD", 0.25, ["one_gpu", "two_gpus"]),
        ("SPREAD", 0.25, ["one_gpu", "two_gpus"]),
        ("PACK", 0.25, None),
    ],
)
def test_a_strategy_decides_which_nodes_get_the_shards(job, strategy, gpus, expected):
    @job
    def found():
        with rb.serve(SPEC, rb.Placement(2, gpus=gpus, strategy=strategy)) as replay:
            assert [group["strategy"] for group in live_groups()] == [strategy]
            assert all(visible_gpus(replay))
            return sorted(nodes_of(replay))

    assert found == (expected or [found[0]] * 2)


def test_a_bundle_reserves_cpus_custom_resources_and_the_memory_of_its_rows(job):
    @job
    def _():
        spec = rb.Spec(200_000, KIBIBYTE_ROWS)
        with rb.serve(spec, rb.Placement(2, cpus=0.5, resources={"ssd": 0.5})) as replay:
            assert nodes_of(replay) == ["plain", "plain"]
            (group,) = live_groups()
            memory = math.ceil(rb.footprint(spec).least / 2)
            assert 100_000 * 1024 <= memory < 100_000 * 1200
            assert (
                list(group["bundles"].values()) == [{"CPU": 0.5, "ssd": 0.5, "memory": memory}] * 2
            )
            assert eventually(lambda: "ssd" not in ray.available_resources())


def test_a_learner_shares_a_gpu_with_its_shard_in_the_callers_group_which_stays(job):
    @job
    def _():
        @ray.remote(num_cpus=0, num_gpus=0.75)
        def learner():
            return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

        group = ray.util.placement_group([{"CPU": 1}, {"GPU": 1}])
        with rb.serve(SPEC, rb.Placement(gpus=0.25, group=group)) as replay:
            beside = learner.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 1))
            shard = ray.get(replay.stats()).shards[0]
            assert ray.get(beside.remote()) == (shard.node_id, *visible_gpus(replay))
        with pytest.raises(rb.PlacementError, match="2 shards need 1 GPU each, but the bundles"):
            rb.serve(SPEC, rb.Placement(2, gpus=1, group=group))
        assert [each["state"] for each in live_groups()] == ["CREATED"]
        ray.util.remove_placement_group(group)


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (rb.Placement(4, gpus=1), "4 shards need 1 GPU.* but the cluster has 3 GPU.* on 3 nodes"),
        (rb.Placement(4, strategy="STRICT_SPREAD"), "4 shards .*STRICT_SPREAD.* on 3 nodes"),
        (rb.Placement(resources={"tape": 1}), "needs 1 tape.* but the cluster has 0 tape"),
    ],
    ids=["gpus", "nodes", "custom"],
)
def test_what_cannot_be_placed_is_compared_with_the_cluster_and_leaves_nothing(
    job, placement, message
):
    @job
    def _():
        with pytest.raises(rb.PlacementError, match=message):
            rb.serve(SPEC, placement, name="unplaced", detached=True, timeout=0.5)
        assert live_groups() == []
        assert ray.util.list_named_actors(all_namespaces=True) == []


def test_a_buffer_too_large_for_any_node_is_refused_without_a_wait(job):
    @job
    def _():
        sizes = r"needs 2\.\d+ GiB of memory, but the largest node offers 1 GiB"
        with pytest.raises(rb.PlacementError, match=sizes):
            rb.serve(rb.Spec(2**21, KIBIBYTE_ROWS), timeout=None)
        assert live_groups() == []


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(
    ("storage", "expected"), [("cuda", {"one_gpu", "two_gpus"}), ("cuda:1", {"two_gpus"})]
)
def test_cuda_storage_goes_where_its_gpu_is_and_reserves_none_of_it(job, storage, expected, shards):
    @job
    def _():
        for strategy in ("SPREAD", "PACK") * 4:
            placement = rb.Placement(shards, strategy=strategy)
            group = reserve(rb.Spec(100, storage=storage), placement, False, 30)[0].group
            assert set(homes_of(group)) <= expected
            assert ["GPU" in bundle for bundle in group.bundle_specs] == [False] * shards
            ray.util.remove_placement_group(group)


def test_cuda_storage_takes_the_bundles_of_the_callers_group_that_are_beside_a_gpu(job):
    @job
    def _():
        spec = rb.Spec(100, storage="cuda")
        group = ray.util.placement_group([{"CPU": 0.5}, {"GPU": 1}])
        assert reserve(spec, rb.Placement(2, group=group), False, 30) == [(group, 1)] * 2
        without = ray.util.placement_group([{"CPU": 0.5}])
        with pytest.raises(rb.PlacementError, match='needs a bundle on a node that has "cuda"'):
            rb.serve(spec, rb.Placement(group=without))
        for each in (group, without):
            ray.util.remove_placement_group(each)


def test_a_large_buffer_that_no_node_came_for_is_refused_with_its_size(job):
    @job
    def _():
        with pytest.raises(rb.PlacementError, match=r"largest node offers 1 GiB.*Waited 0.5 s"):
            rb.serve(rb.Spec(2**21, KIBIBYTE_ROWS), timeout=0.5)
        with pytest.raises(rb.ConfigError, match=r"a node with 3 CUDA GPUs.*Waited 0.5 s"):
            rb.serve(rb.Spec(100, storage="cuda:2"), timeout=0.5)
        assert live_groups() == []
