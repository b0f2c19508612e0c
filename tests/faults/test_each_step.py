"""A shard is stopped at every step of every change, and its successor must carry on the same."""

import asyncio
import dataclasses
import pickle

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.core.memory.storage import FLOOR_ID
from raybuffer.core.read.requests import Delivery
from raybuffer.core.samplers.queue import QueueRing
from raybuffer.service import protocol as p
from raybuffer.service.client import results
from raybuffer.service.recipe import Recipe
from raybuffer.service.shard import journal
from raybuffer.service.shard.durable import Durable
from raybuffer.service.shard.mailbox import Mailbox
from raybuffer.service.shard.shard import Shard
from tests.faults.images import Host, every_image
from tests.faults.rows import rows, schema

REWARDED = schema() | {"reward": rb.Field((), "float32")}
PARTS = schema() | {
    "stack": rb.Field((3, 4), "int64", frames=3),
    "varying": rb.Field((None,), "int64"),
}
MUTABLE = PARTS | {
    "latent": rb.Field((700,), "int64", mutable=True),
    "tokens": rb.Field((None,), "int64", mutable=True),
}
VERSIONED = schema() | {"version": rb.Field((), "int64")}


def mutable_values(numbers):
    tokens = [np.full(500 * (number % 3), number) for number in numbers]
    return {"latent": rows(numbers, words=700)["echo"], "tokens": tokens}


def rows_for(spec, numbers):
    numbers = np.array(numbers)
    made = (
        rows(numbers)
        | mutable_values(numbers)
        | {
            "version": numbers // 3,
            "reward": numbers.astype(np.float32),
            "stack": rows(numbers[:, None] + np.arange(3), words=4)["echo"],
            # Large enough that the arena's blocks are soon used again.
            "varying": [np.full(1000 + 300 * (number % 4), number) for number in numbers],
        }
    )
    return {name: made[name] for name in spec.schema or schema()}


def write(start, stop, stream=None, cuts=None, without=()):
    def change(spec):
        numbers = range(start, stop)
        priorities = np.array(numbers) + 1.0 if spec.sampler.uses_priorities else None
        encoder = rb.Buffer(dataclasses.replace(spec, storage="cpu"))
        given = {k: v for k, v in rows_for(spec, numbers).items() if k not in without}
        chunk = encoder._chunk(given, priorities, stream)
        chunk.cuts = None if cuts is None else encoder._stream_key(cuts)
        return p.Append.of(chunk.owned())

    return change


def update(priorities):
    ids, values = np.array(list(priorities)), np.array(list(priorities.values()), float)
    return lambda spec: p.Prioritize(ids, values, np.array([0]))


def revise(numbers):
    """Gives each id the mutable values of a number."""

    def change(spec):
        values = mutable_values(list(numbers.values()))
        chunk = rb.Buffer(spec)._revision(list(numbers), values).owned()
        return p.Revise(chunk.layout.text, chunk.rows, chunk.ids)

    return change


def set_version(version):
    return lambda spec: p.SetVersion(version)


def sample(n):
    return lambda spec: p.Take(n)


def clear(spec):
    return p.Clear()


def slow_stream_among_fast(rounds):
    """One stream's first row stays while others come and go, until the queue must close up."""
    calls = [write(100, 101, "slow")]
    for start in range(0, 4 * rounds, 4):
        calls += [write(start, start + 4, "fast"), sample(2)]
    return [*calls, write(101, 102, "slow"), sample(1)]


RING = [write(0, 5), write(5, 11), write(11, 14), write(14, 30), clear, write(30, 33)]
STREAMS = [write(0, 4, "a"), write(50, 54, "b"), write(4, 7, "a"), write(54, 58, "b", cuts="a")]
STREAMS += [write(7, 11, "a"), write(58, 60, "b")]
QUEUE = [write(0, 6), sample(4), write(6, 12), sample(7), write(12, 19), sample(5), sample(3)]
UPDATES = [write(0, 3, "a"), write(3, 6, "a", without=["tokens"]), revise({0: 70, 3: 71, 4: 74})]
UPDATES += [revise({0: 80, 1: 82, 5: 83}), write(6, 9, "a"), revise({1: 90, 3: 91, 8: 92})]
EXPIRY = [write(0, 7, "a"), set_version(1), write(7, 9, "a"), set_version(2), write(1, 3)]
HISTORIES = {
    "updates": (rb.Spec(7, MUTABLE, rb.Window(2), rb.Prioritized()), UPDATES),
    "versions": (rb.Spec(9, VERSIONED, rb.Window(2), rb.Queue(), rb.Limit(max_lag=0)), EXPIRY),
    "plain": (rb.Spec(8, schema()), RING),
    "inferred": (rb.Spec(8), RING[:2]),
    "windows": (
        rb.Spec(10, schema(), rb.Window(3), rb.Prioritized()),
        [*STREAMS[:3], update({0: 9, 2: 0.5, 5: 70, 9: 3}), *STREAMS[3:]],
    ),
    "n-step": (rb.Spec(10, REWARDED, rb.NStep(3, 0.5, lasts=())), STREAMS),
    "parts": (rb.Spec(7, PARTS, rb.Window(2)), STREAMS),
    "max-bytes": (rb.Spec(50, PARTS, max_bytes=70_000), STREAMS),
    "queue": (rb.Spec(8, schema(), sampler=rb.Queue()), QUEUE),
    "queue-of-windows": (rb.Spec(6, PARTS, rb.Window(2), rb.Queue()), slow_stream_among_fast(6)),
}


def as_bytes(value):
    return tuple(map(as_bytes, value)) if isinstance(value, list) else value.numpy().tobytes()


async def ask(shard, request, number=0, client=7):
    """The result as its caller would see it, in values that can be compared."""
    (result,) = (await shard.answer(p.Call(client, number, [request]))).results
    view = shard.ring.spec.view
    match p.unwrap(result):
        case p.Stored():
            return result.first_id
        case p.Found():
            result, view = result.samples, view if request.as_samples else rb.Rows()
        case None | int():
            return result
    batch = pickle.loads(pickle.dumps(results.batch(view, [result], Delivery())))
    samples = [map(as_bytes, batch[name]) for name in batch._tensors()]
    return dict(zip(batch.ids.tolist(), zip(*samples, strict=True), strict=True))


async def contents(shard, as_samples=False):
    ids = shard.ring.ids(drawable=as_samples)
    if len(ids) and shard.ring.layout.mutable and not as_samples:  # which may be unfilled
        return dict(zip(ids.tolist(), MappedReader(shard.ring).rows, strict=True))
    return await ask(shard, p.Find(ids, False, as_samples, None), client=8) if len(ids) else {}


async def observe(shard):
    ring, state = shard.ring, shard.ring.state
    return {
        "rows": await contents(shard),
        "samples": await contents(shard, as_samples=True),
        "priorities": ring.spec.sampler.uses_priorities
        and ring.table.priorities[ring.held()].tolist(),
        "mass": round(ring.census().mass, 9),
        "counts": (state.next_id, state.stored, state.sampled, state.expired, ring.size),
    }


class MappedReader:
    """Has drawn every row. Those at or above the floor must stay as they are, or get a stamp."""

    def __init__(self, ring):
        self._ring, self._slots = ring, ring.held()
        self._ids = ring.ids()
        self.rows = [self._bytes(slot) for slot in self._slots]
        self._revisions = ring.state.revisions

    def _bytes(self, slot):
        storage = self._ring.table.storage
        parts = [storage.blobs[at : at + size].tobytes() for at, size in storage.refs[slot]]
        return storage.records[slot].tobytes(), storage.unfilled(np.array([slot])).tobytes(), *parts

    def check(self):
        if isinstance(self._ring, QueueRing):  # a queue is never mapped
            return
        for row_id, slot, row in zip(self._ids, self._slots, self.rows, strict=True):
            table = self._ring.table
            is_revised = table.mutables and table.storage.arrays["revised"][slot] > self._revisions
            assert row_id < table.header.item(FLOOR_ID) or is_revised or self._bytes(slot) == row


def check_floor(ring, evicted, where):
    if evicted and not isinstance(ring, QueueRing):
        assert max(evicted) < ring.table.header.item(FLOOR_ID) <= min(ring.ids(), default=2**62), (
            where
        )


@pytest.fixture
def start(monkeypatch):
    """Starts a shard, on an image of another's memory if one is given."""
    # Shards are compared with each other, and the histories name rows by number.
    monkeypatch.setattr("raybuffer.core.ring.ring.first_id", lambda shard: 0)

    def start(spec, image=None, host=None, placement=None):
        host = host or Host(image)
        monkeypatch.setattr(Recipe, "note", lambda *call: host.notes.update([call[2:]]))
        monkeypatch.setattr(Recipe, "noted", lambda _, index, key: host.notes.get(key))
        recipe = Recipe("token", None, spec, placement or rb.Placement(), (), None, None)
        return Shard(Durable(recipe, 0, host), Mailbox(), "node"), host

    return start


async def stop_at_each_step(start, spec, calls):
    """Gives the number of images that were recovered from."""
    changes = [call(spec) for call in calls]
    shard, _ = start(spec)
    results, states, made = [], [{"rows": {}}], []
    for number, change in enumerate(changes):  # unharmed; this also compiles kernels
        results.append(await ask(shard, change, number))
        states.append(await observe(shard))
        made.append(shard.ring.state.made)
    # A cut that is repeated releases nothing, so the rate limit misses that stream's last samples.
    uncounted = spec.view.n - 1 if isinstance(spec.view, rb.NStep) else 0

    (shard, host), crashes = start(spec), []
    for number, change in enumerate(changes):
        with every_image(host, MappedReader(shard.ring).check) as images:
            await ask(shard, change, number)
        crashes += [(number, image) for image in images[1:]]

    for number, image in crashes:
        where = f"call {number}, stopped at {image.line}"
        shard, _ = start(spec, image)
        # The caller may have died too, so the rows must be right even if no repeat comes.
        before, after = states[number]["rows"], states[number + 1]["rows"]
        found = await contents(shard)
        assert found.items() <= before.items() or found == after, where
        assert found.keys() >= before.keys() & after.keys(), where
        for later in range(number, min(number + 2, len(calls))):
            assert await ask(shard, changes[later], later) == results[later], where
            assert await observe(shard) == states[later + 1], where
            check_floor(shard.ring, states[later]["rows"].keys() - states[later + 1]["rows"], where)
            assert 0 <= made[later] - shard.ring.state.made <= uncounted, where
    return len(crashes)


@pytest.mark.parametrize("name", HISTORIES)
def test_a_call_stopped_at_any_step_takes_effect_once_when_repeated(start, monkeypatch, name):
    spec, calls = HISTORIES[name]
    compactions, compact = [], QueueRing._compact
    monkeypatch.setattr(QueueRing, "_compact", lambda ring: compactions.append(compact(ring)))

    assert asyncio.run(stop_at_each_step(start, spec, calls)) > 3 * len(calls)
    assert bool(compactions) == (name == "queue-of-windows")


@pytest.mark.parametrize("name", ["plain", "queue"])
def test_a_stop_while_the_journal_starts_over_loses_nothing(start, monkeypatch, name):
    monkeypatch.setattr(journal.Journal, "is_long", True)
    spec, calls = HISTORIES[name]
    assert asyncio.run(stop_at_each_step(start, spec, calls)) > 3 * len(calls)


def test_a_stop_during_recovery_is_recovered_from(start):
    spec, calls = HISTORIES["windows"]

    async def run():
        shard, host = start(spec)
        for number, call in enumerate(calls):
            await ask(shard, call(spec), number)
        expected = await observe(shard)
        with every_image(host, lambda: None) as images:
            start(spec, host=host)
        assert len(images) > 3
        for image in images:
            assert await observe(start(spec, image)[0]) == expected, image.line

    asyncio.run(run())
