"""`record` with text, sequences and tuples."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.gymnasium import record, schema_for

POINT, INDEX = spaces.Box(0, 1e6, (2,), np.float32), spaces.Discrete(10**6)


class Mission(spaces.Space):
    """Strings in a space of its own kind, as MiniGrid has."""

    def __init__(self):
        super().__init__(dtype=str)

    def sample(self, mask=None):
        return "go"

    def contains(self, x):
        return isinstance(x, str)

    def __eq__(self, other):
        return isinstance(other, Mission)


def text(n):
    return ["", f"go to {n}", f"ключ {n}\0"][n % 3]


def run(n):
    """Up to two numbers, and often none."""
    return list(range(n, n + n % 3))


def points(n):
    return np.float32([[k, 1] for k in run(n)]).reshape(-1, 2)


# A space, its value for a number, and the fields of that value.
CASES = {
    "text": (spaces.Text(20), text, text),
    "mission": (
        spaces.Dict(direction=INDEX, mission=Mission()),
        lambda n: {"direction": n, "mission": text(n)},
        lambda n: {"direction": n, "mission": text(n)},
    ),
    "tuple of numbers": (
        spaces.Tuple([INDEX] * 3),
        lambda n: (n, n + 1, n + 2),
        lambda n: {"0": n, "1": n + 1, "2": n + 2},
    ),
    "sequence": (spaces.Sequence(INDEX), lambda n: tuple(run(n)), run),
    "stacked": (spaces.Sequence(POINT, stack=True), points, lambda n: points(n).tolist()),
    "sequence of tuples": (
        spaces.Sequence(spaces.Tuple([INDEX, POINT])),
        lambda n: tuple(zip(run(n), points(n), strict=True)),
        lambda n: {"0": run(n), "1": points(n).tolist()},
    ),
    "stacked dicts": (
        spaces.Sequence(spaces.Dict(at=POINT, pair=spaces.Tuple([INDEX] * 2)), stack=True),
        lambda n: {"at": points(n), "pair": (np.array(run(n)),) * 2} if n % 6 else (),
        lambda n: {"at": points(n).tolist(), "pair": {"0": run(n), "1": run(n)}},
    ),
    "nested": (
        spaces.Tuple([spaces.Text(20), spaces.Dict(seen=spaces.Sequence(POINT)), INDEX]),
        lambda n: (text(n), {"seen": tuple(points(n))}, n),
        lambda n: {"0": text(n), "1": {"seen": points(n).tolist()}, "2": n},
    ),
}


class Teller(gym.Env):
    """Observes the value of a count. Each reward is the count that its step began at."""

    def __init__(self, case, start=0, length=4):
        self.observation_space, self.value, _ = CASES[case]
        self.action_space, self.count, self.length = self.observation_space, start, length
        self.starts = []

    def reset(self, *, seed=None, options=None):
        self.count, self.left = self.count + 10, self.length
        return self.value(self.count), {}

    def step(self, action):
        self.starts.append(self.count)
        self.count, self.left = self.count + 1, self.left - 1
        return self.value(self.count), self.count - 1.0, self.left == 0, False, {}


def tellers(case, kind=SyncVectorEnv, **options):
    return kind([partial(Teller, case, 1000 * i, 1 + 2 * i) for i in range(3)], **options)


def play(env, case, steps, mode=AutoresetMode.NEXT_STEP):
    """Each action is the value of the count plus 7."""
    space, value, _ = CASES[case]
    env.reset()
    for _ in range(steps):
        actions = [value(count + 7) for count in env.unwrapped.get_attr("count")]
        empty = gym.vector.utils.create_empty_array(space, env.num_envs)
        ended = env.step(gym.vector.utils.concatenate(space, actions, empty))[2]
        if mode is AutoresetMode.DISABLED and ended.any():
            env.reset(options={"reset_mask": ended})
    env.flush()


def row_of(column, index):
    if hasattr(column, "items"):
        return {name: row_of(part, index) for name, part in column.items()}
    return column[index] if isinstance(column[index], str) else column[index].tolist()


def assert_rows(buffer, case, starts):
    batch, fields = resolve(buffer.get(resolve(buffer.ids()))), CASES[case][2]
    counts = batch["reward"].long().tolist()
    assert sorted(counts) == sorted(starts) and len(counts) > 5
    for name, ahead in {"obs": 0, "action": 7, "next_obs": 1}.items():
        stored = [row_of(batch[name], index) for index in range(len(counts))]
        assert stored == [fields(count + ahead) for count in counts]


@pytest.mark.parametrize("case", CASES)
def test_a_single_environment_s_values_are_stored_as_they_were(make, case):
    env = record(Teller(case), make(rb.Spec(100)))
    for _ in range(3):
        env.reset()
        for _ in range(4):
            env.step(env.unwrapped.value(env.unwrapped.count + 7))
    env.close()
    assert_rows(env.buffer, case, env.unwrapped.starts)
    assert env.buffer.spec.schema == schema_for(env)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("case", CASES)
def test_each_of_a_vector_s_environments_keeps_its_own_values(case, mode):
    env = record(tellers(case, autoreset_mode=mode), rb.Buffer(rb.Spec(100)))
    play(env, case, 12, mode)
    assert_rows(env.buffer, case, [n for each in env.unwrapped.get_attr("starts") for n in each])


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_text_from_subprocesses_needs_shared_memory_off():
    shared = tellers("text", AsyncVectorEnv, context="fork")
    with pytest.raises(rb.ConfigError, match="shared_memory=False"):
        record(shared)
    shared.close()
    env = record(tellers("text", AsyncVectorEnv, context="fork", shared_memory=False), rb.Spec(99))
    play(env, "text", 12)
    assert_rows(env.buffer, "text", [n for each in env.unwrapped.get_attr("starts") for n in each])
    env.close()


def test_a_sequence_that_the_environment_edits_later_is_stored_as_it_was():
    reused = np.zeros((1, 2), np.float32)

    def edit(obs):
        reused[:] += 1
        return reused

    inner = gym.wrappers.TransformObservation(Teller("stacked"), edit, CASES["stacked"][0])
    env = record(inner, rb.Spec(10))
    env.reset()
    env.step(()), env.step(())
    batch = env.buffer.get(env.buffer.ids())
    assert [each.tolist() for each in batch["obs"]] == [[[1, 1]], [[2, 2]]]


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (spaces.Graph(POINT, None), "Graph space"),
        (spaces.OneOf([POINT, INDEX]), "OneOf space"),
        (spaces.Sequence(spaces.Text(3)), "Text space .* in a Sequence"),
        (spaces.Sequence(spaces.Sequence(INDEX)), "Sequence space .* in a Sequence"),
    ],
)
def test_a_space_that_cannot_be_stored_is_named(space, cause):
    inner = gym.wrappers.TransformObservation(Teller("text"), copy.copy, spaces.Dict(part=space))
    with pytest.raises(rb.ConfigError, match=f"obs/part.*{cause}"):
        record(inner)


@pytest.mark.parametrize(
    ("case", "actions", "cause"),
    [
        ("text", "abc", "one value for each environment"),
        ("text", ("a", "b"), "3 environments, but 2"),
        ("text", ("a", "b", None), "holds a str"),
        ("sequence", (1, 2, 3), "expected a sequence"),
        ("sequence", ((), (), (0.5,)), "0.5"),
        ("stacked", ((), (), np.zeros(2)), r"shape \(None, 2\)"),
        ("mission", {"direction": np.zeros(3)}, 'lacks "mission"'),
    ],
)
def test_an_action_that_is_not_of_its_space_is_refused_before_it_is_taken(case, actions, cause):
    env = record(tellers(case), rb.Spec(10))
    env.reset()
    with pytest.raises(rb.SchemaError, match=f"action.*{cause}"):
        env.step(actions)
    assert env.unwrapped.get_attr("starts") == ([], [], []) and len(env.buffer) == 0


def test_a_part_that_the_space_lacks_is_not_dropped_in_silence():
    inner = Teller("mission")
    env = record(gym.wrappers.TransformObservation(inner, lambda obs: obs | {"hint": 1}, None))
    with pytest.warns(UserWarning, match='"obs/hint" is not in its space'):
        env.reset()


def test_no_row_starts_at_the_observation_before_a_refused_one():
    inner = gym.wrappers.TransformObservation(Teller("text"), lambda obs: obs or None, None)
    env = record(inner, rb.Spec(10))
    env.reset()
    env.step("")
    with pytest.raises(rb.SchemaError, match="next_obs"):
        env.step("")
    with pytest.raises(gym.error.ResetNeeded, match="refused an observation"):
        env.step("")
    env.reset()
    env.step("")
    assert env.buffer.get(env.buffer.ids())["obs"] == [text(10), text(22)]
