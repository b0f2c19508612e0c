"""An id that a buffer never issued names none of its rows."""

import copy
import json

import numpy as np
import pytest
import ray
import torch

import raybuffer as rb
from raybuffer.core.ring import ids as id_bits
from tests.contract.holders import BOTH, held_by
from tests.contract.rows import chances, direct_sample, next_batches, steps

SPEC = rb.Spec(64, sampler=rb.Prioritized(), seed=0)


def assert_names_nothing(buffer, ids):
    before, stale = chances(buffer), buffer.stats().stale_updates
    buffer.update_priorities(ids, np.full(len(ids), 1e6))
    assert chances(buffer) == before
    assert buffer.stats().stale_updates == stale + len(ids)
    assert sum(map(len, buffer.epoch_batches(64, ids=ids))) == 0
    with pytest.raises(KeyError):
        buffer.get(ids[:1])


@held_by(*BOTH, "shards")
def test_another_buffers_ids_name_nothing_however_they_came(make):
    other = rb.Buffer(SPEC).store(steps(range(4)))
    buffer = make(sampler=rb.Prioritized())
    own = buffer.store(steps(range(4)))
    for ids in (other, json.loads(json.dumps(other.tolist())), other.numpy().astype(np.uint64)):
        assert_names_nothing(buffer, ids)
    for mistaken in (range(4), [-1], -own, own.int().long()):
        assert_names_nothing(buffer, torch.tensor(list(mistaken)))


def test_two_services_share_no_id(serve):
    first, second = (ray.get(serve(SPEC).store(steps(range(4)))).tolist() for _ in range(2))
    assert not set(first) & set(second)


@held_by(*BOTH, "shards")
def test_a_restored_buffer_keeps_its_ids_and_not_those_given_after_the_save(make, tmp_path):
    buffer = make(sampler=rb.Prioritized())
    saved = buffer.store(steps(range(4)))
    buffer.save(tmp_path)
    later, spec = torch.cat([buffer.store(steps([t])) for t in range(4, 8)]), buffer.spec
    restored = make.restore(tmp_path, spec)
    for t in range(8, 12):
        restored.store(steps([t]))
    assert restored.get(saved)["obs"].tolist() == [0, 1, 2, 3]
    assert_names_nothing(restored, later)


@held_by("unseeded")
@pytest.mark.parametrize("first_id", [0, 1000 << id_bits.COUNT_BITS], ids=["low", "high"])
def test_restored_rows_are_read_from_shared_memory_whatever_their_ids(
    make, tmp_path, monkeypatch, first_id
):
    monkeypatch.setattr("raybuffer.core.ring.ring.first_id", lambda shard: first_id)
    saved = rb.Buffer(rb.Spec(8))
    saved.store(steps(range(8)))
    saved.store(steps(range(8, 11)))  # so that the oldest row is not in the first slot
    saved.save(tmp_path)
    restored = make.restore(tmp_path, saved.spec)
    for batch in (direct_sample(restored, 500), *next_batches(restored, 500, 4)):
        assert set(batch["obs"].tolist()) == set(range(3, 11))


def test_copies_share_their_old_ids_and_no_new_one():
    original = rb.Buffer(SPEC)
    old = original.store(steps([0]))
    buffers = [original, copy.deepcopy(original), copy.deepcopy(original)]
    assert len({buffer.store(steps([1])).item() for buffer in buffers}) == 3
    assert [buffer.ids()[0] for buffer in buffers] == [old] * 3


def test_ids_outlast_any_number_of_saves_and_loads():
    first = next_id = id_bits.first_id(3)
    for _ in range(100_000):
        next_id, before = id_bits.leap_from(next_id + 1_000), next_id
        assert next_id > before
    assert id_bits.shards_of(np.array([first, next_id]), 8).tolist() == [3, 3]
    assert id_bits.era_of(next_id) < id_bits.MAX_ERAS - 500


@held_by(*BOTH)
def test_ids_that_lost_bits_are_not_taken_in_silence(make):
    buffer = make(sampler=rb.Prioritized())
    ids = buffer.store(steps(range(4)))
    with pytest.warns(UserWarning, match="int32.*Keep them int64"):
        assert_names_nothing(buffer, ids.int())
    with pytest.raises(rb.SchemaError, match="A float rounds an id"):
        buffer.update_priorities(ids.double(), np.ones(4))
