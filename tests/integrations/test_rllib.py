import importlib
import sys
import uuid

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from pyarrow import fs
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.sac import SAC, SACConfig
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.gymnasium import record, schema_for
from raybuffer.integrations.rllib import EpisodeReplayBuffer, use_raybuffer
from tests.integrations.envs import Lock, assert_learned_the_lock
from tests.integrations.rllib_helpers import TYPE, Idle, extra, small, spy

GAMMA = 0.5


def chunk(episode, start, stop, end=None, as_numpy=True):
    """Steps of an episode whose observation is (episode, t), and whose reward at t is t + 1."""
    piece = SingleAgentEpisode(
        str(episode),
        observations=[np.float32([episode, t]) for t in range(start, stop + 1)],
        actions=list(range(start, stop)),
        rewards=[t + 1.0 for t in range(start, stop)],
        terminated=end == "terminated",
        truncated=end == "truncated",
        t_started=start,
        len_lookback_buffer=0,
    )
    return piece.to_numpy() if as_numpy else piece


def transitions(episodes):
    """The distinct (episode, t, n) among some samples, each checked against `chunk`."""
    found = {}
    for sample, n in zip(episodes, extra(episodes, "n_step").tolist(), strict=True):
        (episode, t), after = np.array(sample.get_observations(), int).tolist()
        assert len(sample) == 1
        assert after == [episode, t + n]
        assert sample.get_actions(0) == t
        assert sample.get_rewards(0) == sum(GAMMA**i * (t + i + 1) for i in range(n))
        found[episode, t, n] = sample.is_terminated, sample.is_truncated
    return found


def held(replay):
    return resolve(replay.buffer.get(resolve(replay.buffer.ids()))).data


# The buffer alone


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()])
@pytest.mark.parametrize("view", [rb.NStep(3, GAMMA), rb.Window(4, pad=True)])
def test_interleaved_chunks_give_true_transitions_up_to_each_end(make, sampler, view):
    replay = EpisodeReplayBuffer(buffer=make(rb.Spec(100, view=view, sampler=sampler, seed=0)))
    for t in range(4):
        ends = ("terminated", "truncated") if t == 3 else (None, None)
        replay.add([chunk(0, t, t + 1, ends[0]), chunk(1, t, t + 1, ends[1], as_numpy=False)])
    expected = {
        (episode, t, min(3, 4 - t)): (t > 0 and episode == 0, t > 0 and episode == 1)
        for episode in (0, 1)
        for t in range(4)
    }
    assert transitions(replay.sample(200, n_step=3, gamma=GAMMA)) == expected


def test_its_own_buffer_serves_whatever_n_step_is_asked_for():
    replay = EpisodeReplayBuffer(100, alpha=0.6, seed=0)
    replay.add(chunk(0, 0, 2))
    assert set(transitions(replay.sample(50))) == {(0, 0, 1), (0, 1, 1)}
    assert set(transitions(replay.sample(50, n_step=2, gamma=GAMMA))) == {(0, 0, 2)}
    replay.add(chunk(0, 2, 4, "terminated"))
    found = transitions(replay.sample(100, n_step=3, gamma=GAMMA))
    assert set(found) == {(0, 0, 3), (0, 1, 3), (0, 2, 2), (0, 3, 1)}


def test_a_range_draws_n_for_each_sample_and_leaves_out_its_end():
    replay = EpisodeReplayBuffer(100, alpha=0.6, seed=0)
    replay.add(chunk(0, 0, 6, "terminated"))
    found = transitions(replay.sample(400, n_step=(2, 5), gamma=GAMMA))
    assert set(found) == {(0, t, min(n, 6 - t)) for t in range(6) for n in (2, 3, 4)}
    assert all(terminated == (t + n == 6) for (_, t, n), (terminated, _) in found.items())


def test_no_transition_spans_a_lost_chunk():
    replay = EpisodeReplayBuffer(100, seed=0)
    replay.add([chunk(0, 0, 3), chunk(0, 5, 5), chunk(0, 5, 7, "truncated")])
    found = transitions(replay.sample(100, n_step=2, gamma=GAMMA))
    assert set(found) == {(0, 0, 2), (0, 1, 2), (0, 5, 2), (0, 6, 1)}


def test_td_errors_decide_the_next_draws_and_their_weights():
    replay = EpisodeReplayBuffer(100, alpha=1.0, beta=0.5, seed=0)
    replay.add(chunk(0, 0, 2, "terminated"))
    replay.update_priorities([9.0 if e.get_actions(0) else 1.0 for e in replay.sample(50)])
    drawn = replay.sample(1000)
    is_second = np.array([episode.get_actions(0) == 1 for episode in drawn])
    assert is_second.mean() == pytest.approx(0.9, abs=0.03)  # three standard deviations
    assert extra(drawn, "weights") == pytest.approx(np.where(is_second, 1 / 3, 1), rel=1e-4)
    assert extra(replay.sample(200, beta=1.0), "weights").min() == pytest.approx(1 / 9, rel=1e-4)


def test_dict_and_tuple_values_come_back_as_written():
    def obs(t):
        return {"pixels": np.full((2, 2), t, np.uint8), "parts": (np.int64(t), np.float32([-t]))}

    replay = EpisodeReplayBuffer(10)
    steps = {"actions": [(np.int64(1), np.float32([2]))], "rewards": [1], "len_lookback_buffer": 0}
    replay.add(SingleAgentEpisode(observations=[obs(0), obs(1)], terminated=True, **steps))
    for n_step in (1, (1, 3)):
        (sample,) = replay.sample(1, n_step=n_step)
        np.testing.assert_equal(sample.get_observations(), [obs(0), obs(1)])
        np.testing.assert_equal(sample.get_actions(), steps["actions"])
        assert sample.get_observations(0)["pixels"].dtype == np.uint8
        assert type(sample.get_actions(0)) is tuple


def episode_of(observations, actions=None):
    steps = len(observations) - 1
    return SingleAgentEpisode(
        observations=observations,
        actions=actions or list(range(steps)),
        rewards=[1.0] * steps,
        terminated=True,
        len_lookback_buffer=0,
    )


@pytest.mark.parametrize("n_step", [1, 2, (1, 3)])
@pytest.mark.parametrize("as_numpy", [False, True])
def test_text_comes_back_as_written(n_step, as_numpy):
    texts = ["", "7", "lift the cup", "ключ" if as_numpy else "ключ\0"]
    observations = [{"t": np.int64(t), "task": (text, b"id")} for t, text in enumerate(texts)]
    episode = episode_of(observations, texts[:3])
    replay = EpisodeReplayBuffer(10, seed=0)
    replay.add(episode.to_numpy() if as_numpy else episode)
    drawn = replay.sample(30, n_step=n_step)
    assert {sample.get_actions(0) for sample in drawn} == set(texts[:3])
    for sample, n in zip(drawn, extra(drawn, "n_step"), strict=True):
        t = texts.index(sample.get_actions(0))
        assert sample.get_observations() == [observations[t], observations[t + n]]


def test_a_dict_with_numbers_for_keys_stays_a_dict():
    observations = [{"0": np.int64(t), "1": (np.int64(-t),)} for t in range(2)]
    replay, other = EpisodeReplayBuffer(10), EpisodeReplayBuffer(10)
    replay.add(episode_of(observations))
    other.set_state(replay.get_state())
    for each in replay, other:
        assert each.sample(1)[0].get_observations() == observations


def test_observations_whose_size_varies_need_a_schema_that_says_so():
    observations = [np.float32([1, 2]), np.float32([3]), np.float32([])]
    replay = EpisodeReplayBuffer(10)
    with pytest.raises(rb.SchemaError, match=r"obs.*None in the Field's shape"):
        replay.add(episode_of(observations))
    with pytest.raises(rb.SchemaError, match=r"obs.*differ from step to step"):
        replay.add([chunk(0, 0, 1), episode_of([(1, 2), (3,)])])
    assert len(replay) == 0

    varying = dict.fromkeys(["obs", "next_obs"], rb.Field((None,), "float32"))
    replay = EpisodeReplayBuffer(buffer=rb.Buffer(rb.Spec(10, schema_for(Lock()) | varying)))
    replay.add(episode_of(observations))
    for sample in replay.sample(10):
        t = sample.get_actions(0)
        np.testing.assert_equal(sample.get_observations(), observations[t : t + 2])


def test_arguments_of_rllib_s_own_buffers_take_effect_or_warn():
    replay = EpisodeReplayBuffer(10, alpha=1.0, seed=0)
    replay.add(chunk(0, 0, 1, "terminated"), weight=1)
    replay.add(chunk(1, 0, 1, "terminated"), weight=3)
    assert sorted(priorities(replay).values()) == pytest.approx([0.25, 0.75], rel=1e-4)
    assert replay.sample(1, to_numpy=True)[0].is_numpy
    with pytest.warns(UserWarning, match="does not store infos"):
        replay.sample(1, include_infos=True)


def test_state_carries_the_newest_rows_and_the_counts():
    replay, other = EpisodeReplayBuffer(3), EpisodeReplayBuffer(3, seed=0)
    replay.add(chunk(0, 0, 5, "terminated"))
    replay.sample(7)
    state = replay.get_state()
    replay.add(chunk(1, 0, 5))
    other.set_state(state)
    counts = other.get_num_timesteps(), other.get_added_timesteps(), other.get_sampled_timesteps()
    assert counts == (3, 5, 7)
    assert set(transitions(other.sample(50))) == {(0, t, 1) for t in (2, 3, 4)}


def test_a_given_buffer_is_restored_only_while_it_is_empty(make, caplog):
    source = EpisodeReplayBuffer(10)
    source.add(chunk(0, 0, 4, "terminated"))
    replay = EpisodeReplayBuffer(buffer=make(rb.Spec(10)))
    replay.set_state(source.get_state())
    replay.add(chunk(1, 0, 1))
    assert len(replay) == 5 and not caplog.records
    replay.set_state(source.get_state())
    assert len(replay) == 5 and "keeps its rows" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capcity": 5}, "no option 'capcity'"),
        ({"alpha": -1}, "alpha"),
        ({"buffer": 5}, "a Handle or the name"),
        ({"from_runners": True}, "needs the algorithm"),
        ({"buffer": rb.Spec(5), "storage": "cpu"}, "its own placement and storage"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(rb.ConfigError, match=message):
        EpisodeReplayBuffer(**options)


def test_a_given_buffer_that_does_not_fit_is_refused():
    buffer = rb.Buffer(rb.Spec(10, view=rb.NStep(2, GAMMA), sampler=rb.Prioritized(0.6)))
    with pytest.raises(rb.ConfigError, match=r"alpha is 0\.5, but the given buffer's is 0\.6"):
        EpisodeReplayBuffer(buffer=buffer, alpha=0.5)
    with pytest.raises(rb.ConfigError, match=r"view=NStep\(n=2, gamma=0\.9"):
        EpisodeReplayBuffer(buffer=buffer).sample(1, n_step=2, gamma=0.9)
    with pytest.raises(rb.ConfigError, match="Queue"):
        EpisodeReplayBuffer(buffer=rb.Buffer(rb.Spec(10, sampler=rb.Queue())))


def test_bad_calls_name_their_cause_and_change_nothing():
    replay = EpisodeReplayBuffer(10, alpha=0.6)
    with pytest.raises(rb.SchemaError, match="SingleAgentEpisodes"):
        replay.add([chunk(0, 0, 1), {"obs": 1}])
    with pytest.raises(rb.NotReady):
        replay.sample(1)
    with pytest.raises(rb.ConfigError, match="last batch"):
        replay.update_priorities([1.0])
    with pytest.raises(rb.ConfigError, match="recurrent"):
        replay.sample(1, batch_length_T=20)
    with pytest.raises(rb.ConfigError, match="low < high"):
        replay.sample(1, n_step=(3, 3))
    assert len(replay) == 0


def test_without_rllib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.rllib", None)
    monkeypatch.delitem(sys.modules, "raybuffer.integrations.rllib")
    with pytest.raises(ImportError, match=r"pip install .\.\[rllib\]"):
        importlib.import_module("raybuffer.integrations.rllib")


# Inside an algorithm


def dqn(n_step=1, **options):
    buffer = {"type": TYPE, **options}
    return small(DQNConfig(), "CartPole-v1", n_step=n_step, replay_buffer_config=buffer)


def priorities(replay):
    batch = resolve(replay.buffer.sample(2000))
    return dict(zip(batch.ids.tolist(), batch.probabilities.tolist(), strict=True))


@pytest.mark.parametrize(
    ("n_step", "view"), [(1, rb.Rows()), (3, rb.NStep(3, 0.99)), ((1, 3), rb.Window(2, pad=True))]
)
def test_dqn_runs_and_updates_priorities(build, n_step, view):
    algorithm = build(dqn(n_step, capacity=500, alpha=0.6, beta=0.4))
    result = algorithm.train()
    replay = algorithm.local_replay_buffer
    assert np.isfinite(result["learners"]["default_policy"]["total_loss"])
    assert len(replay) == result["num_env_steps_sampled_lifetime"] == 30
    assert replay.buffer.spec.view == view
    assert replay.buffer.stats().stale_updates == 0  # as there would be if an id had lost a bit
    assert len(set(priorities(replay).values())) > 10


def test_dqn_learns_the_value_of_every_action(build):
    config = dqn(capacity=500, alpha=0.6, beta=0.4).environment(Lock)
    config.training(gamma=Lock.GAMMA, lr=0.01, epsilon=1.0, target_network_update_freq=20)
    algorithm = build(config)
    for _ in range(12):
        algorithm.train()
    module = algorithm.learner_group._learner.module["default_policy"]
    assert_learned_the_lock(lambda obs: module.compute_q_values({"obs": obs})["qf_preds"])


class Told(gym.wrappers.TransformObservation):
    def __init__(self, config=None):
        space = gym.spaces.Dict(dials=Lock().observation_space, task=gym.spaces.Text(9))
        super().__init__(Lock(), lambda obs: {"dials": obs, "task": "open"}, space)


class DialsCatalog(DQNCatalog):
    def __init__(self, observation_space, *others, **options):
        super().__init__(observation_space["dials"], *others, **options)


class DialsModule(DefaultDQNTorchRLModule):
    def _forward_exploration(self, batch, **options):
        return super()._forward_exploration({"obs": batch["obs"]["dials"]}, **options)


def test_text_that_an_env_runner_has_torn_is_refused(build):
    module = RLModuleSpec(DialsModule, catalog_class=DialsCatalog)
    algorithm = build(dqn().environment(Told).rl_module(rl_module_spec=module))
    with pytest.raises(rb.SchemaError, match=r"obs/task.*one letter or element of a Text"):
        algorithm.train()
    assert len(algorithm.local_replay_buffer) == 0


@pytest.mark.filterwarnings("error:Priorities have no effect")
def test_dqn_is_uniform_without_alpha_and_builds_from_a_dict_as_under_tune(build):
    algorithm = build(DQN(config=dqn(capacity=500).to_dict()))
    algorithm.train()
    assert algorithm.local_replay_buffer.buffer.spec.sampler == rb.Uniform()
    assert algorithm.local_replay_buffer.get_sampled_timesteps() == 21 * 16


def test_columns_teach_exactly_what_episodes_do(build):
    weights = {}
    for given, connector in {"batch": None, "episodes": lambda *_: Idle()}.items():
        algorithm = build(dqn(3, alpha=0.6).training(learner_connector=connector))
        updates = spy(algorithm.learner_group, "update")
        algorithm.train()
        assert updates and all(arguments.get(given) for _, arguments in updates)
        assert isinstance(updates[0][1][given], MultiAgentBatch if given == "batch" else list)
        assert type(algorithm.local_replay_buffer.sample(2, n_step=3)) is list
        weights[given] = algorithm.get_module().state_dict()
    torch.testing.assert_close(weights["batch"], weights["episodes"])


@pytest.mark.parametrize("connector", [None, lambda *_: Idle()], ids=["columns", "episodes"])
def test_several_learners_get_samples_in_the_order_of_their_ids(build, connector):
    algorithm = build(dqn(alpha=0.6).training(learner_connector=connector))
    replay, updates = algorithm.local_replay_buffer, spy(algorithm.learner_group, "update")
    vars(algorithm.config)["num_learners"] = 2  # the local learner stands in for both
    algorithm.train()
    given = updates[-1][1]
    shards = TrainingData(batch=given.get("batch"), episodes=given.get("episodes")).shard(2)
    shards = [each[0] if type(each) is tuple else each for each in shards]  # pairs before Ray 2.61
    if connector is None:
        seen = np.concatenate([shard.batch["default_policy"]["obs"] for shard in shards])
    else:
        seen = [episode.get_observations(0) for shard in shards for episode in shard.episodes]
    np.testing.assert_array_equal(seen, replay.buffer.get(replay._one(None).last_ids)["obs"])


@pytest.mark.parametrize("n_step", [1, (1, 3)])
def test_sac_runs_through_the_helper_and_comes_back_from_a_checkpoint(build, tmp_path, n_step):
    seen = []
    config = small(SACConfig(), "Pendulum-v1", n_step=n_step, replay_buffer_config={"alpha": 0.5})
    config.callbacks(on_algorithm_init=lambda algorithm, **_: seen.append(1))
    algorithm = build(use_raybuffer(config, capacity=500))
    algorithm.train()
    replay = algorithm.local_replay_buffer
    assert seen and (replay.buffer.spec.capacity, replay.buffer.spec.sampler.alpha) == (500, 0.5)
    assert len(set(priorities(replay).values())) > 10
    restored = build(SAC.from_checkpoint(algorithm.save_to_path(tmp_path / "saved")))
    assert (held(restored.local_replay_buffer) == held(replay)).all()


def test_a_checkpoint_holds_rows_and_priorities_in_raybuffers_format(build, tmp_path):
    algorithm = build(dqn(3, capacity=500, alpha=0.6))
    algorithm.train()
    algorithm.save(str(tmp_path / "saved"))
    assert len(rb.Buffer.load(tmp_path / "saved" / "replay_buffer")) == 30
    restored = build(DQN.from_checkpoint(str(tmp_path / "saved")))
    before, after = algorithm.local_replay_buffer, restored.local_replay_buffer
    assert (held(after) == held(before)).all()
    assert priorities(after) == pytest.approx(priorities(before))
    restored.train()
    assert len(after) == 60

    smaller = build(dqn(2, capacity=20, alpha=0.6))
    smaller.restore(str(tmp_path / "saved"))
    assert (held(smaller.local_replay_buffer) == held(before)[-20:]).all()
    smaller.train()


def test_a_checkpoint_may_be_on_another_filesystem(build, tmp_path):
    algorithm = build(dqn())
    other = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    for _ in range(2):
        algorithm.train()
        algorithm.save_to_path("saved", filesystem=other)
    algorithm.local_replay_buffer.buffer.clear()
    algorithm.restore_from_path("saved", filesystem=other)
    assert len(algorithm.local_replay_buffer) == 60


def test_rows_can_be_left_out_of_checkpoints(build, tmp_path):
    build(dqn(checkpoint=False)).save_to_path(tmp_path / "saved")
    assert (tmp_path / "saved" / "learner_group").exists()
    assert not (tmp_path / "saved" / "replay_buffer").exists()


def test_a_config_that_cannot_work_is_refused_when_it_is_built(build, pooled):
    with pytest.raises(rb.ConfigError, match="copies its config"):
        build(dqn(buffer=rb.Buffer(rb.Spec(10))))
    with pytest.raises(rb.ConfigError, match=r"view=NStep\(n=3"):
        build(dqn(3, buffer=pooled(rb.Spec(10))))


def test_dqn_shares_a_named_buffer_with_an_outside_worker(build, serve):
    name = uuid.uuid4().hex
    handle = serve(rb.Spec(500, view=rb.NStep(3, 0.99), sampler=rb.Prioritized()), name=name)
    env = record(gym.make("CartPole-v1"), name)
    env.reset(seed=0)
    for _ in range(5):
        env.step(0)
    env.close()
    algorithm = build(dqn(3, buffer=name))
    algorithm.train()
    assert len(set(priorities(algorithm.local_replay_buffer).values())) > 10
    algorithm.stop()
    assert len(handle) == 35


def test_runners_write_to_the_service_even_after_a_restart_or_a_restore(build, tmp_path):
    config = dqn(3, alpha=0.6, from_runners=True).env_runners(num_env_runners=1)
    algorithm = build(config.fault_tolerance(delay_between_env_runner_restarts_s=0))
    replay = algorithm.local_replay_buffer
    adds = spy(replay, "add")

    def train_past_the_driver():
        adds.clear()
        before = len(replay)
        algorithm.train()
        assert adds and not any(episodes for (episodes,), _ in adds)
        assert len(replay) == before + 30

    train_past_the_driver()
    saved, first = algorithm.save_to_path(tmp_path / "saved"), replay.buffer

    runners = algorithm.env_runner_group
    ray.kill(runners.foreach_env_runner(own_actor, local_env_runner=False)[0], no_restart=False)
    while not runners.num_remote_worker_restarts():
        algorithm.train()
    algorithm.train()
    train_past_the_driver()

    algorithm.restore_from_path(saved)
    assert len(replay) == 30
    train_past_the_driver()

    algorithm.stop()
    for service in (first, replay.buffer):
        with pytest.raises(rb.Error, match="shut down"):
            len(service)


def own_actor(_):
    return ray.get_runtime_context().current_actor
