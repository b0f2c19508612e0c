"""The benchmark runs, and judges figures rightly. Nothing here depends on how fast anything is."""

import importlib
import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import ray
import torch

BENCH = Path(__file__).parents[1] / "scripts" / "bench"
WORKLOADS = ("control", "add", "prioritized", "atari", "dreamer")


@pytest.fixture
def bench(monkeypatch):
    """Imports a module of the benchmark."""
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


def verdicts(targets, chosen, values):
    *lines, _, summary = targets.table(chosen, values).splitlines()
    return [line.strip("| ").split(" | ")[-2:] for line in lines[2:]], summary


def test_a_slice_writes_figures_a_chart_and_verdicts(tmp_path):
    out, earlier = tmp_path / "slice.json", tmp_path / "earlier.json"
    slow = {"value": 1e9, "unit": "us"}
    figures = {"speed/control/cpprb": slow, "speed/add/raybuffer": slow}
    earlier.write_text(json.dumps({"figures": figures}))
    options = ["-c", "raybuffer-local", "-w", "control", "add", "--scale=0.001", "--seconds=0.001"]
    command = [sys.executable, BENCH / "main.py", *options, "--peers-from", earlier, "--out", out]
    printed = subprocess.check_output(command, text=True)

    figures = json.loads(out.read_text())["figures"]
    assert set(figures) == {"speed/control/raybuffer-local", "speed/add/raybuffer-local"}
    assert all(figure["value"] == sorted(figure["windows"])[1] for figure in figures.values())
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "(an earlier run)" in printed
    assert "writer()" not in printed  # only peers are borrowed
    assert "1 met, 0 short" in printed


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_served_operation_does_its_work(bench, pooled, name):
    local, served = bench("contestants.local"), bench("contestants.served")
    workload = bench("workloads").WORKLOADS[name].holding(1000)
    replay = local.filled(pooled(local.spec_of(workload)), workload)
    wanted = {"raybuffer", "raybuffer-calls", "raybuffer-awaited"}
    ran = set()
    for operation in served.operations_on(replay, workload, wanted):
        result = operation.run()
        if operation.finish:
            operation.finish()
        if workload.batch:
            workload.check(result)
        ran.add(operation.contestant)
    assert ran == (wanted if workload.batch else wanted - {"raybuffer-calls"})
    assert ray.get(replay.stats()).stored == workload.held + (0 if workload.batch else len(ran))


@pytest.mark.parametrize("contestant", ["raybuffer", "raybuffer-oldest"])
def test_reading_by_calls_is_not_timed_as_shared_memory(bench, pooled, monkeypatch, contestant):
    local, served = bench("contestants.local"), bench("contestants.served")
    workload = bench("workloads").WORKLOADS["control"].holding(1000)
    replay = local.filled(pooled(local.spec_of(workload)), workload)
    monkeypatch.setenv("RAYBUFFER_SHARED_MEMORY", "0")
    operations = served.operations_on(replay, workload, {contestant})
    with closing(operations), pytest.raises(RuntimeError, match="did not read shared memory"):
        operation = next(operations)
        bench("timing").timed(operation.run, 0.001, finish=operation.finish)


def test_an_environment_that_cannot_be_installed_fails_its_job_alone(bench, monkeypatch, tmp_path):
    launch = bench("launch")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "setup-oldest").symlink_to(shutil.which("false"))
    monkeypatch.setattr(launch, "ROOT", tmp_path)
    monkeypatch.setattr(launch.signal, "signal", lambda *_: None)
    run = launch.Run(0.001)
    run.job("raybuffer-oldest", "groups.speed:measure", "oldest")
    assert "could not be installed" in run.failures["raybuffer-oldest"]


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.numpy, torch.Tensor.double, torch.zeros_like, lambda obs: obs[1:]]
)
def test_a_read_that_falls_short_of_the_tensors_is_refused(bench, spoil):
    workloads = bench("workloads")
    control = workloads.WORKLOADS["control"]
    batch = workloads.tensors(control.rows(control.batch))
    with pytest.raises(ValueError, match="control"):
        control.check(batch | {"obs": spoil(batch["obs"])})


def test_speed_targets_are_judged_in_the_right_direction(bench):
    targets = bench("targets")
    values = {
        "speed/control/raybuffer": 50,
        "speed/control/torchrl-ray": 3750,
        "speed/control/cpprb": 49,
        "speed/atari/raybuffer": 250,
        "speed/atari/numpy": 200,
        "speed/dreamer/raybuffer": 1260,
        "speed/dreamer/numpy": 1000,
        "speed/add/raybuffer": 1,  # no peer, so no verdict
    }
    chosen = list(targets.speed_targets())
    rows, summary = verdicts(targets, chosen, values)
    short = "**falls short**"
    assert rows == [["75.00x", "met"], ["0.98x", short], ["1.25x", "met"], ["1.26x", short]]
    assert summary == f"2 met, 2 short, {len(chosen) - 4} not measured."


def test_each_read_on_the_oldest_stack_is_judged_against_the_newest(bench):
    targets = bench("targets")
    values = {f"speed/{name}/raybuffer": 100 for name in WORKLOADS}
    for name, time in zip(WORKLOADS, (125, 900, 126, 50, 100), strict=True):
        values[f"speed/{name}/raybuffer-oldest"] = time
    rows, _ = verdicts(targets, targets.speed_targets(), values)
    short = "**falls short**"
    assert rows == [["1.25x", "met"], ["1.26x", short], ["0.50x", "met"], ["1.00x", "met"]]


def test_growth_and_memory_have_their_own_bounds(bench):
    targets = bench("targets")
    values = {
        "growth/rows-uniform/raybuffer/1x": 100,
        "growth/rows-uniform/raybuffer/10x": 151,
        "memory/rows-uniform/stats": 40,
        "memory/rows-prioritized/stats": 40,
    }
    rows, _ = verdicts(targets, targets.size_targets(values), values)
    assert rows == [["1.51x", "**falls short**"], ["40.00", "**falls short**"], ["40.00", "met"]]


def test_a_window_is_charged_for_its_finish(bench, monkeypatch):
    timing, clock = bench("timing"), [0]

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    cost = timing.timed(lambda: spend(1), seconds=10, finish=lambda: spend(5))
    assert cost == pytest.approx(1.5e6)
