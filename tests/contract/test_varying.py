"""Fields whose size varies from row to row, and `max_bytes`."""

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import BOTH, UNSHARDED, held_by
from tests.contract.rows import assert_same, both_reads, chances, held, served

BLOBS = {"obs": rb.Field((), "int64"), "blob": rb.Field((None,), "uint8")}


def blobs(values, size):
    return {"obs": list(values), "blob": [np.full(size, value, np.uint8) for value in values]}


def assert_blobs_whole(batch):
    assert all((blob == obs).all() for obs, blob in zip(batch["obs"], batch["blob"], strict=True))


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((None,), [(3,), (0,), (1,)]),
        ((2, None), [(2, 3), (2, 1), (2, 0)]),
        ((None, 3, None), [(1, 3, 4), (4, 3, 1), (2, 3, 2)]),
        ((None,), [(2,), (2,), (2,)]),
    ],
    ids=["first_axis", "last_axis", "two_axes", "equal_sizes"],
)
def test_an_unpadded_field_comes_back_as_a_list(make, shape, sizes):
    written = [torch.rand(size).bfloat16() for size in sizes]
    buffer = make(schema={"i": rb.Field((), "int8"), "x": rb.Field(shape, "bfloat16")})
    ids = buffer.store({"i": [0, 1, 2], "x": written})
    for batch in (buffer.get(ids), *both_reads(buffer, 9), *buffer.epoch_batches(2)):
        assert isinstance(batch["x"], list)
        assert (list(batch.data.keys()), batch.lengths) == (["i"], {})
        for i, value in zip(batch["i"], batch["x"], strict=True):
            assert_same(value, written[i])
            value.zero_()


@pytest.mark.parametrize(
    ("pad", "expected"),
    [("edge", [[1, 2, 2], [3, 4, 5], [0, 0, 0]]), ("zero", [[1, 2, 0], [3, 4, 5], [0, 0, 0]])],
)
def test_a_padded_field_is_stacked_to_the_longest_in_its_batch(make, pad, expected):
    buffer = make(schema={"obs": {"x": rb.Field((None,), "int16", pad=pad)}})
    rows = [[1, 2], [3, 4, 5], [], [9] * 20]
    ids = torch.cat([buffer.store({"obs": {"x": [row]}}) for row in rows])
    batch = buffer.get(ids[:3])
    assert_same(batch.data["obs", "x"], np.array(expected, np.int16))
    assert_same(batch.lengths["obs/x"], [2, 3, 0])
    assert buffer.get([]).lengths["obs/x"].shape == (0,)


@pytest.mark.parametrize(("pad", "mode"), [("edge", "edge"), ("zero", "constant")])
def test_several_axes_are_padded_each_to_its_own_longest(make, pad, mode):
    written = [np.random.default_rng(0).random(size) for size in [(1, 2, 4), (3, 2, 1), (2, 2, 2)]]
    buffer = make(schema={"x": rb.Field((None, 2, None), "float64", pad=pad)})
    batch = buffer.get(torch.cat([buffer.store({"x": [value]}) for value in written]))
    padded = [np.pad(v, [(0, 3 - len(v)), (0, 0), (0, 4 - v.shape[2])], mode) for v in written]
    assert_same(batch["x"], np.stack(padded))
    assert_same(batch.lengths["x"], [[1, 4], [3, 1], [2, 2]])


def test_rows_of_equal_size_may_be_written_as_one_array(make):
    buffer = make(schema={"x": rb.Field((None,), "int64", pad="zero")})
    assert buffer.get(buffer.store({"x": np.eye(2, dtype=int)}))["x"].tolist() == [[1, 0], [0, 1]]


def test_a_writer_takes_varying_fields_and_copies_them(make):
    buffer, reused = make(schema=BLOBS), np.full(1, 1, np.uint8)
    with buffer.writer() as writer:
        writer.add({"obs": 1, "blob": reused})
        reused[:] = 0
        writer.extend({"obs": [2, 3], "blob": [[2] * 2, [3] * 3]})
    with buffer.writer(streams=2) as writer:
        writer.add({"obs": [0, 4], "blob": [[0], [4] * 4]}, mask=[False, True])
        writer.extend({"obs": [[5, 6], [7, 8]], "blob": [[[5] * 5, [6] * 6], [[7] * 7, [8] * 8]]})
    batch = buffer.get(buffer.ids())
    assert sorted(blob.tolist() for blob in batch["blob"]) == [[n] * n for n in range(1, 9)]
    assert_blobs_whole(batch)


@pytest.mark.filterwarnings("ignore:store.. got a piece shorter")
def test_windows_of_varying_fields_have_a_time_axis(make):
    schema = {"edge": rb.Field((None,), "int64", pad="edge"), "list": rb.Field((None,), "int64")}
    buffer = make(schema=schema, view=rb.Window(3, pad=True))
    buffer.store(dict.fromkeys(schema, ([1], [2, 3])))
    (batch,) = buffer.epoch_batches(2)
    assert batch["edge"].tolist() == [[[1, 1], [2, 3], [0, 0]], [[2, 3], [0, 0], [0, 0]]]
    assert batch.lengths["edge"].tolist() == [[1, 2, 0], [2, 0, 0]]
    assert [step.tolist() for step in batch["list"][0]] == [[1], [2, 3], []]


@held_by(*BOTH)
@pytest.mark.parametrize(
    "bad",
    [
        [np.zeros((1, 2)), np.zeros((1, 3))],
        [np.zeros((1, 2)), np.zeros(2)],
        [np.zeros((1, 2))],
        [np.zeros((1, 2)), np.full((1, 2), 0.5)],
        [np.zeros((1, 2)), None],
        3,
    ],
    ids=["fixed_axis", "axes", "row_count", "value", "none", "scalar"],
)
def test_a_bad_varying_field_is_refused_whole(make, bad):
    buffer = make(schema={"obs": rb.Field((), "int64"), "tokens": rb.Field((None, 2), "int64")})
    with pytest.raises(rb.SchemaError, match="tokens"):
        buffer.store({"obs": [0, 1], "tokens": bad})
    assert len(buffer) == 0


@held_by(*UNSHARDED)
def test_capacity_is_exact_in_rows_however_large_they_grow(make):
    buffer = make(3, BLOBS)
    for value, size in enumerate([1, 10, 300_000, 0, 5_000_000, 7, 900_000, 1, 3_000_000, 2]):
        buffer.store(blobs([value], size))
        assert held(buffer) == list(range(value + 1))[-3:]
        assert len(buffer.get(buffer.ids())["blob"][-1]) == size
        for batch in both_reads(buffer, 3):
            assert_blobs_whole(batch)


def test_the_bytes_of_evicted_and_cleared_rows_are_given_up(make):
    buffer = make(4, BLOBS)
    for value in range(40):
        buffer.store(blobs([value], 10_000))
    assert 40_000 <= buffer.stats().bytes < 41_000
    buffer.clear()
    assert buffer.stats().bytes == 0


@held_by(*UNSHARDED)
@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()], ids=repr)
def test_one_big_row_evicts_several_under_max_bytes(make, sampler):
    buffer = make(100, BLOBS, max_bytes=55_000, sampler=sampler)
    buffer.store(blobs(range(8), 10_000))
    assert served(buffer) == [3, 4, 5, 6, 7]
    buffer.store(blobs([8], 30_000))
    assert chances(buffer) == pytest.approx(dict.fromkeys([6, 7, 8], 1 / 3))
    assert_blobs_whole(buffer.get(buffer.ids()))


@pytest.mark.parametrize("size", [None, 1000], ids=["varying", "fixed"])
def test_max_bytes_bounds_the_bytes_of_the_whole_buffer(make, size):
    buffer = make(100, BLOBS | {"blob": rb.Field((size,), "uint8")}, max_bytes=10_000)
    for start in range(0, 60, 3):
        buffer.store(blobs(range(start, start + 3), 1000))
        assert buffer.stats().bytes <= 10_000
    assert 8 <= len(buffer) <= 9
    assert 59 in held(buffer)


def test_a_row_larger_than_max_bytes_is_refused_and_evicts_nothing(make):
    buffer = make(100, BLOBS, max_bytes=10_000)
    buffer.store(blobs([1], 100))
    with pytest.raises(rb.Error, match="max_bytes"):
        buffer.store({"obs": [2, 3], "blob": [np.zeros(n, np.uint8) for n in (10, 10_001)]})
    assert held(buffer) == [1]
    assert buffer.stats().rejected_writes == 1


def test_steps_after_a_refused_one_arrive_without_a_flush(make):
    buffer = make(100, BLOBS, max_bytes=10_000)
    with buffer.writer() as writer:
        with pytest.raises(rb.Error, match="max_bytes"):
            writer.add({"obs": 1, "blob": np.zeros(10_001, np.uint8)})
        writer.add({"obs": 2, "blob": np.zeros(10, np.uint8)})
        assert buffer.sample(1)["obs"].tolist() == [2]
    assert buffer.stats().rejected_writes == 1


def test_a_step_larger_than_max_bytes_does_not_take_its_chunk_with_it(make):
    buffer = make(100, BLOBS, max_bytes=10_000)
    with pytest.raises(rb.Error, match="max_bytes"), buffer.writer() as writer:
        writer.add({"obs": 1, "blob": np.zeros(10, np.uint8)})
        writer.add({"obs": 2, "blob": np.zeros(10_001, np.uint8)})
    assert held(buffer) == [1]
