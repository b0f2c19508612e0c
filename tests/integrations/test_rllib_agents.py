"""RLlib's adapter with several agents."""

import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces

pytest.importorskip("tree", reason="needs RLlib")

from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv, make_multi_agent
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import (
    MultiAgentEpisodeReplayBuffer,
    MultiAgentPrioritizedEpisodeReplayBuffer,
)

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.rllib import EpisodeReplayBuffer, use_raybuffer
from tests.integrations.envs import Lock, contents
from tests.integrations.rllib_helpers import TYPE, Idle, extra, small, spy

GAMMA = 0.5


def module_of(agent, *_, **__):
    return "wide" if agent == "w" else "narrow"


class Crowd(MultiAgentEnv):
    """Agents act at the times in `TURNS`, and each is paid t at every time t while it is there.

    Agent "w" dies at 4 and the episode is truncated at 7. Agent 7 is born at 2, and acts with "a"
    in turns. An agent observes the time, and "w" the time twice.
    """

    TURNS = (("a", "w"), ("w",), ("w", 7), ("a", "w"), (7,), ("a",), (7,))

    def __init__(self, config=None):
        super().__init__()
        self.possible_agents = ["a", "w", 7]
        self.observation_spaces = {
            agent: spaces.Box(0, 9, (2 if agent == "w" else 1,)) for agent in self.possible_agents
        }
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(2))

    def observe(self, agents):
        shapes = {agent: self.observation_spaces[agent].shape for agent in agents}
        return {agent: np.full(shape, self.t, np.float32) for agent, shape in shapes.items()}

    def reset(self, *, seed=None, options=None):
        self.t, self.agents = 0, ["a", "w"]
        return self.observe(self.TURNS[0]), {}

    def step(self, actions):
        self.t += 1
        rewards = dict.fromkeys(self.agents, float(self.t))
        self.agents = ["a", *["w"] * (self.t < 4), *[7] * (self.t >= 2)]
        observed = self.observe(self.agents if self.t == 7 else self.TURNS[self.t])
        terminated = {"w": True} if self.t == 4 else {}
        if self.t == 4:
            observed |= self.observe(["w"])
        return observed, rewards, terminated | {"__all__": False}, {"__all__": self.t == 7}, {}


# (agent, time, time of next_obs, n): (return, terminated, truncated), for n_step=2.
CROWD = {
    ("a", 0, 5, 2): ((1 + 2 + 3) + (4 + 5) / 2, False, False),
    ("a", 3, 7, 2): ((4 + 5) + (6 + 7) / 2, False, True),
    ("a", 5, 7, 1): (6 + 7, False, True),
    (7, 2, 6, 2): ((3 + 4) + (5 + 6) / 2, False, False),
    (7, 4, 7, 2): ((5 + 6) + 7 / 2, False, True),
    (7, 6, 7, 1): (7, False, True),
    ("w", 0, 2, 2): (1 + 2 / 2, False, False),
    ("w", 1, 3, 2): (2 + 3 / 2, False, False),
    ("w", 2, 4, 2): (3 + 4 / 2, True, False),
    ("w", 3, 4, 1): (4, True, False),
}


def chunks(length=7):
    """One episode of `Crowd`, in chunks as an EnvRunner cuts them."""
    env, episode = Crowd(), MultiAgentEpisode(agent_to_module_mapping_fn=module_of)
    episode.add_env_reset(observations=env.reset()[0])
    found = [episode]
    for t, turn in enumerate(Crowd.TURNS, 1):
        actions = dict.fromkeys(turn, 1)
        obs, rewards, terminated, truncated, _ = env.step(actions)
        found[-1].add_env_step(obs, actions, rewards, terminateds=terminated, truncateds=truncated)
        if t % length == 0 and t < 7:
            found.append(found[-1].cut(len_lookback_buffer=1))
    return found


def transitions(episodes):
    found = {}
    for sample, n in zip(episodes, extra(episodes, "n_step").tolist(), strict=True):
        assert sample.module_id == module_of(sample.agent_id)
        times = (int(obs[0]) for obs in sample.get_observations())
        outcome = float(sample.get_rewards(0)), sample.is_terminated, sample.is_truncated
        assert found.setdefault((sample.agent_id, *times, n), outcome) == outcome
    return found


def filled(length=7, **options):
    replay = EpisodeReplayBuffer(seed=0, **options)
    replay.add(chunks(length))
    return replay


def of_module(module, episodes):
    return [episode for episode in episodes if episode.module_id == module]


# The buffer alone


@pytest.mark.parametrize("length", [1, 2, 3, 7])
@pytest.mark.parametrize("view", [rb.NStep(2, GAMMA), rb.Window(3, pad=True)])
def test_each_agent_s_chunks_give_its_own_transitions(make, length, view):
    given = {module: make(rb.Spec(100, view=view, seed=0)) for module in ("narrow", "wide")}
    replay = EpisodeReplayBuffer(buffer=given)
    for pair in zip(chunks(length), chunks(length), strict=True):
        replay.add(list(pair))
    drawn = replay.sample(100, n_step=2, gamma=GAMMA)
    assert transitions(drawn) == CROWD
    assert len(of_module("narrow", drawn)) == len(of_module("wide", drawn)) == 100


@pytest.mark.parametrize("n_step", [1, 2, (1, 4)])
@pytest.mark.parametrize(
    ("kind", "alpha"),
    [(MultiAgentEpisodeReplayBuffer, 0), (MultiAgentPrioritizedEpisodeReplayBuffer, 1)],
)
def test_it_gives_what_rllib_s_buffers_do_and_each_agent_s_last_steps_too(kind, alpha, n_step):
    ours, theirs = filled(alpha=alpha), kind(100)
    theirs.rng = np.random.default_rng(0)
    theirs.add(chunks())
    mine, its = (each.sample(200, n_step=n_step, gamma=GAMMA) for each in (ours, theirs))
    whole = {key: value for key, value in transitions(mine).items() if n_step in (key[3], (1, 4))}
    assert whole == transitions(its)
    assert sorted(ours.get_module_ids()) == sorted(theirs.get_module_ids())
    for count in ("get_num_timesteps", "get_added_timesteps", "get_sampled_timesteps"):
        for module in ("narrow", "wide"):
            assert getattr(ours, count)(module) == getattr(theirs, count)(module) > 0


def test_each_module_has_its_own_priorities():
    replay = filled(alpha=1.0, beta=1.0)
    drawn = replay.sample(100)
    errors = [7.0 if e.get_observations(0)[0] == 0 else 1.0 for e in of_module("wide", drawn)]
    replay.update_priorities(errors, "wide")
    drawn = replay.sample(1000)
    is_first = np.array([e.get_observations(0)[0] == 0 for e in of_module("wide", drawn)])
    assert is_first.mean() == pytest.approx(0.7, abs=0.045)  # three standard deviations
    weights = extra(of_module("wide", drawn), "weights")
    assert weights == pytest.approx(np.where(is_first, 1 / 7, 1), rel=1e-4)
    assert set(extra(of_module("narrow", drawn), "weights")) == {1}


def test_new_rows_take_a_weight_for_each_module():
    replay = EpisodeReplayBuffer(alpha=1.0, seed=0)
    replay.add(chunks(), weight=1)
    replay.add(chunks(), weight={"wide": 3})
    for module, expected in {"wide": [1 / 16, 3 / 16], "narrow": [1 / 12, 1 / 12]}.items():
        found = replay.buffers[module].sample(200).probabilities
        assert [found.min(), found.max()] == pytest.approx(expected, rel=1e-4)


def test_a_module_is_left_out_until_it_has_a_transition_or_if_it_is_not_asked_for():
    replay = EpisodeReplayBuffer(seed=0)
    replay.add(chunks(3)[0])
    assert {e.module_id for e in replay.sample(5, modules_to_sample=["narrow"])} == {"narrow"}
    assert {e.module_id for e in replay.sample(5, n_step=2)} == {"wide"}
    with pytest.raises(rb.NotReady):
        replay.sample(5, n_step=2, modules_to_sample=["narrow"])


def test_the_last_steps_of_an_agent_that_left_without_a_flag_are_drawn_once_its_episode_ends(make):
    def obs(t, *agents):
        return dict.fromkeys(agents, np.float32([t]))

    episode = MultiAgentEpisode(agent_to_module_mapping_fn=module_of)
    episode.add_env_reset(observations=obs(0, "a", "b"))
    episode.add_env_step(obs(1, "a", "b"), {"a": 0, "b": 0}, {"a": 1.0, "b": 2.0})
    rest = episode.cut()
    rest.add_env_step(obs(2, "a"), {"a": 0}, {"a": 4.0}, terminateds={"__all__": True})
    replay = EpisodeReplayBuffer(buffer=make(rb.Spec(10, view=rb.NStep(3, GAMMA), seed=0)))
    replay.add(episode)
    replay.add(rest)
    assert transitions(replay.sample(50, n_step=3, gamma=GAMMA)) == {
        ("a", 0, 2, 2): (1 + 4 / 2, True, False),
        ("a", 1, 2, 1): (4, True, False),
        ("b", 0, 1, 1): (2, False, False),
    }


def test_state_carries_each_module_s_newest_rows_and_counts():
    replay, other = filled(capacity=5), EpisodeReplayBuffer(5, seed=0)
    replay.sample(3)
    other.set_state(replay.get_state())
    assert other.get_metrics() == {
        "num_module_steps_stored": {"narrow": 5, "wide": 4},
        "num_module_steps_added_lifetime": {"narrow": 6, "wide": 4},
        "num_module_steps_evicted_lifetime": {"narrow": 1, "wide": 0},
        "num_module_steps_sampled_lifetime": {"narrow": 3, "wide": 3},
    }
    assert len(other) == other.get_num_agent_timesteps() == 9
    kept = {key: value for key, value in CROWD.items() if key[:2] != ("a", 0)}
    assert transitions(other.sample(100, n_step=2, gamma=GAMMA)) == kept


def test_what_cannot_work_is_refused_and_changes_nothing():
    replay, one = filled(alpha=0.6), rb.Buffer(rb.Spec(10))
    single = SingleAgentEpisode(
        observations=[0, 1], actions=[0], rewards=[0], len_lookback_buffer=0
    )
    with pytest.raises(rb.ConfigError, match="both single-agent and multi-agent"):
        replay.add([*chunks(), single])
    with pytest.raises(rb.ConfigError, match='replay_mode must be "independent"'):
        replay.sample(1, replay_mode="synchronized")
    with pytest.raises(rb.ConfigError, match="'other' has no buffer"):
        replay.sample(1, modules_to_sample=["other"])
    with pytest.raises(rb.ConfigError, match=r"pass module_id, or use \.buffers"):
        replay.update_priorities([1.0])
    (mixed,) = chunks()
    mixed._agent_to_module_mapping["w"] = "narrow"
    with pytest.raises(rb.SchemaError, match=r"obs.*\(2,\)"):
        replay.add(mixed)
    mixed._agent_to_module_mapping["w"] = "../up"
    with pytest.raises(rb.ConfigError, match="not valid"):
        replay.add(mixed)
    assert len(replay) == 10

    with pytest.raises(rb.ConfigError, match="a dict with an entry for each module"):
        filled(buffer=one)
    with pytest.raises(rb.ConfigError, match="'wide' was given none"):
        filled(buffer={"narrow": one})
    with pytest.raises(rb.ConfigError, match="the same buffer"):
        filled(buffer={"narrow": one, "wide": one})
    assert len(one) == 0


# Inside an algorithm


def dqn(env=Crowd, modules=("narrow", "wide"), mapping=module_of, n_step=2, **options):
    buffer = {"type": TYPE, **options}
    config = small(DQNConfig(), env, n_step=n_step, gamma=GAMMA, replay_buffer_config=buffer)
    return config.multi_agent(policies=set(modules), policy_mapping_fn=mapping)


def probabilities(buffer):
    """By the row's place in the buffer."""
    batch = resolve(buffer.sample(2000))
    places = np.searchsorted(resolve(buffer.ids()), batch.ids)
    return dict(zip(places.tolist(), batch.probabilities.tolist(), strict=True))


@pytest.mark.parametrize("runners", [0, 1], ids=["driver", "from_runners"])
def test_dqn_s_runners_fill_it_with_true_transitions_and_results_count_them(build, runners):
    config = dqn(alpha=0.6, from_runners=bool(runners)).env_runners(num_env_runners=runners)
    algorithm = build(config.reporting(min_sample_timesteps_per_iteration=28))
    replay = algorithm.local_replay_buffer
    adds, result = spy(replay, "add"), algorithm.train()
    assert any(episodes for (episodes,), _ in adds) == (not runners)
    assert result["replay_buffer"]["num_module_steps_stored"] == {"narrow": 4 * 6, "wide": 4 * 4}
    for module, buffer in replay.buffers.items():
        assert np.isfinite(result["learners"][module]["total_loss"])
        assert len(set(probabilities(buffer).values())) > 3
    assert transitions(replay.sample(500, n_step=2, gamma=GAMMA, beta=0)) == CROWD


class Locks(MultiAgentEnv):
    """Two agents, each at a `Lock` until it is done. The second's has the opposite code."""

    def __init__(self, config=None):
        super().__init__()
        self.locks, self.possible_agents = {0: Lock(), 1: Lock()}, [0, 1]
        self.observation_spaces = dict.fromkeys(self.locks, Lock().observation_space)
        self.action_spaces = dict.fromkeys(self.locks, Lock().action_space)

    def reset(self, *, seed=None, options=None):
        self.agents = [0, 1]
        return {agent: lock.reset()[0] for agent, lock in self.locks.items()}, {}

    def step(self, actions):
        steps = {agent: self.locks[agent].step(action ^ agent) for agent, action in actions.items()}
        obs, rewards, ended = ({agent: step[i] for agent, step in steps.items()} for i in range(3))
        return obs, rewards, ended | {"__all__": all(ended.values())}, {"__all__": False}, {}


def test_dqn_learns_each_agent_s_own_values(build):
    config = dqn(Locks, ("p0", "p1"), lambda agent, *_, **__: f"p{agent}", 1, alpha=0.6, beta=0.4)
    config.training(gamma=Lock.GAMMA, lr=0.01, epsilon=1.0, target_network_update_freq=20)
    algorithm = build(config)
    for _ in range(14):
        algorithm.train()
    for module, expected in {"p0": Lock.VALUES, "p1": np.flip(Lock.VALUES, 1)}.items():
        network = algorithm.learner_group._learner.module[module]
        values = network.compute_q_values({"obs": torch.tensor(Lock.DIALS)})["qf_preds"]
        np.testing.assert_allclose(values.detach(), expected, atol=0.1)


def test_columns_teach_what_episodes_do_and_give_the_same_priorities(build):
    learned = {}
    for given, connector in {"batch": None, "episodes": lambda *_: Idle()}.items():
        algorithm = build(dqn(alpha=0.6).training(learner_connector=connector))
        updates = spy(algorithm.learner_group, "update")
        algorithm.train()
        assert updates and all(arguments.get(given) for _, arguments in updates)
        learned[given] = {
            module: (algorithm.get_module(module).state_dict(), probabilities(buffer))
            for module, buffer in algorithm.local_replay_buffer.buffers.items()
        }
    torch.testing.assert_close(learned["batch"], learned["episodes"], rtol=1e-4, atol=1e-5)


def test_several_learners_get_each_module_s_episodes_in_the_order_of_their_ids(build):
    algorithm = build(dqn(alpha=0.6).training(learner_connector=lambda *_: Idle()))
    replay, updates = algorithm.local_replay_buffer, spy(algorithm.learner_group, "update")
    vars(algorithm.config)["num_learners"] = 2  # the local learner stands in for both
    algorithm.train()
    shards = TrainingData(episodes=updates[-1][1]["episodes"]).shard(2)
    shards = [each[0] if type(each) is tuple else each for each in shards]  # pairs before Ray 2.61
    for module, buffer in replay.buffers.items():
        seen = [e.get_observations(0) for each in shards for e in of_module(module, each.episodes)]
        np.testing.assert_array_equal(seen, buffer.get(replay._one(module).last_ids)["obs"])


def test_a_checkpoint_holds_each_module_s_rows_and_priorities(build, tmp_path):
    algorithm = build(dqn(alpha=0.6))
    algorithm.train()
    saved, before = algorithm.save_to_path(tmp_path / "saved"), algorithm.local_replay_buffer
    restored = build(DQN.from_checkpoint(saved))
    after = restored.local_replay_buffer
    for module, buffer in before.buffers.items():
        assert len(rb.Buffer.load(f"{saved}/replay_buffer/{module}")) == len(buffer)
        assert (contents(after.buffers[module]) == contents(buffer)).all()
        assert probabilities(after.buffers[module]) == pytest.approx(probabilities(buffer))
    assert {episode.agent_id for episode in after.sample(100, n_step=2, gamma=GAMMA)} == {
        "a",
        "w",
        7,
    }
    restored.train()
    held = len(after)
    assert held > len(before)

    shutil.rmtree(f"{saved}/replay_buffer/wide")
    with pytest.raises(rb.CheckpointError, match="wide is no checkpoint"):
        restored.restore_from_path(saved)
    (tmp_path / "saved/replay_buffer/modules.json").write_text('["../../elsewhere"]')
    with pytest.raises(rb.CheckpointError, match=r"modules\.json is damaged"):
        restored.restore_from_path(saved)
    assert len(after) == held


def test_modules_may_be_added_frozen_and_removed_while_it_trains(build):
    def with_newcomer(agent, *_, **__):
        return "new" if agent == 7 else module_of(agent)

    config = dqn(alpha=0.6).multi_agent(policies_to_train=["narrow"])
    algorithm = build(config.reporting(min_sample_timesteps_per_iteration=14))
    replay = algorithm.local_replay_buffer
    algorithm.train()
    algorithm.add_module(
        "new",
        RLModuleSpec.from_module(algorithm.get_module("narrow")),
        new_agent_to_module_mapping_fn=with_newcomer,
        new_should_module_be_updated=["narrow", "new"],
    )
    algorithm.train()
    assert set(replay.buffers["new"].sample(20)["agent"]) == {"7"}
    assert len(set(probabilities(replay.buffers["new"]).values())) > 1
    assert len(set(probabilities(replay.buffers["wide"]).values())) == 1

    algorithm.remove_module(
        "new", new_agent_to_module_mapping_fn=module_of, new_should_module_be_updated=["narrow"]
    )
    sampled = replay.get_sampled_timesteps("new")
    algorithm.train()
    assert replay.get_sampled_timesteps("new") == sampled


def test_sac_s_agents_share_one_module_and_a_given_buffer(build, pooled):
    handle = pooled(rb.Spec(500, sampler=rb.Prioritized()))
    config = small(SACConfig(), make_multi_agent("Pendulum-v1"))
    config.environment(env_config={"num_agents": 2})
    config.multi_agent(policies={"both"}, policy_mapping_fn=lambda *_, **__: "both")
    algorithm = build(use_raybuffer(config, buffer=handle))
    algorithm.train()
    assert len(handle) == 60 and len(set(probabilities(handle).values())) > 10
    assert {episode.agent_id for episode in algorithm.local_replay_buffer.sample(50)} == {0, 1}


def test_a_config_that_cannot_work_is_refused_when_it_is_built(build, pooled):
    handle = pooled(rb.Spec(10, view=rb.NStep(2, GAMMA)))
    with pytest.raises(rb.ConfigError, match="'wide' was given none"):
        build(dqn(buffer={"narrow": handle}))
    with pytest.raises(rb.ConfigError, match="copies its config"):
        build(dqn(buffer={"narrow": handle, "wide": rb.Buffer(rb.Spec(10))}))
    with pytest.raises(rb.ConfigError, match="for a single agent"):
        build(dqn("CartPole-v1", ["default_policy"], buffer={"narrow": handle}))
