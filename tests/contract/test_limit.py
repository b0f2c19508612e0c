"""Limit: `min_size`, and the ratio of samples to inserts."""

import threading
import time
from contextlib import closing
from itertools import product

import pytest
import ray

import raybuffer as rb
from tests.contract.holders import BOTH, BRIEFLY, HANDLES, PATIENCE, held_by
from tests.contract.rows import assert_not_ready, first_batch, steps, write


def assert_write_waits(buffer):
    size = len(buffer)
    with pytest.raises(rb.NotReady):
        buffer.store(steps([-1, -1]), timeout=BRIEFLY)
    assert len(buffer) == size


def test_reads_wait_for_min_size_and_say_so(make):
    buffer = make(limit=rb.Limit(min_size=13))
    for start in (0, 6):
        buffer.store(steps(range(start, start + 6)))
    with pytest.raises(rb.NotReady, match=r"(?s)12.*13.*min_size"):
        buffer.sample(1, timeout=BRIEFLY)
    with pytest.raises(rb.NotReady):
        first_batch(buffer, 1, timeout=BRIEFLY)
    buffer.store(steps([12]))
    assert len(buffer.sample(100)) == 100
    buffer.clear()
    buffer.store(steps([0]))
    assert_not_ready(buffer)


def test_min_size_counts_drawable_samples_and_not_rows(make):
    buffer = make(view=rb.Window(4), limit=rb.Limit(min_size=2))
    buffer.store(steps(range(4)), stream="only")
    assert_not_ready(buffer)
    buffer.store(steps([4]), stream="only")
    assert len(buffer.sample(1)) == 1


def test_min_size_zero_still_waits_for_a_sample(make):
    assert_not_ready(make(limit=rb.Limit(min_size=0)))


def test_reads_wait_while_the_balance_is_below_minus_slack(make):
    buffer = make(limit=rb.Limit(min_size=4, samples_per_insert=2, slack=3))
    for _ in range(2):
        buffer.store(steps([0, 0]))  # balance 0
    buffer.sample(3)  # -3
    buffer.sample(4)  # admitted at the bound: -7
    assert_not_ready(buffer)
    buffer.store(steps([0]))  # -5
    with pytest.raises(rb.NotReady, match="samples_per_insert"):
        buffer.sample(1, timeout=BRIEFLY)
    buffer.store(steps([0]))  # -3
    buffer.sample(1)
    assert_not_ready(buffer)


def test_writes_wait_while_the_balance_is_above_slack(make):
    buffer = make(limit=rb.Limit(min_size=2, samples_per_insert=2, slack=4))
    buffer.store(steps(range(4)))  # balance 4
    buffer.store(steps(range(3)))  # admitted at the bound: 10
    assert_write_waits(buffer)
    buffer.sample(5)  # 5
    assert_write_waits(buffer)
    buffer.sample(1)  # 4
    buffer.store(steps([0]))
    assert len(buffer) == 8


def test_a_window_counts_as_one_sample_on_both_sides(make):
    buffer = make(view=rb.Window(5), limit=rb.Limit(samples_per_insert=1, slack=0))
    buffer.store(steps(range(7)))  # three windows: balance 2
    for _ in range(3):
        buffer.sample(1)
    assert_not_ready(buffer)


def test_evicted_rows_still_count_as_inserted(make):
    buffer = make(4, limit=rb.Limit(samples_per_insert=1, slack=0))
    for _ in range(12):
        buffer.store(steps([0]))
        buffer.sample(1)
    assert_not_ready(buffer)


@pytest.mark.parametrize("drawn", [0, 500])
def test_clear_zeroes_the_balance(make, drawn):
    buffer = make(limit=rb.Limit(samples_per_insert=10, slack=5))
    buffer.store(steps(range(20)))
    if drawn:
        buffer.sample(drawn)
    buffer.clear()
    buffer.store(steps([0]))
    assert len(buffer.sample(30)) == 30
    assert_not_ready(buffer)


def test_get_and_epochs_spend_no_credit_and_wait_for_none(make):
    buffer = make(limit=rb.Limit(samples_per_insert=1, slack=0))
    ids = buffer.store(steps(range(4)))  # balance 3
    for _ in range(2):
        assert len(buffer.get(ids)) == 4
        assert len(buffer.epoch_batches(4, 3)) == 3
        if buffer.stats().sampled == 0:
            buffer.sample(4)
    assert_not_ready(buffer)


def test_closing_a_reader_returns_the_credit_of_batches_not_taken(make):
    buffer = make(limit=rb.Limit(samples_per_insert=10, slack=0))
    buffer.store(steps(range(5)))  # balance 40
    first_batch(buffer, 10, prefetch=8)
    for _ in range(4):
        buffer.sample(10)
    assert_not_ready(buffer)


@held_by(*HANDLES)
def test_flush_does_not_wait_for_credit(make):
    buffer = make(limit=rb.Limit(samples_per_insert=1, slack=1))
    with buffer.writer(timeout=2) as writer:
        writer.extend(steps(range(10)))
        writer.flush()
        assert len(buffer) == 10


@held_by(*BOTH, "shards")
def test_a_writer_far_ahead_of_the_reader_is_held_back(make):
    buffer = make(1_000_000, limit=rb.Limit(samples_per_insert=1, slack=10))
    writer = buffer.writer(timeout=0.1)
    with pytest.raises(rb.NotReady, match="samples_per_insert"):
        for _ in range(20_000):
            writer.add(steps(0))
    assert len(buffer) < 5000


@held_by(*HANDLES)
def test_a_waiting_write_lands_when_a_read_makes_room(make):
    buffer = make(limit=rb.Limit(samples_per_insert=1, slack=1))
    buffer.store(steps(range(5)))
    waiting = buffer.raw.store(steps([5]))
    assert ray.wait([waiting], timeout=BRIEFLY)[0] == []
    buffer.sample(4)
    assert buffer.get(ray.get(waiting, timeout=PATIENCE))["obs"].tolist() == [5]


GRID = list(product([0.25, 8], [None, 0], [1, 64], [1, 50]))


@held_by("buffer")
@pytest.mark.parametrize("view", [rb.Rows(), rb.Window(4), rb.NStep(3, 0.9)], ids=repr)
def test_one_side_or_the_other_can_always_go_on(make, view):
    for ratio, slack, n, chunk in GRID:
        buffer = make(view=view, limit=rb.Limit(10, ratio, slack))
        for _ in range(30):
            try:
                buffer.sample(n)
            except rb.NotReady:
                buffer.store(steps(range(chunk)), stream="only")
        assert buffer.stats().sampled > 0


@held_by("handle", "handle_calls", "shards")
@pytest.mark.parametrize("prefetch", [None, 0, 16])
@pytest.mark.parametrize(("n", "chunk"), [(1, 1), (1, 50), (64, 1), (64, 50)])
@pytest.mark.parametrize("slack", [None, 0])
def test_no_batch_size_chunk_size_or_prefetch_deadlocks(make, slack, n, chunk, prefetch):
    ratio, n_batches = n / 4, 10
    buffer, stop = make(limit=rb.Limit(10, ratio, slack)), threading.Event()
    writer = buffer.writer()

    def produce():
        while not stop.is_set():
            writer.extend(steps(range(chunk)))
            writer.flush()

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    with closing(buffer.batches(n, prefetch=prefetch, timeout=5)) as batches:
        for _ in range(n_batches):
            next(batches)
    stop.set()
    stats = buffer.stats()
    deadline = time.monotonic() + PATIENCE
    while producer.is_alive() and time.monotonic() < deadline:
        buffer.clear()  # lets a waiting write through
        producer.join(0.01)
    writer.close()
    assert stats.sampled == n * n_batches
    if slack == 0:
        assert ratio * (stats.stored - 10) - stats.sampled >= -n


@held_by(*HANDLES)
def test_a_prefetching_reader_takes_what_credit_there_is(make):
    buffer = make(limit=rb.Limit(samples_per_insert=4, slack=0))
    with closing(buffer.batches(4, prefetch=32, timeout=2)) as batches, buffer.writer() as writer:
        for value in range(6):
            write(writer, [value])
            assert len(next(batches)) == 4
