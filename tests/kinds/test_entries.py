"""Text, groups, tuples and empty writes come back from the kinds as they were written."""

import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDict

import raybuffer as rb
from raybuffer.kinds import OffPolicyBuffer, RingBuffer, TensorDictBuffer, VectorOffPolicyBuffer
from tests.kinds.uses import drawn, every_kind
from tests.tensordicts import Group, Tensor, described, entries, examples, made


def team(count):
    agents = {"x": torch.ones(count, 2, 3), "name": NonTensorData("red", batch_size=[count, 2])}
    fields = {"n": torch.arange(count), "agents": TensorDict(agents, [count, 2]), "info": {}}
    return TensorDict(fields | {"task": NonTensorData("lift the cup", batch_size=[count])}, [count])


@pytest.mark.parametrize("storage", ["cpu", "torch:cpu"])
def test_random_tensordicts_come_back_as_written(storage):
    @examples(30)
    @given(entries(), st.integers(0, 2**32), st.booleans())
    def compare(form, seed, starts_with_a_step):
        written = made(Group((), form | {"n": Tensor((), "int64")}), (4,), random.Random(seed))
        buffer = TensorDictBuffer("cpu", "cpu", 8, storage=storage, seed=0)
        buffer.add(written[0] if starts_with_a_step else written[:1])
        buffer.add_batch(written[1:3])
        buffer.add(written[3])
        assert described(buffer.sample_all()) == described(written)
        sample = buffer.sample_batch(3)
        slots = sample.pop("index")
        assert described(sample) == described(written[slots])

    compare()


def test_text_and_groups_reach_every_reader_and_a_checkpoint(way, tmp_path):
    buffer = way.make(TensorDictBuffer, "cpu", "cpu", 8, storage="cpu")
    twin = pickle.loads(pickle.dumps(buffer)) if way.served else buffer
    way.get(buffer.add(team(1)[0]))
    way.get(twin.add_batch(team(1)))
    way.get(twin.save(tmp_path / "saved"))
    way.get(buffer.reset())
    way.get(buffer.load(tmp_path / "saved"))
    expected = described(team(1)[torch.tensor([0, 0])])
    assert described(way.get(twin.sample_batch(2)).exclude("index")) == expected
    assert described(way.get(next(twin.create_epoch_iterator(2)))) == expected


@pytest.mark.parametrize("key", ["n", "task", "agents", "info", ("agents", "name")], ids=str)
def test_some_fields_keep_their_text_and_batch_size(one_ring, key):
    buffer = one_ring.make(TensorDictBuffer, "cpu", "cpu", 8, storage="cpu")
    buffer.add_batch(team(2))
    found = one_ring.get(buffer.sample_by_index_fields([0, 1], [key]))
    assert described(found) == described(team(2).select(key))


def test_a_value_that_would_not_come_back_the_same_is_refused():
    buffer = TensorDictBuffer("cpu", "cpu", 8)
    with pytest.raises(rb.SchemaError, match=r'"odd".*exclude'):
        buffer.add_batch(team(2).set("odd", NonTensorData({1, 2}, batch_size=[2])))
    assert buffer.buffer.spec.schema is None


def test_a_group_whose_batch_size_the_buffer_lacks_is_warned_of():
    buffer, written = TensorDictBuffer("cpu", "cpu", 8), team(2).select(("agents", "x"))
    buffer.add_batch(written.to_dict())
    with pytest.warns(UserWarning, match=r'"agents".*reset\(\)'):
        buffer.add_batch(written)
    assert len(buffer) == 4


def test_a_first_batch_of_no_rows_decides_nothing(one_ring):
    ring = one_ring.make(RingBuffer, 8, "cpu")
    one_ring.get(ring.store({"obs": []}))
    ring.store({"obs": torch.ones(1, 3), "task": ["lift"]})
    batch = one_ring.get(ring.sample(2))
    assert (batch["obs"].shape, batch["task"]) == ((2, 3), ["lift", "lift"])

    memory = one_ring.make(TensorDictBuffer, "cpu", "cpu", 8, storage="cpu")
    one_ring.get(memory.add_batch(TensorDict({"n": torch.ones(0), "info": {}}, [0])))
    memory.add_batch(team(2))
    assert described(one_ring.get(memory.sample_all())) == described(team(2))


def test_a_tuple_s_parts_are_not_counted_as_rows():
    ring = RingBuffer(2, "cpu")
    ring.store({"obs": (np.array([11]), np.array([1]), np.array([0])), "reward": [0.5]})
    assert {k: v.item() for k, v in ring.sample(1)["obs"].items()} == {"0": 11, "1": 1, "2": 0}
    with pytest.raises(rb.SchemaError, match="4 rows are more"):
        RingBuffer(2, "cpu").store({"obs": (np.ones(4), np.ones(4)), "reward": np.ones(4)})


def test_an_off_policy_step_may_hold_text(one_ring):
    box = spaces.Box(0, 1, (1,))
    space = spaces.Dict(mission=spaces.Text(9), pair=spaces.Tuple([box, spaces.Discrete(3)]))
    buffer = one_ring.make(OffPolicyBuffer, space, box, 8, 2)
    buffer.add_field("note", (), "bytes")
    for mission in ("go", np.str_("go"), ["go"], np.array(["go"])):
        obs = {"mission": mission, "pair": (np.ones(1), 2)}
        buffer.store(obs=obs, act=0, reward=0, cost=0, done=False, next_obs=obs, note=b"\0")
    data = buffer.data
    assert (data["next_obs"]["mission"], data["note"]) == (["go"] * 4, [b"\0"] * 4)
    assert data["obs"]["pair"]["1"].tolist() == [2] * 4


def test_text_from_several_environments_is_refused():
    with pytest.raises(rb.ConfigError, match=r'"obs".*use OffPolicyBuffer'):
        VectorOffPolicyBuffer(spaces.Text(9), spaces.Discrete(2), 8, 2, num_envs=2)


@every_kind
def test_ordinary_use_gives_no_warning(use):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert drawn(use).max() < 30
    assert [str(each.message) for each in caught if each.category is UserWarning] == []
