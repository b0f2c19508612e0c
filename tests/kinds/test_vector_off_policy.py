from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import raybuffer as rb
from raybuffer.kinds import VectorOffPolicyBuffer, vector_off_policy

OBS, ACT = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))


def step(t, num_envs=3, **changes):
    """Each observation is its step and its environment."""
    envs = torch.arange(float(num_envs))
    obs = torch.stack([torch.full_like(envs, t), envs], dim=1)
    fields = {"obs": obs, "act": envs[:, None], "reward": 10 * t + envs, "cost": envs}
    return fields | {"done": envs == 1, "next_obs": obs + 1} | changes


def filled(way, size, count, num_envs=3, **kwargs):
    buffer = way.make(VectorOffPolicyBuffer, OBS, ACT, size, 4, num_envs, **kwargs)
    for t in range(count):
        assert way.get(buffer.store(**step(t, num_envs))) is None
    return buffer


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(("asked", "each"), [(None, 4), (7, 7)])
def test_a_batch_interleaves_whole_steps_of_each_environment(way, num_envs, asked, each):
    batch = way.get(filled(way, 10, 6, num_envs).sample_batch(asked))
    times, envs = batch["obs"].T
    assert type(batch) is dict and batch.keys() == step(0).keys()
    assert envs.tolist() == list(range(num_envs)) * each
    assert {value.dtype for value in batch.values()} == {torch.float32}
    assert torch.equal(batch["reward"], 10 * times + envs)
    assert torch.equal(batch["act"], envs[:, None])
    assert torch.equal(batch["done"], (envs == 1).float())
    assert torch.equal(batch["next_obs"], batch["obs"] + 1)


def test_sizes_count_steps_of_each_environment(way):
    buffer = filled(way, 4, 3)
    assert (buffer.size, len(buffer), buffer.max_size) == (3, 3, 4)
    assert (buffer.num_envs, buffer.batch_size) == (3, 4)
    for t in range(3, 6):
        buffer.store(**step(t))
    assert buffer.size == 4
    assert sorted(buffer.data["reward"].tolist()) == [[t, t + 1, t + 2] for t in (20, 30, 40, 50)]


def test_each_environment_draws_its_steps_evenly_and_independently(way):
    batch = way.get(filled(way, 4, 4, 2, seed=0).sample_batch(4000))
    first, second = batch["obs"][:, 0].long().view(-1, 2).T
    pairs = torch.bincount(4 * first + second, minlength=16)
    assert (pairs - 250).abs().max() < 62  # four standard deviations


@pytest.mark.parametrize("draws", [1, 2])
def test_environments_share_draws_where_their_own_would_copy_too_much(way, monkeypatch, draws):
    step_bytes = 5 * 8 * 4
    monkeypatch.setattr(vector_off_policy, "MOST_DRAWN_BYTES", draws * 50 * step_bytes)
    buffer = filled(way, 10, 10, 5, seed=0)
    times, envs = way.get(buffer.sample_batch(50))["obs"].view(50, 5, 2).unbind(2)
    assert envs.tolist() == [[0, 1, 2, 3, 4]] * 50
    assert times.unique(dim=1).shape == (50, draws)
    assert way.stats(buffer).sampled == 50 * draws


def test_the_penalty_comes_off_each_environments_reward(way):
    data = filled(way, 10, 1, penalty_coefficient=0.25).data
    assert (data["reward"].tolist(), data["cost"].tolist()) == ([[0, 0.75, 1.5]], [[0, 1, 2]])


def test_a_lone_environment_may_leave_out_its_axis(way):
    buffer = filled(way, 10, 0, 1, penalty_coefficient=2)
    buffer.store(obs=[1, 2], act=[0.5], reward=3, cost=1, done=False, next_obs=np.ones(2))
    assert (buffer.data["obs"].tolist(), buffer.data["reward"].tolist()) == ([[[1, 2]]], [[1]])


def test_an_added_field_has_a_value_for_each_environment(way):
    buffer = filled(way, 10, 0)
    buffer.add_field("tag", (2,), torch.int64)
    buffer.store(**step(0, tag=torch.arange(6).view(3, 2)))
    tags = way.get(buffer.sample_batch(2))["tag"]
    assert (tags.dtype, tags.tolist()) == (torch.int64, [[0, 1], [2, 3], [4, 5]] * 2)


def test_nested_and_large_observations_read_back_exactly(way):
    space = spaces.Dict(image=spaces.Box(0, 99, (32, 32)), mode=spaces.Discrete(2))
    buffer = way.make(VectorOffPolicyBuffer, space, ACT, 200, 16, 2)

    def obs(t):
        return {"image": torch.tensor([t, 50 + t]).view(2, 1, 1).expand(2, 32, 32), "mode": [0, 1]}

    for t in range(20):
        buffer.store(**step(t, 2, obs=obs(t), next_obs=obs(t + 1)))
    batch = way.get(buffer.sample_batch())
    assert batch["obs"]["mode"].tolist() == [0, 1] * 16
    expected = (batch["reward"] // 10 + 50 * batch["cost"]).view(32, 1, 1).expand(32, 32, 32)
    assert torch.equal(batch["obs"]["image"], expected)
    assert torch.equal(batch["next_obs"]["image"], expected + 1)


@pytest.mark.parametrize("penalty", [0, 2])
@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (step(9, 2), "obs"),
        (step(9, act=torch.zeros(1, 1)), "act"),
        (step(9, reward=1.0), "reward"),
        (step(9, cost=torch.ones(3, 1)), "cost"),
    ],
)
def test_a_step_of_other_environments_is_refused_and_not_broadcast(way, bad, field, penalty):
    buffer = filled(way, 10, 1, penalty_coefficient=penalty)
    with pytest.raises(rb.SchemaError, match=field):
        way.get(buffer.store(**bad))
    assert len(buffer) == 1


@pytest.mark.parametrize("device", ["cpu:0", torch.device("cpu:0")])
def test_the_sixth_argument_is_the_penalty_or_the_device(device):
    older = VectorOffPolicyBuffer(OBS, ACT, 8, 4, 3, device)
    newer = VectorOffPolicyBuffer(OBS, ACT, 8, 4, 3, 0.5, device)
    assert (older.penalty_coefficient, newer.penalty_coefficient) == (0, 0.5)
    assert older.device == newer.device == torch.device("cpu:0")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_envs", 0),
        ("batch_size", 0),
        ("penalty_coefficient", float("nan")),
        ("penalty_coefficient", "high"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(name, value):
    with pytest.raises(rb.ConfigError, match=name):
        VectorOffPolicyBuffer(OBS, ACT, 8, **{"batch_size": 4, "num_envs": 3, name: value})


def test_the_shipped_config_holds_the_same_rows():
    config = rb.load_config(Path(__file__).parents[2] / "configs/vector_off_policy_buffer.yaml")
    buffer = VectorOffPolicyBuffer(spaces.Box(0, 1, (60,)), spaces.Box(0, 1, (2,)), 8, 4, 4)
    assert config.spec.schema == buffer.buffer.spec.schema


def test_an_added_field_may_be_unsigned_but_may_not_vary():
    buffer = VectorOffPolicyBuffer(OBS, ACT, 10, 2, 3)
    with pytest.raises(rb.ConfigError, match='"words" cannot vary'):
        buffer.add_field("words", (None,), "float32")
    buffer.add_field("count", (), "uint16")
    buffer.store(**step(0, count=np.array([0, 1, 65_535], np.uint16)))
    counts = buffer.sample_batch()["count"]
    assert (counts.dtype, counts.tolist()) == (torch.uint16, [0, 1, 65_535] * 2)
