"""What only a handle has: ObjectRefs, calls that wait, copies and threads."""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import ray

import raybuffer as rb
from raybuffer.service.client import remote
from tests.contract.holders import BRIEFLY, PATIENCE, Resolved, held_by
from tests.contract.rows import first_batch, held, served, steps, write

pytestmark = held_by("handle", "shards")


def test_verbs_give_real_object_refs(make, tmp_path):
    handle = make().raw
    stored = handle.store(steps(range(4)))
    refs = [stored, handle.sample(2), handle.get(ray.get(stored)), handle.ids(), *handle.epochs(2)]
    refs += [handle.stats(), handle.save(tmp_path / "saved")]
    assert ray.wait(refs, num_returns=len(refs), timeout=PATIENCE)[1] == []
    assert {type(ref) for ref in [*refs, handle.clear()]} == {ray.ObjectRef}


def test_a_ref_can_be_awaited_and_every_get_of_it_is_a_copy(make):
    async def wait_for(ref):
        return await ref

    handle = make().raw
    handle.store(steps([3]))
    ref = handle.sample(2)
    asyncio.run(wait_for(ref))["obs"].zero_()
    assert ray.get(ref)["obs"].tolist() == [3, 3]


def test_a_waiting_sample_holds_up_no_later_call(make):
    buffer = make(sampler=rb.Uniform(replace=False))
    waiting = buffer.raw.sample(3)
    buffer.store(steps([0, 1]))
    assert len(buffer.sample(2)) == buffer.stats().size == 2
    assert ray.wait([waiting], timeout=BRIEFLY)[0] == []
    buffer.store(steps([2]))
    assert sorted(ray.get(waiting, timeout=PATIENCE)["obs"].tolist()) == [0, 1, 2]


def test_a_read_sees_the_handles_earlier_stores(make):
    buffer = make(1000)
    for turn in range(1, 11):
        for _ in range(10):
            buffer.raw.store(steps([turn]))
        count = [len, lambda b: len(b.ids()), lambda b: len(b.epochs(1))][turn % 3]
        assert count(buffer) == 10 * turn


def test_a_draw_sees_a_clear_and_a_store_that_were_not_awaited(make):
    buffer = make()
    for value in range(10):
        buffer.raw.clear()
        buffer.raw.store(steps([value]))
        batch = buffer.sample(8) if value % 2 else first_batch(buffer, 8)
        assert batch["obs"].tolist() == [value] * 8


def test_stores_that_were_not_awaited_keep_their_streams_order(make):
    buffer = make(200, view=rb.Window(60))
    for value in range(60):
        buffer.raw.store(steps([value]), stream="only")
    assert served(buffer) == [list(range(60))]


def test_stream_names_are_private_to_one_copy_of_a_handle(make):
    buffer = make(view=rb.Window(2))
    twin = Resolved(pickle.loads(pickle.dumps(buffer.raw)))
    for step in range(2):
        buffer.store(steps([step]), stream="same")
        twin.store(steps([10 + step]), stream="same")
    assert served(buffer) == [[0, 1], [10, 11]]


def test_a_failed_store_whose_ref_was_dropped_is_logged_and_counted(make, caplog):
    buffer = make(2, sampler=rb.Queue())
    buffer.store(steps([0, 1]))
    buffer.raw.store(steps([2]), timeout=0)
    deadline = time.monotonic() + PATIENCE
    while not (buffer.stats().rejected_writes == 1 and "queue" in caplog.text):
        assert time.monotonic() < deadline
    assert sorted(held(buffer)) == [0, 1]


def test_a_priority_update_goes_out_with_no_further_call(make):
    buffer = make(sampler=rb.Prioritized(eps=0))
    ids = buffer.store(steps([0, 1]))
    twin = pickle.loads(pickle.dumps(buffer.raw))
    twin.update_priorities(ids, [0, 1])
    deadline = time.monotonic() + PATIENCE
    while 0 in buffer.sample(64)["obs"]:
        assert time.monotonic() < deadline


def test_one_handle_serves_many_threads(make):
    buffer = make(2000, view=rb.Window(2), sampler=rb.Prioritized())

    def work(start):
        with buffer.writer() as writer:
            for value in range(start, start + 10):
                buffer.store(steps([value]), stream=str(start))
                write(writer, [value + 50])
                if value > start:
                    batch = buffer.sample(8)
                    assert (batch["obs"].diff() == 1).all()
                    buffer.update_priorities(batch.ids, batch.weights)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 400, 100)))
    assert sorted(held(buffer)) == [s + step for s in range(0, 400, 50) for step in range(10)]


def test_threads_that_share_a_new_handle_join_no_window_across_a_gap(make):
    buffer = make(4000, view=rb.Window(2))
    for turn in range(10):
        twin = pickle.loads(pickle.dumps(buffer.raw))

        def work(start, twin=twin):
            ray.get([twin.store(steps([start + step]), stream=start) for step in range(8)])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(100 * turn, 100 * turn + 40, 10)))
    windows = served(buffer)
    assert len(windows) == 10 * 4 * 7 and all(later == first + 1 for first, later in windows)


def test_a_later_write_does_not_overtake_a_get(make):
    buffer = make(4)
    buffer.get(buffer.store(steps(range(4))))  # which compiles its loops
    for start in range(4, 40, 8):
        earlier = buffer.raw.get(buffer.store(steps(range(start, start + 4))))
        buffer.raw.store(steps(range(start + 4, start + 8)))
        assert ray.get(earlier)["obs"].tolist() == list(range(start, start + 4))


def test_a_cancelled_sample_takes_no_row_from_a_queue(make):
    buffer = make(sampler=rb.Queue())
    cancelled, deadline = buffer.raw.sample(4), time.monotonic() + PATIENCE
    while not ray.wait([cancelled], timeout=0.1)[0]:  # an older Ray misses a call on its way
        ray.cancel(cancelled)
        assert time.monotonic() < deadline
    buffer.store(steps(range(4)))
    time.sleep(0.1)
    assert sorted(buffer.sample(4)["obs"].tolist()) == [0, 1, 2, 3]


def test_a_sample_that_is_cancelled_as_its_rows_come_loses_none(make):
    handle = make(sampler=rb.Queue()).raw
    for start in range(0, 20, 2):
        ref = handle.sample(2)
        time.sleep(0.02)
        ray.cancel(ref)
        handle.store(steps([start, start + 1]))
        try:
            batch = ray.get(ref, timeout=PATIENCE)
        except ray.exceptions.TaskCancelledError:
            batch = ray.get(handle.sample(2, timeout=PATIENCE))
        assert sorted(batch["obs"].tolist()) == [start, start + 1]


def test_refs_that_nobody_waits_for_are_bounded(make, monkeypatch):
    monkeypatch.setattr(remote, "MOST_UNACKNOWLEDGED_CALLS", 8)
    handle = make().raw
    refs = [handle.store(steps([value])) for value in range(300)]
    assert len(ray.wait(refs, num_returns=300, timeout=0)[1]) <= 2 * 8
