"""Writers: streams, masks, cuts, flushing."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import raybuffer as rb
from tests.contract.holders import BOTH, UNSHARDED, held_by
from tests.contract.rows import STEP, chances, held, served, steps, write

PAIRS = rb.Window(2)


@held_by(*UNSHARDED)
def test_a_writer_stores_every_row_in_order(make):
    buffer = make(5000)
    with buffer.writer() as writer:
        assert isinstance(writer, rb.Writer)
        write(writer, range(1500))
        assert len(buffer) == 1500
        writer.add(steps(1500))
        writer.extend(steps(range(1501, 4000)))
        writer.add(steps(4000))
    assert held(buffer) == list(range(4001))


@held_by(*UNSHARDED)
def test_a_writer_may_outrun_a_small_buffer(make):
    buffer = make(4, view=PAIRS)
    with buffer.writer() as writer:
        write(writer, range(50))
        writer.extend(steps(range(50, 100)))
    assert served(buffer) == [[96, 97], [97, 98], [98, 99]]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_input_is_copied_before_add_returns(make, convert):
    buffer, reused = make(), convert(np.zeros((1, 2), np.float32))
    with buffer.writer() as writer:
        for _ in range(2):
            writer.add({"x": reused[0]})
            reused += 1
            writer.extend({"x": reused})
            reused += 1
    assert sorted(held(buffer, "x")) == [[value] * 2 for value in range(4)]


def test_a_writer_takes_nested_dicts_and_tensordicts(make):
    buffer = make()
    with buffer.writer() as writer:
        writer.add({"obs": {"arm": [0.0, 1.0]}})
        writer.add(TensorDict({"obs": {"arm": torch.tensor([2.0, 3.0])}}))
        writer.extend(TensorDict({"obs": {"arm": torch.tensor([[4.0, 5.0]])}}, [1]))
    assert sorted(held(buffer, ("obs", "arm"))) == [[0, 1], [2, 3], [4, 5]]


def test_a_trajectory_continues_over_calls_and_flushes(make):
    buffer = make(view=rb.Window(4))
    with buffer.writer() as writer:
        write(writer, [0])
        writer.extend(steps([1, 2]))
        writer.flush()
        assert served(buffer) == []
        write(writer, [3, 4])
        assert served(buffer) == [[0, 1, 2, 3], [1, 2, 3, 4]]


def test_each_environment_is_a_stream(make):
    buffer = make(view=PAIRS)
    with buffer.writer(streams=3) as writer:
        writer.add(steps([0, 10, 20]))
        writer.extend(steps([[1, 11, 21], [2, 12, 22]], terminated=[11]))
    assert served(buffer) == [[0, 1], [1, 2], [10, 11], [20, 21], [21, 22]]


def test_one_stream_still_has_its_axis(make):
    buffer = make(view=PAIRS)
    with buffer.writer(streams=1) as writer:
        writer.add(steps([0]))
        writer.extend(steps([[1], [2]]))
    assert served(buffer) == [[0, 1], [1, 2]]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_mask_leaves_environments_out_without_ending_them(make, kind):
    buffer = make(view=PAIRS)
    with buffer.writer(streams=2) as writer:
        writer.add(steps([0, 10]))
        writer.add(steps([1, -1], terminated=[-1]), mask=kind([True, False]))
        writer.add(steps([-1, -1]), mask=kind([False, False]))
        writer.add(steps([2, 11]), mask=kind([True, True]))
    assert len(buffer) == 5
    assert served(buffer) == [[0, 1], [1, 2], [10, 11]]


@pytest.mark.parametrize("flushed", [False, True])
def test_a_cut_ends_a_trajectory_without_marking_it(make, flushed):
    buffer = make(view=PAIRS)
    with buffer.writer() as writer:
        writer.cut()
        writer.extend(steps([0, 1]))
        if flushed:
            writer.flush()
        writer.cut()
        writer.cut()
        writer.extend(steps([2, 3]))
    assert served(buffer) == [[0, 1], [2, 3]]
    assert held(buffer, "terminated") == held(buffer, "truncated") == [False] * 4


@pytest.mark.parametrize("flushed", [False, True])
def test_a_cut_with_a_mask_ends_only_those_streams(make, flushed):
    buffer = make(view=PAIRS)
    with buffer.writer(streams=3) as writer:
        writer.add(steps([0, 10, 20]))
        if flushed:
            writer.flush()
        writer.add(steps([1, -1, 21]), mask=[True, False, True])
        writer.cut([False, True, True])
        writer.add(steps([2, 11, 22]))
    assert served(buffer) == [[0, 1], [1, 2], [20, 21]]


def test_close_cuts_and_flushes(make):
    buffer = make(view=rb.Window(2, pad=True))
    writer = buffer.writer()
    write(writer, [1, 2])
    assert served(buffer) == [[1, 2]]
    writer.close()
    writer.close()
    assert served(buffer) == [[1, 2], [2, 0]]


def test_rows_added_before_an_exception_are_kept(make):
    buffer = make()
    with pytest.raises(ZeroDivisionError), buffer.writer() as writer:
        writer.add(steps(1))
        raise ZeroDivisionError
    assert held(buffer) == [1]


@held_by(*BOTH)
def test_a_closed_writer_refuses_rows(make):
    buffer = make()
    with buffer.writer() as writer:
        writer.add(steps(1))
    for call in (lambda: writer.add(steps(2)), lambda: writer.extend(steps([2]))):
        with pytest.raises(rb.Error, match="closed"):
            call()
    assert held(buffer) == [1]


def test_unsent_rows_go_out_with_no_further_call(make):
    buffer = make(limit=rb.Limit(min_size=2))
    with buffer.writer() as writer:
        writer.add(steps(1))
        writer.add(steps(2))
        assert set(buffer.sample(64, timeout=2)["obs"].tolist()) == {1, 2}


def test_a_refused_step_leaves_its_trajectory_as_it_was(make):
    buffer = make(schema=STEP, view=PAIRS, sampler=rb.Prioritized())
    ended = steps(9, terminated=[9])
    with buffer.writer() as writer:
        writer.add(steps(0))
        for name, row in [
            ("truncated", ended | {"truncated": 2}),
            ("reward", ended | {"reward": np.zeros(1, np.float32)}),
            ("next_obs", {name: value for name, value in ended.items() if name != "next_obs"}),
            ("extra", ended | {"extra": 1}),
        ]:
            with pytest.raises(rb.SchemaError, match=name):
                writer.add(row)
        with pytest.raises(rb.SchemaError, match="priorities"):
            writer.add(ended, priorities=-1)
        writer.add(steps(1))
    assert (len(buffer), served(buffer)) == (2, [[0, 1]])


@held_by(*BOTH)
def test_nothing_is_broadcast_over_streams_or_within_a_row(make):
    buffer = make(schema={"x": rb.Field((3,), "float32")})
    with buffer.writer() as writer:
        for value in (1.0, np.float32(1), np.ones(1, "f4"), np.ones((1, 3), "f4"), torch.ones(1)):
            with pytest.raises(rb.SchemaError, match='"x"'):
                writer.add({"x": value})
    with buffer.writer(streams=2) as writer:
        for shape in [(3,), (1, 3), (3, 3), (2, 1)]:
            with pytest.raises(rb.SchemaError, match='"x"'):
                writer.add({"x": np.ones(shape, np.float32)})
            with pytest.raises(rb.SchemaError, match='"x"'):
                writer.extend({"x": np.ones((2, *shape), np.float32)})
    assert len(buffer) == 0


@held_by(*BOTH)
@pytest.mark.parametrize("mask", [[True], [True] * 3, True, [0, 2], "ab"], ids=repr)
def test_a_mask_needs_one_boolean_a_stream(make, mask):
    buffer = make()
    with buffer.writer(streams=2) as writer:
        with pytest.raises(rb.SchemaError, match="mask"):
            writer.add(steps([0, 1]), mask=mask)
        with pytest.raises(rb.SchemaError, match="mask"):
            writer.cut(mask)
    assert len(buffer) == 0


def test_add_and_extend_take_priorities(make):
    buffer = make(sampler=rb.Prioritized(alpha=1, eps=0))
    with buffer.writer() as writer:
        writer.add(steps(1), priorities=1)
        writer.extend(steps([2, 3]), priorities=[2, 3])
    with buffer.writer(streams=2) as writer:
        writer.add(steps([-1, 4]), mask=[False, True], priorities=[99, 4])
        writer.extend(steps([[5, 6], [7, 8]]), priorities=torch.tensor([[5.0, 6], [7, 8]]))
    assert chances(buffer) == pytest.approx({value: value / 36 for value in range(1, 9)})


def test_a_trajectory_does_not_reach_back_past_clear(make):
    buffer = make(view=PAIRS)
    with buffer.writer() as writer:
        write(writer, [0, 1])
        buffer.clear()
        write(writer, [2, 3])
    assert served(buffer) == [[2, 3]]


def test_a_writer_whose_schema_lost_the_race_stores_nothing(make):
    buffer = make()
    late = buffer.writer()
    buffer.store(steps([1]))
    with pytest.raises(rb.SchemaError):
        late.add({"other": 1.0})
        late.flush()
    assert held(buffer) == [1]


def test_a_cut_after_a_flush_releases_the_tail_of_every_stream(make):
    buffer = make(view=rb.Window(2, pad=True))
    with buffer.writer(streams=4) as writer:
        write(writer, [[1, 2, 3, 4]])
        writer.cut()
        writer.flush()
        assert served(buffer) == [[1, 0], [2, 0], [3, 0], [4, 0]]
