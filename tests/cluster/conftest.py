import pytest

from tests.cluster.nodes import cluster_of, eventually, is_all_free


@pytest.fixture(scope="module")
def nodes():
    with cluster_of(only={"num_cpus": 1, "num_gpus": 1}) as cluster:
        yield cluster


@pytest.fixture
def job(nodes):
    """Runs a function on the cluster. The test must leave nothing reserved there."""
    yield nodes.job
    assert nodes.job(eventually, is_all_free, 20)
