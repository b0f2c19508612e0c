import importlib
import sys

import pytest

import raybuffer as rb
from raybuffer.integrations.offline import load_dataset


def hide(monkeypatch, library):
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize(
    ("adapter", "library", "extra"),
    [
        ("gymnasium", "gymnasium", "gymnasium"),
        ("sb3", "stable_baselines3", "sb3"),
        ("torchrl", "torchrl", "torchrl"),
        ("ray_data", "pyarrow", "data"),
    ],
)
def test_an_adapter_without_its_library_names_the_extra(monkeypatch, adapter, library, extra):
    hide(monkeypatch, library)
    monkeypatch.delitem(sys.modules, f"raybuffer.integrations.{adapter}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install .\.\[{extra}\]") as caught:
        importlib.import_module(f"raybuffer.integrations.{adapter}")
    assert isinstance(caught.value, rb.Error)


@pytest.mark.parametrize(("library", "file"), [("h5py", "a.hdf5"), ("minari", "metadata.json")])
def test_a_format_without_its_library_names_the_extra(monkeypatch, tmp_path, library, file):
    hide(monkeypatch, library)
    (tmp_path / file).touch()
    with pytest.raises(ImportError, match=r"pip install .\.\[offline\]"):
        load_dataset(tmp_path if library == "minari" else tmp_path / file)
