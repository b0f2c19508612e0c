"""Each example runs from end to end, for far too few steps to learn its task."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "scripts" / "examples"


@pytest.fixture
def run(ray_session, monkeypatch, tmp_path):
    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_sac_draws_its_curve_and_fails_if_it_has_not_learned(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="did not learn"):
        run("sac_pendulum.py", "--steps 600")
    assert "100/100" in capsys.readouterr().err
    assert (tmp_path / "out" / "sac_pendulum.png").read_bytes().startswith(b"\x89PNG")


def test_apex_fills_both_shards_and_fails_if_it_has_not_learned(run, capsys):
    with pytest.raises(SystemExit, match="did not learn"):
        run("apex_cartpole.py", "--updates 100 --target 501")
    assert re.search(r"after 100 updates.*hold \[[1-9]\d*, [1-9]\d*\]", capsys.readouterr().out)


def test_the_world_model_learns_from_every_workers_frames(run, capsys):
    run("dreamer_windows.py", "--workers 2 --steps 50 --updates 30")
    assert "holds 100 steps" in capsys.readouterr().out
