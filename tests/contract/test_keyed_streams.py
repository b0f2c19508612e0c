"""Streams that come and go, named by a key."""

import pytest

import raybuffer as rb
from tests.contract.holders import BOTH, held_by
from tests.contract.rows import served, steps


def test_each_key_is_a_stream_of_its_writer_alone(make):
    buffer = make(64, view=rb.Window(2))
    with buffer.writer() as writer, buffer.writer() as other:
        for step in range(2):
            for start, key in ((0, None), (10, "1"), (20, 1)):
                writer.add(steps(start + step), stream=key)
            other.add(steps(30 + step), stream=1)
        writer.extend(steps([12, 13]), stream="1")
        writer.extend(steps([2]))
    assert served(buffer) == [[0, 1], [1, 2], [10, 11], [11, 12], [12, 13], [20, 21], [30, 31]]


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_cut_ends_one_keys_trajectory(make, is_sent):
    buffer = make(64, view=rb.NStep(3, 1.0))
    writer = buffer.writer()
    for key, start in (("a", 0), ("b", 10)):
        writer.extend(steps([start, start + 1]), stream=key)
    if is_sent:
        writer.flush()
    writer.cut(stream="a")
    writer.cut(stream="never written")
    writer.add(steps(5), stream="a")
    writer.flush()
    assert served(buffer, "obs", "next_obs") == [(0, 2), (1, 2)]

    writer.close()
    assert [obs for obs, _ in served(buffer, "obs", "next_obs")] == [0, 1, 5, 10, 11]


@held_by(*BOTH, "shards")
def test_keys_that_are_over_are_forgotten_while_one_goes_on(make):
    buffer = make(8192, view=rb.Episodes())
    with buffer.writer() as writer:
        for agent in range(1000):
            writer.add(steps(-agent, terminated=[-999]), stream="elder")
            writer.extend(steps([1, 2], terminated=[2]), stream=agent)
        assert len(writer._lanes.keys) < 100
    lengths = buffer.epoch_batches(2000, fields="obs")[0].mask.sum(1)
    assert sorted(lengths.tolist()) == [2] * 1000 + [1000]


def test_cut_ends_a_stream_that_store_began(make):
    buffer = make(64, view=rb.NStep(3, 1.0))
    buffer.cut("before any row")
    buffer.store(steps([0, 1]), stream="a")
    buffer.store(steps([10]), stream="b")
    buffer.cut("a")
    buffer.store(steps([5]), stream="a")
    assert served(buffer, "obs", "next_obs") == [(0, 2), (1, 2)]


def test_a_key_is_a_string_or_an_integer_of_a_writer_without_streams():
    buffer = rb.Buffer(rb.Spec(8))
    with pytest.raises(rb.ConfigError, match="a string or an integer"):
        buffer.writer().add(steps(0), stream=1.5)
    with pytest.raises(rb.ConfigError, match="without streams="):
        buffer.writer(streams=2).add(steps([0, 1]), stream="a")
    assert len(buffer) == 0
