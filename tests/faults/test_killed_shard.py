"""`kill -9` of a shard loses nothing, repeats nothing, and needs no code from the user."""

import itertools
import time
from contextlib import closing

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.service.client import client, reader
from tests.faults.kills import (
    eventually,
    inside,
    kill,
    kill_after_commit,
    process_of,
    restarts,
    shard_of,
)
from tests.faults.rows import PATIENCE, get, held, numbers, rows, schema


def windows(starts):
    return [[start, start + 1, start + 2] for start in starts]


@pytest.mark.parametrize("storage", ["cpu", "disk"])
def test_rows_links_and_priorities_survive_and_every_client_carries_on(serve, tmp_path, storage):
    storage = rb.Disk(tmp_path) if storage == "disk" else storage
    sampler = rb.Prioritized(alpha=1, eps=0)
    replay = serve(rb.Spec(200, schema(), rb.Window(3), sampler, storage=storage))
    get(replay.store(rows(range(5000, 5150))))  # so that the ring wraps
    writer = replay.writer(streams=2, timeout=PATIENCE)
    steps = np.arange(100)[:, None] + [0, 1000]
    writer.extend(rows(steps[:60]), priorities=steps[:60] + 1.0)
    writer.flush()
    before = held(replay)
    replay.update_priorities(list(before), [number + 2.0 for number in before.values()])
    epoch = iter(replay.epochs(50))
    passed = numbers(get(next(epoch)))
    batches = replay.batches(32, timeout=PATIENCE)
    for _ in range(5):
        next(batches)

    kill(process_of(shard_of(replay)))

    assert held(replay) == before
    passed += [window for ref in epoch for window in numbers(get(ref))]
    assert passed == windows([*range(5070, 5148), *steps[:58].ravel()])

    kill_after_commit(replay, 0, calls=3)
    for start in range(60, 100, 4):
        writer.extend(rows(steps[start : start + 4]), priorities=steps[start : start + 4] + 2.0)
        time.sleep(0.1)  # a chunk each, and none waited for
    writer.flush()

    assert list(held(replay).values()) == steps.ravel().tolist()
    starts = steps[:98].ravel()
    assert numbers(get(next(iter(replay.epochs(1000))))) == windows(starts)
    with closing(batches):
        fresh = list(itertools.islice(batches, 200))[-1]  # past what was drawn ahead
    for batch in (fresh, get(replay.sample(500))):
        first = batch["number"][:, 0].numpy()
        assert numbers(batch) == windows(first)
        assert batch.probabilities.numpy() == pytest.approx((first + 2) / (starts + 2).sum())
    assert restarts(replay) == [2]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_queues_stores_and_reads_take_effect_once(serve, shards):
    replay = serve(rb.Spec(1000, schema(), sampler=rb.Queue()), rb.Placement(shards))
    waiting = replay.sample(10)

    kill_after_commit(replay, shards - 1, calls=12)
    stores = [replay.store(rows(range(start, start + 10))) for start in range(0, 400, 10)]
    ids = [row_id for ref in stores for row_id in get(ref).tolist()]
    batches = [get(waiting)]
    assert len(replay) == 390

    kill_after_commit(replay, 0, calls=6)
    batches += [get(ref) for ref in [replay.sample(10) for _ in range(19)]]
    kill_after_commit(replay, shards - 1, calls=3)
    with closing(replay.batches(10, timeout=PATIENCE)) as stream:
        batches += itertools.islice(stream, 20)

    read = [pair for b in batches for pair in zip(numbers(b), b.ids.tolist(), strict=True)]
    assert (read if shards == 1 else sorted(read)) == list(enumerate(ids))
    stats = get(replay.stats())
    assert (stats.size, stats.stored, stats.sampled, stats.restarts) == (0, 400, 400, 3)


def test_waiting_calls_carry_on_though_the_calls_before_them_gave_up(serve):
    replay = serve(rb.Spec(10, schema(), sampler=rb.Queue()))
    get(replay.store(rows(range(6))))
    # Neither a write of six nor a read of seven can go ahead, unless the other waits too.
    refused, store = (replay.store(rows(range(6, 12)), timeout=t) for t in (0.3, None))
    with pytest.raises(rb.NotReady):
        get(refused)
    kill(process_of(shard_of(replay)))
    assert numbers(get(replay.sample(6))) == list(range(6))
    get(store)

    refused, read = (replay.sample(7, timeout=t) for t in (0.3, None))
    with pytest.raises(rb.NotReady):
        get(refused)
    kill(process_of(shard_of(replay)))
    get(replay.store(rows([12])))
    assert numbers(get(read)) == list(range(6, 13))


def test_a_queue_loses_no_rows_to_a_shard_that_is_slow_to_come_back(serve, monkeypatch):
    replay = serve(rb.Spec(100, schema(), sampler=rb.Queue(), seed=0), rb.Placement(2))
    get(replay.store(rows(range(100))))
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0)

    kill_after_commit(replay, 1, calls=1)
    read = numbers(get(replay.sample(20)))

    assert restarts(replay) == [0, 1]
    assert sorted([*read, *held(replay).values()]) == list(range(100))


def test_reads_that_went_on_without_a_shard_do_not_hold_it_up_once_it_is_back(serve, monkeypatch):
    limit = rb.Limit(samples_per_insert=100)
    replay = serve(rb.Spec(100, schema(), limit=limit), rb.Placement(2))
    get(replay.store(rows(range(100))))
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0)
    replay._client._own_shard = 1  # so that no count is left with the shard that dies
    doomed = process_of(shard_of(replay, 0))  # it gives the turns in which reads are admitted
    doomed.suspend()
    reads = [replay.sample(10) for _ in range(6)]
    eventually(replay._client._turns.locked)

    kill(doomed)

    assert [len(batch) for batch in get(reads)] == [10] * 6
    assert restarts(replay) == [1, 0]
    eventually(lambda: inside(shard_of(replay, 0), lambda it: not it.shard._turns))
    assert get(replay.stats()).sampled == 60


def test_a_tiny_ring_under_heavy_writes_gives_no_torn_row_through_shared_memory(
    pooled, monkeypatch
):
    monkeypatch.setattr(reader, "_BLOCKS_UNMAPPED", 0)  # or it would soon give up on the mapping
    words = 1 << 15  # a row takes long enough to copy that a write often lands on it meanwhile
    replay = pooled(rb.Spec(8, schema(words)))
    stores, mapped, written = [replay.store(rows(range(8), words))], 0, 8
    overtaken = False
    deadline = time.monotonic() + PATIENCE
    with closing(replay.batches(8, timeout=PATIENCE)) as batches:
        while mapped < 600:
            assert time.monotonic() < deadline
            stores.append(replay.store(rows(range(written, written + 2), words)))
            written += 2
            for batch in itertools.islice(batches, 2):
                mapped += batches._block.is_mapped
                overtaken |= batches._block.evicted > 0
                assert numbers(batch) == (batch.ids - get(stores[0])[0]).tolist()
    get(stores)
    assert overtaken
