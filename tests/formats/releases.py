"""The fixtures that releases wrote, with `write.py`. Never write one again."""

import json
import pickle
from importlib.util import find_spec
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Unpickler(pickle.Unpickler):
    """NumPy before 1.26.1 cannot open an array that NumPy 2 pickled, for the module's new name."""

    def find_class(self, module, name):
        if module == "numpy._core.multiarray" and not find_spec("numpy._core"):
            module = "numpy.core.multiarray"
        return super().find_class(module, name)


class Release:
    def __init__(self, commit):
        self.folder = FIXTURES / commit
        self.drawn = json.loads((self.folder / "drawn.json").read_text())

    def __str__(self):
        return self.folder.name

    def unpickle(self, name):
        with (self.folder / f"{name}.pickle").open("rb") as file:
            return Unpickler(file).load()


RELEASES = [Release("bb3188b")]
