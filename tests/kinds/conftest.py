from functools import partial

import pytest
import ray

SHARDS = {"local": 0, "served": 1, "sharded": 2}
BLOCKING = ["served-blocking", "sharded-blocking"]


class Way:
    """One way of holding a kind: in this process, or on one or two shards."""

    def __init__(self, name, request):
        shards, self.blocking = SHARDS[name.removesuffix("-blocking")], name in BLOCKING
        self.served, self.sharded = shards > 0, shards > 1
        self.gives_refs = self.served and not self.blocking
        if self.served:
            self.launch = partial(request.getfixturevalue("pooled"), shards=shards)

    def make(self, kind, *args, read_timeout=20, **kwargs):
        if self.blocking:  # a service on disk is not reused, and blocking has no bearing on storage
            kwargs.setdefault("storage", "cpu")
        if self.served:
            return kind._served_by(
                self.launch, read_timeout, *args, blocking=self.blocking, **kwargs
            )
        return kind(*args, **kwargs)

    def get(self, result):
        assert isinstance(result, ray.ObjectRef) == self.gives_refs
        return ray.get(result, timeout=60) if self.gives_refs else result

    def stats(self, kind):
        """`.buffer` is a plain handle, even under a blocking kind."""
        return ray.get(kind.buffer.stats(), timeout=60) if self.served else kind.buffer.stats()


def pytest_generate_tests(metafunc):
    """`way` is every way; `one_ring` has no shards; `remote` gives refs; `blocking` is served."""
    names = {
        "way": [*SHARDS, *BLOCKING],
        "one_ring": ["local", "served", "served-blocking"],
        "remote": ["served", "sharded"],
        "blocking": BLOCKING,
    }
    for fixture, ways in names.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, ways, indirect=True)


def _way(request):
    return Way(request.param, request)


way = pytest.fixture(_way, name="way")
one_ring = pytest.fixture(_way, name="one_ring")
remote = pytest.fixture(_way, name="remote")
blocking = pytest.fixture(_way, name="blocking")


@pytest.fixture(params=["sharded", "sharded-blocking"])
def sharded(request):
    return _way(request)
