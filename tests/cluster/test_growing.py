"""A cluster that has only its small head up, until a buffer asks for more."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

import raybuffer as rb
from raybuffer.service.cluster.placement import reserve
from tests.cluster import nodes as running
from tests.cluster.nodes import cluster_of, eventually, homes_of, live_groups, nodes_of

QUICK = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}


@pytest.fixture(scope="module")
def nodes():
    as_an_autoscaler_does = {"RAY_NODE_TYPE_NAME": "small"}
    with cluster_of(
        as_an_autoscaler_does | QUICK, head={"num_cpus": 0, "memory": 2**27}
    ) as cluster:
        yield cluster


def add_node(name, **options):
    options = {"num_cpus": 0, "memory": 2**27, "object_store_memory": 100_000_000} | options
    return running._RUNNING[0].add_node(node_name=name, **options)


def demand():
    """The bundles that an autoscaler would find pending."""
    pending = [group for group in live_groups() if group["state"] == "PENDING"]
    return [bundle for group in pending for bundle in group["bundles"].values()]


def test_a_large_buffer_waits_for_a_large_node(job):
    @job
    def _():
        spec = rb.Spec(2**18, {"obs": rb.Field((1024,), "uint8")})
        with ThreadPoolExecutor() as pool:
            starting = pool.submit(rb.serve, spec, timeout=None)
            wanted = eventually(lambda: demand() or starting.done())
            add_node("large", memory=2**30)
            with starting.result() as replay:
                assert wanted == [{"memory": rb.footprint(spec).least}]
                assert nodes_of(replay) == ["large"]


def test_cuda_storage_asks_for_a_gpu_node_and_later_takes_its_replacement(job):
    @job
    def _():
        with_gpu = {"num_gpus": 1, "labels": {"ray.io/accelerator-type": "A10G"}}
        with ThreadPoolExecutor() as pool:
            spec = rb.Spec(100, storage="cuda")
            reserving = pool.submit(reserve, spec, rb.Placement(), False, 200)
            wanted = eventually(lambda: demand() or reserving.done())
            first = add_node("first", **with_gpu)
            [(group, _)] = reserving.result()
        assert wanted == [{"GPU": 1}] and homes_of(group) == ["first"]
        assert eventually(lambda: ray.available_resources().get("GPU") == 1)

        add_node("newer, without a GPU")
        running._RUNNING[0].remove_node(first, allow_graceful=False)
        assert eventually(lambda: homes_of(group) != ["first"])
        add_node("second", **with_gpu)

        assert eventually(lambda: homes_of(group) == ["second"]), homes_of(group)
        ray.util.remove_placement_group(group)
