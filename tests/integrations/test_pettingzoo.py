from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0 as generated
from pettingzoo.utils import conversions

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.gymnasium import record, schema_for
from tests.integrations.envs import NUMBER, Counter

THREE_STEPS = rb.Spec(1000, view=rb.NStep(3, gamma=0.5))
PAIR = spaces.Box(0, 1e6, (2,), np.float32)


class Script(ParallelEnv):
    """Each agent's letters say what time 0, 1, 2 ... brings it. At time t it observes t, and is
    paid 2 ** t times its place among the agents, counted from 1.

        o  observes, and stays     T  terminated     U  truncated     L  leaves with no flag
        t, u, l  likewise, but with no observation   R  terminated, but stays     -  absent
    """

    def __init__(self, wide=(), **letters):
        self.metadata, self.render_mode = {"name": "script"}, None
        self.letters, self.wide, self.possible_agents = letters, wide, list(letters)
        self.actions, self.is_closed = spaces.Discrete(100), False
        self.reused = {agent: np.zeros(2 if agent in wide else 1, np.float32) for agent in letters}

    def observation_space(self, agent):
        return PAIR if agent in self.wide else NUMBER

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.t = (options or {}).get("t", 0) - 1
        observations, *_, infos = self.step({})
        return observations, infos

    def step(self, actions):
        self.t += 1
        now = {agent: text[self.t : self.t + 1] for agent, text in self.letters.items()}
        now = {agent: letter for agent, letter in now.items() if letter not in "-"}
        self.agents = [agent for agent in now if now[agent] in "oR"]
        for array in self.reused.values():
            array[:] = self.t
        return (
            {agent: self.reused[agent] for agent in now if now[agent] not in "tul"},
            {agent: 2**self.t * (list(self.letters).index(agent) + 1) for agent in now},
            {agent: now[agent] in "TtR" for agent in now},
            {agent: now[agent] in "Uu" for agent in now},
            {agent: {} for agent in now},
        )

    def close(self):
        self.is_closed = True


def play(env, steps, start=0):
    env.reset(options={"t": start})
    for t in range(start, start + steps):
        env.step(dict.fromkeys(env.agents, t))
    env.flush()
    return env


def samples(buffer):
    """Each drawable sample, as (agent, time, return, time of next_obs, discount)."""
    found = []
    for batch in map(resolve, buffer.epochs(1000)):
        times = batch["obs"][:, 0].tolist()
        assert batch["action"].tolist() == times
        columns = batch["reward"], batch["next_obs"][:, 0], batch.discounts
        found += zip(batch["agent"], times, *(each.tolist() for each in columns), strict=True)
    return sorted(found)


def test_each_agent_has_its_own_returns_from_its_birth_to_its_end(make):
    env = play(record(Script(a="oooooU", b="ooT", c="--ooT"), make(THREE_STEPS)), 5)
    assert samples(env.buffer) == [
        ("a", 0, 2 + 4 / 2 + 8 / 4, 3, 1 / 8),
        ("a", 1, 4 + 8 / 2 + 16 / 4, 4, 1 / 8),
        ("a", 2, 8 + 16 / 2 + 32 / 4, 5, 1 / 8),
        ("a", 3, 16 + 32 / 2, 5, 1 / 4),
        ("a", 4, 32, 5, 1 / 2),
        ("b", 0, 4 + 8 / 2, 2, 0),
        ("b", 1, 8, 2, 0),
        ("c", 2, 24 + 48 / 2, 4, 0),
        ("c", 3, 48, 4, 0),
    ]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("ooL--", [(0, 2 + 4 / 2, 2, 1 / 4), (1, 4, 2, 1 / 2)]),
        ("oo---", [(0, 2, 1, 1 / 2)]),
        ("oot--", [(0, 2 + 4 / 2, 1, 0), (1, 4, 1, 0)]),
        ("oT-oT", [(0, 2, 1, 0), (3, 16, 4, 0)]),
        ("oLooT", [(0, 2, 1, 1 / 2), (2, 8 + 16 / 2, 4, 0), (3, 16, 4, 0)]),
        ("oo-oU", [(0, 2, 1, 1 / 2), (3, 16, 4, 1 / 2)]),
        ("oRRoT", [(0, 2, 1, 0), (3, 16, 4, 0)]),
        ("--T--", []),
    ],
    ids=[
        "leaves",
        "vanishes",
        "dies unseen",
        "dies and returns",
        "leaves and returns",
        "vanishes and returns",
        "lingers",
        "never acts",
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_agent_that(make, letters, expected):
    env = play(record(Script(a=letters, b="ooooo"), make(THREE_STEPS)), 4)
    assert samples(env.buffer) == [
        *(("a", *sample) for sample in expected),
        ("b", 0, 4 + 8 / 2 + 16 / 4, 3, 1 / 8),
        ("b", 1, 8 + 16 / 2 + 32 / 4, 4, 1 / 8),
    ]


def test_a_reset_in_mid_episode_and_closing_cut_every_agent(make):
    env = record(Script(a="oooooo", b="-ooooo"), make(THREE_STEPS))
    play(env, 2)
    play(env, 1, start=2)
    env.close()
    assert env.unwrapped.is_closed
    assert samples(env.buffer) == [
        ("a", 0, 2 + 4 / 2, 2, 1 / 4),
        ("a", 1, 4, 2, 1 / 2),
        ("a", 2, 8, 3, 1 / 2),
        ("b", 1, 8, 2, 1 / 2),
        ("b", 2, 16, 3, 1 / 2),
    ]


@pytest.mark.parametrize("letters", ["oou", "ool"])
def test_a_reward_without_an_observation_warns(letters):
    with pytest.warns(UserWarning, match="reward is not stored.*lacks an observation"):
        env = play(record(Script(a=letters), THREE_STEPS), 2)
    assert samples(env.buffer) == [("a", 0, 2, 1, 1 / 2)]


def test_no_return_spans_a_step_without_an_action_and_the_dead_may_be_given_any():
    env = play(record(Script(a="oooT", b="----"), THREE_STEPS), 1)
    with pytest.warns(UserWarning, match="lacks an action"):
        env.step({})
    env.step({"a": 2, "b": "anything"})
    env.flush()
    assert samples(env.buffer) == [("a", 0, 2, 1, 1 / 2), ("a", 2, 8, 3, 0)]


def test_a_refused_action_is_not_taken_and_no_return_spans_a_refused_step():
    inner = Script(a="oooT", b="oooT")
    env = play(record(inner, THREE_STEPS), 1)
    with pytest.raises(rb.SchemaError, match="action"):
        env.step({"a": 1, "b": 0.5})
    assert inner.t == 1
    step = inner.step
    inner.step = lambda actions: (step(actions)[0], {"a": "much"}, {}, {}, {})
    with pytest.raises(rb.SchemaError, match="reward"):
        env.step({"a": 1, "b": 1})
    inner.step = step
    env.step({"a": 2, "b": 2})
    env.flush()
    assert samples(env.buffer) == [
        ("a", 0, 2, 1, 1 / 2),
        ("a", 2, 8, 3, 0),
        ("b", 0, 4, 1, 1 / 2),
        ("b", 2, 16, 3, 0),
    ]


def test_a_step_needs_a_reset_at_first_and_after_a_refused_observation():
    env = record(Script(a="oooo"), THREE_STEPS)
    with pytest.raises(gym.error.ResetNeeded):
        env.step({"a": 0})
    play(env, 1)
    env.unwrapped.step = lambda _: ({"a": "far"}, {}, {}, {}, {})
    with pytest.raises(rb.SchemaError, match="next_obs"):
        env.step({"a": 1})
    with pytest.raises(gym.error.ResetNeeded):
        env.step({"a": 2})
    env.flush()
    assert samples(env.buffer) == [("a", 0, 2, 1, 1 / 2)]


def test_the_schema_decides_whether_an_agent_is_a_name_a_number_or_left_out():
    inner = Script(a="-oT", b="oT")
    assert schema_for(inner) == schema_for(Counter()) | {"agent": rb.Field((), "str")}
    numbered = schema_for(inner) | {"agent": rb.Field((), "int16")}
    buffer = play(record(inner, rb.Spec(10, numbered)), 2).buffer
    assert buffer.get(buffer.ids())["agent"].tolist() == [1, 0]
    assert len(play(record(inner, rb.Spec(10, schema_for(Counter()))), 2).buffer) == 2


def test_agents_with_unlike_spaces_need_a_buffer_each(make):
    inner = Script(wide="b", a="oT", b="oU", c="oT", d="oT")
    narrow, wide = make(THREE_STEPS), make(THREE_STEPS)
    with pytest.raises(rb.ConfigError, match=r"obs.*'b' has float32 of shape \(2,\).*buffer each"):
        record(inner, narrow)
    with pytest.raises(rb.ConfigError, match=r"'b' has .*\(2,\), but agent 'a' has .*\(1,\)"):
        schema_for(inner)
    with pytest.raises(rb.ConfigError, match="no entry for agent 'c'"):
        record(inner, {"a": narrow, "b": wide})
    assert narrow.spec.schema is None

    play(record(inner, {"a": narrow, "b": wide, "c": None, "d": narrow}), 1)
    assert wide.spec.schema == schema_for(inner, "b")
    assert samples(narrow) == [("a", 0, 2, 1, 0), ("d", 0, 8, 1, 0)]
    assert samples(wide) == [("b", 0, 4, 1, 1 / 2)]


def test_a_field_whose_size_varies_holds_unlike_agents():
    inner = Script(wide="b", a="oT", b="oT")
    varying = dict.fromkeys(["obs", "next_obs"], rb.Field((None,), "float32"))
    buffer = play(record(inner, rb.Spec(10, schema_for(inner, "a") | varying)), 1).buffer
    assert [obs.tolist() for obs in buffer.get(buffer.ids())["next_obs"]] == [[1], [1, 1]]


def test_agents_reach_a_sharded_service_by_its_name(serve):
    replay = serve(THREE_STEPS, rb.Placement(2), name="agents")
    script = {"a": "ooooU", "b": "oT-oT", "c": "-ooL-", "d": "ooooT"}
    play(record(Script(**script), lambda agent: "agents"), 4)
    assert samples(replay) == samples(play(record(Script(**script), THREE_STEPS), 4).buffer)


def test_pettingzoo_s_own_generated_agents_have_the_returns_that_they_were_paid():
    buffers, lives = defaultdict(lambda: rb.Buffer(rb.Spec(5000, view=THREE_STEPS.view))), {}
    env = record(generated.parallel_env(), lambda agent: buffers[generated.get_type(agent)])
    observations, _ = env.reset(seed=0)
    for _ in range(100):
        actions = {agent: env.action_space(agent).sample() for agent in env.agents}
        after, rewards, terminations, *_ = env.step(actions)
        for agent in actions:
            step = observations[agent][0], rewards[agent], after[agent][0], terminations[agent]
            lives.setdefault(agent, []).append(step)
        observations = after
    env.close()

    expected = []
    for agent, steps in lives.items():
        for t in range(len(steps)):
            obs, rewards, after, ends = zip(*steps[t : t + 3], strict=True)
            paid = sum(reward / 2**k for k, reward in enumerate(rewards))
            expected.append((agent, obs[0], paid, after[-1], 0 if ends[-1] else 0.5 ** len(obs)))
    found = []
    for batch in (batch for buffer in buffers.values() for batch in buffer.epochs(5000)):
        columns = batch["obs"][:, 0], batch["reward"], batch["next_obs"][:, 0], batch.discounts
        found += zip(batch["agent"], *(column.tolist() for column in columns), strict=True)
    assert len(lives) > 20 and sum(steps[-1][-1] for steps in lives.values()) > 10
    assert sorted(found) == sorted(expected)


def test_an_unforeseen_agent_that_does_not_fit_is_refused_at_its_birth():
    env = record(generated.parallel_env())
    with pytest.raises(rb.ConfigError, match="call its reset"):
        schema_for(env)
    with pytest.raises(rb.ConfigError, match="need a buffer each"):
        env.reset(seed=0)
    assert len(env.buffer) == 0


def test_the_wrapper_passes_pettingzoo_s_own_check():
    env = record(Script(a="oooU", b="oT", c="-ooT"))
    parallel_api_test(env)
    env.close()
    assert len(env.buffer) == 2 * 6


def test_an_aec_environment_is_refused_with_the_conversion_that_works():
    aec = conversions.parallel_to_aec_wrapper(Script(a="ooT", b="ooU"))
    for call in record, schema_for:
        with pytest.raises(rb.ConfigError, match=r"pettingzoo\.utils\.aec_to_parallel"):
            call(aec)
    with pytest.raises(rb.ConfigError, match="steps that did not happen"):
        record(conversions.turn_based_aec_to_parallel_wrapper(aec))
    assert samples(play(record(conversions.aec_to_parallel(aec), THREE_STEPS), 2).buffer) == [
        ("a", 0, 2 + 4 / 2, 2, 0),
        ("a", 1, 4, 2, 0),
        ("b", 0, 4 + 8 / 2, 2, 1 / 4),
        ("b", 1, 8, 2, 1 / 2),
    ]


def test_misuse_is_refused_by_name():
    with pytest.raises(rb.ConfigError, match="no agent 'z'"):
        schema_for(Script(a="oT"), "z")
    with pytest.raises(rb.ConfigError, match="agent is for PettingZoo"):
        schema_for(Counter(), "a")
    with pytest.raises(rb.ConfigError, match="a Handle or the name"):
        record(Script(a="oT"), lambda agent: rb.Spec(10))
    with pytest.raises(rb.ConfigError, match="timeout"):
        record(Script(a="oT"), timeout=-1)
    with pytest.raises(rb.ConfigError, match="dict by agent"):
        play(record(Script(a="oT")), 0).step([0])
