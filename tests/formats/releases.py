"""The fixtures that releases wrote, with `write.py`. Never write one again."""

import json
import pickle
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Release:
    def __init__(self, commit):
        self.folder = FIXTURES / commit
        self.drawn = json.loads((self.folder / "drawn.json").read_text())

    def __str__(self):
        return self.folder.name

    def unpickle(self, name):
        return pickle.loads((self.folder / f"{name}.pickle").read_bytes())


RELEASES = [Release("bb3188b")]
