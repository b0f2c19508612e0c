from functools import partial

import pytest
import ray

SHARDS = {"local": 0, "served": 1, "sharded": 2}


class Way:
    """One way of holding a kind: in this process, or on one or two shards."""

    def __init__(self, shards, request):
        self.served, self.sharded = shards > 0, shards > 1
        if self.served:
            self.launch = partial(request.getfixturevalue("pooled"), shards=shards)

    def make(self, kind, *args, read_timeout=20, **kwargs):
        if self.served:
            return kind._served_by(self.launch, read_timeout, *args, **kwargs)
        return kind(*args, **kwargs)

    def get(self, result):
        assert isinstance(result, ray.ObjectRef) == self.served
        return ray.get(result, timeout=60) if self.served else result


def pytest_generate_tests(metafunc):
    """`way` is each of the three ways; `one_ring` has no shards; `remote` is never local."""
    names = {"way": list(SHARDS), "one_ring": ["local", "served"], "remote": ["served", "sharded"]}
    for fixture, ways in names.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, ways, indirect=True)


def _way(request):
    return Way(SHARDS[request.param], request)


way = pytest.fixture(_way, name="way")
one_ring = pytest.fixture(_way, name="one_ring")
remote = pytest.fixture(_way, name="remote")


@pytest.fixture
def sharded(request):
    return Way(2, request)
