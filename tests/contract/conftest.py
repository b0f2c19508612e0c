import dataclasses
import threading
import time

import pytest

pytest.register_assert_rewrite(
    *(f"tests.contract.{name}" for name in ("histories", "rollout_histories", "rollouts", "rows")),
    "tests.model",
)

import raybuffer as rb  # noqa: E402
from tests.contract.holders import EVERY, HOLDERS, Resolved, as_parameters  # noqa: E402
from tests.contract.through_gpu import ThroughGpu  # noqa: E402


class Maker:
    """Makes buffers that are held in one way. A new one may end the service of the last."""

    def __init__(self, holder, request):
        self.holder = holder
        self.shards = holder.shards or 1
        self.is_handle = holder.shards is not None
        self._request = request
        self._wrapped = ThroughGpu if holder.storage == "cuda" else Resolved
        if holder.is_stand_in:
            request.getfixturevalue("stand_in")

    def __call__(self, capacity=64, schema=None, **arguments):
        arguments = {"seed": self.holder.seed} | arguments
        spec = rb.Spec(capacity, schema, storage=self._storage(), **arguments)
        return self._pooled(spec) if self.is_handle else self._wrapped(rb.Buffer(spec))

    def restore(self, path, spec, **changes):
        """Reads the checkpoint of a buffer that had this spec."""
        changes["storage"] = self._storage()
        if self.is_handle:
            return self._pooled(dataclasses.replace(spec, **changes), restore=path)
        return self._wrapped(rb.Buffer.load(path, **changes))

    def _pooled(self, spec, **arguments):
        pooled = self._request.getfixturevalue("pooled")
        return self._wrapped(pooled(spec, self.shards, reuse=True, **arguments))

    def _storage(self):
        if self.holder.storage == "disk":
            return rb.Disk(self._request.getfixturevalue("tmp_path_factory").mktemp("rows"))
        return self.holder.storage


@pytest.fixture(params=as_parameters(EVERY))
def make(request, monkeypatch):
    """Runs a test once for each way of holding a buffer, unless `held_by` narrows them."""
    holder = HOLDERS[request.param]
    monkeypatch.setenv("RAYBUFFER_SHARED_MEMORY", str(int(holder.shared_memory)))
    return Maker(holder, request)


@pytest.fixture
def make_as(request):
    """A second way of holding a buffer, by name, for tests that move rows between two."""
    return lambda name: Maker(HOLDERS[name], request)


@pytest.fixture
def pass_time(monkeypatch):
    """Puts a Buffer's clock forward by some seconds. Other threads keep the real time."""
    real, own, passed = time.monotonic, threading.get_ident(), []
    monkeypatch.setattr(
        time, "monotonic", lambda: real() + sum(passed) * (threading.get_ident() == own)
    )
    return passed.append
