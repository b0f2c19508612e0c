import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import raybuffer as rb
from raybuffer.kinds import OffPolicyBuffer

OBS, ACT = spaces.Box(-np.inf, np.inf, (3,), np.float64), spaces.Box(-1, 1, (1,))


def step(n, **changes):
    fields = {"obs": torch.full((3,), float(n)), "act": torch.zeros(1), "reward": n, "cost": 0.5}
    return fields | {"done": n % 2 == 1, "next_obs": np.full(3, n + 1.0)} | changes


def filled(way, size, count, **kwargs):
    buffer = way.make(OffPolicyBuffer, OBS, ACT, size, 4, **kwargs)
    for n in range(count):
        assert way.get(buffer.store(**step(n))) is None
    return buffer


def test_a_batch_is_a_dict_of_float32_rows(way):
    buffer = filled(way, 10, 3)
    batch = way.get(buffer.sample_batch())
    assert type(batch) is dict
    shapes = {"obs": (4, 3), "act": (4, 1), "next_obs": (4, 3)}
    assert {k: v.shape for k, v in batch.items()} == dict.fromkeys(step(0), (4,)) | shapes
    assert {value.dtype for value in batch.values()} == {torch.float32}
    assert torch.equal(batch["next_obs"][:, 0], batch["reward"] + 1)
    assert torch.equal(batch["done"], batch["reward"] % 2)
    assert (buffer.max_size, buffer.size, buffer.batch_size, len(buffer)) == (10, 3, 4, 3)
    assert buffer.device == torch.device("cpu")


def test_data_is_a_copy_in_slot_order(one_ring):
    assert filled(one_ring, 5, 0).data["obs"].shape == (0, 3)
    buffer = filled(one_ring, 5, 7)
    buffer.data["reward"].zero_()
    assert buffer.data["reward"].tolist() == [5, 6, 2, 3, 4]


def test_one_step_may_carry_a_leading_axis_and_one_element_tensors(way):
    buffer = filled(way, 10, 0)
    loose = {"obs": torch.ones(1, 3, requires_grad=True), "act": 0.25, "reward": torch.ones(1)}
    buffer.store(**step(1, **loose, cost=np.full((1, 1), 2), done=torch.tensor([True])))
    assert {name: value.tolist() for name, value in buffer.data.items()} == {
        "obs": [[1, 1, 1]],
        "act": [[0.25]],
        "reward": [1],
        "cost": [2],
        "done": [1],
        "next_obs": [[2, 2, 2]],
    }


@pytest.mark.parametrize(
    "space", [spaces.Discrete(5), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)], ids=str
)
def test_other_spaces_keep_their_dtypes(way, space):
    space.seed(0)
    buffer, value = way.make(OffPolicyBuffer, space, space, 4, 2), space.sample()
    buffer.store(**step(0, obs=value, act=np.asarray(value)[None], next_obs=value))
    batch = way.get(buffer.sample_batch())
    for name in ("obs", "act", "next_obs"):
        got, wanted = batch[name].numpy(), np.stack([value] * 2)
        assert got.dtype == wanted.dtype and np.array_equal(got, wanted)


def test_dict_and_tuple_spaces_nest(way):
    pair = spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, (2,))))
    space = spaces.Dict(image=spaces.Box(0, 255, (64, 64), np.uint8), pair=pair, seed=0)
    buffer, obs, after = (
        way.make(OffPolicyBuffer, space, pair, 4, 1),
        space.sample(),
        space.sample(),
    )
    buffer.store(**step(0, obs=obs, act=obs["pair"], next_obs=after))
    batch = way.get(buffer.sample_batch())
    image = batch["next_obs"]["image"][0].numpy()
    assert image.dtype == after["image"].dtype and np.array_equal(image, after["image"])
    assert batch["obs"]["pair"]["0"].item() == obs["pair"][0]
    assert batch["act"]["1"][0].tolist() == obs["pair"][1].tolist()


def test_a_large_next_observation_is_not_stored_twice_yet_reads_back_exactly(way):
    buffer = way.make(OffPolicyBuffer, spaces.Box(0, 255, (64, 64), np.uint8), ACT, 200, 4)
    for n in range(40):
        after = 200 if n == 20 else n + 1  # an episode's last observation
        frames = {"obs": np.full((64, 64), n, np.uint8), "next_obs": np.full((64, 64), after)}
        buffer.store(**step(n, **frames, done=n == 20))
    data = buffer.data
    assert data["obs"].dtype == torch.float32
    expected = torch.where(data["reward"] == 20, 200, data["reward"] + 1)
    assert torch.equal(data["next_obs"], expected[:, None, None].expand(40, 64, 64))
    assert way.stats(buffer).bytes < 1.2 * 40 * 64 * 64 * 4


def test_a_field_can_be_added_only_before_the_first_write(way):
    buffer = filled(way, 10, 0)
    buffer.add_field("logp", (2,), torch.float64)
    with pytest.raises(rb.ConfigError, match="logp"):
        buffer.add_field("logp", (), torch.float32)
    with pytest.raises(rb.SchemaError, match="logp"):
        way.get(buffer.store(**step(0)))
    buffer.store(**step(0, logp=torch.ones(1, 2)))
    with pytest.raises(rb.ConfigError, match="first write"):
        buffer.add_field("late", (), torch.float32)
    logp = way.get(buffer.sample_batch())["logp"]
    assert (logp.shape, logp.dtype, len(buffer)) == ((4, 2), torch.float64, 1)


def test_an_added_field_reaches_every_copy(remote):
    buffer = filled(remote, 10, 0)
    twin = pickle.loads(pickle.dumps(buffer))
    with pytest.raises(rb.SchemaError, match="logp"):
        remote.get(twin.store(**step(0, logp=1.0)))
    buffer.add_field("logp", (), "float32")
    remote.get(twin.store(**step(0, logp=torch.ones(1))))
    assert buffer.data["logp"].tolist() == [1]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        ({name: value for name, value in step(9).items() if name != "cost"}, "cost"),
        (step(9, extra=1.0), "extra"),
        (step(9, next_obs=torch.ones(4)), "next_obs"),
        (step(9, obs=torch.ones(2, 3)), "obs"),
        (step(9, obs=1.0), "obs"),
        (step(9, obs={"x": 1.0}), "obs"),
        (step(9, reward=torch.ones(2)), "reward"),
        (step(9, cost="high"), "cost"),
        (step(9, cost=None), "cost"),
    ],
)
@pytest.mark.parametrize("penalty", [0, 2])
def test_a_bad_step_is_refused_and_changes_nothing(way, bad, field, penalty):
    buffer = filled(way, 10, 1, penalty_coefficient=penalty)
    with pytest.raises(rb.SchemaError, match=field):
        way.get(buffer.store(**bad))
    buffer.store(**step(1))
    assert sorted(buffer.data["obs"][:, 0].tolist()) == [0, 1]


def test_the_penalty_on_the_cost_comes_off_the_stored_reward(way):
    buffer, reward = filled(way, 10, 2, penalty_coefficient=4), torch.tensor([2.0])
    buffer.store(**step(2, reward=reward, cost=np.array(-1)))
    data = buffer.data
    pairs = sorted(zip(data["reward"].tolist(), data["cost"].tolist(), strict=True))
    assert pairs == [(-2, 0.5), (-1, 0.5), (6, -1)]
    assert reward.item() == 2


def test_a_copy_keeps_the_penalty(way):
    twin = pickle.loads(pickle.dumps(filled(way, 10, 0, penalty_coefficient=4)))
    twin.store(**step(0))
    assert twin.data["reward"].tolist() == [-2]


def test_one_step_may_lack_its_fields_leading_axis_of_one(way):
    buffer = way.make(OffPolicyBuffer, spaces.Box(0, 9, (1, 3)), ACT, 8, 4)
    buffer.store(**step(1))
    assert buffer.data["obs"].tolist() == [[[1, 1, 1]]]


def test_an_empty_buffer_cannot_be_sampled(way):
    with pytest.raises(rb.NotReady):
        way.get(filled(way, 10, 0, read_timeout=0.05).sample_batch())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((OBS, ACT, 4, 4), "exceed batch_size"),
        ((spaces.Graph(ACT, None), ACT, 8, 4), "Graph"),
        ((OBS, spaces.Dict(a=spaces.Sequence(ACT)), 8, 4), "Sequence"),
        ((OBS, (3,), 8, 4), "act_space"),
        ((OBS, ACT, 8, 4, 0.5), "penalty_coefficient by keyword"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(arguments, message):
    with pytest.raises(rb.ConfigError, match=message):
        OffPolicyBuffer(*arguments)
