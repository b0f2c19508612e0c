"""What `save` keeps, and restoring it at other sizes, shard counts and storages."""

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import BOTH, BRIEFLY, BUFFERS, UNSHARDED, held_by
from tests.contract.rows import STEP, assert_not_ready, chances, held, served, steps, write

PLAIN = rb.Prioritized(alpha=1, eps=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a checkpoint"


def reborn(buffer, path, make, **changes):
    spec = buffer.spec
    buffer.save(path)
    return make.restore(path, spec, **changes)


def test_rows_keep_their_ids_and_new_rows_get_new_ones(make, path):
    buffer = make(8)
    issued = torch.cat([buffer.store(steps([value])) for value in range(20)]).tolist()
    ids, values = buffer.ids().tolist(), held(buffer)
    restored = reborn(buffer, path, make)
    assert (restored.ids().tolist(), held(restored)) == (ids, values)
    assert restored.stats().stored == 20
    assert not set(restored.store(steps([20, 21])).tolist()) & set(issued)


@pytest.mark.parametrize("schema", [None, STEP], ids=["inferred", "declared"])
def test_an_empty_buffer_restores_empty(make, path, schema):
    restored = reborn(make(schema=schema), path, make)
    assert (len(restored), restored.spec.schema) == (0, schema)
    restored.store(steps([1]))
    assert served(restored) == [1]


@held_by(*BOTH)
def test_a_loaded_buffer_has_the_spec_that_was_saved(make, path):
    schema = {
        "obs": {"a b": rb.Field((2, 3), "bfloat16", frames=2, compress="lz4")},
        "next_obs": rb.Field((2, 3), "bfloat16", next_of=("obs", "a b")),
        "text": rb.Field((None,), "uint8", pad="edge"),
        "over": rb.Field((), "bool", role="done"),
    }
    view, limit = rb.NStep(2, 0.9, sums=()), rb.Limit(3, 2.5, 7)
    buffer = make(9, schema, view=view, sampler=PLAIN, limit=limit, seed=2**63, max_bytes=10**6)
    buffer.save(str(path))
    assert rb.Buffer.load(path).spec == buffer.spec


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Uniform(False), rb.Prioritized()], ids=repr)
def test_draws_go_on_as_they_would_have(make, path, sampler):
    buffer = make(16, view=rb.Window(2), sampler=sampler, seed=None)
    for start in range(0, 27, 3):
        buffer.store(steps(range(start, start + 3)))
        buffer.sample(2)
    spec = buffer.spec
    buffer.save(path)
    expected = [buffer.sample(6).ids.tolist() for _ in range(3)]
    restored = make.restore(path, spec)
    assert [restored.sample(6).ids.tolist() for _ in range(3)] == expected


def test_the_rate_balance_is_kept(make, path):
    buffer = make(limit=rb.Limit(samples_per_insert=2, slack=0))
    buffer.store(steps(range(4)))  # balance 6
    buffer.sample(4)
    restored = reborn(buffer, path, make)
    with pytest.raises(rb.NotReady):
        restored.store(steps([4]), timeout=BRIEFLY)
    restored.sample(2)
    restored.sample(1)
    assert_not_ready(restored)


def test_a_queue_does_not_serve_again_what_it_served_before_the_save(make, path):
    buffer = make(view=rb.Window(2), sampler=rb.Queue())
    with buffer.writer(streams=2) as writer:
        writer.extend(steps([[step, 10 + step] for step in range(6)]))
    before = buffer.sample(3)["obs"].tolist()
    restored = reborn(buffer, path, make)
    after = restored.sample(3)["obs"].tolist()
    assert sorted(before + after) == [[start, start + 1] for start in (0, 2, 4, 10, 12, 14)]
    assert_not_ready(restored)


def test_no_new_writer_continues_a_trajectory_that_was_open_at_the_save(make, path):
    buffer = make(view=rb.Window(2))
    spec = buffer.spec
    with buffer.writer() as writer:
        write(writer, [0, 1])
        buffer.save(path)
    restored = make.restore(path, spec)
    with restored.writer() as writer:
        write(writer, [100, 101])
    assert served(restored) == [[0, 1], [100, 101]]


def test_save_sees_earlier_calls_and_replaces_an_older_checkpoint(make, path):
    buffer = make(sampler=PLAIN)
    ids = buffer.store(steps([0]))
    buffer.save(path)
    buffer.raw.store(steps([1]), [1])
    buffer.update_priorities(ids, [3])
    assert chances(reborn(buffer, path, make)) == pytest.approx({0: 0.75, 1: 0.25})
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("buffer", "handle"),
        ("buffer", "buffer_disk"),
        ("buffer_disk", "buffer_stand_in"),
        ("buffer_stand_in", "shards"),
        ("handle_stand_in", "buffer"),
        ("handle", "handle_disk"),
        ("shards", "buffer"),
        ("shards", "handle_stand_in"),
        ("shards", "three_shards"),
        ("three_shards", "shards"),
    ],
)
def test_a_checkpoint_restores_at_any_shard_count_and_storage(make_as, path, source, target):
    schema = STEP | {
        "next_obs": rb.Field((), "float32", next_of="obs"),
        "text": rb.Field((None,), "int16", pad="zero"),
    }
    buffer = make_as(source)(120, schema, view=rb.Window(3, pad=True), sampler=PLAIN)
    with buffer.writer(streams=4) as writer:
        for step in range(1, 6):
            values = np.arange(4) * 10 + step
            text = [[value] * step for value in values]
            writer.add(steps(values, terminated=[12]) | {"text": text}, priorities=[1, 1, 2, 3])
    parts = ("obs", "next_obs", "text", "mask")
    expected = served(buffer, *parts), chances(buffer)
    restored = reborn(buffer, path, make_as(target))
    assert served(restored, *parts) == expected[0]
    assert chances(restored) == pytest.approx(expected[1])
    assert len(set(restored.ids().tolist())) == 20


def test_resharding_spreads_rows_and_loses_none_that_fit(make_as, path):
    buffer = make_as("buffer")(12)
    buffer.store(steps(range(12)))
    restored = reborn(buffer, path, make_as("three_shards"))
    assert [shard.size for shard in restored.stats().shards] == [4] * 3
    assert sorted(held(restored)) == list(range(12))


def test_an_old_id_names_no_other_row_after_resharding(make_as, path):
    buffer = make_as("shards")()
    old = {buffer.store(steps([value])).item(): value for value in range(10)}
    restored = reborn(buffer, path, make_as("buffer"))
    restored.store(steps(range(100, 120)))
    now = dict(zip(restored.ids().tolist(), held(restored), strict=True))
    assert all(now.get(row_id, value) == value for row_id, value in old.items())


def test_merging_shards_into_less_room_keeps_the_newest_of_each(make_as, path):
    buffer = make_as("shards")(40)
    for value in range(40):
        buffer.store(steps([value]))
    kept = held(reborn(buffer, path, make_as("buffer"), capacity=10))
    assert len(kept) == 10
    assert min(kept) >= 25


@held_by(*UNSHARDED)
def test_a_smaller_buffer_keeps_the_newest_rows_and_their_windows(make, path):
    buffer = make(view=rb.Window(2))
    with buffer.writer() as left, buffer.writer() as right:
        for step in range(4):
            write(left, [step])
            write(right, [10 + step])
    ids = buffer.ids().tolist()
    restored = reborn(buffer, path, make, capacity=5)
    assert restored.ids().tolist() == ids[-5:]
    assert served(restored) == [[2, 3], [11, 12], [12, 13]]


@held_by(*BUFFERS)
def test_loading_may_change_the_view_and_the_sampler(make, path):
    buffer = make(view=rb.Window(2), sampler=PLAIN)
    buffer.store(steps(range(4)), [1, 3, 1, 1])
    restored = reborn(buffer, path, make, view=rb.Window(3), sampler=rb.Prioritized(2, eps=0))
    assert chances(restored) == pytest.approx({0: 0.1, 1: 0.9})
    restored = make.restore(path, buffer.spec, view=rb.Rows(), sampler=rb.Uniform())
    assert served(restored) == [0, 1, 2, 3]


@held_by("buffer")
@pytest.mark.parametrize(
    "changes",
    [{"capacity": 0}, {"capacty": 4}, {"schema": {"other": rb.Field((), "int8")}}],
    ids=["invalid", "misspelt", "other_fields"],
)
def test_changes_that_cannot_work_are_refused(make, path, changes):
    buffer = make()
    buffer.store(steps([0]))
    with pytest.raises(rb.Error):
        reborn(buffer, path, make, **changes)


@pytest.mark.parametrize("source", ["buffer", "shards"])
@pytest.mark.parametrize("view", [rb.Rows(), rb.Window(2, True), rb.NStep(2, 0.5)], ids=repr)
def test_windows_from_a_checkpoint_of_another_view_never_splice_rows(make_as, path, source, view):
    buffer = make_as(source)(view=view)
    with buffer.writer(streams=2) as writer:
        for step in range(6):
            write(writer, [[step, 10 + step]], terminated=[2, 13])
    restored = reborn(buffer, path, make_as("buffer"), view=rb.Window(2))
    expected = [[start, start + 1] for start in (0, 1, 3, 4, 10, 11, 12, 14)]
    if source == "shards" and view == rb.Rows():  # these were dealt out with no regard to order
        assert all(window in expected for window in served(restored))
    else:
        assert served(restored) == expected
