"""What a dead writer or reader leaves behind is cleared away, and a living one's is not."""

import copy
import time
from contextlib import closing

import numpy as np
import ray

import raybuffer as rb
from raybuffer.service.shard import inbox, leases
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
    eventually(lambda: ray.wait([living.batches._call[1]], timeout=0)[0])
    drawn_by_one = get(replay.stats()).sampled
    assert drawn_by_one > 10
    actor = ray.remote(Client).options(num_cpus=0).remote(replay, 100)
    doomed = process_of(actor)
    eventually(lambda: get(replay.stats()).sampled == 2 * drawn_by_one)
    assert step_counts(replay) == dict.fromkeys([0, 1, 2, 100, 101, 102], 3)

    kill(doomed)

    eventually(lambda: get(replay.stats()).drawable > 6)
    eventually(lambda: get(replay.stats()).sampled < 2 * drawn_by_one)
    assert time.monotonic() - since > leases.LEASE_SECONDS  # the living one was idle for as long
    assert get(replay.stats()).sampled == drawn_by_one + 10
    with closing(living.batches), living.writer:
        living.writer.extend(steps(5, 7))
        living.writer.flush()
        whole = dict.fromkeys([0, 1, 2, 3, 4, 100, 101, 102], 3)
        assert step_counts(replay) == whole | {103: 2, 104: 1}


def test_silent_clients_are_forgotten_and_may_still_come_back(serve):
    replay = serve(rb.Spec(1000, schema(), limit=rb.Limit(min_size=60)))
    shard, clients = shard_of(replay), [copy.copy(replay) for _ in range(50)]
    get([client.store(rows([number])) for number, client in enumerate(clients)])
    process = process_of(shard)
    process.suspend()  # so that the sample is sent while the store is unanswered
    store, waiting = replay.store(rows([50])), replay.sample(4)
    process.resume()
    get(store)
    assert inside(shard, lambda it: len(it.inbox.clients)) == 51

    inside(shard, lambda _: setattr(inbox, "FORGET_SECONDS", 0.5))
    eventually(lambda: not inside(shard, lambda it: len(it.inbox.clients)))
    inside(shard, lambda _: setattr(inbox, "FORGET_SECONDS", 600))

    get([client.store(rows([51 + number])) for number, client in enumerate(clients)])
    assert len(get(waiting)) == 4
    assert sorted(held(replay).values()) == list(range(101))
