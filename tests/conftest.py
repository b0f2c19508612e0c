"""One Ray for all of a process's tests, and services that are cheap to ask for."""

import pytest
import ray
import torch
from hypothesis.internal.conjecture import providers

import raybuffer as rb
from raybuffer.service.cluster import private_ray
from raybuffer.service.handle import Handle
from tests.gpu.stand_in import installed, is_installed


def pytest_configure():
    torch.set_num_threads(1)
    # Hypothesis also draws the literals of our imported modules, which vary with the tests' order.
    providers.is_local_module_file = lambda path: False


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def ray_session(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")  # for tests' own tasks
        patch.setenv("RAY_worker_niceness", "0")  # or a busy test starves the shards
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")  # for the workers that load a model
        private_ray.start(num_cpus=8, object_store_memory=1 << 30)
    yield
    ray.shutdown()


@pytest.fixture
def stand_in():
    """The `Machine` of a stand-in for CUDA."""
    with installed() as machine:
        yield machine


@pytest.fixture(params=["stand_in", pytest.param("real", marks=pytest.mark.cuda)])
def any_gpu(request):
    """Runs a test on the stand-in, and on a real GPU if there is one."""
    if request.param == "stand_in":
        request.getfixturevalue("stand_in")


@pytest.fixture
def serve(ray_session):
    """`rb.serve`, shut down after the test."""
    handles = []

    def start(*arguments, **options):
        handles.append(rb.serve(*arguments, **options))
        return handles[-1]

    yield start
    for handle in handles:
        handle.shutdown()


_IDLE = {}  # services, by their shards, their storage and whether that is a stand-in


def _end_idle(storage):
    for key in [key for key in _IDLE if isinstance(key[1], storage)]:
        for handle in _IDLE.pop(key):
            Handle(handle._recipe, handle._actors, handle._spec).shutdown()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle actor takes over 1% of a core, so those that will not be used again are ended."""
    result = yield
    if nextitem is not None:
        _end_idle(rb.Disk if nextitem.path.parent == item.path.parent else object)
    return result


@pytest.fixture
def pooled(ray_session):
    """Gives empty services in milliseconds, by resetting running ones.

    With `reuse=True`, the services that this test was given earlier may be reset for it.
    """
    in_use = []

    def give_back():
        while in_use:
            key, handle = in_use.pop()
            handle._client.end("The test is over.")  # so that nothing of it reaches the next one
            _IDLE.setdefault(key, []).append(handle)

    def take(spec, shards=1, restore=None, reuse=False):
        if reuse:
            give_back()
        key = shards, spec.storage, spec.storage == "cuda" and is_installed()
        idle = _IDLE.get(key)
        old = (
            idle.pop()
            if idle
            else rb.serve(rb.Spec(shards, storage=spec.storage), rb.Placement(shards))
        )
        handle = Handle(old._recipe, old._actors, old._spec)
        in_use.append((key, handle))
        ray.get(handle._reset(spec) if restore is None else handle._restore(restore, spec))
        return handle

    yield take
    give_back()
