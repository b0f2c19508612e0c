from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.gymnasium import record, schema_for
from tests.integrations.envs import NUMBER, Counter, contents, transitions

MODES = list(AutoresetMode)


def counters(mode, kind=SyncVectorEnv, wrap=lambda env: env, **options):
    def make(index):
        return wrap(Counter(length=1 + 2 * index, start=100_000 * index))

    return kind([partial(make, index) for index in range(3)], autoreset_mode=mode, **options)


def play(env, mode, steps, resets=0.0):
    """Random actions, with manual resets of some environments or of all."""
    random = np.random.default_rng(0)
    env.reset()
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(random.integers(3, size=env.num_envs))
        mask = random.random(env.num_envs) < resets
        if mode is AutoresetMode.DISABLED:
            mask |= terminated | truncated
        if random.random() < resets / 2:
            env.reset()
        elif mask.any():
            env.reset(options={"reset_mask": mask})
    env.flush()


def real_steps(env):
    return sorted(step for steps in env.unwrapped.get_attr("steps") for step in steps)


def test_an_autoreset_is_not_a_row(make):
    env = record(SyncVectorEnv([partial(Counter, length=1)]), make(rb.Spec(10)))
    env.reset()
    seen = [env.step(np.array([0]))[0].item() for _ in range(3)]
    env.close()
    assert seen == [1, 100, 101]
    assert transitions(env.buffer) == [
        (0, 0, 0.5, 1, True, False),
        (100, 0, 50.5, 101, False, True),
    ]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("resets", [0, 0.15])
def test_rows_are_exactly_the_steps_that_happened(make, mode, resets):
    env = record(counters(mode, copy=False), make(rb.Spec(1000)))
    play(env, mode, 100, resets)
    assert sorted(transitions(env.buffer)) == real_steps(env)
    env.close()


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(
    ("mode", "shared_memory"), [*((mode, True) for mode in MODES), (AutoresetMode.NEXT_STEP, False)]
)
def test_subprocess_environments_are_recorded_alike(mode, shared_memory):
    inner = counters(mode, AsyncVectorEnv, shared_memory=shared_memory, context="fork")
    env = record(inner, rb.Spec(1000))
    play(env, mode, 60, resets=0.15)
    assert sorted(transitions(env.buffer)) == real_steps(env)
    env.close()


@pytest.mark.parametrize("mode", MODES)
def test_no_window_spans_a_reset_or_two_environments(mode):
    env = record(counters(mode), rb.Spec(1000, view=rb.Window(2)))
    play(env, mode, 100, resets=0.15)
    starts = {step[0] for step in real_steps(env)}
    (batch,) = env.buffer.epochs(1000)
    expected = [[obs, obs + 1] for obs in sorted(starts) if obs + 1 in starts]
    assert sorted(batch["obs"].squeeze(-1).tolist()) == expected


def test_the_mode_of_another_environment_of_the_class_does_not_leak():
    inner = counters(AutoresetMode.SAME_STEP)
    counters(AutoresetMode.NEXT_STEP)
    env = record(gym.wrappers.vector.DictInfoToList(inner), rb.Spec(100))
    play(env, AutoresetMode.SAME_STEP, 20)
    assert sorted(transitions(env.buffer)) == real_steps(env)


def test_a_native_vector_environment_that_ignores_reset_mask_has_every_stream_cut():
    inner = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    env = record(inner, rb.Spec(1000, view=rb.Window(2)))
    env.reset(seed=0)
    rewarded = 0
    for step in range(60):
        rewarded += env.step(np.ones(4, np.int64))[1].sum()  # an autoreset pays nothing
        if step % 25 == 24:
            env.reset(options={"reset_mask": np.array([True, False, False, False])})
    env.close()
    (batch,) = env.buffer.epochs(1000)
    assert len(env.buffer) == rewarded < 240
    assert torch.equal(batch["next_obs"][:, 0], batch["obs"][:, 1])


@pytest.mark.parametrize("mode", MODES)
def test_dict_and_tuple_observations_become_nested_fields(mode):
    space = spaces.Dict(count=NUMBER, pair=spaces.Tuple([NUMBER, spaces.Discrete(2)]))

    def nested(env):
        return gym.wrappers.TransformObservation(
            env, lambda obs: {"count": obs, "pair": (2 * obs, int(obs[0]) % 2)}, space
        )

    env = record(counters(mode, wrap=nested), rb.Spec(100))
    play(env, mode, 20)
    data = contents(env.buffer)["next_obs"]
    assert sorted(data["count"][:, 0].tolist()) == [step[3] for step in real_steps(env)]
    assert torch.equal(data["pair", "0"], 2 * data["count"])
    assert torch.equal(data["pair", "1"], data["count"][:, 0].long() % 2)


def test_a_manual_reset_of_a_single_environment_cuts_without_terminating(make):
    env = record(Counter(length=9), make(rb.Spec(100, view=rb.NStep(3, gamma=0.5))))
    for _ in range(2):
        env.reset()
        env.step(1)
        env.step(2)
    env.close()
    (batch,) = map(resolve, env.buffer.epochs(10))
    assert transitions(env.buffer) == env.unwrapped.steps
    assert batch["next_obs"].flatten().tolist() == [2, 2, 102, 102]
    assert batch.discounts.tolist() == [0.25, 0.5, 0.25, 0.5]


def test_the_reset_step_of_an_autoreset_wrapper_is_not_a_row():
    env = record(gym.wrappers.Autoreset(Counter(length=2)))
    env.reset()
    for _ in range(8):
        env.step(0)
    env.close()
    assert transitions(env.buffer) == env.unwrapped.steps
    assert len(env.buffer) == 6


def test_an_action_is_stored_as_given_in_the_dtype_of_its_space():
    class ClipsInPlace(gym.ActionWrapper):
        def action(self, action):
            return np.clip(action, -1, 1, out=action)

    env = record(ClipsInPlace(gym.make("Pendulum-v1")), rb.Buffer(rb.Spec(10)))
    env.reset(seed=0)
    env.step(np.array([1.5]))
    env.close()
    assert contents(env.buffer)["action"].tolist() == [[1.5]]
    assert env.buffer.spec.schema == schema_for(env)


def test_a_declared_float64_reward_keeps_its_precision():
    inner = gym.wrappers.TransformReward(Counter(), lambda reward: np.array([0.1]))
    env = record(inner, rb.Spec(10, schema_for(inner) | {"reward": rb.Field((), "float64")}))
    env.reset()
    env.step(0)
    env.close()
    assert contents(env.buffer)["reward"].tolist() == [0.1]


def test_no_window_spans_a_step_that_was_refused():
    inner = gym.wrappers.TransformReward(Counter(9), lambda r: 1e300 if r == 1.5 else r)
    env = record(inner, rb.Spec(10, view=rb.Window(2)))
    env.reset()
    env.step(0), env.step(0)
    with pytest.raises(rb.SchemaError, match="reward"):
        env.step(0)
    env.step(0), env.step(0)
    env.close()
    (batch,) = env.buffer.epochs(10)
    assert batch["obs"].squeeze(-1).tolist() == [[0, 1], [3, 4]]


def test_an_undeclared_mode_warns_and_a_wrong_one_is_found_out():
    inner = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    inner.metadata = {}
    with pytest.warns(UserWarning, match="declares no autoreset mode"):
        record(inner, rb.Spec(10))
    env = record(counters(AutoresetMode.NEXT_STEP), rb.Spec(10), autoreset_mode="SameStep")
    with pytest.raises(rb.ConfigError, match="final_obs"):
        play(env, AutoresetMode.NEXT_STEP, 1)


def test_misuse_is_refused_by_name():
    with pytest.raises(rb.ConfigError, match="Gymnasium Env"):
        record("CartPole-v1")
    with pytest.raises(rb.ConfigError, match="buffer must be"):
        record(Counter(), 100)
    with pytest.raises(rb.ConfigError, match="autoreset_mode must be"):
        record(counters(AutoresetMode.NEXT_STEP), autoreset_mode="never")
    env = record(Counter(), rb.Spec(10))
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(rb.SchemaError, match="action"):
        env.step(0.5)
    assert env.unwrapped.steps == []
