import copy
import pickle

import pytest
import torch

import raybuffer as rb
from raybuffer.kinds import RingBuffer


def rows(start, stop):
    numbers = torch.arange(start, stop)
    return {"n": numbers, "obs": numbers[:, None] * torch.ones(3)}


def held(way, ring):
    return set(way.get(ring.sample(1000))["n"].tolist())


def test_a_sample_is_a_plain_dict_of_whole_rows_drawn_with_replacement(way):
    ring = way.make(RingBuffer, 10, "cpu")
    assert way.get(ring.store(rows(0, 4))) is None
    batch = way.get(ring.sample(200))
    assert type(batch) is dict
    assert set(batch) == {"n", "obs"}
    assert set(batch["n"].tolist()) == {0, 1, 2, 3}
    assert torch.equal(batch["obs"], batch["n"][:, None] * torch.ones(3))
    assert (len(ring), ring.get_buffer_size(), ring.device) == (4, 10, torch.device("cpu"))


def test_the_oldest_rows_are_overwritten(one_ring):
    ring = one_ring.make(RingBuffer, 5, torch.device("cpu"))
    ring.store(rows(0, 4))
    ring.store(rows(4, 7))
    assert held(one_ring, ring) == {2, 3, 4, 5, 6}


def test_small_and_large_batches_keep_their_order():
    ring = RingBuffer(6000, "cpu")
    for start, stop in [(0, 2), (2, 5), (5, 5005), (5005, 5010), (5010, 10_010), (10_010, 10_011)]:
        ring.store(rows(start, stop))
    assert ring.buffer.get(ring.buffer.ids())["n"].tolist() == list(range(4011, 10_011))


def test_a_batch_as_large_as_the_buffer_is_kept_whole(way):
    ring = way.make(RingBuffer, 10, "cpu")
    way.get(ring.store(rows(0, 10)))
    assert held(way, ring) == set(range(10))


def test_reset_empties_it(way):
    ring = way.make(RingBuffer, 10, "cpu")
    ring.store(rows(0, 4))
    assert way.get(ring.reset()) is None
    assert len(ring) == 0
    ring.store(rows(7, 9))
    assert held(way, ring) == {7, 8}


def test_any_field_name_works_and_fields_may_nest(way):
    ring = way.make(RingBuffer, 4, "cpu")
    data = dict.fromkeys(("training", "device", "batch_size", "a/b", "_x"), torch.ones(2))
    ring.store(data | {"pose": {"arm": torch.ones(2, 3)}})
    batch = way.get(ring.sample(5))
    assert type(batch["pose"]) is dict
    assert batch.pop("pose")["arm"].shape == (5, 3)
    assert {name: value.tolist() for name, value in batch.items()} == dict.fromkeys(data, [1.0] * 5)
    assert ring.device == torch.device("cpu")


def test_neither_input_nor_output_aliases_storage(way):
    ring, data = way.make(RingBuffer, 4, "cpu"), rows(1, 2)
    ring.store(data)
    data["obs"].zero_()
    way.get(ring.sample(1))["obs"].zero_()
    assert way.get(ring.sample(1))["obs"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (rows(0, 11), "buffer_size of 10"),
        (rows(5, 7) | {"late": torch.ones(2)}, "late"),
        ({"n": torch.arange(2)}, "obs"),
        (rows(5, 7) | {"obs": torch.ones(2, 4)}, "obs"),
        (rows(5, 7) | {"obs": torch.ones(3, 3)}, "obs"),
        (rows(5, 7) | {"n": torch.tensor(1)}, '"n"'),
        ([1, 2], "dict"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(way, bad, message):
    ring = way.make(RingBuffer, 10, "cpu")
    way.get(ring.store(rows(0, 2)))
    with pytest.raises(rb.SchemaError, match=message):
        way.get(ring.store(bad))
    assert len(ring) == 2
    assert held(way, ring) == {0, 1}


def test_an_empty_buffer_cannot_be_sampled(way):
    with pytest.raises(rb.NotReady):
        way.get(way.make(RingBuffer, 4, "cpu", read_timeout=0.05).sample(1))


def test_in_a_module_it_adds_nothing_to_the_state_dict_and_is_copied_with_it():
    module = torch.nn.Linear(2, 2)
    module.replay = RingBuffer(8, "cpu")
    module.replay.store(rows(0, 3))
    assert list(module.train().to("cpu").state_dict()) == ["weight", "bias"]
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        twin.replay.store(rows(3, 4))
        assert (len(twin.replay), len(module.replay)) == (4, 3)
