"""A few random runs. `scripts/simulate` makes more, and replays one that fails."""

import os
import subprocess
import sys

import pytest

from tests.simulation.run import Run


@pytest.mark.parametrize("seed", range(15))
def test_a_random_run_meets_the_model(seed):
    run = Run(seed)
    try:
        run.play()
    finally:
        print(*run.story, sep="\n")
    assert run.ledger.landings and run.history.seen


def test_a_seed_replays_its_run_in_another_process(pytestconfig):
    replayed = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--replay", "0"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
    )
    assert f"Digest: {Run(0).play()}" in replayed.stdout, replayed.stdout + replayed.stderr
