"""Fields that are written later, or again."""

import pickle

import numpy as np
import pytest
import torch

import raybuffer as rb
from raybuffer.integrations import offline
from tests.contract.holders import BOTH, BRIEFLY, EVERY, SHARDED, SHARDED_ON_GPU, held_by
from tests.contract.rows import STEP, assert_not_ready, held, served, steps

SCHEMA = STEP | {"latent": rb.Field((3,), "float32", mutable=True)}
TWO = SCHEMA | {"score": rb.Field((), "int64", mutable=True)}


def latents(values):
    return {"latent": np.repeat(np.array(values, np.float32)[..., None], 3, axis=-1)}


def filled(values, **arguments):
    return steps(values, **arguments) | latents(values)


def test_an_update_changes_just_its_fields_of_just_its_rows(make):
    buffer = make(16, TWO)
    ids = buffer.store(filled(range(4)) | {"score": np.arange(4)})

    assert buffer.update(ids[[3, 1]], latents([30, 10])) == 2

    assert served(buffer, "obs", "latent", "score") == [
        (0, [0] * 3, 0),
        (1, [10] * 3, 1),
        (2, [2] * 3, 2),
        (3, [30] * 3, 3),
    ]


def test_evicted_ids_and_padding_are_skipped_and_the_last_repeat_wins(make):
    buffer = make(4, SCHEMA)
    gone = buffer.store(filled([0]))
    for value in range(1, 9):
        kept = buffer.store(filled([value]))

    ids = torch.tensor([[kept.item(), gone.item()], [-1, kept.item()]])
    assert buffer.update(ids, latents([[70, 71], [72, 73]])) == 1

    assert buffer.get(kept)["latent"].tolist() == [[73] * 3]
    assert buffer.stats().stale_updates == 1
    assert buffer.update(ids[:0], latents(np.empty((0, 2)))) == 0


@held_by(*EVERY, *SHARDED_ON_GPU, "shards_calls")
def test_a_windows_row_ids_lead_back_to_its_rows(make):
    buffer = make(64, SCHEMA, view=rb.Window(3, pad=True))
    with buffer.writer(streams=2) as writer:
        writer.extend(filled([[0, 10], [1, 11], [2, 12], [3, 13]]))

    (batch,) = buffer.epoch_batches(100)
    assert torch.equal(batch.row_ids >= 0, batch.mask)
    assert torch.equal(batch.row_ids[:, 0], batch.ids)
    assert torch.equal(buffer.get(batch.row_ids[batch.mask])["obs"], batch["obs"][batch.mask])
    assert buffer.update(batch.row_ids, latents(batch["obs"].numpy() + 100)) == 8

    for obs, latent, mask in served(buffer, "obs", "latent", "mask"):
        assert latent == [[(o + 100) * real] * 3 for o, real in zip(obs, mask, strict=True)]


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()], ids=str)
def test_a_row_is_drawable_once_every_field_is_filled(make, sampler):
    buffer = make(16, TWO, sampler=sampler)
    ids = buffer.store(steps(range(3)))

    buffer.update(ids, latents(range(3)))
    with pytest.raises(rb.NotReady, match=r'3 samples .* "latent" or "score" is unfilled'):
        buffer.sample(1, timeout=BRIEFLY)
    buffer.update(ids[1:2], {"score": np.array([7])})

    assert served(buffer, "obs", "score") == [(1, 7)]
    assert (buffer.stats().size, buffer.stats().drawable) == (3, 1)


def test_get_names_an_unfilled_field_and_gives_the_others(make):
    buffer = make(16, TWO)
    ids = buffer.store(filled(range(2)))

    with pytest.raises(KeyError, match='"score" is unfilled'):
        buffer.get(ids)
    assert buffer.get(ids, ["obs", "latent"])["latent"].tolist() == [[0] * 3, [1] * 3]


def test_a_writer_may_leave_a_field_out_of_some_steps(make):
    buffer = make(64, SCHEMA, view=rb.Window(2))
    with buffer.writer() as writer:
        for value in range(6):
            writer.add(steps(value) if value == 2 else filled(value))
        writer.extend(steps([6, 7]))
        writer.extend(filled([8, 9]))
    assert served(buffer) == [[0, 1], [3, 4], [4, 5], [8, 9]]

    ids = dict(zip(held(buffer), buffer.ids().tolist(), strict=True))
    buffer.update([ids[2], ids[7]], latents([2, 7]))

    assert served(buffer) == [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [7, 8], [8, 9]]
    longer = buffer.sample(200, view=rb.Window(3))["obs"][:, 0]
    assert set(longer.tolist()) == {0, 1, 2, 3, 7}


def test_n_step_returns_add_up_rewards_that_came_later(make):
    schema = STEP | {"reward": rb.Field((), "float32", mutable=True)}
    buffer, rows = make(16, schema, view=rb.NStep(2, 0.5)), steps(range(3), terminated=[2])
    del rows["reward"]
    ids = buffer.store(rows)

    buffer.update(ids[:2], {"reward": np.array([1, 2], np.float32)})
    assert served(buffer, "obs", "reward") == [(0, 2)]
    buffer.update(ids[1:], {"reward": np.array([4, 8], np.float32)})
    assert served(buffer, "obs", "reward") == [(0, 3), (1, 8), (2, 8)]


def test_values_may_change_their_size(make):
    schema = {
        "x": rb.Field((), "int64"),
        "tokens": rb.Field((None,), "int64", mutable=True),
        "note": rb.Field((), "str", mutable=True),
    }
    buffer = make(8, schema)
    ids = buffer.store({"x": np.arange(2), "tokens": [np.arange(3), np.arange(0)]})

    buffer.update(ids, {"note": ["", "é"]})
    buffer.update(ids[:1], {"tokens": [np.arange(50_000)]})

    for batch in (buffer.get(ids), buffer.sample(20), next(buffer.batches(20))):
        rows = zip(batch["x"].tolist(), batch["tokens"], batch["note"], strict=True)
        found = {(x, len(tokens), int(tokens.sum()), note) for x, tokens, note in rows}
        assert found == {(0, 50_000, sum(range(50_000)), ""), (1, 0, 0, "é")}


@held_by("handle", "handle_stand_in", "handle_cuda")
def test_a_reader_that_drew_ahead_follows_values_into_memory_that_is_new(make):
    buffer = make(4, {"tokens": rb.Field((None,), "int64", mutable=True)})
    ids = buffer.store({"tokens": [np.ones(1, np.int64)]})
    with buffer.batches(1, prefetch=8) as batches:
        for size in (1, 1, 1, 3_000_000):
            buffer.update(ids, {"tokens": [np.ones(size, np.int64)]})
            next(batches)
        values = [next(batches)["tokens"][0] for _ in range(10)]
    assert all(each.all() for each in values) and len(values[-1]) == 3_000_000


def test_a_queue_gives_filled_rows_and_keeps_the_others(make):
    buffer = make(8, SCHEMA, sampler=rb.Queue())
    slow = buffer.store(steps([0]))
    for value in range(1, 60):  # many times round its slots
        buffer.store(filled([value]))
        assert buffer.sample(1)["latent"].tolist() == [[value] * 3]
    assert_not_ready(buffer)

    assert buffer.update(slow, latents([5])) == 1
    assert buffer.sample(1)["latent"].tolist() == [[5] * 3]
    assert buffer.update(slow, latents([6])) == 0


def test_in_a_queue_a_step_stays_behind_one_that_will_read_it(make):
    buffer = make(16, SCHEMA, view=rb.NStep(2, 1.0), sampler=rb.Queue())
    ids = buffer.store(steps(range(4), terminated=[3]))
    buffer.update(ids[1:], latents([1, 2, 3]))
    assert_not_ready(buffer)

    buffer.update(ids[:1], latents([0]))
    assert sorted(buffer.sample(4)["reward"].tolist()) == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"obs": np.zeros(2, np.float32)}, '"obs": it is not mutable.* Only latent, score can'),
        ({"other": np.zeros(2)}, '"other": the buffer holds only'),
        ({"latent": np.zeros((2, 4), np.float32)}, r"shape \(4,\), but the buffer holds \(3,\)"),
        ({"latent": np.zeros((3, 3), np.float32)}, r"for \(3,\) rows, but ids is \(2,\)"),
        (latents([8, 8]) | {"score": np.array([0.5, 1])}, '"score"'),
        ({}, "no field"),
    ],
    ids=["immutable", "unknown", "shape", "count", "one_of_two", "none"],
)
@held_by(*BOTH, "buffer_stand_in")
def test_a_bad_update_changes_nothing(make, values, cause):
    buffer = make(8, TWO)
    ids = buffer.store(filled([1, 2]) | {"score": np.array([1, 2])})

    with pytest.raises(rb.SchemaError, match=cause):
        buffer.update(ids, values)

    assert served(buffer, "obs", "latent", "score") == [(1, [1] * 3, 1), (2, [2] * 3, 2)]


@held_by(*BOTH)
def test_the_callers_array_may_be_reused_at_once(make):
    buffer, values = make(8, SCHEMA), latents([5, 6])
    ids = buffer.store(filled([1, 2]))
    buffer.raw.update(ids, values)
    values["latent"][:] = 0
    assert buffer.get(ids)["latent"][:, 0].tolist() == [5, 6]


@held_by(*EVERY, *SHARDED)
def test_a_checkpoint_holds_the_newest_values_and_what_is_unfilled(make, tmp_path):
    buffer = make(16, SCHEMA)
    ids = buffer.store(steps(range(4)))
    buffer.update(ids[:3], latents([1, 1, 1]))
    buffer.update(ids[1:2], latents([9]))
    buffer.save(tmp_path)

    for each in (rb.Buffer.load(tmp_path), restored := make.restore(tmp_path, buffer.spec)):
        assert (len(each), each.stats().drawable) == (4, 3)
    assert served(restored, "obs", "latent") == [(0, [1] * 3), (1, [9] * 3), (2, [1] * 3)]
    assert restored.update(ids[3:], latents([3])) == 1
    assert restored.stats().drawable == 4


def test_memory_stays_flat_under_updates_writes_and_rebuilds():
    schema = {
        "fixed": rb.Field((5000,), "float32", mutable=True),
        "varying": rb.Field((None,), "uint8", mutable=True),
        "plain": rb.Field((None,), "uint8"),
    }
    buffer, rng, sizes = rb.Buffer(rb.Spec(200, schema)), np.random.default_rng(0), []

    def rows(serials):
        lists = [np.full(rng.integers(9000), serial % 251, np.uint8) for serial in serials]
        fixed = np.repeat(np.array(serials, np.float32)[:, None] % 251, 5000, axis=1)
        return {"fixed": fixed, "varying": lists, "plain": lists}

    for turn in range(800):
        buffer.store(rows(range(turn, turn + 10)))
        new = rows(range(turn, turn + 20))
        del new["plain"]
        buffer.update(rng.choice(buffer.ids(), 20), new)
        if turn % 25 == 0:
            buffer._ring.recover()
        sizes.append(buffer._ring.table.arena.nbytes)

    assert sizes[-1] < 1.05 * sizes[400]
    assert sizes[-1] < buffer.stats().bytes + (8 << 20)  # spare cells of each size
    batch = buffer.get(buffer.ids())
    for fixed, varying, plain in zip(batch["fixed"], batch["varying"], batch["plain"], strict=True):
        assert (fixed == fixed[0]).all() and (varying == fixed[0]).all()
        assert len(plain.unique()) <= 1


@held_by(*BOTH)
def test_values_that_grow_past_max_bytes_evict_the_oldest(make):
    schema = {"x": rb.Field((), "int64"), "tokens": rb.Field((None,), "uint8", mutable=True)}
    buffer = make(100, schema, max_bytes=10_000)
    ids = buffer.store({"x": np.arange(4), "tokens": [np.zeros(2000, np.uint8)] * 4})

    buffer.update(ids[3:], {"tokens": [np.zeros(5000, np.uint8)]})

    assert held(buffer, "x") == [1, 2, 3] and buffer.stats().bytes <= 10_000
    with pytest.raises(rb.SchemaError, match="max_bytes"):
        buffer.update(ids[3:], {"tokens": [np.zeros(10_000, np.uint8)]})


def test_an_update_that_makes_a_row_too_large_by_itself_is_refused():
    schema = {"a": rb.Field((), "bytes"), "z": rb.Field((), "bytes", mutable=True)}
    buffer = rb.Buffer(rb.Spec(100, schema, max_bytes=10_000))
    ids = buffer.store({"a": [b"", b"x" * 6000], "z": [b"", b""]})
    with pytest.raises(rb.SchemaError, match="One row takes"):
        buffer.update(ids[1:], {"z": [b"y" * 6000]})
    assert buffer.get(ids)["z"] == [b"", b""]


@pytest.mark.parametrize("is_updated", [False, True])
def test_memory_follows_values_whose_size_drifts(is_updated):
    schema = {"z": rb.Field((), "bytes", mutable=True)}
    buffer = rb.Buffer(rb.Spec(100_000, schema, max_bytes=20 << 20))
    for size in range(2000, 20_001, 1000):
        for turn in range(20):
            values = {"z": [bytes([turn]) * size] * ((1 << 20) // size)}
            ids = buffer.store({"z": [b""] * len(values["z"])} if is_updated else values)
            if is_updated:
                buffer.update(ids, values)
    assert buffer._ring.table.storage.arena.nbytes < 1.5 * (20 << 20) + (4 << 20)
    assert all(value == value[:1] * len(value) for value in buffer.get(buffer.ids())["z"])


@held_by(*BOTH)
def test_slips_with_unfilled_and_nested_fields_are_explained(make):
    buffer = make(8, {"t": rb.Field((), "int64"), "z": {"a": rb.Field(2, "int8", mutable=True)}})
    ids = buffer.store({"t": [0, 1]})
    with pytest.raises(KeyError, match=r"unfilled field.* use get"):
        buffer.epoch_batches(2, ids=ids, fields="t")
    with pytest.raises(rb.SchemaError, match="it is nested"):
        buffer.update(ids, {"z/a": [[0, 0], [0, 0]]})
    assert buffer.update([], {"z": {"a": []}}) == 0


def test_a_pickled_buffer_keeps_compressed_values():
    schema = {
        "x": rb.Field((), "int64"),
        "map": rb.Field(99, "int32", compress="lz4", mutable=True),
    }
    buffer = rb.Buffer(rb.Spec(4, schema))
    ids = buffer.store({"x": np.arange(2)})
    buffer.update(ids, {"map": np.arange(198, dtype=np.int32).reshape(2, 99)})
    assert pickle.loads(pickle.dumps(buffer)).get(ids)["map"].flatten().tolist() == [*range(198)]


@pytest.mark.parametrize(
    "make_schema",
    [
        lambda: {"done": rb.Field((), "bool", role="done", mutable=True)},
        lambda: {"obs": rb.Field((4, 2), "uint8", frames=4, mutable=True)},
        lambda: {"a": rb.Field(2, "int8", mutable=True), "b": rb.Field(2, "int8", next_of="a")},
    ],
    ids=["role", "frames", "next_of"],
)
def test_what_other_rows_depend_on_cannot_be_mutable(make_schema):
    with pytest.raises(rb.ConfigError, match="mutable"):
        rb.Spec(8, make_schema())


def test_an_export_refuses_an_unfilled_field_and_keeps_a_filled_one_mutable(tmp_path):
    buffer, file = rb.Buffer(rb.Spec(4, SCHEMA)), tmp_path / "rows.npz"
    ids = buffer.store(steps([0]))
    with pytest.raises(rb.SchemaError, match='"latent" is unfilled'):
        offline.export_dataset(buffer, file, progress=False)
    assert not file.exists()

    buffer.update(ids, latents([5]))
    offline.export_dataset(buffer, file, progress=False)
    loaded = offline.load_dataset(file, progress=False)
    assert (loaded.spec.schema, loaded.sample(1)["latent"].tolist()) == (SCHEMA, [[5] * 3])
