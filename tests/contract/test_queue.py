"""Queue: oldest first, each row once, with back-pressure."""

import threading
import time
from contextlib import closing, suppress

import pytest
import ray

import raybuffer as rb
from tests.contract.holders import BRIEFLY, BUFFERS, HANDLES, PATIENCE, UNSHARDED, held_by
from tests.contract.rows import assert_not_ready, distinct, first_batch, held, steps, write

QUEUE = rb.Queue()
ONE_SHARD_HANDLES = [name for name in HANDLES if name in UNSHARDED]


@held_by(*UNSHARDED)
def test_rows_leave_oldest_first_and_make_room(make):
    buffer = make(5, sampler=QUEUE)
    buffer.store(steps([0, 1]))
    for start in range(0, 15, 3):
        buffer.store(steps(range(start + 2, start + 5)))
        batch = buffer.sample(3)
        assert batch["obs"].tolist() == [start, start + 1, start + 2]
        assert batch.weights.tolist() == [1] * 3
        assert held(buffer) == [start + 3, start + 4]
    with pytest.raises(KeyError):
        buffer.get(batch.ids)


def test_a_read_waits_for_all_it_asks_for_and_takes_nothing_if_it_times_out(make):
    buffer = make(sampler=QUEUE)
    for value in range(3):
        buffer.store(steps([value]))
    assert_not_ready(buffer, 4)
    buffer.store(steps([3]))
    assert sorted(buffer.sample(4)["obs"].tolist()) == [0, 1, 2, 3]
    assert len(buffer) == 0
    assert_not_ready(buffer)


def test_get_and_epochs_remove_nothing(make):
    buffer = make(sampler=QUEUE)
    buffer.get(buffer.store(steps(range(4))))
    assert [len(batch) for batch in buffer.epoch_batches(4, 2)] == [4, 4]
    assert sorted(buffer.sample(4)["obs"].tolist()) == [0, 1, 2, 3]


@held_by(*UNSHARDED)
def test_a_write_that_does_not_fit_waits_and_evicts_nothing(make):
    buffer = make(4, sampler=QUEUE)
    buffer.store(steps([0, 1, 2]))
    with pytest.raises(rb.NotReady):
        buffer.store(steps([8, 9]), timeout=BRIEFLY)
    assert buffer.sample(1)["obs"].tolist() == [0]
    buffer.store(steps([3, 4]))
    assert held(buffer) == [1, 2, 3, 4]


def test_calls_larger_than_the_queue_are_refused_rather_than_left_waiting(make):
    buffer = make(4, sampler=QUEUE)
    for call in (lambda: buffer.store(steps(range(5)), timeout=1), lambda: buffer.sample(5)):
        with pytest.raises(ValueError) as raised:
            call()
        assert isinstance(raised.value, rb.Error)
    assert len(buffer) == 0


@held_by(*BUFFERS)
def test_a_step_that_a_full_buffer_refused_can_be_added_again(make):
    buffer = make(2, sampler=QUEUE)
    with buffer.writer() as writer:
        write(writer, [0, 1])
        with pytest.raises(rb.NotReady):
            writer.add(steps(2))
        assert buffer.sample(2)["obs"].tolist() == [0, 1]
        writer.add(steps(2))
    assert held(buffer) == [2]


@held_by(*ONE_SHARD_HANDLES)
def test_waiting_writes_land_in_order_as_reads_make_room(make):
    buffer = make(2, sampler=QUEUE)
    stores = [buffer.raw.store(steps([value, value + 1])) for value in (0, 2, 4)]
    assert ray.wait(stores[1:], timeout=BRIEFLY)[0] == []
    assert [buffer.sample(2)["obs"].tolist() for _ in stores] == [[0, 1], [2, 3], [4, 5]]
    assert [len(ids) for ids in ray.get(stores, timeout=PATIENCE)] == [2] * 3


@held_by(*HANDLES)
@pytest.mark.parametrize(("capacity", "n"), [(4, 4), (6, 1), (10, 8)])
@pytest.mark.parametrize("prefetch", [None, 3])
def test_writers_that_outrun_the_reader_lose_no_row(make, capacity, n, prefetch):
    buffer = make(capacity, sampler=QUEUE)

    def produce(start):
        with buffer.writer() as writer:
            write(writer, range(start, start + 5))
            writer.extend(steps(range(start + 5, start + 20)))

    producers = [threading.Thread(target=produce, args=(start,), daemon=True) for start in (0, 20)]
    for producer in producers:
        producer.start()
    with closing(buffer.batches(n, prefetch=prefetch)) as batches:
        read = [value for _ in range(40 // n) for value in next(batches)["obs"].tolist()]
    for producer in producers:
        producer.join()
    assert sorted(read) == list(range(40))
    if make.shards == 1:
        assert [value for value in read if value < 20] == list(range(20))


def test_a_queue_prefetches_only_when_told_to(make):
    buffer = make(sampler=QUEUE)
    buffer.store(steps(range(8)))
    first = first_batch(buffer, 2)["obs"].tolist()
    assert sorted(first + held(buffer)) == list(range(8))


def test_windows_do_not_overlap(make):
    buffer = make(view=rb.Window(3), sampler=QUEUE)
    with buffer.writer(streams=2) as writer:
        write(writer, [[step, 10 + step] for step in range(8)], terminated=[13])
        expected = [[0, 1, 2], [3, 4, 5], [10, 11, 12], [14, 15, 16]]
        assert [distinct(batch, "obs") for batch in buffer.epoch_batches(9)] == [expected]
        assert distinct(buffer.sample(4), "obs") == expected
        assert_not_ready(buffer)
        write(writer, [[8, 18]])
        assert buffer.sample(1)["obs"].tolist() == [[6, 7, 8]]


def test_padded_windows_serve_every_row_once(make):
    buffer = make(view=rb.Window(2, pad=True), sampler=QUEUE)
    buffer.store(steps(range(1, 7), terminated=[3]))
    assert distinct(buffer.sample(4), "obs") == [[1, 2], [3, 0], [4, 5], [6, 0]]
    assert len(buffer) == 0


@held_by(*UNSHARDED)
def test_rows_that_no_window_can_use_do_not_block_the_queue(make):
    buffer = make(4, view=rb.Window(3), sampler=QUEUE)
    for start in range(0, 12, 4):
        buffer.store(steps([100, 101], terminated=[101]), stream="too short")
        buffer.store(steps(range(start, start + 4)))
        assert buffer.sample(1)["obs"].tolist() == [[start, start + 1, start + 2]]


def test_n_step_rows_leave_once_each_with_their_returns(make):
    buffer = make(view=rb.NStep(2, 0.5), sampler=QUEUE)
    with buffer.writer() as writer:
        write(writer, range(3))
        assert distinct(buffer.sample(2), "obs", "reward") == [(0, 1.5), (1, 1.5)]
        assert_not_ready(buffer)
    assert distinct(buffer.sample(1), "obs", "reward", "discounts") == [(2, 1, 0.5)]


@held_by(*UNSHARDED)
def test_clear_empties_a_full_queue(make):
    buffer = make(2, sampler=QUEUE)
    buffer.store(steps([0, 1]))
    buffer.clear()
    buffer.store(steps([2, 3]))
    assert buffer.sample(2)["obs"].tolist() == [2, 3]


@held_by(*UNSHARDED)
def test_a_stalled_stream_goes_on_after_the_queue_has_turned_many_times(make):
    schema = {"obs": rb.Field((), "int64"), "text": rb.Field((None,), "int64", pad="edge")}
    buffer = make(6, schema, view=rb.Window(2), sampler=QUEUE)

    def store(stream, *values):
        return buffer.store({"obs": values, "text": [[v] * (v + 1) for v in values]}, stream=stream)

    first = store("stalled", 100)
    for start in range(0, 60, 2):
        store("busy", start, start + 1)
        assert buffer.sample(1)["text"][0, :, -1].tolist() == [start, start + 1]
    store("stalled", 101)
    batch = buffer.sample(1)
    assert (batch.ids.tolist(), batch["text"][0, :, -1].tolist()) == (first.tolist(), [100, 101])


def test_more_windows_than_the_queue_can_ever_hold_are_refused(make):
    with pytest.raises(rb.ConfigError):
        make(8, view=rb.Window(4), sampler=QUEUE).sample(5, timeout=BRIEFLY)


@held_by(*ONE_SHARD_HANDLES)
def test_no_window_joins_the_rows_either_side_of_a_store_that_failed(make):
    buffer = make(4, view=rb.Window(2), sampler=QUEUE)
    buffer.store(steps([0, 1, 2]), stream="only")
    failing = buffer.raw.store(steps([3, 4, 5]), stream="only", timeout=BRIEFLY)
    following = buffer.raw.store(steps([6, 7]), stream="only")
    with pytest.raises(rb.NotReady):
        ray.get(failing)
    assert buffer.sample(1)["obs"].tolist() == [[0, 1]]
    ray.get(following, timeout=PATIENCE)
    assert buffer.sample(1)["obs"].tolist() == [[6, 7]]


@held_by(*ONE_SHARD_HANDLES)
def test_a_reader_that_only_polls_still_lets_a_waiting_write_in(make):
    buffer = make(4, sampler=QUEUE)
    buffer.store(steps([0, 1, 2]))
    buffer.raw.store(steps([3, 4]))
    deadline, read = time.monotonic() + PATIENCE, []
    while not read and time.monotonic() < deadline:
        with suppress(rb.NotReady):
            read = buffer.sample(4, timeout=0)["obs"].tolist()
    assert read == [0, 1, 2, 3]
