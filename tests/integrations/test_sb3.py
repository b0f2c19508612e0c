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
    model = trained(DQN, env, steps=0, options=options, gamma=0.5)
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


def discounts_of(model):
    return set(model.replay_buffer.sample(2000).discounts.flatten().tolist())


@pytest.mark.filterwarnings("error")
def test_n_steps_are_discounted_by_the_model_s_gamma_even_after_it_is_loaded(tmp_path):
    model = trained(DQN, counters(), gamma=0.5, options={"n_steps": 3})
    assert discounts_of(model) == {0, 0.5, 0.25, 0.125}
    model.save(tmp_path / "model")
    loaded = DQN.load(tmp_path / "model", counters(), gamma=0.25).learn(40)
    assert discounts_of(loaded) == {0, 0.25, 0.25**2, 0.25**3}


@pytest.mark.filterwarnings("error")
def test_a_given_buffer_with_the_model_s_gamma_needs_no_other():
    options = {"buffer": rb.Spec(100, view=rb.NStep(2, 0.5)), "n_steps": 2}
    assert discounts_of(trained(DQN, counters(), gamma=0.5, options=options)) == {0, 0.5, 0.25}


@pytest.mark.filterwarnings("ignore:`n_steps=")
@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"gamma": 0.5}, {"n_steps": 3, "gamma": 0.9}, "gamma=0.5, but .* gamma=0.9"),
        ({}, {"buffer": rb.Spec(99, view=rb.NStep(3, 0.9))}, "gamma=0.99, but .* gamma=0.9"),
        ({}, {"gamma": 0.9}, "gamma=0.9 in replay_buffer_kwargs has no effect"),
        ({"n_steps": 3}, {}, "asks for n_steps=3, but its buffer gives 1"),
        ({}, {"buffer": rb.Spec(99, sampler=rb.Prioritized())}, "importance weights"),
        ({}, {"buffer": rb.Spec(99, view=rb.NStep(3, 0.99, lasts=()))}, 'first step.s "next_obs"'),
        (
            {"optimize_memory_usage": True},
            {"buffer": rb.Spec(99, schema_for(Counter()))},
            "next_of",
        ),
    ],
)
def test_a_setting_that_the_samples_will_not_follow_is_named(settings, options, cause):
    with pytest.warns(UserWarning, match=cause):
        trained(DQN, counters(), steps=0, options=options, **settings)


def test_a_buffer_made_apart_from_its_model_says_which_gamma_it_uses():
    with pytest.warns(UserWarning, match="Pass gamma"):
        apart = ReplayBuffer(100, NUMBER, spaces.Discrete(3), n_envs=2, n_steps=3)
    model = trained(DQN, counters(), steps=0, gamma=0.5)
    model.replay_buffer = apart
    with pytest.warns(UserWarning, match="gamma=0.5, but .* gamma=0.99"):
        model.learn(16)


def test_optimize_memory_usage_shapes_a_given_buffer_that_has_no_schema(make):
    options = {"buffer": make(rb.Spec(100))}
    trained(DQN, counters(), steps=8, options=options, optimize_memory_usage=True)
    assert options["buffer"].spec.schema["next_obs"].next_of == ("obs",)


def test_sac_trains_before_any_of_many_environments_has_taken_n_steps():
    model = SAC(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", n_envs=64),
        buffer_size=1000,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3},
        gamma=0.5,
        policy_kwargs={"net_arch": [8]},
    ).learn(128)
    assert model._n_updates == 1 and discounts_of(model) == {0.25}
    assert discounts_of(model.learn(64, reset_num_timesteps=False)) == {0.125}


@pytest.mark.filterwarnings("ignore:.*importance weights")
@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()])
def test_a_given_buffer_serves_the_first_steps_too(make, sampler):
    buffer = make(rb.Spec(100, view=rb.NStep(9, 0.5), sampler=sampler))
    options = {"buffer": buffer, "timeout": 5}
    env = DummyVecEnv([partial(Counter, length=50)] * 4)
    model = trained(DQN, env, steps=16, gamma=0.5, options=options)
    assert model._n_updates == 1 and min(discounts_of(model)) == 0.5**4


@pytest.mark.parametrize("n_envs", [1, 5])
def test_saved_rows_resume_with_another_number_of_environments(tmp_path, n_envs):
    settings = {"buffer_size": 200, "options": {"n_steps": 3}}
    model = trained(DQN, counters(), steps=16, **settings)
    model.save_replay_buffer(tmp_path / "rows.pkl")
    env = DummyVecEnv([partial(Counter, 9, 50_000 + 1000 * index) for index in range(n_envs)])
    other = trained(DQN, env, steps=0, **settings)
    other.load_replay_buffer(tmp_path / "rows.pkl")
    ours = other.learn(20).replay_buffer
    real = [step for each in (model.env, env) for steps in each.get_attr("steps") for step in steps]
    assert sorted(transitions(ours.buffer)) == sorted(real)
    assert (ours.n_envs, ours.buffer_size) == (n_envs, 200 // n_envs)
    assert ours.size() == ours.pos == 36 // n_envs
    samples = ours.sample(2000)
    assert set((samples.next_observations - samples.observations).flatten().tolist()) == {1, 2, 3}


def test_a_loaded_buffer_says_that_it_keeps_its_own_n_steps(tmp_path):
    trained(DQN, counters(), options={"n_steps": 2}).save_replay_buffer(tmp_path / "rows.pkl")
    other = trained(DQN, counters(), steps=0, options={"n_steps": 3})
    other.load_replay_buffer(tmp_path / "rows.pkl")
    with pytest.warns(UserWarning, match="n_steps=3, but its buffer gives 2"):
        other.learn(16)


def test_samples_have_the_dtypes_of_the_spaces_whatever_a_given_buffer_stores():
    wide = dict.fromkeys(["obs", "next_obs"], rb.Field((1,), "float64"))
    schema = schema_for(Counter()) | wide | {"action": rb.Field((), "uint8")}
    model = trained(DQN, counters(), steps=0, options={"buffer": rb.Spec(100, schema)})
    own = mirror(model, buffers.ReplayBuffer)
    assert_same_transitions(model.learn(40).replay_buffer, own)


def test_a_step_is_neither_shuffled_nor_trimmed_in_silence():
    space = spaces.Dict(image=spaces.Box(0, 9, (3, 4, 5)))
    ours = ReplayBuffer(10, space, spaces.Discrete(2), "cpu", 2)
    image, rest = np.zeros((2, 3, 4, 5)), (np.zeros(2), np.zeros(2), np.zeros(2), [{}, {}])
    with pytest.raises(rb.SchemaError, match=r"obs/image.*\(2, 4, 5, 3\)"):
        ours.add({"image": np.moveaxis(image, 1, -1)}, {"image": image}, *rest)
    with pytest.raises(rb.SchemaError, match=r"next_obs/image.*missing"):
        ours.add({"image": image}, {}, *rest)
    with pytest.raises(rb.SchemaError, match="3 infos"):
        ours.add({"image": image}, {"image": image}, *rest[:3], [{}] * 3)
    assert (ours.size(), ours.n_envs) == (0, 2)
    with pytest.warns(UserWarning, match='"obs/task" is not in the observation space'):
        ours.add({"image": image, "task": ["lift", "drop"]}, {"image": image}, *rest)


def test_a_multi_discrete_grid_gives_one_observation_for_each_sample():
    ours = ReplayBuffer(10, spaces.MultiDiscrete([[5, 5, 5], [5, 5, 5]]), spaces.Discrete(2), "cpu")
    grid = np.array([[[0, 1, 2], [3, 4, 0]]])
    ours.add(grid, grid, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert ours.sample(4).observations.tolist() == grid.tolist() * 4
