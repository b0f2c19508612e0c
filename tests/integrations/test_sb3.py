from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import raybuffer as rb
from raybuffer.integrations.gymnasium import record, schema_for
from raybuffer.integrations.sb3 import ReplayBuffer
from tests.integrations.envs import NUMBER, Counter, Lock, assert_learned_the_lock, transitions

SMALL = {"batch_size": 8, "learning_starts": 12, "seed": 0}
DICT = spaces.Dict(count=NUMBER, parity=spaces.Discrete(2))


def counters(wrap=lambda env: env):
    def make(index):
        return wrap(Counter(length=2 + 3 * index, start=10_000 * index))

    return DummyVecEnv([partial(make, index) for index in range(2)])


def as_dict(env):
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"count": obs, "parity": int(obs[0]) % 2}, DICT
    )


def as_discrete(env):
    return gym.wrappers.TransformObservation(env, lambda obs: int(obs[0]) % 7, spaces.Discrete(7))


def pendulums():
    return make_vec_env(lambda: gym.make("Pendulum-v1", max_episode_steps=5), n_envs=2)


def trained(algorithm, env, steps=40, buffer_size=100, options=None, **settings):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    settings |= {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options} | SMALL
    settings |= {"buffer_size": buffer_size, "policy_kwargs": {"net_arch": [8]}}
    return algorithm(policy, env, **settings).learn(steps)


def mirror(model, kind, **options):
    """One of Stable-Baselines3's own buffers, which gets every write that ours gets."""
    own = kind(model.buffer_size, model.observation_space, model.action_space, "cpu", 2, **options)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (add(*step), own.add(*step))
    return own


def columns(samples):
    for part in samples[:5]:
        yield from (part[name] for name in sorted(part)) if isinstance(part, dict) else [part]


def distinct(samples, *more):
    """The different transitions of a large batch, a row of numbers each."""
    parts = [part.flatten(1).double() for part in (*columns(samples), *more)]
    return torch.cat(parts, dim=1).unique(dim=0)


def assert_same_transitions(ours, own, env=None):
    mine, theirs = ours.sample(2000, env), own.sample(2000, env)
    assert type(mine) is type(theirs)
    assert [(c.shape, c.dtype) for c in columns(mine)] == [
        (c.shape, c.dtype) for c in columns(theirs)
    ]
    assert torch.equal(distinct(mine), distinct(theirs))


@pytest.mark.parametrize(
    ("algorithm", "make_env", "kind", "normalise"),
    [
        pytest.param(DQN, counters, buffers.ReplayBuffer, False, id="box"),
        pytest.param(
            DQN, partial(counters, as_discrete), buffers.ReplayBuffer, False, id="discrete"
        ),
        pytest.param(DQN, partial(counters, as_dict), buffers.DictReplayBuffer, False, id="dict"),
        pytest.param(
            DQN, partial(counters, as_dict), buffers.DictReplayBuffer, True, id="dict-norm"
        ),
        pytest.param(SAC, pendulums, buffers.ReplayBuffer, False, id="sac"),
        pytest.param(SAC, pendulums, buffers.ReplayBuffer, True, id="sac-norm"),
    ],
)
def test_it_holds_the_same_transitions_as_the_library_s_own(algorithm, make_env, kind, normalise):
    env = make_env()
    if normalise:
        keys = ["count"] if env.observation_space == DICT else None
        env = VecNormalize(env, norm_obs_keys=keys)
    model = trained(algorithm, env, steps=0, buffer_size=31)
    ours, own = model.replay_buffer, mirror(model, kind)
    model.learn(48)
    assert model._n_updates > 0
    assert (ours.size(), ours.pos, ours.full) == (own.size(), own.pos, True)
    assert_same_transitions(ours, own, model.get_vec_normalize_env())


def test_dqn_learns_the_value_of_every_action():
    settings = {"gamma": Lock.GAMMA, "learning_rate": 0.02, "exploration_final_eps": 1}
    model = trained(DQN, Lock(), 600, 600, train_freq=1, target_update_interval=20, **settings)
    assert_learned_the_lock(model.q_net)


@pytest.mark.parametrize("handle_timeouts", [True, False])
def test_a_time_limit_is_done_only_when_timeouts_are_not_handled(make, handle_timeouts):
    options = {"handle_timeout_termination": handle_timeouts}
    model = trained(DQN, counters(), steps=0, options=options | {"buffer": make(rb.Spec(100))})
    own = mirror(model, buffers.ReplayBuffer, **options)
    model.learn(40)
    assert_same_transitions(model.replay_buffer, own)
    real = [step for steps in model.env.get_attr("steps") for step in steps]
    assert sorted(transitions(model.replay_buffer.buffer)) == sorted(real)


@pytest.mark.parametrize("normalise", [False, True])
def test_n_step_targets_are_those_of_the_library_s_own(normalise):
    options = {"n_steps": 3, "gamma": 0.5}
    env = VecNormalize(counters(), norm_obs=False) if normalise else counters()
    model = trained(DQN, env, steps=0, options=options)
    own = mirror(model, buffers.NStepReplayBuffer, **options)
    model.learn(40)  # where both environments have just ended an episode
    ours, theirs = (
        each.sample(2000, model.get_vec_normalize_env()) for each in (model.replay_buffer, own)
    )
    torch.testing.assert_close(
        distinct(ours, ours.discounts),
        distinct(theirs, theirs.discounts * (1 - theirs.dones)),
        rtol=1e-5,
        atol=0,
    )


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("optimize", [False, True])
def test_no_n_step_sample_spans_the_reset_between_two_calls_of_learn(optimize):
    env = DummyVecEnv([partial(Counter, length=50)])
    model = trained(DQN, env, steps=16, options={"n_steps": 3}, optimize_memory_usage=optimize)
    samples = model.learn(16).replay_buffer.sample(2000)
    assert set((samples.next_observations - samples.observations).flatten().tolist()) == {1, 2, 3}
    assert not samples.dones.any()
    schema = model.replay_buffer.buffer.spec.schema
    assert (schema["next_obs"].next_of is not None) == optimize


def test_saved_rows_load_into_another_model_which_adds_to_them(make, tmp_path):
    model = trained(DQN, counters(), options={"buffer": make(rb.Spec(100))})
    model.save_replay_buffer(tmp_path / "rows.pkl")
    saved = transitions(model.replay_buffer.buffer)
    model.replay_buffer.reset()
    other = trained(DQN, counters(), steps=0)
    other.load_replay_buffer(tmp_path / "rows.pkl")
    assert transitions(other.replay_buffer.buffer) == saved and len(saved) == 40
    assert (other.learn(16).replay_buffer.size(), model.replay_buffer.size()) == (28, 0)


def test_an_outside_worker_feeds_the_same_named_buffer(serve):
    serve(rb.Spec(100), name="sb3")
    model = trained(DQN, counters(), options={"buffer": "sb3"})
    with record(Counter(start=50_000), "sb3") as env:
        env.reset()
        env.step(0)
    assert 50_000 in model.replay_buffer.sample(2000).observations


def test_the_algorithm_s_seed_fixes_the_draws():
    first, second = (trained(DQN, counters()).replay_buffer.sample(32) for _ in range(2))
    assert torch.equal(first.observations, second.observations)


def test_float64_actions_of_several_axes_come_back_as_the_library_s_own_do():
    arguments = 4, spaces.MultiBinary(3), spaces.Box(-1, 1, (2, 2), np.float64), "cpu"
    ours, own = ReplayBuffer(*arguments), buffers.ReplayBuffer(*arguments)
    obs = np.array([[1, 0, 1]], np.int8)
    for each in ours, own:
        each.add(obs, 1 - obs, np.full((1, 2, 2), 0.1), np.array([0.3]), np.array([True]), [{}])
    assert_same_transitions(ours, own)
    with pytest.raises(rb.SchemaError, match="next_obs"):
        ours.add(obs, obs[:, :2], np.zeros((1, 4)), np.zeros(1), np.zeros(1), [{}])
    assert ours.size() == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"buffer": rb.Spec(10, view=rb.Window(2))}, "Rows or NStep"),
        ({"buffer": rb.Spec(10), "n_steps": 3}, "n_steps asks for"),
        ({"buffer": rb.Spec(10, schema_for(gym.make("CartPole-v1")))}, 'field "next_obs"'),
        ({"n_steps": 0}, "at least 1"),
    ],
)
def test_a_buffer_that_cannot_serve_the_algorithm_is_refused_at_once(options, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        trained(DQN, counters(), steps=0, options=options)
