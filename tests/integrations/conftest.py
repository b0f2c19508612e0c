import pytest

import raybuffer as rb


@pytest.fixture(params=["buffer", "handle"])
def make(request):
    """Makes a buffer from a spec: in this process, and then served."""
    return rb.Buffer if request.param == "buffer" else request.getfixturevalue("pooled")


@pytest.fixture
def build(ray_session, monkeypatch, tmp_path):
    """Builds an RLlib algorithm from a config, or takes a built one. It is stopped afterwards."""
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    built = []

    def build(source):
        built.append(source.build_algo() if hasattr(source, "build_algo") else source)
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()
