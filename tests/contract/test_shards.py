"""How rows are divided among shards."""

import itertools

import numpy as np
import pytest
import ray

import raybuffer as rb
from tests.contract.holders import held_by
from tests.contract.rows import held, served, steps, write

pytestmark = held_by("shards", "three_shards")


def sizes(buffer):
    return [shard.size for shard in buffer.stats().shards]


def test_capacity_is_divided_without_loss(make):
    buffer = make(11)
    for value in range(40):
        buffer.store(steps([value]))
    assert (len(buffer), buffer.stats().capacity) == (11, 11)
    assert max(sizes(buffer)) - min(sizes(buffer)) == 1


@pytest.mark.parametrize("path", ["store", "extend"])
def test_one_large_write_of_plain_rows_fills_every_shard(make, path):
    buffer = make(60)
    if path == "store":
        assert buffer.get(buffer.store(steps(range(60))))["obs"].tolist() == list(range(60))
    else:
        with buffer.writer() as writer:
            writer.extend(steps(range(60)))
    assert sorted(held(buffer)) == list(range(60))


def test_ids_are_oldest_first_within_each_shard(make):
    buffer = make(12)
    for value in range(30):
        buffer.store(steps([value]))
    for values in np.split(held(buffer), np.cumsum(sizes(buffer))[:-1]):
        assert values.tolist() == sorted(values)


@pytest.mark.parametrize("view", [rb.Rows(), rb.Window(3), rb.NStep(3, 0.9)], ids=repr)
def test_one_writer_fills_every_shard_evenly(make, view):
    buffer = make(600, view=view)
    with buffer.writer() as writer:
        for start in range(0, 300, 7):
            write(writer, range(start, start + 7), terminated=range(9, 400, 10))
    assert len(buffer) == 301
    assert max(sizes(buffer)) - min(sizes(buffer)) <= 30


def test_moving_between_shards_breaks_no_window(make):
    buffer = make(300, view=rb.Window(4))
    with buffer.writer() as writer:
        for start in range(0, 63, 7):
            write(writer, range(start, start + 7), terminated=range(4, 70, 5))
    assert served(buffer) == [list(range(s, s + 4)) for s in range(60) if s % 5 < 2]


def test_a_stream_that_must_stay_put_warns_that_it_leaves_shards_empty(make):
    buffer = make(30, view=rb.Window(2, cross_episodes=True))
    with pytest.warns(UserWarning, match="shard"), buffer.writer() as writer:
        for start in range(0, 100, 5):
            write(writer, range(start, start + 5), terminated=[start])
        buffer.sample(1)
    assert sorted(sizes(buffer))[-2:] == [0, 30 // make.shards]


def test_samples_that_are_under_way_together_are_split_independently(make):
    buffer = make(100)
    buffer.store(steps(range(100)))
    shards = [
        batch.ids.item() >> 53 for batch in ray.get([buffer.raw.sample(1) for _ in range(300)])
    ]
    changes = sum(a != b for a, b in itertools.pairwise(shards))
    assert abs(changes - 300 * (1 - 1 / make.shards)) < 53  # six deviations
