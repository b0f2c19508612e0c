import io
import multiprocessing

import pytest
import ray
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers.algorithms import DQNTrainer

import raybuffer as rb
from raybuffer.integrations.gymnasium import record, schema_for
from raybuffer.integrations.torchrl import ReplayBuffer
from tests.integrations.envs import Counter, Lock, assert_learned_the_lock, transitions

multiprocessing.set_start_method(None, force=True)  # TorchRL's import set it for every test

PRIORITIZED = rb.Spec(100, sampler=rb.Prioritized(alpha=1, beta=1, eps=0), seed=0)


def counter(length=3, start=0):
    return GymWrapper(Counter(length, start), categorical_action_encoding=True)


def two_counters():
    return SerialEnv(2, counter, create_env_kwargs=[{"length": 4}, {"length": 7, "start": 10_000}])


def q_learner(env):
    torch.manual_seed(0)
    actor = QValueActor(torch.nn.Linear(1, 3), spec=env.action_spec, action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical", reduction="none")
    loss.make_value_estimator(gamma=0.5)
    return actor, loss, SoftUpdate(loss, eps=0.9)


def collect(replay, env, frames=24, per_batch=6, policy=None, **options):
    collector = Collector(
        env,
        policy,
        frames_per_batch=per_batch,
        total_frames=frames,
        replay_buffer=replay,
        **options,
    )
    list(collector)
    collector.shutdown()
    return replay


def rollout(env, steps):
    return env.rollout(steps, break_when_any_done=False)


def shares(replay):
    drawn = replay.sample(20_000)["observation"].flatten().long()
    return (drawn.bincount() / len(drawn)).tolist()


def test_episodes_come_whole_from_writes_that_split_them(make):
    replay = ReplayBuffer(make(rb.Spec(100, view=rb.Episodes(), seed=0)))
    steps = rollout(two_counters(), 10)
    for piece in steps.split(5, dim=1):
        replay.extend(piece)

    sample = replay.sample(50)
    real = sample["collector", "mask"]
    assert sample.shape == (50, 7) and set(real.sum(1).tolist()) == {4, 7}
    assert torch.equal(sample["next", "done"][..., 0].long().argmax(1), real.sum(1) - 1)
    assert (sample["observation"][..., 0].diff()[real[:, 1:]] == 1).all()


def test_hindsight_marks_the_samples_whose_goals_it_replaced(make):
    view = rb.Hindsight("next_obs/observation", ("obs/goal", "next_obs/goal"), 0.5, "final")
    replay, steps = ReplayBuffer(make(rb.Spec(100, view=view, seed=0))), rollout(counter(), 3)
    steps["goal"] = steps["next", "goal"] = torch.full((3, 1), -1.0)
    replay.extend(steps)

    sample = replay.sample(50)
    goals = torch.where(sample["relabelled"][:, None], steps["next", "observation"][-1], -1)
    assert torch.equal(sample["goal"], goals) and torch.equal(sample["next", "goal"], goals)
    assert len(goals.unique()) == 2


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_writes_the_steps_that_happened(make, extend_buffer):
    inner = Counter()
    env = GymWrapper(inner, categorical_action_encoding=True)
    replay = collect(ReplayBuffer(make(rb.Spec(100))), env, extend_buffer=extend_buffer)
    assert transitions(replay.buffer) == inner.steps[-24:]
    assert replay.write_count == len(replay) == 24
    replay.empty()
    assert replay.write_count == len(replay) == 0


@pytest.mark.parametrize("make_env", [counter, lambda: TransformedEnv(counter(), StepCounter())])
def test_samples_are_the_written_steps_under_their_own_keys(make_env):
    replay, steps = ReplayBuffer(), rollout(make_env(), 7)
    ids = replay.extend(steps)
    sample, info = replay.sample(50, return_info=True)
    expected = steps[torch.searchsorted(ids, info["index"])]
    assert set(sample.keys(True, True)) == {*steps.keys(True, True), "index"}
    for key, value in expected.items(True, True):
        torch.testing.assert_close(sample[key], value, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"reset_at_each_iter": True}, {"extend_buffer": False}], ids=str
)
def test_windows_continue_over_batches_but_never_over_a_reset_or_an_environment(make, options):
    replay = ReplayBuffer(make(rb.Spec(100, view=rb.Window(3))))
    collect(replay, two_counters(), 40, 10, **options)
    seen = {row[0] for row in transitions(replay.buffer)}
    sample = replay.sample(1000)
    assert sample.batch_size == (1000, 3) == sample["index"].shape
    expected = sorted([obs, obs + 1, obs + 2] for obs in seen if obs + 2 in seen)
    assert sample["observation"].squeeze(-1).unique(dim=0).tolist() == expected


def test_the_padding_of_split_trajectories_is_not_stored():
    replay = ReplayBuffer(rb.Spec(100, view=rb.Window(5, pad=True)))
    collector = Collector(counter(), frames_per_batch=7, total_frames=7, split_trajs=True)
    replay.extend(next(iter(collector)))
    sample = replay.sample(200)
    assert len(replay) == 7
    assert set(sample["collector", "mask"].sum(1).tolist()) == {1, 2, 3}


def test_a_loss_discounts_an_n_step_sample_by_the_steps_it_covers():
    env = counter()
    actor, loss, _ = q_learner(env)
    replay = ReplayBuffer(rb.Spec(100, view=rb.NStep(3, gamma=0.5)))
    replay.extend(rollout(env, 6))
    sample = replay.sample(100)
    steps = sample["next", "observation"] - sample["observation"]
    assert set(steps.flatten().tolist()) == {1, 2, 3}
    value = actor(sample["next"].clone())["chosen_action_value"]
    target = sample["next", "reward"] + ~sample["next", "terminated"] * 0.5**steps * value
    taken = actor(sample.clone())["action_value"].gather(1, sample["action"][:, None])
    torch.testing.assert_close(loss(sample)["loss"], (taken - target).square().flatten())


def test_a_loss_s_errors_become_priorities_and_weigh_the_next_loss(make):
    env = counter()
    _, loss, _ = q_learner(env)
    replay = ReplayBuffer(make(PRIORITIZED), batch_size=200)
    replay.extend(rollout(env, 3))
    first = replay.sample()
    loss(first)
    replay.update_tensordict_priority(first)
    errors = dict(zip(first["index"].tolist(), first["td_error"].flatten().tolist(), strict=True))
    second = replay.sample()
    expected = torch.tensor([min(errors.values()) / errors[i] for i in second["index"].tolist()])
    torch.testing.assert_close(second["priority_weight"], expected)
    torch.testing.assert_close(loss(second)["loss"], expected * second["td_error"].flatten())


def test_a_window_s_priority_is_the_largest_of_its_steps():
    replay = ReplayBuffer(rb.Spec(100, view=rb.Window(2), sampler=PRIORITIZED.sampler, seed=0))
    replay.extend(rollout(counter(), 3))
    sample = replay.sample(50)
    replay.update_tensordict_priority(sample.set("td_error", sample["observation"] ** 2))
    assert set(replay.sample(200)["priority_weight"].flatten().tolist()) == {1, 0.25}


def test_a_state_dict_carries_rows_and_priorities_through_torch_save(make):
    replay = ReplayBuffer(make(PRIORITIZED))
    replay.extend(rollout(counter(), 3).set("td_error", torch.tensor([1.0, 1.0, 2.0])))
    file = io.BytesIO()
    torch.save(replay.state_dict(), file)
    file.seek(0)
    buffer = replay.buffer
    replay.extend(rollout(counter(), 9))
    replay.load_state_dict(torch.load(file, weights_only=True))
    assert len(buffer) == 3
    assert shares(replay) == pytest.approx([0.25, 0.25, 0.5], abs=0.015)
    with pytest.raises(rb.CheckpointError, match="not from this class"):
        replay.load_state_dict({"_storage": {}})


@pytest.mark.filterwarnings("ignore:DQNTrainer is an experimental")
def test_the_library_s_trainer_learns_the_value_of_every_action():
    env = GymWrapper(Lock(), categorical_action_encoding=True)
    torch.manual_seed(0)
    values = torch.nn.Linear(3, 2, bias=False)
    actor = QValueActor(values, spec=env.action_spec, action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical")
    loss.make_value_estimator(gamma=Lock.GAMMA)
    at_random = EGreedyModule(env.action_spec, eps_end=1)
    explorer = TensorDictSequential(actor, at_random)
    replay = ReplayBuffer(rb.Spec(200, sampler=rb.Prioritized(), seed=0), batch_size=32)
    DQNTrainer(
        collector=Collector(env, explorer, frames_per_batch=50, total_frames=200),
        total_frames=200,
        frame_skip=1,
        optim_steps_per_batch=40,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), lr=0.5),
        replay_buffer=replay,
        target_net_updater=SoftUpdate(loss, eps=0.5),
        greedy_module=at_random,
        progress_bar=False,
        enable_logging=False,
    ).train()
    assert (len(replay), replay.buffer.stats().sampled) == (200, 4 * 40 * 32)
    assert replay.sample(100)["priority_weight"].min() < 1
    assert_learned_the_lock(values)


def test_a_collector_and_a_worker_without_torchrl_feed_one_served_buffer(pooled):
    handle = pooled(rb.Spec(100, schema_for(Counter())))
    with record(Counter(start=50_000), handle) as env:
        env.reset()
        env.step(0)
    copy = ray.get(ray.put(ReplayBuffer(handle)))
    sample = collect(copy, counter(), frames=6).sample(300)
    assert len(sample["observation"].unique()) == len(handle) == 7
    assert torch.equal(sample["next", "observation"], sample["observation"] + 1)


def test_a_multiprocess_collector_is_refused_rather_than_filling_copies():
    with pytest.raises(rb.ConfigError, match="Ray tasks"):
        MultiSyncCollector(
            [counter], frames_per_batch=4, total_frames=4, replay_buffer=ReplayBuffer()
        )


def test_misuse_is_refused_by_name():
    replay, steps = ReplayBuffer(PRIORITIZED), rollout(counter(), 3)
    replay.extend(steps)
    for bad, cause in [({}, "TensorDict"), (steps[0], "add"), (steps.exclude("next"), "next")]:
        with pytest.raises(rb.SchemaError, match=cause):
            replay.extend(bad)
    with pytest.raises(rb.SchemaError, match="action"):
        replay.extend(steps.exclude("action"))
    with pytest.raises(rb.SchemaError, match="td_error"):
        replay.update_tensordict_priority(replay.sample(2))
    with pytest.raises(rb.ConfigError, match="batch_size"):
        replay.sample()
    assert len(replay) == 3
