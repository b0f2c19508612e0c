"""What a dead writer or reader leaves behind is cleared away, and a living one's is not."""

import time
from contextlib import closing

import numpy as np
import ray

import raybuffer as rb
from raybuffer.service import protocol
from raybuffer.service.client import client
from raybuffer.service.shard import receipts
from tests.faults.kills import eventually, inside, kill, process_of, shard_of
from tests.faults.rows import get, held, numbers, rows, schema


def steps(start, stop):
    return rows(range(start, stop)) | {"reward": np.ones(stop - start, np.float32)}


class Client:
    def __init__(self, replay, start):
        self.writer, self.batches = replay.writer(), replay.batches(10, prefetch=8)
        self.writer.extend(steps(start, start + 5))
        self.writer.flush()
        next(self.batches)


def step_counts(replay):
    """How many steps each drawable sample sums, by its first row."""
    batch = get(next(iter(replay.epochs(100))))
    return dict(zip(numbers(batch), batch["reward"].tolist(), strict=True))


def test_a_dead_clients_streams_are_cut_and_its_credit_is_released(pooled):
    fields = schema() | {"reward": rb.Field((), "float32")}
    limit = rb.Limit(samples_per_insert=1, slack=1000)
    replay = pooled(rb.Spec(100, fields, rb.NStep(3, 1.0, lasts=()), limit=limit))
    living = Client(replay, 0)
    since = time.monotonic()
    eventually(living.batches._errand.is_done)
    drawn_by_one = get(replay.stats()).sampled
    assert drawn_by_one > 10
    actor = ray.remote(Client).options(num_cpus=0).remote(replay, 100)
    doomed = process_of(actor)
    eventually(lambda: get(replay.stats()).sampled == 2 * drawn_by_one)
    assert step_counts(replay) == dict.fromkeys([0, 1, 2, 100, 101, 102], 3)

    kill(doomed)

    eventually(lambda: get(replay.stats()).drawable > 6)
    eventually(lambda: get(replay.stats()).sampled < 2 * drawn_by_one)
    assert time.monotonic() - since > protocol.LEASE_SECONDS  # the living one was idle for as long
    assert get(replay.stats()).sampled == drawn_by_one + 10
    with closing(living.batches), living.writer:
        living.writer.extend(steps(5, 7))
        living.writer.flush()
        whole = dict.fromkeys([0, 1, 2, 3, 4, 100, 101, 102], 3)
        assert step_counts(replay) == whole | {103: 2, 104: 1}


def test_silent_clients_are_forgotten_and_may_still_come_back(serve, monkeypatch):
    def known():
        return inside(shard, lambda host: set(host.shard.durable.receipts.accounts))

    replay = serve(rb.Spec(1000, schema(), limit=rb.Limit(min_size=3)))
    shard = shard_of(replay)
    get(replay.store(rows([0])))
    waiting = replay.sample(4)
    assert replay._client.id in known()

    monkeypatch.setattr(client, "_IDLE_SECONDS", 0)
    inside(shard, lambda _: setattr(receipts, "FORGET_SECONDS", 0.5))
    eventually(lambda: replay._client.id not in known())
    inside(shard, lambda _: setattr(receipts, "FORGET_SECONDS", 600))

    get([replay.store(rows([number])) for number in (1, 2)])
    assert len(get(waiting)) == 4
    assert list(held(replay).values()) == [0, 1, 2]
