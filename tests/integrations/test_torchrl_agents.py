"""Views over the agent groups of TorchRL's environments."""

import multiprocessing

import pytest
import torch
from tensordict import TensorDict

import raybuffer as rb

pytest.importorskip("torchrl")

from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.objectives.value import TD0Estimator

from raybuffer.integrations.torchrl import ReplayBuffer, schema_for

multiprocessing.set_start_method(None, force=True)  # TorchRL's import set it for every test

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")

PAY = torch.tensor([[1.0], [10.0]])
REWARD = ("next", "agents", "reward")


class Team(EnvBase):
    """Two agents count to 4, where the episode terminates. Each step pays them 1 and 10.

    `ends` says where the end flags are: in the agents' group, at the root, in both, or at the root
    with one for each agent. With `pays_team`, each step also pays 100 at the root.
    """

    def __init__(self, ends="group", pays_team=False):
        super().__init__()
        self.ends, self.pays_team = ends, pays_team

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(2,)))

        def flags(*shape):
            return dict.fromkeys(["done", "terminated"], Categorical(2, shape, dtype=torch.bool))

        self.observation_spec = group(observation=Unbounded((2, 1)))
        self.action_spec = group(action=Unbounded((2, 1)))
        rewards = group(reward=Unbounded((2, 1)))
        self.reward_spec = rewards.update({"reward": Unbounded((1,))}) if pays_team else rewards
        done = group(**flags(2, 1)) if ends in ("group", "both") else Composite()
        if ends != "group":
            done.update(flags(2, 1) if ends == "each" else flags(1))
        self.done_spec = done

    def _reset(self, tensordict):
        self.count = 0
        return self._state()

    def _step(self, tensordict):
        self.count += 1
        state = self._state().set(("agents", "reward"), PAY.clone())
        return state.set("reward", torch.tensor([100.0])) if self.pays_team else state

    def _state(self):
        state = self.full_done_spec.zero().apply(lambda flag: flag | (self.count == 4))
        agents = TensorDict({"observation": torch.full((2, 1), float(self.count))}, [2])
        return state.update({"agents": agents})

    def _set_seed(self, seed):
        """Nothing here is random."""


def collected(buffer, env):
    replay = ReplayBuffer(buffer)
    collector = Collector(env, frames_per_batch=3, total_frames=12, replay_buffer=replay)
    list(collector)
    collector.shutdown()
    return replay


def assert_sums_three_steps(sample):
    """With gamma 0.5, a sample of 1, 2 or 3 steps has 1, 1.5 or 1.75 times one step's reward."""
    start = sample["agents", "observation"]
    assert set(start.flatten().tolist()) == {0, 1, 2, 3}
    assert sample["agents"].batch_size == sample["next", "agents"].batch_size == (len(sample), 2)
    steps = (4 - start).clamp(max=3)
    assert torch.equal(sample["next", "agents", "observation"], start + steps)
    assert torch.equal(sample[REWARD], PAY * (2 - 0.5 ** (steps - 1)))
    return steps


@pytest.mark.parametrize("ends", ["group", "root", "both", "each"])
def test_n_step_sums_each_agent_s_rewards_up_to_the_episode_s_end(make, ends):
    env = Team(ends)
    replay = collected(make(rb.Spec(100, view=rb.NStep(3, 0.5), seed=0)), env)
    sample = replay.sample(100)
    steps = assert_sums_three_steps(sample)
    extra = {"index", "steps_to_next_obs", ("collector", "traj_ids")}
    assert set(sample.keys(True, True)) == {*env.rollout(2).keys(True, True), *extra}
    assert torch.equal(sample["steps_to_next_obs"], steps.long())
    for key in env.done_keys:
        ended = sample["next", "agents", "observation"][:, 0] == 4
        assert torch.equal(sample["next"][key].reshape(100, -1)[:, -1:], ended)
        assert sample[key].shape[1:] == env.full_done_spec[key].shape and not sample[key].any()


def test_the_library_s_estimator_discounts_each_agent_s_value():
    sample = collected(rb.Spec(100, view=rb.NStep(3, 0.5), seed=0), Team()).sample(100)
    steps, after = assert_sums_three_steps(sample), sample["next", "agents", "observation"]
    value = TensorDictModule(torch.clone, [("agents", "observation")], [("agents", "value")])
    estimator = TD0Estimator(gamma=0.5, value_network=value)
    estimator.set_keys(**{k: ("agents", k) for k in ("reward", "done", "terminated", "value")})
    expected = sample[REWARD] + (after < 4) * 0.5**steps * after
    torch.testing.assert_close(estimator.value_estimate(sample), expected)


def test_a_team_s_reward_is_summed_beside_the_agents():
    view, env = rb.NStep(3, 0.5), Team("both", pays_team=True)
    schema = schema_for(env.rollout(2), view)
    replay = ReplayBuffer(rb.Spec(100, schema, view, seed=0))
    replay.extend(env.rollout(8, break_when_any_done=False))
    sample = replay.sample(100)
    steps = assert_sums_three_steps(sample).long()
    assert torch.equal(sample["next", "reward"], 100 * sample[REWARD][:, 0])
    assert torch.equal(sample["steps_to_next_obs"], steps[:, 0])
    assert torch.equal(sample["agents", "steps_to_next_obs"], steps)


@pytest.mark.parametrize(
    "names",
    [
        {"sums": [REWARD]},
        {"sums": "next_obs/agents/reward", "lasts": "next_obs/agents/observation"},
    ],
    ids=["key", "field"],
)
def test_sums_may_name_a_reward(names):
    replay = collected(rb.Spec(100, view=rb.NStep(3, 0.5, **names), seed=0), Team("root"))
    assert_sums_three_steps(replay.sample(100))


def test_windows_end_where_the_agents_do():
    sample = collected(rb.Spec(100, view=rb.Window(3), seed=0), Team()).sample(50)
    assert sample["agents"].batch_size == (50, 3, 2)
    assert sample["agents", "observation"][..., 0, 0].unique(dim=0).tolist() == [
        [0, 1, 2],
        [1, 2, 3],
    ]
    assert torch.equal(sample[REWARD], PAY.expand(50, 3, 2, 1))


def test_a_reward_that_a_schema_keeps_from_being_summed_is_warned_of():
    steps = Team("root", pays_team=True).rollout(4)
    replay = ReplayBuffer(rb.Spec(100, schema_for(steps), rb.NStep(3, 0.5)))
    with pytest.warns(UserWarning, match=r'"next/agents/reward".*schema_for\(steps, view\)'):
        replay.extend(steps)
