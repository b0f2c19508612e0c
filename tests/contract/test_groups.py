"""Group: rows that share a value make a sample, whoever wrote them and in whatever order."""

import threading

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import (
    BOTH,
    BUFFERS,
    EVERY,
    HANDLES,
    SHARDED_ON_GPU,
    UNSEEDED,
    UNSHARDED,
    held_by,
)
from tests.contract.rollouts import (
    HOUR,
    PAIRS,
    ROLLOUT,
    SCORED,
    numbers,
    pairs,
    rollouts,
    tokens_of,
    until,
    why_read_waits,
)
from tests.contract.rows import both_reads, chances, distinct, held, served

TRIPLES = rb.Group(3, "prompt")
PLAIN = rb.Prioritized(alpha=1, eps=0)
REPLAYING = pytest.mark.parametrize(
    "sampler", [rb.Uniform(), rb.Prioritized()], ids=["uniform", "prioritized"]
)
# For each kind of `by`, its field and three values that are nearly alike.
KEYS = {
    "int": (rb.Field((), "int64"), [1, 1 + 2**32, -1]),
    "float": (rb.Field((), "float32"), [0.5, -0.5, 0.25]),
    "array": (rb.Field((2,), "int16"), [[1, 2], [2, 1], [1, 0]]),
    "varying": (rb.Field((None,), "int32"), [[7], [7, 0], []]),
    "str": (rb.Field((), "str"), ["é", "é\0", ""]),
    "bytes": (rb.Field((), "bytes"), [b"\xff", b"\xff\0", b""]),
}


@held_by(*EVERY, *UNSEEDED, *SHARDED_ON_GPU, "three_shards")
@REPLAYING
def test_rows_that_share_a_value_make_a_sample_in_the_order_of_their_coming(make, sampler):
    buffer = make(64, ROLLOUT, view=TRIPLES, sampler=sampler)
    buffer.store(rollouts(12, 20, 30, 10))
    assert served(buffer) == []

    buffer.store(rollouts(21, 40, 11))
    buffer.store(rollouts(41, 22))

    assert served(buffer, "obs", "prompt") == [([12, 10, 11], [1] * 3), ([20, 21, 22], [2] * 3)]
    stats = buffer.stats()
    assert (stats.size, stats.drawable, stats.incomplete) == (9, 2, 2)


def test_further_rows_with_a_value_start_another_group(make):
    buffer = make(64, ROLLOUT, view=PAIRS)
    buffer.store(rollouts(10, 11, 12, 13, 14))
    assert (served(buffer), buffer.stats().incomplete) == ([[10, 11], [12, 13]], 1)
    buffer.store(rollouts(15))
    assert (served(buffer), buffer.stats().incomplete) == ([[10, 11], [12, 13], [14, 15]], 0)


@held_by(*BOTH)
def test_a_group_of_one_is_whole_at_once(make):
    buffer = make(8, ROLLOUT, view=rb.Group(1, "prompt"))
    buffer.store(rollouts(10, 11, 20))
    assert (served(buffer), buffer.stats().incomplete) == ([[10], [11], [20]], 0)


def test_a_batch_has_a_groups_rows_on_its_second_axis(make):
    padded = ROLLOUT | {"padded": rb.Field((None,), "int32", pad="zero")}
    buffer = make(64, padded, view=TRIPLES)
    rows = rollouts(10, 11, 12)
    ids = buffer.store(rows | {"padded": rows["tokens"]}).tolist()

    for batch in both_reads(buffer, 2):
        assert batch.data.batch_size == (2, 3) and batch.mask is None and batch.consumer is None
        assert (batch.ids.tolist(), batch.row_ids.tolist()) == ([ids[0]] * 2, [ids] * 2)
        tokens = [[each.tolist() for each in group] for group in batch["tokens"]]
        assert tokens == [[[10, 10], [11, 11, 11], [12]]] * 2
        assert batch["padded"].tolist() == [[[10, 10, 0], [11, 11, 11], [12, 0, 0]]] * 2
        assert batch.lengths["padded"].tolist() == [[2, 3, 1]] * 2


@held_by("buffer", "buffer_stand_in", "handle", "shards_stand_in", "three_shards")
@pytest.mark.parametrize("kind", KEYS)
def test_any_plain_field_can_tell_groups_apart(make, kind):
    field, values = KEYS[kind]
    schema = {"obs": rb.Field((), "int64"), "task": {"key": field}}
    buffer = make(64, schema, view=rb.Group(2, "task/key"))
    for start in (0, 3):
        buffer.store({"obs": np.arange(start, start + 3), "task": {"key": values}})
    assert served(buffer) == [[0, 3], [1, 4], [2, 5]]


@held_by("buffer", "shards")
def test_zero_and_minus_zero_are_one_value(make):
    buffer = make(view=rb.Group(2, "key"))
    buffer.store({"obs": [0, 1], "key": np.array([0.0, -0.0], np.float32)})
    assert served(buffer) == [[0, 1]]
    assert buffer.sample(1)["key"].signbit().tolist() == [[False, True]]


def test_streams_cuts_and_end_flags_do_not_divide_a_group(make):
    buffer = make(64, ROLLOUT | {"done": rb.Field((), "bool")}, view=rb.Group(4, "prompt"))
    with buffer.writer() as first, buffer.writer() as second:
        for number, writer in zip((10, 11, 20, 12), (first, second) * 2, strict=True):
            writer.extend(rollouts(number) | {"done": [number == 11]})
            writer.cut()
            writer.flush()
    buffer.store(rollouts(13) | {"done": [True]}, stream="named")
    buffer.cut("named")
    assert (served(buffer), buffer.stats().incomplete) == ([[10, 11, 12, 13]], 1)


@held_by(*HANDLES, "three_shards")
def test_writers_that_race_make_whole_groups(make):
    buffer = make(600, ROLLOUT, view=rb.Group(4, "prompt"))

    def generate(member):
        with buffer.writer() as writer:
            for prompt in np.random.default_rng(member).permutation(30).tolist():
                writer.add({name: each[0] for name, each in rollouts(10 * prompt + member).items()})
                if prompt % 4 == 0:
                    writer.flush()

    generators = [threading.Thread(target=generate, args=(i,), daemon=True) for i in range(4)]
    for generator in generators:
        generator.start()
    for generator in generators:
        generator.join()

    (batch,) = buffer.epoch_batches(100)
    groups = batch["obs"].tolist()
    assert sorted(map(sorted, groups)) == [[*range(n, n + 4)] for n in range(0, 300, 10)]
    tokens = [[each.tolist() for each in group] for group in batch["tokens"]]
    assert tokens == [list(map(tokens_of, group)) for group in groups]
    assert all(shard.size for shard in buffer.stats().shards)


@held_by(*UNSHARDED)
@REPLAYING
def test_a_group_goes_with_its_first_row_and_its_other_rows_join_no_new_one(make, sampler):
    buffer = make(6, ROLLOUT, view=TRIPLES, sampler=sampler)
    buffer.store(rollouts(10, 20, 21, 22, 11, 12))
    buffer.store(rollouts(13))
    assert served(buffer) == [[20, 21, 22]]

    buffer.store(rollouts(14, 15))

    assert (held(buffer), served(buffer)) == ([22, 11, 12, 13, 14, 15], [[13, 14, 15]])


@held_by(*UNSHARDED)
def test_an_incomplete_group_goes_on_without_its_evicted_rows(make):
    buffer = make(4, ROLLOUT, view=TRIPLES)
    buffer.store(rollouts(20, 10, 30, 11))
    buffer.store(rollouts(40, 12))
    assert (served(buffer), buffer.stats().incomplete) == ([], 3)
    buffer.store(rollouts(13))
    assert (served(buffer), buffer.stats().incomplete) == ([[11, 12, 13]], 1)


@held_by(*UNSHARDED)
def test_a_write_larger_than_the_buffer_leaves_groups_of_one_value(make):
    buffer = make(4, ROLLOUT, view=PAIRS)
    buffer.store(rollouts(50))
    buffer.store(rollouts(10, 20, 11, 21, 30, 31, 51))
    assert (served(buffer), buffer.stats().incomplete) == ([[30, 31]], 2)


def test_a_group_has_the_priority_of_its_first_row(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=PLAIN)
    ids = buffer.store(rollouts(10, 20, 11, 21, 30), [1, 3, 50, 50, 50])
    assert chances(buffer) == pytest.approx({10: 0.25, 20: 0.75})
    buffer.update_priorities(ids[:1], [9])
    assert chances(buffer) == pytest.approx({10: 0.75, 20: 0.25})


@held_by(*BOTH, "shards")
def test_without_replacement_a_batch_has_no_group_twice(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=rb.Uniform(replace=False))
    buffer.store(pairs(*range(6)))
    assert numbers(buffer.sample(6)) == [[n, n + 1] for n in range(0, 60, 10)]
    assert "6 of the 7 samples" in why_read_waits(buffer, 7)


def test_epochs_give_each_group_once_and_get_gives_single_rows(make):
    buffer = make(64, ROLLOUT, view=PAIRS)
    ids = buffer.store(rollouts(10, 20, 30, 40, 31, 21, 11))

    batches = buffer.epoch_batches(2, 2, shuffle=True, seed=1)

    assert [len(batch) for batch in batches] == [2, 1, 2, 1]
    for epoch in (batches[:2], batches[2:]):
        groups = torch.cat([batch["obs"] for batch in epoch]).tolist()
        assert sorted(groups) == [[10, 11], [20, 21], [30, 31]]
    assert buffer.get(ids[[3, 6]])["obs"].tolist() == [40, 11]
    assert [numbers(batch) for batch in buffer.epoch_batches(9, ids=ids[1:2])] == [[[20, 21]]]


@held_by(*BOTH, "shards")
def test_describe_counts_the_rows_of_incomplete_groups_too(make):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=PLAIN)
    buffer.store(rollouts(10, 11, 60), [2, 2, 2])
    found = buffer.describe()
    assert (found.rows, found.fields["obs"].mean, found.priorities[0.5]) == (3, 27, 2)
    assert found.lengths is None


@held_by(*UNSHARDED, "unseeded")
@REPLAYING
def test_newest_counts_groups_by_their_first_rows(make, sampler):
    buffer = make(64, ROLLOUT, view=PAIRS, sampler=sampler)
    buffer.store(rollouts(10, 20, 30, 40, 31, 21, 11))
    assert distinct(buffer.sample(80, newest=2), "obs") == [[20, 21], [30, 31]]


def test_a_group_waits_for_every_rows_mutable_field(make):
    buffer = make(64, SCORED, view=PAIRS)
    ids = buffer.store(rollouts(10, 20, 21, 11))
    buffer.update(ids[:3], {"score": [1.0, 2.0, 3.0]})
    assert served(buffer, "obs", "score") == [([20, 21], [2, 3])]
    buffer.update(ids[3:], {"score": [4.0]})
    assert served(buffer, "score") == [[1, 4], [2, 3]]


def test_one_old_row_expires_its_group(make):
    buffer = make(64, ROLLOUT, view=PAIRS, limit=rb.Limit(max_lag=0))
    buffer.store(rollouts(10, 11, 20, 21, 30, policy=[1, 0, 1, 1, 0]))
    buffer.set_version(1)
    assert (served(buffer), buffer.stats().expired) == ([[20, 21]], 1)
    buffer.store(rollouts(31, policy=1))
    assert (served(buffer), buffer.stats().expired) == ([[20, 21]], 2)


@REPLAYING
def test_after_its_wait_a_short_group_is_given_with_a_mask(make, sampler):
    buffer = make(64, ROLLOUT, view=rb.Group(3, "prompt", wait=0.02), sampler=sampler)
    ids = buffer.store(rollouts(10, 11)).tolist()
    until(lambda: buffer.stats().drawable)

    batch = buffer.sample(1)

    assert (batch["obs"].tolist(), batch.mask.tolist()) == ([[10, 11, 0]], [[True, True, False]])
    assert batch.row_ids.tolist() == [[*ids, -1]]
    assert [each.tolist() for each in batch["tokens"][0]] == [[10, 10], [11, 11, 11], []]
    buffer.store(rollouts(12, 13, 14))
    assert served(buffer, "obs", "mask")[1:] == [([12, 13, 14], [True] * 3)]


@held_by(*BUFFERS)
def test_the_wait_counts_from_a_groups_first_row(make, pass_time):
    buffer = make(64, ROLLOUT, view=rb.Group(3, "prompt", wait=3 * HOUR))
    buffer.store(rollouts(10))
    pass_time(2 * HOUR)
    buffer.store(rollouts(20, 11))
    assert served(buffer) == []

    pass_time(2 * HOUR)
    buffer.store(rollouts(12, 21))

    assert (served(buffer), buffer.stats().incomplete) == ([[10, 11, 0]], 2)


@held_by(*HANDLES)
def test_a_waiting_read_gets_a_short_group_with_no_other_call(make):
    buffer = make(64, ROLLOUT, view=rb.Group(2, "prompt", wait=0.1))
    buffer.store(rollouts(10))
    assert numbers(buffer.sample(1)) == [[10, 0]]


def test_a_waiting_read_names_the_short_groups(make):
    buffer = make(64, ROLLOUT, view=rb.Group(4, "prompt"))
    buffer.store(rollouts(170, 171, 40, 172))
    message = why_read_waits(buffer)
    assert "prompt=17 has 3 of 4 rows" in message and "prompt=4 has 1 of 4 rows" in message


@held_by(*BOTH)
def test_only_the_three_oldest_short_groups_are_named_and_long_values_are_cut(make):
    buffer = make(view=rb.Group(2, "task"))
    buffer.store({"task": ["add", "x" * 10_000, "sort", "count"]})
    message = why_read_waits(buffer)
    assert "task='add' has 1 of 2 rows" in message and "task='sort' has 1 of 2 rows" in message
    assert "count" not in message and len(message) < 600


def test_clear_forgets_incomplete_groups(make):
    buffer = make(64, ROLLOUT, view=PAIRS)
    buffer.store(rollouts(10, 20, 21))
    buffer.clear()
    assert buffer.stats().incomplete == 0
    buffer.store(rollouts(11, 12))
    assert served(buffer) == [[11, 12]]


@held_by(*BOTH)
def test_a_mix_of_groups_keeps_each_whole(make):
    buffer, other = make(64, ROLLOUT, view=PAIRS), rb.Buffer(rb.Spec(8, ROLLOUT, PAIRS))
    buffer.store(rollouts(10, 20, 11))
    other.store(rollouts(21, 30, 31))
    with rb.mix([buffer.raw, other], [0.5, 0.5]).batches(2) as batches:
        assert numbers(next(batches)) == [[10, 11], [30, 31]]
