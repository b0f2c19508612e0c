"""A seeded property test tries the same examples, whichever tests ran before it."""

import importlib

from hypothesis import given, settings
from hypothesis import strategies as st


def test_examples_do_not_depend_on_the_modules_that_are_imported(tmp_path, monkeypatch):
    drawn = []

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(st.text(max_size=8))
    def draw(text):
        drawn[-1].append(text)

    drawn.append([])
    draw()
    (tmp_path / "many_literals.py").write_text(f"WORDS = {[f'word{n}' for n in range(500)]}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_literals")
    drawn.append([])
    draw()
    assert drawn[0] == drawn[1]
