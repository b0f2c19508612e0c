"""store, sample, get, ids, stats, clear and len, on plain rows."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import BOTH, BRIEFLY, BUFFERS, UNSHARDED, Resolved, held_by
from tests.contract.rows import STEP, assert_not_ready, both_reads, held, served, steps


def test_store_gives_the_ids_of_its_rows_in_order(make):
    buffer = make()
    ids = torch.cat([buffer.store(steps(range(start, start + 5))) for start in (0, 5, 10)])
    assert (ids.dtype, buffer.ids().dtype) == (torch.int64, torch.int64)
    assert buffer.get(ids)["obs"].tolist() == list(range(15))
    assert sorted(buffer.ids().tolist()) == sorted(ids.tolist())
    assert len(buffer) == 15


@pytest.mark.parametrize("schema", [None, STEP], ids=["inferred", "declared"])
def test_a_new_buffer_is_empty(make, schema):
    buffer = make(schema=schema)
    assert (len(buffer), buffer.ids().shape, buffer.ids().dtype) == (0, (0,), torch.int64)
    assert served(buffer) == []
    with pytest.raises(KeyError):
        buffer.get([0])
    buffer.clear()
    assert (buffer.stats().size, buffer.stats().stored) == (0, 0)


def test_storing_no_rows_stores_nothing(make):
    buffer = make(schema=STEP)
    assert buffer.store(steps([])).tolist() == []
    assert len(buffer) == 0


@held_by(*UNSHARDED)
@pytest.mark.parametrize("capacity", [1, 7])
def test_the_oldest_rows_are_evicted(make, capacity):
    buffer, written = make(capacity), 0
    for n in (1, 3, 2, 5, 7, 1, 6):
        buffer.store(steps(range(written, written + n)))
        written += n
        assert held(buffer) == list(range(written))[-capacity:]
    assert served(buffer) == list(range(written))[-capacity:]


@held_by(*UNSHARDED)
def test_a_store_of_more_than_capacity_keeps_the_newest_and_gives_every_id(make):
    buffer = make(4)
    ids = buffer.store(steps(range(11)))
    assert len(set(ids.tolist())) == 11
    assert buffer.ids().tolist() == ids[-4:].tolist()
    assert held(buffer) == [7, 8, 9, 10]
    assert buffer.stats().stored == 11


def test_get_gives_rows_in_the_order_asked_with_repeats(make):
    buffer = make()
    ids = torch.cat([buffer.store(steps([value])) for value in range(6)])
    order = [5, 0, 3, 3, 1, 4]
    for asked in (ids[order], ids[order].numpy(), ids[order].tolist()):
        batch = buffer.get(asked)
        assert batch["obs"].tolist() == order
        assert batch.ids.tolist() == ids[order].tolist()


def test_get_of_no_ids_is_an_empty_batch(make):
    buffer = make()
    buffer.store({"x": np.zeros((2, 3))})
    assert buffer.get([])["x"].shape == (0, 3)


def test_get_gives_only_the_fields_asked_for(make):
    buffer = make()
    ids = buffer.store({"obs": {"a": [1, 2], "b": [3, 4]}, "reward": [5, 6], "action": [7, 8]})

    def read(fields):
        return {k: v.tolist() for k, v in buffer.get(ids, fields).data.items(True, True)}

    assert read(["action"]) == {"action": [7, 8]}
    assert read(["obs"]) == {("obs", "a"): [1, 2], ("obs", "b"): [3, 4]}
    assert read(["reward", ("obs", "b")]) == {"reward": [5, 6], ("obs", "b"): [3, 4]}
    with pytest.raises(rb.Error, match="absent"):
        read(["absent"])


def test_get_of_an_evicted_or_unknown_id_raises_key_error(make):
    buffer = make(4)
    (evicted,) = buffer.store(steps([0])).tolist()
    for value in range(1, 17):
        (newest,) = buffer.store(steps([value])).tolist()
    for row_id in (evicted, newest + 1000, -1, 2**63 - 1):
        with pytest.raises(KeyError) as raised:
            buffer.get([newest, row_id])
        assert isinstance(raised.value, rb.Error)


@held_by(*BOTH)
def test_ids_must_be_integers(make):
    buffer = make()
    ids = buffer.store(steps([0]))
    for bad in (ids.double(), ["a"], None, [True]):
        with pytest.raises(rb.SchemaError, match="ids"):
            buffer.get(bad)


def test_a_uniform_batch_has_whole_rows_and_weights_of_one(make):
    buffer = make()
    for start in (0, 5):
        buffer.store(steps(range(start, start + 5)))
    for batch in both_reads(buffer, 33):
        assert isinstance(batch, rb.Batch)
        assert len(batch) == 33
        assert torch.equal(batch["next_obs"], batch["obs"] + 1)
        assert torch.equal(batch["obs"], buffer.get(batch.ids)["obs"])
        assert (batch.ids.dtype, batch.weights.dtype) == (torch.int64, torch.float32)
        assert batch.weights.tolist() == [1] * 33
        assert batch.probabilities.tolist() == pytest.approx([0.1] * 33)
        assert (batch.mask, batch.discounts, batch.lengths, batch.evicted) == (None, None, {}, 0)


def test_without_replacement_no_row_comes_twice_in_a_batch(make):
    buffer = make(sampler=rb.Uniform(replace=False))
    for values in ([0], range(1, 12)):
        buffer.store(steps(values))
    for n in (1, 5, 11, 12):
        for batch in both_reads(buffer, n):
            assert len(set(batch["obs"].tolist())) == n
    assert_not_ready(buffer, 13)


def test_a_batch_is_contiguous_writable_and_the_callers_own(make):
    buffer = make(4)
    ids = buffer.store({"x": np.ones((2, 3), np.float32), "y": np.ones(2, np.uint8)})
    reads = [buffer.get(ids), buffer.get(ids), *both_reads(buffer, 2), *both_reads(buffer, 2)]
    reads += buffer.epoch_batches(2, 2)
    for batch in reads:
        for tensor in (batch["x"], batch["y"]):
            assert tensor.is_contiguous()
            assert (tensor == 1).all()
            tensor += 1
        assert set(batch.ids.tolist()) <= set(ids.tolist())
        batch.ids.fill_(-1)
    assert held(buffer, "y") == [1, 1]
    for _ in range(4):
        buffer.store({"x": np.zeros((2, 3), np.float32), "y": np.zeros(2, np.uint8)})
        both_reads(buffer, 2)
    assert all((batch["x"] == 2).all() and (batch["y"] == 2).all() for batch in reads)


def test_a_batch_moves_to_a_device_with_all_its_parts(make):
    schema = {"list": rb.Field((None,), "int64"), "padded": rb.Field((None,), "int64", pad="zero")}
    buffer = make(schema=schema, view=rb.Window(2, pad=True))
    buffer.store(dict.fromkeys(schema, ([1], [2])))
    batch = buffer.sample(2).to("meta")
    parts = [batch["padded"], batch.weights, batch.mask, batch.lengths["padded"]]
    assert {part.device.type for part in [*parts, batch["list"][0][0]]} == {"meta"}
    assert buffer.sample(2, device="cpu")["padded"].device.type == "cpu"


def test_a_batch_pickles_with_the_changes_made_to_it(make):
    buffer = make()
    buffer.store(steps([1]))
    batch = buffer.sample(2, device="cpu")
    batch["obs"].add_(1)
    batch.data["reward"] = torch.full((2,), 7.0)
    again = pickle.loads(pickle.dumps(batch))
    assert (again["obs"].tolist(), again["reward"].tolist()) == ([2, 2], [7, 7])
    assert again.ids.tolist() == batch.ids.tolist()


def test_a_batch_names_a_field_that_it_lacks(make):
    buffer = make()
    buffer.store(steps([1]))
    with pytest.raises(KeyError, match="absent"):
        buffer.sample(1)["absent"]


def test_a_read_that_timed_out_took_nothing(make):
    buffer = make()
    with pytest.raises(TimeoutError) as raised:
        buffer.sample(4, timeout=BRIEFLY)
    assert isinstance(raised.value, rb.NotReady)
    buffer.store(steps([1]))
    assert buffer.stats().sampled == 0


def test_a_timeout_of_zero_still_serves_what_is_there(make):
    buffer = make()
    buffer.store(steps([1]), timeout=0)
    assert buffer.sample(1, timeout=0)["obs"].tolist() == [1]


BAD_CALLS = {
    "no samples": lambda buffer: buffer.sample(0),
    "negative n": lambda buffer: buffer.sample(-1),
    "fractional n": lambda buffer: buffer.sample(1.5),
    "n as text": lambda buffer: buffer.sample("2"),
    "n past any memory": lambda buffer: buffer.sample(2**60),
    "negative timeout": lambda buffer: buffer.sample(1, timeout=-1),
    "negative beta": lambda buffer: buffer.sample(1, beta=-1),
    "view as text": lambda buffer: buffer.sample(1, view="rows"),
    "unknown device": lambda buffer: buffer.sample(1, device="abacus"),
    "empty batches": lambda buffer: buffer.batches(0),
    "negative prefetch": lambda buffer: buffer.batches(1, prefetch=-1),
    "no streams": lambda buffer: buffer.writer(streams=0),
    "empty epoch batches": lambda buffer: buffer.epochs(0),
    "negative epochs": lambda buffer: buffer.epochs(1, -1),
    "rank past the world": lambda buffer: buffer.epochs(1, rank=2, world_size=2),
    "negative rank": lambda buffer: buffer.epochs(1, rank=-1),
    "path as a number": lambda buffer: buffer.save(3),
}


@held_by(*BOTH)
@pytest.mark.parametrize("call", BAD_CALLS)
def test_a_call_that_is_wrong_on_its_face_raises_at_the_call(make, call):
    buffer = make()
    buffer.store(steps([1]))
    with pytest.raises(rb.ConfigError):
        BAD_CALLS[call](buffer.raw)


def test_stats_count_rows_and_samples(make):
    buffer = make(8)
    empty = buffer.stats()
    for value in range(20):
        buffer.store(steps([value]))
    buffer.sample(5)
    buffer.sample(2)
    buffer.get(buffer.ids())
    stats = buffer.stats()
    assert isinstance(stats, rb.Stats)
    assert (stats.size, stats.capacity, stats.stored, stats.sampled) == (8, 8, 20, 7)
    assert (empty.capacity, stats.stale_updates) == (8, 0)
    assert stats.bytes >= empty.bytes + 8 * (3 * 4 + 2)
    assert [(s.size, s.restarts) for s in stats.shards] == [(8 // make.shards, 0)] * make.shards
    for shard in stats.shards:
        assert (shard.pid != os.getpid()) == bool(shard.node_id) == make.is_handle


def test_clear_drops_every_row_and_ids_are_not_reused(make):
    buffer, issued = make(8), []
    for start in (0, 10, 20):
        ids = buffer.store(steps(range(start, start + 3)))
        issued += ids.tolist()
        assert served(buffer) == list(range(start, start + 3))
        buffer.clear()
        assert (len(buffer), served(buffer)) == (0, [])
        with pytest.raises(KeyError):
            buffer.get(ids[:1])
    assert len(set(issued)) == 9


@held_by(*BUFFERS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_buffer_has_rows_of_its_own(make, duplicate):
    buffer = make(4)
    buffer.store(steps(range(6)))
    twin = Resolved(duplicate(buffer.raw))
    assert twin.sample(20).ids.tolist() == buffer.sample(20).ids.tolist()
    twin.store(steps([6]))
    assert (held(buffer), held(twin)) == ([2, 3, 4, 5], [3, 4, 5, 6])


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Uniform(False), rb.Prioritized()], ids=repr)
def test_a_seed_fixes_the_draws(make, sampler):
    def draws(seed):
        buffer = make(sampler=sampler, seed=seed)
        for start in range(0, 40, 10):
            buffer.store(steps(range(start, start + 10)))
        return [buffer.sample(16)["obs"].tolist() for _ in range(2)]

    first = draws(7)
    assert first[0] != first[1]
    assert first == draws(7) != draws(8)
    assert draws(None) != draws(None)


@held_by(*BOTH)
def test_a_store_refused_at_the_call_is_counted(make):
    buffer = make(schema=STEP)
    with pytest.raises(rb.SchemaError):
        buffer.store({"other": [1]})
    assert buffer.stats().rejected_writes == 1


def test_rows_that_were_not_drawn_by_chance_have_probability_one(make):
    buffer = make(sampler=rb.Prioritized())
    ids = buffer.store(steps([0, 1]), [1, 9])
    for batch in (buffer.get(ids), *buffer.epoch_batches(2)):
        assert batch.probabilities.tolist() == batch.weights.tolist() == [1, 1]
