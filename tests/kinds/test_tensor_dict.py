import gc
import pickle
import tempfile
import warnings

import numpy as np
import pytest
import ray
import torch
from tensordict import TensorDict

import raybuffer as rb
from raybuffer.kinds import TensorDictBuffer


def rows(start, stop):
    numbers = torch.arange(start, stop)
    fields = {"n": numbers, "state": {"x": numbers[:, None] * torch.ones(2)}}
    return TensorDict(fields, [stop - start])


def filled(way, capacity, count, **kwargs):
    buffer = way.make(TensorDictBuffer, "cpu", "cpu", capacity, **kwargs)
    for row in rows(0, count):
        assert way.get(buffer.add(row)) is None
    return buffer


def numbers(way, result):
    batch = way.get(result)
    assert isinstance(batch, TensorDict)
    assert batch.device == torch.device("cpu")
    assert torch.equal(batch["state", "x"], batch["n"][:, None] * torch.ones(2))
    return batch["n"].tolist()


def test_steps_and_batches_fill_slots_in_turn(one_ring):
    buffer = filled(one_ring, 5, 2)
    assert (buffer.pointer, buffer.size) == (2, 2)
    assert one_ring.get(buffer.add_batch(rows(2, 6))) is None
    buffer.add(rows(6, 7)[0])
    assert numbers(one_ring, buffer.sample_all()) == [5, 6, 2, 3, 4]
    assert (len(buffer), buffer.size, buffer.data_size) == (5, 5, 5)
    assert (buffer.pointer, buffer.buffer_size) == (2, 5)


def test_one_step_may_carry_a_leading_axis_of_one(way):
    buffer = way.make(TensorDictBuffer, "cpu", "cpu", 8)
    buffer.add(rows(0, 1))
    buffer.add(TensorDict(rows(1, 2).to_dict(), []))
    assert sorted(numbers(way, buffer.sample_all())) == [0, 1]


@pytest.mark.parametrize("method", ["sample_batch", "sample_random"])
def test_a_random_batch_says_which_slots_it_came_from(one_ring, method):
    buffer = filled(one_ring, 5, 7)
    batch = one_ring.get(getattr(buffer, method)(200))
    assert batch.batch_size == (200,)
    assert set(batch["n"].tolist()) == {2, 3, 4, 5, 6}
    assert torch.equal(batch["index"], batch["n"] % 5)


@pytest.mark.parametrize(
    "slots", [[3, 1], range(3, 0, -2), torch.tensor([3, 1]), np.array([3, 1], np.int32)]
)
def test_rows_are_read_by_slot(one_ring, slots):
    assert numbers(one_ring, filled(one_ring, 5, 7).sample_by_index(slots)) == [3, 6]


@pytest.mark.parametrize("fields", ["n", ["n"]])
def test_some_fields_are_read_by_slot(one_ring, fields):
    batch = one_ring.get(filled(one_ring, 5, 3).sample_by_index_fields([2, 0], fields))
    assert list(batch.keys()) == ["n"]
    assert batch["n"].tolist() == [2, 0]


def test_an_unfilled_slot_or_an_unknown_field_is_refused(one_ring):
    buffer = filled(one_ring, 5, 3)
    for slots in ([0, 3], [-1], [5], range(10**15)):
        with pytest.raises(IndexError) as caught:
            one_ring.get(buffer.sample_by_index(slots))
        assert isinstance(caught.value, rb.Error)
    with pytest.raises(rb.Error, match="nope"):
        one_ring.get(buffer.sample_by_index_fields([0], "nope"))


def test_epochs_go_in_slot_order_and_end_short(one_ring):
    buffer = filled(one_ring, 5, 7)
    iterator = buffer.create_epoch_iterator(2, n_epochs=2)
    assert buffer.epoch_iterator is iterator
    assert [numbers(one_ring, batch) for batch in iterator] == [[5, 6], [2, 3], [4]] * 2


def test_get_next_batch_follows_the_kept_iterator_or_else_is_random(way):
    buffer = filled(way, 20, 5)
    assert len(numbers(way, buffer.get_next_batch(9))) == 9
    assert [buffer.calculate_num_batches(n) for n in (1, 2, 5, 6)] == [5, 3, 1, 1]
    assert buffer.get_steps_and_iterator(n_epochs=2, max_iter=99, batch_size=2) == 6
    batches = [numbers(way, buffer.get_next_batch(2)) for _ in range(6)]
    assert list(map(len, batches)) == [2, 2, 1] * 2
    assert [n for batch in batches for n in batch] == numbers(way, buffer.sample_all()) * 2
    with pytest.raises(StopIteration):
        buffer.get_next_batch(2)
    assert buffer.get_steps_and_iterator(n_epochs=0, max_iter=99, batch_size=2) == 99
    assert buffer.epoch_iterator is None
    assert len(numbers(way, buffer.get_next_batch(9))) == 9


def test_an_empty_buffer_has_no_epochs_and_no_samples(way):
    buffer = filled(way, 4, 0, read_timeout=0.05)
    assert buffer.get_steps_and_iterator(3, 99, 2) == 0
    assert list(buffer.epoch_iterator) == []
    assert len(way.get(buffer.sample_all())) == 0
    with pytest.raises(rb.NotReady):
        way.get(buffer.sample_batch(1))


def test_each_copy_has_its_own_iterator(way):
    buffer = filled(way, 20, 4)
    buffer.create_epoch_iterator(3)
    twin = pickle.loads(pickle.dumps(buffer))
    assert twin.epoch_iterator is None
    assert len(list(twin.create_epoch_iterator(1))) == 4
    assert len(numbers(way, buffer.get_next_batch(3))) == 3


def test_reset_forgets_rows_fields_and_iterator_and_may_resize(way):
    buffer = filled(way, 4, 3)
    buffer.create_epoch_iterator(2)
    assert way.get(buffer.reset()) is None
    assert (len(buffer), buffer.buffer_size, buffer.epoch_iterator) == (0, 4, None)
    buffer.add(TensorDict({"other": torch.ones(1, 3)}, []))
    assert way.get(buffer.sample_all())["other"].shape == (1, 1, 3)
    buffer.reset(12)
    buffer.add_batch(rows(0, 6))
    assert (len(buffer), buffer.buffer_size) == (6, 12)


def test_slots_start_again_after_reset(one_ring):
    buffer = filled(one_ring, 4, 3)
    buffer.reset()
    assert buffer.pointer == 0
    buffer.add_batch(rows(10, 12))
    assert numbers(one_ring, buffer.sample_by_index([0, 1])) == [10, 11]


def test_reset_and_load_reach_every_copy(remote, tmp_path):
    buffer = filled(remote, 8, 3)
    twin = pickle.loads(pickle.dumps(buffer))
    remote.get(twin.add(rows(3, 4)[0]))
    remote.get(buffer.save(tmp_path / "saved"))
    remote.get(buffer.reset(6))
    assert (len(twin), twin.buffer_size) == (0, 6)
    remote.get(twin.add(TensorDict({"n": torch.ones(1)}, [])))
    assert remote.get(buffer.sample_all())["n"].shape == (1, 1)
    remote.get(buffer.load(tmp_path / "saved"))
    remote.get(twin.add(rows(4, 5)[0]))
    assert twin.buffer_size == 8
    assert sorted(numbers(remote, twin.sample_all())) == [0, 1, 2, 3, 4]


def test_load_brings_back_rows_and_counters(one_ring, tmp_path):
    one_ring.get(filled(one_ring, 5, 7).save(tmp_path / "saved"))
    buffer = one_ring.make(TensorDictBuffer, "cpu", "cpu", 3)
    buffer.add(TensorDict({"other": torch.ones(3)}, []))
    one_ring.get(buffer.load(tmp_path / "saved"))
    assert (len(buffer), buffer.pointer, buffer.buffer_size) == (5, 2, 5)
    buffer.add(rows(7, 8)[0])
    assert numbers(one_ring, buffer.sample_all()) == [5, 6, 7, 3, 4]


def test_bad_input_changes_nothing(way, tmp_path):
    buffer = filled(way, 8, 2)
    windows = rb.Buffer(rb.Spec(8, view=rb.Window(2)))
    windows.store(rows(0, 4))
    windows.save(tmp_path / "windows")
    wide = rows(2, 3)[0].set(("state", "x"), torch.ones(3))
    for call, error, message in [
        (lambda: buffer.add(rows(2, 4)), rb.SchemaError, "add_batch"),
        (lambda: buffer.add_batch(rows(2, 3)[0]), rb.SchemaError, "use add"),
        (lambda: buffer.add(wide), rb.SchemaError, "state/x"),
        (lambda: buffer.add(rows(2, 3)[0].exclude("n")), rb.SchemaError, '"n"'),
        (lambda: buffer.add(None), rb.SchemaError, "dict"),
        (lambda: buffer.reset(0), rb.ConfigError, "buffer_size"),
        (lambda: buffer.create_epoch_iterator(0), rb.ConfigError, "batch_size"),
        (lambda: buffer.load(tmp_path / "absent"), rb.CheckpointError, "absent"),
        (lambda: buffer.load(tmp_path / "windows"), rb.CheckpointError, "Window"),
    ]:
        with pytest.raises(error, match=message):
            way.get(call())
    assert sorted(numbers(way, buffer.sample_all())) == [0, 1]


def test_with_several_shards_ids_stand_in_for_slots(sharded):
    buffer = filled(sharded, 20, 0)
    buffer.add_batch(rows(0, 20))
    for call in (
        lambda: buffer.pointer,
        lambda: buffer.sample_by_index([0]),
        lambda: buffer.sample_by_index_fields([0], "n"),
    ):
        with pytest.raises(rb.ConfigError, match=r"ids\(\).*get\(\)"):
            call()
    in_order = ray.get(buffer.buffer.get(ray.get(buffer.buffer.ids())))
    assert numbers(sharded, buffer.sample_all()) == in_order["n"].tolist()
    batch = sharded.get(buffer.sample_batch(50))
    assert torch.equal(ray.get(buffer.buffer.get(batch["index"]))["n"], batch["n"])


def test_what_is_read_does_not_alias_storage(one_ring):
    buffer = filled(one_ring, 4, 3)
    one_ring.get(buffer.sample_all()).zero_()
    one_ring.get(buffer.sample_by_index(range(3))).zero_()
    assert numbers(one_ring, buffer.sample_all()) == [0, 1, 2]


def test_cpu_rows_are_memory_mapped_and_other_devices_are_not_implemented():
    assert TensorDictBuffer("cpu", "cpu", 4).buffer.spec.storage == rb.Disk(tempfile.gettempdir())
    with pytest.raises(NotImplementedError, match="meta") as caught:
        TensorDictBuffer("cpu", "meta", 4)
    assert isinstance(caught.value, rb.Error)


@pytest.mark.parametrize("warns", [False, True])
@pytest.mark.parametrize(("method", "data"), [("add", rows(0, 1)[0]), ("add_batch", rows(0, 1))])
def test_a_full_disk_is_tried_once_more_after_collecting_garbage(monkeypatch, warns, method, data):
    def full(*args):
        raise OSError(28, "No space left on device")

    buffer = TensorDictBuffer("cpu", "cpu", 4, warns)
    monkeypatch.setattr("os.posix_fallocate", full)
    monkeypatch.setattr(gc, "collect", lambda: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(OSError):
            getattr(buffer, method)(data)
        assert len(buffer) == 0
        monkeypatch.setattr(gc, "collect", monkeypatch.undo)  # the garbage held the space
        getattr(buffer, method)(data)
    assert len(buffer) == 1
    assert sum("garbage" in str(each.message) for each in caught) == 2 * warns
