"""The benchmark runs, and judges figures rightly. Nothing here depends on how fast anything is."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import partialmethod
from pathlib import Path

import pytest
import ray
import torch

import raybuffer as rb
from tests.cluster.hosts import two_hosts
from tests.cluster.nodes import eventually
from tests.gpu.steps import filled, step

BENCH = Path(__file__).parents[1] / "scripts" / "bench"
WORKLOADS = ("control", "add", "prioritized", "atari", "dreamer")


@pytest.fixture
def bench(monkeypatch):
    """Imports a module of the benchmark."""
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@pytest.fixture
def job(bench, tmp_path):
    """A job with few rows and very short windows."""
    return bench("job").Job("", {}, 0.002, 0.001, str(tmp_path / "figures"))


def recorded(job):
    lines = Path(job.path).read_text().splitlines()
    return {name: figure["value"] for line in lines for name, figure in json.loads(line).items()}


def verdicts(targets, chosen, values):
    *lines, _, summary = targets.table(chosen, values).splitlines()
    return [line.strip("| ").split(" | ")[-2:] for line in lines[2:]], summary


def run_main(out, *options):
    command = [sys.executable, BENCH / "main.py", "--scale=0.001", "--seconds=0.002", "--out", out]
    printed = subprocess.check_output([*command, *options], text=True)
    return printed, json.loads(out.read_text())["figures"]


def test_a_slice_writes_figures_and_a_chart(tmp_path):
    out = tmp_path / "slice.json"
    printed, figures = run_main(out, "-c", "raybuffer-local", "-w", "control", "add")
    assert set(figures) == {"speed/control/raybuffer-local", "speed/add/raybuffer-local"}
    assert all(figure["value"] == sorted(figure["windows"])[1] for figure in figures.values())
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "0 met, 0 short" in printed


def test_a_group_run_alone_gives_its_targets_a_verdict(bench, tmp_path):
    printed, figures = run_main(tmp_path / "slice.json", "-g", "away", "-w", "atari", "add")
    targets = bench("targets").TARGETS
    assert {target.ours for target in targets} & set(figures) == {
        "away/atari/time/raybuffer:socket",
        "away/add/time/raybuffer:ray-call",
    }
    assert f"{len(targets) - 2} not measured" in printed


def test_the_algorithms_group_measures_each_of_its_targets(bench, job, pooled, monkeypatch):
    group, in_use = bench("groups.algorithms"), []

    @contextmanager
    def served(spec):
        in_use.append(pooled(spec, reuse=not in_use))
        yield in_use[-1]
        in_use.pop()

    monkeypatch.setitem(group.HOLDERS, "served", served)
    monkeypatch.setattr(bench("contestants.served"), "RAMP_BYTES", 0)
    monkeypatch.setattr(type(job), "compare", partialmethod(type(job).compare, rounds=1))
    job.arguments.update(only="")
    group.measure(job)
    targets = {each.ours for each in bench("targets").TARGETS if "algorithms/" in each.ours}
    awaited = {name.replace("/update/", "/update-awaited/") for name in targets}
    assert {name for name in recorded(job) if ":" in name} == targets | awaited


def test_the_pipeline_group_measures_each_target_that_needs_no_peer(bench, tmp_path):
    printed, figures = run_main(tmp_path / "slice.json", "-g", "pipeline", "-c", "raybuffer")
    targets = {each.ours for each in bench("targets").TARGETS if "pipeline/" in each.ours}
    assert targets - set(figures) == {"pipeline/round/time/raybuffer:transferqueue"}
    assert {"pipeline/round/time/raybuffer", "pipeline/long/time/raybuffer"} <= set(figures)
    assert "a group, with 10x the groups in flight" in printed


def test_the_replicas_group_measures_each_of_its_targets_and_a_catch_up(bench, tmp_path):
    printed, figures = run_main(tmp_path / "slice.json", "-g", "replicas")
    targets = {each.ours for each in bench("targets").TARGETS if "replicas/" in each.ours}
    waits = {f"replicas/catch-up/longest-{what}" for what in ("write", "read")}
    others = {"replicas/add-and-flush/time/2:1", "replicas/catch-up/until-two-copies"}
    assert targets | waits | others | {"replicas/catch-up/shard-growth"} <= set(figures)
    assert "large stores: two replicas against one" in printed


def with_first(rows, tokens=None, logprobs=None, reward=None):
    parts = zip((tokens, logprobs, reward), rows[0], strict=True)
    return [[old if new is None else new for new, old in parts], *rows[1:]]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda rows: rows[8:], "56 rows were delivered, of 64"),
        (lambda rows: rows[:8] + rows[:-8], "wrong tokens"),
        (lambda rows: rows[1:] + rows[:1], "wrong tokens"),
        (lambda rows: with_first(rows, tokens=rows[0][0][:-1]), "wrong tokens"),
        (lambda rows: with_first(rows, logprobs=rows[1][1]), "wrong logprobs"),
        (lambda rows: with_first(rows, logprobs=rows[0][1].double()), "wrong logprobs"),
        (lambda rows: with_first(rows, reward=rows[1][2]), "wrong reward"),
    ],
    ids=["lost", "repeated", "mixed", "cut", "logprobs", "dtype", "reward"],
)
def test_a_round_that_delivers_wrongly_is_refused(bench, spoil, complaint):
    pipeline = bench("pipeline")
    case = pipeline.Round(groups=8)
    case.stamp(sequences := case.sequences(), 1)
    written = zip(sequences, *pipeline.scores(sequences), strict=True)
    rows = [[torch.as_tensor(value) for value in row] for row in written][::-1]
    pipeline.check(sequences, rows)
    with pytest.raises(RuntimeError, match=complaint):
        pipeline.check(sequences, spoil(rows))


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("streamed", ["raybuffer", "raybuffer-calls"])
def test_every_served_operation_does_its_work(bench, pooled, monkeypatch, name, streamed):
    local, served = bench("contestants.local"), bench("contestants.served")
    for variable in bench("contestants").CONTESTANTS[streamed].variables:
        monkeypatch.setenv(*variable)
    workload = bench("workloads").WORKLOADS[name].holding(1000)
    replay = local.filled(pooled(local.spec_of(workload)), workload)
    wanted, ran = {streamed, "raybuffer-awaited"}, set()
    for operation in served.operations_on(replay, workload, wanted):
        result = operation.run()
        if operation.finish:
            operation.finish()
        if workload.batch:
            workload.check(result)
        ran.add(operation.contestant)
    assert ran == (wanted if workload.batch else wanted - {"raybuffer-calls"})
    assert ray.get(replay.stats()).stored == workload.held + (0 if workload.batch else len(ran))


@pytest.mark.parametrize(
    ("contestant", "sharing", "complaint"),
    [
        ("raybuffer", "0", "did not read shared memory"),
        ("raybuffer-oldest", "0", "did not read shared memory"),
        ("raybuffer-calls", "1", "was meant not to"),
    ],
)
def test_one_way_of_reading_is_not_timed_as_the_other(
    bench, job, pooled, monkeypatch, contestant, sharing, complaint
):
    local, served = bench("contestants.local"), bench("contestants.served")
    monkeypatch.setenv("RAYBUFFER_SHARED_MEMORY", sharing)
    workload = job.workload("control")
    replay = local.filled(pooled(local.spec_of(workload)), workload)
    with closing(served.operations_on(replay, workload, {contestant})) as operations:
        operation = next(operations)
        with pytest.raises(RuntimeError, match=complaint):
            job.time_operation("speed", workload, operation)
        with pytest.raises(RuntimeError, match=complaint):
            job.side(operation)()


@pytest.mark.parametrize(("environment", "rivals"), [("oldest", []), (None, ["raybuffer-oldest"])])
def test_an_environment_that_cannot_be_installed_fails_its_job_alone(
    bench, monkeypatch, tmp_path, environment, rivals
):
    launch = bench("launch")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "setup-oldest").symlink_to(shutil.which("false"))
    monkeypatch.setattr(launch, "ROOT", tmp_path)
    monkeypatch.setattr(launch.signal, "signal", lambda *_: None)
    run = launch.Run(0.001)
    run.job("raybuffer-oldest", "groups.speed:measure", environment, rivals=rivals)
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
        "peers/control/time/raybuffer:torchrl-ray-default": 1 / 128,
        "peers/control/time/raybuffer:cpprb": 0.625,
        "images/atari/time/raybuffer:numpy": 1.25,
        "images/dreamer/time/raybuffer:numpy": 1.26,
        "contended/prioritized/time/two-writers:alone": 4,
        "processes/turn/time/64:8": 2,
        "processes/turn/time/4:2": 1,  # a trial with few processes has no verdict
    }
    rows, summary = verdicts(targets, targets.TARGETS, values)
    short = "**falls short**"
    assert [row[0] for row in rows] == ["128.00x", "1.60x", "1.25x", "1.26x", "25.00%", "50.00%"]
    assert [row[1] for row in rows] == ["met", short, "met", short, short, "met"]
    assert summary == f"3 met, 3 short, {len(targets.TARGETS) - 6} not measured."


def test_each_read_on_the_oldest_stack_is_judged_against_the_newest(bench):
    targets = bench("targets")
    values = {f"speed/{name}/raybuffer": 100 for name in WORKLOADS}
    for name, cost in zip(WORKLOADS, (125, 900, 126, 50, 100), strict=True):
        values[f"speed/{name}/raybuffer-oldest"] = cost
    rows, _ = verdicts(targets, targets.bounds(values), values)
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
    rows, _ = verdicts(targets, targets.bounds(values), values)
    assert rows == [["1.51x", "**falls short**"], ["40.00", "**falls short**"], ["40.00", "met"]]


@pytest.fixture
def spend(bench, monkeypatch):
    """Moves the benchmark's clock, which otherwise stands still."""
    clock = [0]
    fake = type("Clock", (), {"perf_counter": lambda: clock[0]})
    monkeypatch.setattr(bench("timing"), "time", fake)

    def move(seconds):
        clock[0] += seconds

    return move


def test_a_window_is_charged_for_its_finish(bench, spend):
    cost = bench("timing").timed(lambda: spend(1), seconds=10, finish=lambda: spend(5))
    assert cost == pytest.approx(1.5e6)


def test_a_window_is_not_charged_for_regaining_speed(bench, spend):
    slow_start = iter([3] * 20)
    window = bench("timing").one_window(lambda: spend(next(slow_start, 1)), 10, ramp=20)
    assert window == {"time": pytest.approx(1e6)}


def test_single_calls_are_charged_for_neither_the_first_nor_their_checks(bench, spend):
    costs = iter([50, 1, 3])
    window = bench("timing").single_calls(lambda: spend(next(costs)), lambda: spend(9), seconds=4)
    assert window == {"time": pytest.approx(2e6)}


def test_a_ratio_is_taken_round_by_round(job):
    """The machine slows down tenfold within the third round."""
    slowness = iter([1] * 5 + [10] * 5)
    sides = {"a": lambda: {"time": 2 * next(slowness)}, "b": lambda: {"time": next(slowness)}}
    job.compare("case", sides, rounds=5)
    assert recorded(job) == {"case/time/a": 2, "case/time/b": 10, "case/time/a:b": 2}


def test_processor_time_counts_another_process_and_not_its_sleep(bench):
    script = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as other:
        other.stdout.readline()
        time.sleep(0.3)
        spent = bench("timing").processor_seconds([other.pid])
        other.communicate(b"\n")
    assert 0.2 <= spent < 0.3


def test_a_rival_times_each_workload_in_its_own_process(bench, job):
    with closing(bench("rival").Rival("raybuffer-local", sys.executable)) as rival:
        for name in ("control", "add"):
            with rival.side(job, job.workload(name)) as window:
                assert window()["time"] > 0


def test_a_crowd_counts_the_steps_that_arrived_and_only_some_need_work(bench, job, ray_session):
    crowds, served = bench("crowd"), bench("contestants.served")
    workload = job.workload("control")
    with (
        served.holding(workload, name=crowds.NAME) as replay,
        crowds.crowd_of(2, replay, workload, reads=True) as crowd,
    ):
        before = ray.get(replay.stats()).stored
        with crowd.working(1):
            eventually(lambda: crowd.turns[0] > 3)
        assert crowd.turns[1] == 0
        assert ray.get(replay.stats()).stored - before == crowd.turns[0] * crowds.STEPS_A_TURN


ROUND_TRIP = """
import socket, sys, time
start = time.monotonic()
try:
    socket.create_connection((sys.argv[1], 1), 10)
except ConnectionRefusedError:
    print(time.monotonic() - start)
"""


@pytest.mark.skipif(not os.access("/dev/net/tun", os.W_OK), reason="needs /dev/net/tun")
def test_the_link_delays_both_ways(bench, tmp_path):
    with two_hosts(tmp_path) as (near, far):
        bench("groups.link").slow_down(near, far, 0.1)
        assert float(near.run(sys.executable, "-c", ROUND_TRIP, far.ip)[1]) >= 0.2


def test_the_gpu_benchmark_is_rehearsed_on_the_stand_in(tmp_path):
    out, small = tmp_path / "gpu.json", ["--scale=0.002", "--seconds=0.002", "-w", "control"]
    command = [sys.executable, BENCH / "gpu.py", "--device=stand-in", "--no-tests", *small]
    printed = subprocess.check_output([*command, "--out", out], text=True)
    figures = json.loads(out.read_text())["figures"]
    for what in ("write", "sample-256", "sample-32768"):
        assert f"simulator/rows/{what}/time/raybuffer:torchrl" in figures
        assert f"| simulator/n-step/{what} |" in printed
    assert "served/n-step/batches-32768/time/raybuffer:plain" in figures
    assert "says nothing of a GPU's speed" in printed


@pytest.mark.parametrize(
    ("group", "broken", "message"),
    [
        ("local", "raybuffer.core.rows.checking.stays_on_gpu", "left the path"),
        ("served", "raybuffer.core.rows.checking.stays_on_gpu", "left the path"),
        ("served", "raybuffer.service.client.reader.may_map", "not through CUDA IPC"),
    ],
)
def test_a_fallback_fails_the_gpu_benchmark(
    bench, job, ray_session, stand_in, monkeypatch, group, broken, message
):
    job.arguments.update(device="cuda", storage="cuda", peers=False)
    monkeypatch.setattr(broken, lambda *_: False)
    with pytest.raises(RuntimeError, match=message):
        getattr(bench("groups.simulator"), group)(job)


def test_the_plain_rings_n_step_samples_are_raybuffers(bench, stand_in):
    buffer = rb.Buffer(rb.Spec(40, view=rb.NStep(3, 0.5), storage="cuda"))
    ring = bench("contestants.plain_ring").PlainRing(step(4, 0), steps=10)
    filled(buffer, 4, steps=13)
    for t in range(13):
        ring.add(step(4, t))

    def samples(batch, discounts):
        columns = batch["obs"][:, 0], batch["reward"], batch["next_obs"][:, 0], discounts
        return set(zip(*(column.tolist() for column in columns), strict=True))

    ours, plain = buffer.sample(2000), ring.n_step_sampler(3, 0.5)(2000)
    assert len(samples(plain, plain["discounts"])) == 32
    assert samples(plain, plain["discounts"]) <= samples(ours, ours.discounts)


def test_a_run_ends_its_jobs_at_its_deadline(bench, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    run = bench("launch").Run(0.01, seconds_in_all=0)
    run.job("late", "groups.simulator:local")
    assert run.failures["late"].startswith("no end after 0 s")


def test_only_what_another_machine_lacks_is_carried(bench):
    carried = bench("carry").missing({"torch", "numpy", "numba"}, "3.12")
    assert {"ray", "msgpack", "torchrl", "pytest"} <= carried.keys()
    assert not {"torch", "sympy", "numba", "llvmlite", "raybuffer"} & carried.keys()
