import pytest

from tests.cluster.nodes import eventually
from tests.replicas.cluster import new_cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with new_cluster(tmp_path_factory.mktemp("hosts")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """It has two workers, and the test must leave nothing of its buffers on it."""
    shared_cluster.have_workers(2)
    yield shared_cluster
    assert eventually(lambda: not shared_cluster.remains(), 30), shared_cluster.remains()


@pytest.fixture
def start(cluster):
    """Starts a kind of buffer from traffic.py, which is shut down after the test."""
    started = []

    def start(kind, *arguments, **options):
        started.append(cluster.start(kind, *arguments, **options))
        return started[-1]

    yield start
    for served in started:
        served.close()
