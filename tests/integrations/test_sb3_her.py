"""Hindsight replay, beside Stable-Baselines3's own."""

import pickle
from collections import Counter, OrderedDict
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from scipy.stats import chi2_contingency
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

import raybuffer as rb
from raybuffer.integrations.gymnasium import record
from raybuffer.integrations.sb3 import HerReplayBuffer, ReplayBuffer
from tests.integrations.test_sb3 import assert_same_transitions, distinct

WISH = -1
view = partial(
    rb.Hindsight, "next_obs/achieved_goal", ("obs/desired_goal", "next_obs/desired_goal")
)


class Walk(gym.Env):
    """No place comes twice, so a place names its step. Every other episode times out."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=3, start=0, goal_dtype=np.float32):
        place, goal = (spaces.Box(-1, 1e5, (1,), dtype) for dtype in (np.float32, goal_dtype))
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=goal)
        self.length, self.place, self.times_out = length, start, False

    def reset(self, *, seed=None, options=None):
        self.place, self.left, self.times_out = self.place + 10, self.length, not self.times_out
        return self._obs(), {}

    def step(self, action):
        self.place, self.left = self.place + 1, self.left - 1
        is_over, info = not self.left, {"toll": np.float32(self.place / 4)}
        return self._obs(), 0.5, is_over and not self.times_out, is_over and self.times_out, info

    def compute_reward(self, achieved, goal, infos):
        return (achieved - goal)[:, 0] - [info.get("toll", 0) for info in infos]

    def _obs(self):
        values = {"achieved_goal": self.place, "desired_goal": WISH}
        return {k: np.array([v], self.observation_space[k].dtype) for k, v in values.items()}


def walks(lengths=(3, 5), start=0, **options):
    return DummyVecEnv([partial(Walk, n, start + 1000 * n, **options) for n in lengths])


def agent(env, algorithm=sb3.DQN, kind=HerReplayBuffer, settings=None, **options):
    small = {"buffer_size": 100, "batch_size": 8, "learning_starts": 12, "seed": 0}
    small |= {"replay_buffer_class": kind, "replay_buffer_kwargs": options}
    return algorithm(
        "MultiInputPolicy", env, policy_kwargs={"net_arch": [8]}, **small | (settings or {})
    )


def mirror(model, **options):
    """The library's own buffer, which gets every write that ours gets."""
    sizes = model.buffer_size, model.observation_space, model.action_space
    own = sb3.HerReplayBuffer(*sizes, model.env, "cpu", model.n_envs, **options)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (add(*step), own.add(*step))
    return own


def pairs(buffer, n=2000):
    """How often each place was drawn with each goal."""
    samples = buffer.sample(n)
    after = samples.next_observations
    assert torch.equal(samples.observations["desired_goal"], after["desired_goal"])
    return Counter(
        map(tuple, torch.cat([after["achieved_goal"], after["desired_goal"]], 1).tolist())
    )


def chance_that_alike(first, second):
    kinds = sorted(first.keys() | second.keys())
    return chi2_contingency([[each[kind] for kind in kinds] for each in (first, second)])[1]


def share_solved(kind):
    env = make_vec_env(partial(BitFlippingEnv, 10), 16, seed=0)
    settings = {"learning_starts": 400, "batch_size": 128, "train_freq": 1, "learning_rate": 5e-3}
    settings |= {"gamma": 0.8, "target_update_interval": 400, "exploration_fraction": 0.3}
    settings |= {"exploration_final_eps": 0.1, "policy_kwargs": {"net_arch": [128]}, "seed": 0}
    model = sb3.DQN("MultiInputPolicy", env, replay_buffer_class=kind, **settings).learn(12_000)
    returns, _ = evaluate_policy(model, env, 200, return_episode_rewards=True)
    return np.mean(np.array(returns) > -10)  # each of at most 10 steps costs 1, unless it solves


def test_dqn_flips_ten_bits_with_hindsight_and_not_without():
    assert share_solved(HerReplayBuffer) > 0.9
    assert share_solved(ReplayBuffer) < 0.1


@pytest.mark.parametrize(
    ("strategy", "n_sampled_goal"),
    [("future", 4), ("FINAL", 1), (GoalSelectionStrategy.EPISODE, 3)],
)
def test_goals_have_the_distribution_of_the_library_s_own(strategy, n_sampled_goal):
    options = {"goal_selection_strategy": strategy, "n_sampled_goal": n_sampled_goal}
    model = agent(walks(), **options)
    ours, own = model.replay_buffer, mirror(model, **options)
    other = mirror(model, **options | {"n_sampled_goal": n_sampled_goal + 1})
    model.learn(32)  # which leaves both environments in the middle of an episode

    mine, theirs, unlike = (pairs(each, 40_000) for each in (ours, own, other))
    assert mine.keys() == theirs.keys()
    assert chance_that_alike(mine, theirs) > 1e-4 > chance_that_alike(mine, unlike)
    for name in ("n_sampled_goal", "her_ratio", "goal_selection_strategy", "pos", "buffer_size"):
        assert getattr(ours, name) == getattr(own, name)


@pytest.mark.parametrize(
    "options",
    [{}, {"copy_info_dict": True}, {"handle_timeout_termination": False}],
    ids=["plain", "infos", "timeouts"],
)
@pytest.mark.parametrize("normalise", [False, True])
def test_samples_and_their_rewards_are_those_of_the_library_s_own(make, options, normalise):
    env = VecNormalize(walks()) if normalise else walks()
    model = agent(env, buffer=make(rb.Spec(100, view=view(), seed=0)), **options)
    own = mirror(model, **options)
    assert model.learn(24)._n_updates > 0
    assert_same_transitions(model.replay_buffer, own, model.get_vec_normalize_env())


@pytest.mark.parametrize(
    ("algorithm", "make_env", "settings"),
    [
        pytest.param(sb3.SAC, partial(BitFlippingEnv, 3, continuous=True), {}, id="sac"),
        pytest.param(sb3.TD3, partial(BitFlippingEnv, 3, continuous=True), {}, id="td3"),
        pytest.param(
            sb3.DQN, partial(BitFlippingEnv, 3, discrete_obs_space=True), {}, id="discrete"
        ),
        pytest.param(sb3.DQN, partial(Walk, goal_dtype=np.float64), {}, id="two-dtypes"),
        pytest.param(sb3.DQN, Walk, {"optimize_memory_usage": True}, id="shared"),
    ],
)
def test_other_algorithms_and_spaces_get_the_library_s_samples_too(algorithm, make_env, settings):
    model = agent(make_vec_env(make_env, 2, seed=0), algorithm, settings=settings)
    own = mirror(model)
    assert model.learn(24)._n_updates > 0
    mine, theirs = (each.sample(2000) for each in (model.replay_buffer, own))
    assert torch.equal(distinct(mine), distinct(theirs))
    for ours, own in zip(mine[:3:2], theirs[:3:2], strict=True):
        assert ours["desired_goal"].shape == own["desired_goal"].shape
        assert ours["desired_goal"].dtype == own["desired_goal"].dtype


def test_no_goal_comes_from_beyond_the_reset_between_two_calls_of_learn():
    model = agent(walks([8]), goal_selection_strategy="final").learn(12).learn(8)
    assert {goal for _, goal in pairs(model.replay_buffer)} == {WISH, 8018, 8032, 8050}


@pytest.mark.filterwarnings("ignore:The last trajectory", "error:A loaded buffer")
def test_a_loaded_buffer_ends_its_episodes_as_the_library_s_own_does(make, tmp_path):
    model = agent(walks(), buffer=make(rb.Spec(100, view=view(), seed=0)), copy_info_dict=True)
    own = mirror(model, copy_info_dict=True)
    model.learn(16)
    del model.replay_buffer.add  # the mirror's
    model.save_replay_buffer(tmp_path / "rows.pkl")
    other = agent(walks([4], start=50_000), settings={"learning_starts": 0})
    other.load_replay_buffer(tmp_path / "rows.pkl")

    own.truncate_last_trajectory()
    assert_same_transitions(other.replay_buffer, own)
    model.replay_buffer.truncate_last_trajectory()
    assert_same_transitions(model.replay_buffer, own)
    assert (54_011, 54_014) in pairs(other.learn(4).replay_buffer)


def test_a_loaded_buffer_says_what_it_cannot_do(tmp_path):
    model = agent(walks()).learn(16)
    model.save_replay_buffer(tmp_path / "rows.pkl")
    with pytest.raises(rb.ConfigError, match="needs set_env"):
        pickle.loads((tmp_path / "rows.pkl").read_bytes()).sample(1)
    model.load_replay_buffer(tmp_path / "rows.pkl", truncate_last_traj=False)
    with pytest.warns(UserWarning, match="does not continue its unfinished episodes"):
        model.learn(8, reset_num_timesteps=False)


def test_a_saved_model_makes_its_buffer_again(tmp_path):
    agent(walks(), n_sampled_goal=1).learn(16).save(tmp_path / "model")
    loaded = sb3.DQN.load(tmp_path / "model", walks()).learn(16).replay_buffer
    assert (loaded.buffer.spec.view, loaded.size()) == (view(share=0.5), 8)


def test_an_outside_worker_s_episodes_are_relabelled_too(serve):
    serve(rb.Spec(100, view=view(share=1, strategy="final")), name="her")
    with record(Walk(2, start=70_000), "her") as env:
        env.reset()
        env.step(0), env.step(0)
    drawn = pairs(agent(walks(), buffer="her").learn(16).replay_buffer)
    assert {(70_011, 70_012), (3011, 3013)} < drawn.keys()


def test_the_shipped_config_fits_a_fetch_robot():
    spec = rb.load_config(Path(__file__).parents[2] / "configs/her.yaml").spec
    sizes = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
    seen = spaces.Dict({name: spaces.Box(-9, 9, (size,)) for name, size in sizes.items()})
    buffer = HerReplayBuffer(1, seen, spaces.Box(-1, 1, (4,)), None, n_sampled_goal=4, buffer=spec)
    assert buffer.buffer_size == 1_000_000


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"buffer": rb.Spec(9)}, r"view is like Hindsight\(achieved='next_obs/achieved_goal'"),
        (
            {"buffer": rb.Spec(9, view=rb.Hindsight("obs/achieved_goal", "obs/desired_goal"))},
            "like",
        ),
        ({"buffer": rb.Spec(9, view=view()), "n_sampled_goal": 1}, "'share': 0.5"),
        ({"buffer": rb.Spec(9, view=view()), "goal_selection_strategy": "final"}, "'final'"),
        ({"goal_selection_strategy": "random"}, "goal_selection_strategy must be"),
        ({"n_sampled_goal": -1}, "n_sampled_goal must be"),
        ({"kind": ReplayBuffer, "buffer": rb.Spec(9, view=view())}, "Use HerReplayBuffer"),
        ({"kind": ReplayBuffer, "buffer": rb.Spec(9, view=rb.Episodes())}, "Rows or NStep"),
    ],
)
def test_a_buffer_that_cannot_serve_the_algorithm_is_refused_at_once(options, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        agent(walks(), **options)


def test_observations_without_goals_are_refused():
    with pytest.raises(rb.ConfigError, match='an array "achieved_goal"'):
        sb3.DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=HerReplayBuffer)


def test_learning_before_any_episode_has_ended_names_the_remedy():
    with pytest.raises(rb.NotReady, match=r"have not ended.*learning_starts"):
        agent(walks([50])).learn(16)


def test_one_reward_for_a_batch_of_goals_is_refused(monkeypatch):
    monkeypatch.setattr(Walk, "compute_reward", lambda *_: -1.0)
    with pytest.raises(rb.ConfigError, match="one reward for each"):
        agent(walks()).learn(16)


def ending_with(info, buffer=None):
    """A buffer of one step."""
    env = walks([1])
    sizes = 4, env.observation_space, env.action_space
    ours = HerReplayBuffer(*sizes, env, copy_info_dict=True, buffer=buffer)
    ours.add(env.reset(), env.reset(), np.zeros(1), np.zeros(1), np.ones(1), [info])
    return ours


def test_compute_reward_gets_each_info_as_it_was(monkeypatch):
    info = {"grid": np.eye(2, dtype=np.uint8), "speed": np.float32(2), 7: ("é", b"\0", None, {1.5})}
    info["inner"], seen = OrderedDict(on=[np.True_]), []

    def compute_reward(self, achieved, goal, infos):
        seen.extend(infos)
        return np.zeros(len(infos))

    monkeypatch.setattr(Walk, "compute_reward", compute_reward)
    ending_with(info).sample(50)
    assert repr(seen[0]) == repr(info | {"inner": {"on": [np.True_]}})


def test_an_info_is_never_an_object_that_reading_would_have_to_build():
    with pytest.raises(rb.SchemaError, match=r'"info".*type range'):
        ending_with({"steps": range(3)})

    ours = ending_with({})
    ours.flush()
    rows = ours.buffer.get(ours.buffer.ids()).data.to_dict()
    ours.buffer.store(rows | {"info": [pickle.dumps({"steps": range(3)})]})
    with pytest.raises(rb.SchemaError, match=r"did not write \(it names builtins.range"):
        ours.sample(200)
