"""Each example learns its task, and exits with an error if it has not.

Collectors race the learner, so a seed does not fix a run. The targets here are therefore far from
both what an agent that learns reaches and what one that does not reaches.
"""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest
import ray
import torch

import raybuffer as rb
from raybuffer.service.client.reader import Reader
from tests.faults.kills import kill, process_of

EXAMPLES = Path(__file__).parents[1] / "scripts" / "examples"

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="the oldest stack cannot have transformers"
)


@pytest.fixture
def run(ray_session, monkeypatch, tmp_path):
    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sac_pendulum.py", "--steps 510"),
        ("apex_cartpole.py", "--updates 1"),
        ("ppo_cartpole.py", "--updates 1"),
        pytest.param("grpo_text.py", "--updates 2", marks=needs_transformers),
    ],
    ids=["sac", "apex", "ppo", "grpo"],
)
def test_an_agent_that_has_not_learned_exits_with_an_error(run, name, arguments):
    with pytest.raises(SystemExit, match="did not learn"):
        run(name, arguments)


def test_sac_learns_to_hold_the_pendulum_up_and_draws_its_curve(run, tmp_path, capsys):
    run("sac_pendulum.py", "--target -600")  # about -120 when it learns, and -1,200 when not
    assert "4500/4500" in capsys.readouterr().err
    assert (tmp_path / "out" / "sac_pendulum.png").read_bytes().startswith(b"\x89PNG")


def test_sac_reads_shared_memory_and_loses_no_step_to_a_killed_shard(run, monkeypatch):
    read, shut_down, are_mapped, ends = Reader.__next__, rb.Handle.shutdown, [], []

    def read_and_strike(reader):
        if len(are_mapped) == 100:
            kill(process_of(reader._client.link._actors[0]))
        batch = read(reader)
        are_mapped.append(reader._block.is_mapped)
        return batch

    def look_and_shut_down(replay):
        ends.append(ray.get(replay.stats()))
        shut_down(replay)

    monkeypatch.setattr(Reader, "__next__", read_and_strike)
    monkeypatch.setattr(rb.Handle, "shutdown", look_and_shut_down)
    run("sac_pendulum.py", "--steps 900 --target -9999")  # the target is not what is tested here

    assert [(end.size, end.stored, end.restarts, end.notices) for end in ends] == [
        (900, 900, 1, ())
    ]
    assert len(are_mapped) == 400 and all(are_mapped[20:])


def test_apex_learns_to_balance_the_pole_from_both_shards(run, capsys):
    run("apex_cartpole.py", "--updates 6000 --target 250")  # a random policy gets about 20
    assert re.search(r"hold \[[1-9]\d*, [1-9]\d*\]", capsys.readouterr().out)


def test_ppo_learns_to_balance_the_pole_while_late_unrolls_expire(run, capsys):
    run("ppo_cartpole.py", "--updates 60 --target 250")
    assert re.search(r"and [1-9]\d* expired", capsys.readouterr().out)


def test_ppo_notices_a_row_of_an_older_policy(run, monkeypatch):
    monkeypatch.setattr(rb.Handle, "set_version", lambda replay, version: replay.stats())
    with pytest.raises(SystemExit, match="got a row of an older policy"):
        run("ppo_cartpole.py", "--updates 20")


@needs_transformers
@pytest.mark.timeout(600)
def test_grpo_learns_and_loses_no_group_to_a_killed_scorer(run, tmp_path, capsys):
    run("grpo_text.py", "--updates 20 --target 0.3 --kill-scorer")  # untrained, it gets about 0.1
    output = capsys.readouterr()
    (counts,) = re.findall(r"Of \d+ groups written.*", output.out)
    written, trained, *others, lost, redelivered = map(int, re.findall(r"\d+", counts))
    updates = int(re.findall(r"(\d+)/20 ", output.err)[-1])  # fewer, if it solved the task early
    assert trained == written - sum(others) == 4 * updates
    assert (lost, redelivered) == (0, 2)
    assert (tmp_path / "out" / "grpo_text.png").read_bytes().startswith(b"\x89PNG")


@needs_transformers
def test_grpo_notices_a_lost_group(run, monkeypatch):
    sample = rb.Handle.sample

    def lose_one_and_sample(replay, n, **options):
        ray.get(replay.ack(ray.get(sample(replay, 1, **options))))
        return sample(replay, n, **options)

    monkeypatch.setattr(rb.Handle, "sample", lose_one_and_sample)
    with pytest.raises(SystemExit, match="do not add up"):
        run("grpo_text.py", "--updates 2")


def test_the_world_model_learns_from_every_worker_and_resumes_from_its_latents(
    run, capsys, monkeypatch
):
    step, given, made = torch.nn.GRUCell.forward, [], []

    def watched_step(cell, inputs, latent):
        result = step(cell, inputs, latent)
        given.append(latent.detach()), made.append(result.detach())
        return result

    monkeypatch.setattr(torch.nn.GRUCell, "forward", watched_step)
    run("dreamer_windows.py", "--workers 2 --steps 50 --updates 30")
    assert "holds 100 steps" in capsys.readouterr().out

    # Each update takes 16 steps, and only the buffer carries a latent from one update to another.
    starts = [latent for latents in given[: 30 * 16 : 16] for latent in latents if latent.any()]
    assert len(starts) > 30 and all((torch.cat(made) == each).all(1).any() for each in starts)


def test_the_batched_pendulums_are_held_up(run, capsys):
    run("batched_pendulums.py", "--envs 256 --target -600")  # as for the one pendulum
    assert "768,000 rows on cpu" in capsys.readouterr().out


def test_on_a_gpu_only_their_end_flags_reach_the_host(run, stand_in):
    with stand_in.costs() as costs, pytest.raises(SystemExit, match="did not learn"):
        run("batched_pendulums.py", "--device cuda --envs 64 --steps 25")
    assert costs.downloads == [64] * 25 + [4]  # and at the end, the score
