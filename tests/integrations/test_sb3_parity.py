"""The same random steps go to Stable-Baselines3's own buffers and to ours."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from raybuffer.integrations.sb3 import ReplayBuffer

GAMMA = 0.5
DRAWS = 1500  # of at most 36 rows, so each is missed with a chance below 1e-18

SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)
DTYPES = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64])
ARRAYS = st.one_of(
    st.builds(spaces.Box, st.just(0), st.just(100), SHAPES, DTYPES),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 9), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
NAMES = st.sampled_from(["arm", "a/b", "0", "done", "mask", "reward", "obs"])
OBSERVATIONS = st.one_of(
    ARRAYS,
    st.builds(spaces.MultiBinary, SHAPES),
    st.dictionaries(NAMES, ARRAYS, min_size=1, max_size=3).map(spaces.Dict),
)


def parts(value):
    return dict(value) if isinstance(value, dict | spaces.Dict) else {"": value}


def random_steps(obs_space, action_space, n_envs, count, seed):
    """The arguments of `add`. No two steps have the same reward, so it names its step."""
    random = np.random.default_rng(seed)
    obs_space.seed(seed), action_space.seed(seed)

    def stacked(values):
        if isinstance(values[0], dict):
            return {name: np.stack([value[name] for value in values]) for name in values[0]}
        return np.stack(values)

    now = [obs_space.sample() for _ in range(n_envs)]
    for t in range(count):
        after = [obs_space.sample() for _ in now]
        done, timed_out = random.random(n_envs) < 0.25, random.random(n_envs) < 0.3
        infos = [{"task": "lift the cup", "TimeLimit.truncated": each} for each in timed_out]
        rewards = t * n_envs + np.arange(n_envs) + random.random(n_envs).round(2) / 2
        actions = stacked([action_space.sample() for _ in now])
        yield stacked(now), stacked(after), actions, rewards, done, infos
        now = [obs_space.sample() if over else obs for obs, over in zip(after, done, strict=True)]


def normaliser(obs_space, action_space):
    """One whose statistics are not the identity, and whose clip on rewards is out of reach."""
    env = gym.Env()
    env.observation_space, env.action_space = copy.deepcopy(obs_space), action_space
    boxes = [name for name, space in parts(obs_space).items() if isinstance(space, spaces.Box)]
    keys = boxes if isinstance(obs_space, spaces.Dict) else None
    options = {"norm_obs": bool(boxes), "norm_obs_keys": keys, "clip_reward": 1e3}
    wrapped = VecNormalize(DummyVecEnv([lambda: env]), **options)
    for moments in (wrapped.ret_rms, *(parts(wrapped.obs_rms).values() if boxes else ())):
        moments.mean, moments.var = moments.mean + 40, moments.var * 16
    return wrapped


def columns(samples):
    """Each tensor by name. A discount counts only where the algorithms use it."""
    named = samples._asdict()
    if (discounts := named.pop("discounts")) is not None:
        named["discounts"] = discounts * (1 - samples.dones)
    return {(name, key): v for name, value in named.items() for key, v in parts(value).items()}


def table(named):
    """The distinct samples, a row of numbers each."""
    return torch.cat([named[key].flatten(1).double() for key in sorted(named)], 1).unique(dim=0)


@pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:.*streams keep")
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    obs_space=OBSERVATIONS,
    action_space=ARRAYS,
    n_envs=st.integers(1, 3),
    size=st.integers(12, 36),
    count=st.integers(1, 20),
    n_steps=st.sampled_from([1, 2, 4]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 2**16),
)
def test_samples_are_those_of_the_library_s_own(
    obs_space, action_space, n_envs, size, count, n_steps, flags, seed
):
    handles_timeouts, shares_obs, normalises = flags
    is_dict = isinstance(obs_space, spaces.Dict)
    options = {"n_steps": n_steps, "gamma": GAMMA} if n_steps > 1 and not is_dict else {}
    kind = buffers.NStepReplayBuffer if options else buffers.ReplayBuffer
    options["handle_timeout_termination"] = handles_timeouts
    arguments = size, obs_space, action_space, "cpu", n_envs
    np.random.seed(seed)
    own = (buffers.DictReplayBuffer if is_dict else kind)(*arguments, **options)
    ours = ReplayBuffer(*arguments, optimize_memory_usage=shares_obs, **options)
    env = normaliser(obs_space, action_space) if normalises else None

    for step in random_steps(obs_space, action_space, n_envs, count, seed):
        ours.add(*copy.deepcopy(step))
        own.add(*step)
    assert (ours.size(), ours.pos, ours.full) == (own.size(), own.pos, own.full)

    early = ours.sample(DRAWS, env)
    ours.dones[ours.pos - 1] = True  # the library's own serves a trajectory's newest steps as ended
    whole, theirs = ours.sample(DRAWS, env), own.sample(DRAWS, env)
    assert type(whole) is type(theirs)
    early, whole, theirs = map(columns, (early, whole, theirs))
    assert {key: (v.shape, v.dtype) for key, v in whole.items()} == {
        key: (v.shape, v.dtype) for key, v in theirs.items()
    }
    close = torch.isclose(table(whole)[:, None], table(theirs)[None], rtol=1e-5).all(dim=2)
    assert close.any(dim=0).all() and close.any(dim=1).all()
    assert torch.isclose(table(early)[:, None], table(theirs), rtol=1e-5).all(2).any(1).all()
