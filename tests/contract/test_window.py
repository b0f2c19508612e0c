"""Windows: consecutive steps of one stream."""

import warnings

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import BOTH, UNSHARDED, held_by
from tests.contract.rows import assert_not_ready, both_reads, distinct, served, steps, write


def test_a_batch_of_windows_has_a_time_axis(make):
    buffer = make(view=rb.Window(3))
    ids = buffer.store({"obs": {"image": np.arange(20).reshape(5, 2, 2)}})
    for batch in both_reads(buffer, 7):
        images = batch.data["obs", "image"]
        assert (len(batch), images.shape, batch.data.batch_size) == (7, (7, 3, 2, 2), (7, 3))
        assert images.is_contiguous()
        assert batch.ids.shape == batch.weights.shape == batch.probabilities.shape == (7,)
        assert batch.probabilities.tolist() == pytest.approx([1 / 3] * 7)
        assert torch.equal(buffer.get(batch.ids).data["obs", "image"], images[:, 0])
        assert batch.mask is None
    assert buffer.get(ids).data["obs", "image"].shape == (5, 2, 2)


def test_a_window_of_one_step_keeps_its_time_axis(make):
    buffer = make(view=rb.Window(1))
    buffer.store(steps([1, 2]))
    assert served(buffer) == [[1], [2]]


@pytest.mark.parametrize(
    "flag",
    [
        *("terminated", "truncated", "done"),
        rb.Field((), "bool", role="terminated"),
        rb.Field((1,), "float32", role="truncated"),
        rb.Field((), "int64", role="done"),
    ],
    ids=lambda flag: flag if isinstance(flag, str) else f"role_{flag.role}",
)
def test_a_window_may_end_where_its_episode_does_but_not_go_past(make, flag):
    name, field = (flag, rb.Field((), "bool")) if isinstance(flag, str) else ("over", flag)
    buffer = make(schema={"obs": rb.Field((), "int64"), name: field}, view=rb.Window(3))
    ends = np.isin(range(9), [3, 5]).reshape(9, *field.shape)
    buffer.store({"obs": np.arange(9), name: ends})
    assert served(buffer) == [[0, 1, 2], [1, 2, 3], [6, 7, 8]]


def test_a_nested_field_may_have_a_role(make):
    schema = {"obs": rb.Field((), "int64"), "next": {"done": rb.Field((1,), "bool", role="done")}}
    buffer = make(schema=schema, view=rb.Window(2))
    buffer.store({"obs": [0, 1, 2, 3], "next": {"done": [[False], [True], [False], [False]]}})
    assert served(buffer) == [[0, 1], [2, 3]]


def test_cross_episodes_ignores_end_flags_but_not_cuts(make):
    buffer = make(view=rb.Window(3, cross_episodes=True))
    with buffer.writer() as writer:
        write(writer, [0, 1], terminated=[1])
        write(writer, [2, 3], truncated=[2])
        writer.cut()
        write(writer, [4, 5, 6])
    assert served(buffer) == [[0, 1, 2], [1, 2, 3], [4, 5, 6]]


def test_each_store_is_a_trajectory_of_its_own(make):
    buffer = make(view=rb.Window(2))
    buffer.store(steps([0, 1]))
    buffer.store(steps([2, 3]))
    assert served(buffer) == [[0, 1], [2, 3]]


def test_stores_that_name_a_stream_continue_it(make):
    buffer = make(view=rb.Window(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for step in range(4):
            buffer.store(steps([step]), stream="left")
            buffer.store(steps([10 + step], terminated=[10]), stream="right")
    assert served(buffer) == [[0, 1, 2], [1, 2, 3], [11, 12, 13]]


@held_by(*BOTH)
@pytest.mark.parametrize("view", [rb.Window(3), rb.NStep(3, 0.9)], ids=repr)
def test_pieces_too_short_for_the_view_bring_a_warning(make, view):
    buffer = make(1000, view=view)
    with pytest.warns(UserWarning, match=r"writer\(\)"):
        for value in range(100):
            buffer.raw.store(steps([value]))


def test_padding_serves_the_windows_that_an_end_cuts_short(make):
    buffer = make(view=rb.Window(3, pad=True))
    with buffer.writer() as writer:
        write(writer, [1, 2, 3, 4, 5, 6], terminated=[3], truncated=[4])
        assert served(buffer, "obs", "reward", "terminated", "mask") == [
            ([1, 2, 3], [1, 1, 1], [False, False, True], [True, True, True]),
            ([2, 3, 0], [1, 1, 0], [False, True, False], [True, True, False]),
            ([3, 0, 0], [1, 0, 0], [True, False, False], [True, False, False]),
            ([4, 0, 0], [1, 0, 0], [False, False, False], [True, False, False]),
        ]
        assert buffer.sample(1).mask.dtype == torch.bool
    assert served(buffer)[4:] == [[5, 6, 0], [6, 0, 0]]


def test_windows_that_cross_episodes_are_padded_only_at_a_cut(make):
    buffer = make(view=rb.Window(2, cross_episodes=True, pad=True))
    buffer.store(steps([1, 2, 3], terminated=[1]))
    assert served(buffer) == [[1, 2], [2, 3], [3, 0]]


@held_by(*UNSHARDED)
@pytest.mark.parametrize("pad", [False, True])
def test_a_slow_stream_whose_rows_were_evicted_leaves_other_rows_alone(make, pad):
    buffer = make(4, view=rb.Window(2, pad=pad))
    with buffer.writer() as slow, buffer.writer() as fast, buffer.writer() as gone:
        write(gone, [200])
        write(slow, [100])
        write(fast, range(1, 7))
        gone.close()
        write(slow, [101])
        assert served(buffer) == [[4, 5], [5, 6]]
        write(slow, [102])
        assert served(buffer) == [[5, 6], [101, 102]]


@held_by(*UNSHARDED)
def test_a_window_may_be_as_long_as_the_buffer(make):
    buffer = make(5, view=rb.Window(5))
    buffer.store(steps(range(13)))
    assert served(buffer) == [[8, 9, 10, 11, 12]]


@held_by(*BOTH)
def test_more_streams_than_the_buffer_has_room_for_are_reported(make):
    buffer = make(8, view=rb.Window(4))
    with (
        warnings.catch_warnings(record=True) as caught,
        pytest.raises(rb.Error) as raised,
        buffer.writer(streams=4) as writer,
    ):
        warnings.simplefilter("always")
        write(writer, np.arange(40).reshape(10, 4))
        buffer.sample(1, timeout=0)
    assert "streams" in " ".join([str(raised.value), *(str(each.message) for each in caught)])


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (1, [[1], [2], [3], [4], [5], [6]]),
        (2, [[1, 2], [2, 3], [3, 4], [5, 6]]),
        (4, [[1, 2, 3, 4]]),
    ],
)
def test_one_call_may_ask_for_another_length(make, length, expected):
    buffer = make(view=rb.Window(3))
    buffer.store(steps(range(1, 7), terminated=[4]))
    batch = buffer.sample(300, view=rb.Window(length))
    assert distinct(batch, "obs") == expected
    assert batch.probabilities.tolist() == pytest.approx([1 / len(expected)] * 300)
    assert served(buffer) == [[1, 2, 3], [2, 3, 4]]


def test_one_call_waits_for_its_own_length_and_not_the_specs(make):
    buffer = make(view=rb.Window(3))
    buffer.store(steps([0, 1]), stream="only")
    assert buffer.sample(1, view=rb.Window(2))["obs"].tolist() == [[0, 1]]
    buffer.store(steps([2]), stream="only")
    assert_not_ready(buffer, view=rb.Window(4))


@held_by(*BOTH)
@pytest.mark.parametrize("sampler", [rb.Prioritized(), rb.Queue()], ids=repr)
def test_a_view_for_one_call_needs_uniform(make, sampler):
    buffer = make(view=rb.Window(2), sampler=sampler)
    with pytest.raises(rb.ConfigError, match="Uniform"):
        buffer.raw.sample(1, view=rb.Window(3))


@held_by(*BOTH, "shards")
@pytest.mark.parametrize("view", [rb.NStep(2, 0.5), rb.Window(65), rb.Window(2, True)], ids=repr)
def test_a_view_for_one_call_that_cannot_work_is_refused(make, view):
    with pytest.raises(rb.ConfigError):
        make(64, view=rb.Window(2)).sample(1, view=view, timeout=1)
