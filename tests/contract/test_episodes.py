"""Whole episodes as samples."""

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.integrations import offline
from tests.contract.holders import BOTH, BRIEFLY, EVERY, SHARDED_ON_GPU, UNSHARDED, held_by
from tests.contract.rows import STEP, assert_not_ready, both_reads, next_batches, steps, write


def episodes_in(batch):
    assert batch.mask.any(0).all(), "it is padded beyond its longest"
    assert not batch["obs"][~batch.mask].any()
    assert ((batch.row_ids >= 0) == batch.mask).all() and (batch.row_ids[:, 0] == batch.ids).all()
    return [tuple(obs[mask].tolist()) for obs, mask in zip(batch["obs"], batch.mask, strict=True)]


def whole(buffer):
    if not (batches := buffer.epoch_batches(1000)):
        assert_not_ready(buffer)
        return []
    found = sorted(episodes_in(batches[0]))
    for batch in both_reads(buffer, 30 * len(found)):
        assert sorted(set(episodes_in(batch))) == found
    return found


@held_by(*EVERY, *SHARDED_ON_GPU, "shards_calls")
def test_only_episodes_whose_end_flag_has_come_are_drawn(make):
    buffer, ends = make(64, view=rb.Episodes()), {"terminated": [2, 13], "truncated": [3]}
    writer = buffer.writer(streams=2)
    writer.extend(steps([[1, 11], [2, 12], [3, 13], [4, 14], [5, 15]], **ends))
    writer.cut([True, False])
    writer.flush()
    assert whole(buffer) == [(1, 2), (3,), (11, 12, 13)]

    writer.add(steps([6, 16], terminated=[6, 16]))
    writer.flush()
    assert whole(buffer) == [(1, 2), (3,), (6,), (11, 12, 13), (14, 15, 16)]


@held_by("buffer", "handle", "unseeded", "unseeded_shards", "unseeded_shards_calls")
def test_each_batch_is_padded_to_its_own_longest(make):
    buffer = make(64, view=rb.Episodes())
    buffer.store(steps(range(1, 11), terminated=[1, 3, 10]))
    widths = {len(*episodes_in(batch)) for batch in next_batches(buffer, 1, 60)}
    assert widths == {1, 2, 7}


@held_by(*UNSHARDED)
def test_an_episode_that_lost_its_first_row_is_not_whole(make, tmp_path):
    buffer = make(6, view=rb.Episodes())
    writer = buffer.writer()
    write(writer, range(1, 8), terminated=[4, 7])
    assert whole(buffer) == [(5, 6, 7)]

    write(writer, [8])
    buffer.clear()
    write(writer, [9, 10, 11], terminated=[10, 11])
    assert whole(buffer) == [(11,)]
    buffer.save(tmp_path)
    assert whole(make.restore(tmp_path, buffer.spec)) == [(11,)]


@held_by(*BOTH)
def test_a_named_stream_makes_an_episode_over_several_stores(make):
    buffer = make(8, view=rb.Episodes())
    buffer.store(steps([1, 2]), stream="a")
    buffer.store(steps([3, 4], terminated=[3]), stream="a")
    assert whole(buffer) == [(1, 2, 3)]
    buffer.clear()
    buffer.store(steps([5], terminated=[5]), stream="a")
    with pytest.raises(rb.NotReady, match="1 of the 1 rows held start no episode that is whole"):
        buffer.sample(1, timeout=BRIEFLY)
    with pytest.warns(UserWarning, match="each call is a trajectory of its own"):
        buffer.store(steps([6, 7]))


@held_by(*BOTH)
def test_a_store_that_was_refused_still_begins_its_episode_when_it_is_repeated(make):
    buffer = make(2, view=rb.Episodes(), sampler=rb.Queue())
    buffer.store(steps([1, 2], terminated=[2]))
    with pytest.raises(rb.NotReady):
        buffer.store(steps([3]), stream=0, timeout=BRIEFLY)
    buffer.sample(1)

    buffer.store(steps([3]), stream=0)
    buffer.store(steps([4], terminated=[4]), stream=0)
    assert episodes_in(buffer.sample(1)) == [(3, 4)]


def test_longer_episodes_than_max_length_are_not_drawn(make, caplog):
    buffer = make(64, view=rb.Episodes(max_length=2))
    buffer.store(steps(range(1, 7), terminated=[2, 5, 6]))
    assert whole(buffer) == [(1, 2), (6,)]
    assert make.is_handle or "never draws an episode of 3 steps" in caplog.text


def test_an_episodes_priority_is_its_first_rows(make):
    buffer = make(64, view=rb.Episodes(), sampler=rb.Prioritized(alpha=1, eps=0))
    ids = buffer.store(steps(range(1, 5), terminated=[2, 4]), [1, 9, 1, 9])
    buffer.update_priorities(ids[2:3], [3.0])
    batch = buffer.sample(100)
    chances = dict(zip(episodes_in(batch), batch.probabilities.tolist(), strict=True))
    assert chances == pytest.approx({(1, 2): 0.25, (3, 4): 0.75})


def test_a_queue_gives_each_episode_once_and_drops_one_that_was_cut(make):
    buffer = make(32, view=rb.Episodes(), sampler=rb.Queue())
    with buffer.writer() as writer:
        write(writer, [1, 2, 3, 4], terminated=[2, 3])
    assert sorted(episodes_in(buffer.sample(2))) == [(1, 2), (3,)]
    assert len(buffer) == 0


def test_an_episode_waits_for_all_its_rows_and_has_lists_of_lists(make):
    schema = STEP | {"words": rb.Field((), "str", mutable=True)}
    buffer = make(32, schema, view=rb.Episodes())
    ids = buffer.store(steps([1, 2, 3], terminated=[2, 3]))
    buffer.update(ids[[0, 2]], {"words": ["a", "c"]})
    assert whole(buffer) == [(3,)]
    buffer.update(ids[1:2], {"words": ["b"]})
    assert sorted(buffer.epoch_batches(2)[0]["words"]) == [["a", "b"], ["c", ""]]


def test_a_checkpoint_of_single_rows_opens_as_episodes(tmp_path):
    buffer = rb.Buffer(rb.Spec(5))
    buffer.store(steps([1, 2, 3], terminated=[3]))
    buffer.store(steps([4, 5, 6], terminated=[4, 6]))
    buffer.save(tmp_path)
    (batch,) = rb.Buffer.load(tmp_path, view=rb.Episodes()).epochs(9)
    assert episodes_in(batch) == [(4,), (5, 6)]


def test_a_loaded_buffer_knows_that_an_evicted_stream_is_in_mid_episode(tmp_path):
    buffer = rb.Buffer(rb.Spec(4, view=rb.Episodes()))
    buffer.store(steps([1, 2]), stream="a")
    buffer.store(steps([5, 6, 7, 8], terminated=[5, 8]))
    buffer.save(tmp_path)
    buffer = rb.Buffer.load(tmp_path)
    buffer.store(steps([3], terminated=[3]), stream="a")
    assert episodes_in(*buffer.epochs(9)) == [(6, 7, 8)]


def test_episodes_need_an_end_flag():
    with pytest.raises(rb.SchemaError, match="Episodes needs a flag"):
        rb.Buffer(rb.Spec(8, view=rb.Episodes())).store({"x": np.arange(2)})


def test_an_export_keeps_which_episodes_are_whole(tmp_path):
    buffer = rb.Buffer(rb.Spec(5, view=rb.Episodes()))
    buffer.store(steps([1, 2, 3], terminated=[3]))
    buffer.store(steps([4, 5, 6], terminated=[4, 6]))
    offline.export_dataset(buffer, tmp_path / "rows.npz", progress=False)
    (batch,) = offline.load_dataset(tmp_path / "rows.npz", progress=False).epochs(9)
    assert episodes_in(batch) == [(4,), (5, 6)]
