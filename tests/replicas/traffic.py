"""Buffers of two copies, with clients that keep them busy and know what they should hold.

These objects live in a driver on the cluster. The clients are its threads.
"""

import contextlib
import copy
import logging.handlers
import os
import threading
import time
import traceback
from collections import Counter, defaultdict

import numpy as np
import ray

import raybuffer as rb
from raybuffer.service.recipe import find_actor
from scripts.bench import checked_rows as checked
from scripts.bench.checked_rows import EPISODE, WINDOW, make_rows
from tests.faults.kills import eventually, inside, shard_of
from tests.faults.rows import PATIENCE, get, held, numbers, rows, schema

SLOT = "slot"  # a resource that the head lacks
_TURNS_A_SECOND = 40  # of all clients together, so that several buffers fit on two cores
_SKIPPED = object()  # from a turn that had nothing to do


class Served:
    def __init__(self, spec, shards=1, name=None):
        self._log = logging.handlers.BufferingHandler(capacity=10_000)
        logging.getLogger("raybuffer").addHandler(self._log)
        placement = rb.Placement(shards, resources={SLOT: 1}, replicas=2)
        self.replay = rb.serve(spec, placement, name, timeout=PATIENCE)
        copies = [shard.replicas for shard in self.stats().shards]
        assert copies == [2] * shards, f"serve() returned with {copies} copies"

    def stats(self):
        return get(self.replay.stats())

    def wait_for_copies(self, count):
        """Gives the stats in which every shard first is up, and has that many."""

        def stats_if_so():
            stats = self.stats()
            return all(each.pid and each.replicas == count for each in stats.shards) and stats

        return eventually(stats_if_so, f"{count} copies of every shard")

    def replica_pid(self):
        """The first shard's, or None if it has no replica."""
        name = f"replica/{self.replay._recipe.token}/0/{self.stats().shards[0].replica_node_id}"
        with contextlib.suppress(ValueError, ray.exceptions.RayActorError):
            return inside(find_actor(name), lambda _: os.getpid())

    def in_shard(self, function):
        return inside(shard_of(self.replay), function)

    def logged(self):
        return [record.getMessage() for record in self._log.buffer]

    def close(self):
        logging.getLogger("raybuffer").removeHandler(self._log)
        self.replay.shutdown()


class _Client(threading.Thread):
    """Takes turn after turn, until one raises. A turn returns once its work is acknowledged."""

    def __init__(self, turn):
        super().__init__(daemon=True)
        self._turn, self.lock = turn, threading.Lock()
        self.ends = []  # the times at which its turns ended
        self.error, self.is_dismissed = None, False
        self.start()

    def run(self):
        try:
            while not self.is_dismissed:
                with self.lock:
                    if self._turn() is not _SKIPPED:
                        self.ends.append(time.time())
                clients = sum(isinstance(each, _Client) for each in threading.enumerate())
                time.sleep(clients / _TURNS_A_SECOND)
        except Exception:
            self.error = traceback.format_exc()

    def first_end_after(self, moment):
        assert not self.error, f"A client failed. {self.error}"
        return next((end for end in self.ends if end > moment), None)


class Traffic(Served):
    """Each kind starts its clients, and has an `_audit` that counts its faults by their names."""

    def __init__(self, spec, shards=1, name=None):
        super().__init__(spec, shards, name)
        self._clients = []

    def go_on(self):
        """Returns once every client has begun and ended another turn."""
        for _ in range(2):
            self._first_ends_after(time.time(), self._clients)

    def faults(self):
        """All so far. A client's error, such as DataLost, is raised."""
        with contextlib.ExitStack() as stack:
            for client in self._clients:
                assert client.lock.acquire(timeout=PATIENCE), "A client hangs."
                stack.callback(client.lock.release)
                assert not client.error, f"A client failed. {client.error}"
            faults = self._audit()
        self.go_on()
        return {fault: int(count) for fault, count in faults.items() if count}

    def close(self):
        for client in self._clients:
            client.is_dismissed = True
        super().close()

    def _start(self, *turns):
        self._clients += map(_Client, turns)
        self._first_ends_after(0, self._clients)

    @staticmethod
    def _first_ends_after(moment, clients):
        def ends():
            return [each.first_end_after(moment) for each in clients]

        eventually(lambda: all(ends()), "the clients")
        return ends()


class Trajectories(Traffic):
    """Prioritized windows of checksummed rows, from a writer and from `store`, and two readers.

    It starts with `filled` rows. Once it is full, every write evicts.
    """

    CAPACITY = 100_000
    _FILLING, _WRITER, _STORER, GUEST = range(4)  # the streams
    _BURST, _BURSTS = 11, 3  # in a turn, which so ends within an episode

    def __init__(self, shards=1, name=None, storage="cpu", filled=0):
        spec = rb.Spec(
            self.CAPACITY, checked.SCHEMA, rb.Window(WINDOW), rb.Prioritized(), storage=storage
        )
        super().__init__(spec, shards, name)
        self._ledger = checked.Ledger(shards, self.CAPACITY // shards - EPISODE)
        self._acknowledged = Counter({self._FILLING: filled})  # steps, by stream
        self._audited = Counter()  # likewise, at the last audit
        self._rows_by_id, self._stored_ids = {}, {}
        self._faulty, self._read = defaultdict(set), Counter()
        if filled:
            get(self.replay.store(make_rows(self._FILLING, 0, filled)))
            self._audit()
        self._writer, self._storer = self.replay.writer(), copy.copy(self.replay)
        self._sampler = copy.copy(self.replay)
        self._batches = copy.copy(self.replay).batches(32)
        self._start(self._write, self._store, self._read_batch, self._read_sample)

    def first_write_after(self, moment):
        """The time by which the writer and `store` had each been acknowledged again."""
        return max(self._first_ends_after(moment, self._clients[:2]))

    def expect_of_guest(self, steps):
        self._acknowledged[self.GUEST] = steps

    def totals(self):
        written = self._acknowledged.total() - self._acknowledged[self._FILLING]
        return {"acknowledged": written, "read": self._read.total()}

    def _next_bursts(self, stream):
        """None if more would let rows be evicted before an audit has seen them."""
        first = self._acknowledged[stream]
        if first - self._audited[stream] < self.CAPACITY // 3:
            starts = range(first, first + self._BURST * self._BURSTS, self._BURST)
            return [make_rows(stream, start, start + self._BURST) for start in starts]

    def _write(self):
        if not (bursts := self._next_bursts(self._WRITER)):
            return _SKIPPED
        for burst in bursts:
            self._writer.extend(burst)
        self._writer.flush()
        self._acknowledged[self._WRITER] += self._BURST * self._BURSTS

    def _store(self):
        if not (bursts := self._next_bursts(self._STORER)):
            return _SKIPPED
        refs = [self._storer.store(burst, stream="only") for burst in bursts]
        for burst, ref in zip(bursts, refs, strict=True):
            ids = ray.get(ref).numpy()
            self._stored_ids.update(zip(_keys(burst), ids.tolist(), strict=True))
            self._acknowledged[self._STORER] += self._BURST

    def _read_batch(self):
        self._see_windows("batches", next(self._batches))

    def _read_sample(self):
        batch = ray.get(self._sampler.sample(32))
        self._see_windows("sample", batch)
        self._sampler.update_priorities(batch.ids, 1 + batch.ids % 7)

    def _see_windows(self, reader, batch):
        windows, ids = checked.arrays(batch), batch.row_ids.numpy()
        self._faulty["torn"].update(ids[checked.is_torn(windows)].tolist())
        self._faulty["reordered"].update(ids[checked.is_disordered(windows), 0].tolist())
        self._see_ids(ids, windows)
        self._read[reader] += ids.size

    def _see_ids(self, ids, rows):
        """An id names one row for ever, even if a reader saw it before any replica did."""
        for id_, key in zip(ids.ravel().tolist(), _keys(rows), strict=True):
            if self._rows_by_id.setdefault(id_, key) != key:
                self._faulty["renamed"].add(id_)

    def _audit(self):
        replay = rb.connect(self.replay.name) if self.replay.name else self.replay
        ids = get(replay.ids()).numpy()
        rows = checked.arrays(get(replay.get(ids)))
        self._ledger.see_ids(ids)
        self._ledger.see_rows(ids, rows)
        self._see_ids(ids, rows)
        for id_, key in zip(ids.tolist(), _keys(rows), strict=True):
            if self._stored_ids.get(key, id_) != id_:
                self._faulty["renamed"].add(id_)
        self._see_cuts(rows, np.isin(ids, get(replay._ids(drawable=True)).numpy()))
        self._audited = self._acknowledged.copy()
        faults = self._ledger.faults(self._acknowledged)
        faults.update({fault: len(found) for fault, found in self._faulty.items()})
        return faults

    def _see_cuts(self, rows, is_drawable):
        """A row starts a window if its episode's next steps were acknowledged."""
        for stream in (self._WRITER, self._STORER):
            steps = rows["step"][(rows["stream"] == stream) & ~is_drawable]
            is_due = steps + WINDOW <= self._acknowledged[stream]
            is_due &= steps % EPISODE + WINDOW <= EPISODE
            self._faulty["cut"].update((stream, step // EPISODE) for step in steps[is_due].tolist())


def _keys(rows):
    return (rows["stream"] << 32 | rows["step"]).ravel().tolist()


class Guest:
    """One more writer of `Trajectories`, for a driver on a host that is about to be cut off.

    It keeps its count of acknowledged steps in the file `tally`, which outlives it.
    """

    STEPS = 10  # in each write

    def __init__(self, name, tally):
        self._writer, self._tally, self._steps = rb.connect(name).writer(), tally, 0
        self._write()
        _Client(self._write)

    def _write(self):
        self._writer.extend(make_rows(Trajectories.GUEST, self._steps, self._steps + self.STEPS))
        self._writer.flush()
        self._steps += self.STEPS
        draft = self._tally.with_suffix(".draft")
        draft.write_text(str(self._steps))
        draft.replace(self._tally)


class Revisions(Traffic):
    """Row after row gets a value and a priority, each once, so no later change hides a lost one."""

    _ROWS = 20_000

    def __init__(self, storage="cpu"):
        fields = {"number": rb.Field((), "int64"), "value": rb.Field((), "int64", mutable=True)}
        sampler = rb.Prioritized(alpha=1, eps=0)
        super().__init__(rb.Spec(self._ROWS, fields, sampler=sampler, storage=storage))
        zeros = np.zeros(self._ROWS, np.int64)
        self._ids = get(self.replay.store({"number": np.arange(self._ROWS), "value": zeros}))
        self.replay.update_priorities(self._ids, zeros)
        self._revised = 0
        self._start(self._revise)

    def _revise(self):
        ids, value = self._ids[self._revised :][:1], self._revised + 1
        self.replay.update_priorities(ids, [value])
        ray.get(self.replay.update(ids, {"value": [value]}))
        ray.get(self.replay.stats())  # a read waits for its handle's priorities
        self._revised += 1

    def _audit(self):
        expected = np.arange(1, self._ROWS + 1) * (np.arange(self._ROWS) < self._revised)
        values = get(self.replay.get(self._ids))["value"].numpy()
        batch = get(self.replay.sample(1000))
        chances = expected[batch["number"].numpy()] / expected.sum()
        is_right = np.isclose(batch.probabilities.numpy(), chances, rtol=1e-6, atol=0)
        return {"wrong values": (values != expected).sum(), "wrong priorities": (~is_right).sum()}


class Queued(Traffic):
    """Numbers pass through a queue. With a `consumer`, each batch is acknowledged too."""

    _BATCH = 5

    def __init__(self, consumer=None, storage="cpu"):
        sampler = rb.Queue(consumers={consumer: None}) if consumer else rb.Queue()
        super().__init__(rb.Spec(100_000, schema(), sampler=sampler, storage=storage))
        self._consumer, self._reader = consumer, copy.copy(self.replay)
        self._stored, self._taken = 100, []  # so that the reader has rows while no write lands
        get(self.replay.store(rows(range(self._stored))))
        self._start(self._store, self._take)

    def _store(self):
        ray.get(self.replay.store(rows(range(self._stored, self._stored + 2 * self._BATCH))))
        self._stored += 2 * self._BATCH

    def _take(self):
        if len(self._taken) == self._stored:
            return _SKIPPED
        batch = ray.get(self._reader.sample(self._BATCH, consumer=self._consumer))
        self._taken += numbers(batch)
        if self._consumer:
            ray.get(self._reader.ack(batch))

    def _audit(self):
        """What was taken and what is held are all that was stored, in order."""
        found = self._taken + list(held(self.replay).values())
        faults = {
            "lost": len(set(range(self._stored)) - set(found)),
            "repeated": len(found) - len(set(found)),
            "reordered": (np.diff(found) < 0).sum(),
        }
        if self._consumer:
            consumer = self.stats().consumers[self._consumer]
            faults["acks miscounted"] = consumer.acknowledged - len(self._taken)
            faults["still on lease"] = consumer.leased
        return faults


class OpenRefs(Served):
    """A full queue with two refs that live on its shard's node: a store's, which waits for room,
    and a sample's, which is ready, and too large to have come with the news of that."""

    _BATCH, _WORDS = 64, 1024

    def __init__(self):
        super().__init__(rb.Spec(2 * self._BATCH, schema(self._WORDS), sampler=rb.Queue()))
        self._stored = 0

    def open(self):
        self._first = self._stored
        get([self._store(), self._store()])
        self._sample = self.replay.sample(self._BATCH)
        assert ray.wait([self._sample], timeout=PATIENCE, fetch_local=False)[0]
        get(self._store())
        self._waiting, self._since = self._store(), time.monotonic()

    def let_wait(self, seconds):
        """Returns once the store has waited that long."""
        left = max(self._since + seconds - time.monotonic(), 0)
        assert not ray.wait([self._waiting], timeout=left, fetch_local=False)[0]

    def check(self):
        found = numbers(get(self._sample))
        for _ in range(2):
            found += numbers(get(self.replay.sample(self._BATCH)))
        ids = get(self._waiting)
        last = get(self.replay.sample(self._BATCH))
        assert found + numbers(last) == list(range(self._first, self._stored))
        assert last.ids.tolist() == ids.tolist()
        assert self.stats().size == 0

    def _store(self):
        self._stored += self._BATCH
        return self.replay.store(rows(range(self._stored - self._BATCH, self._stored), self._WORDS))


class Checkpointed(Served):
    """Half of its 32 MB are in a checkpoint."""

    _HALF, _WORDS = 2000, 1024

    def __init__(self, path):
        super().__init__(rb.Spec(3 * self._HALF, schema(self._WORDS)))
        self._path, self._other = path, copy.copy(self.replay)
        self._store(0)
        get(self.replay.save(path))
        self._saved = held(self.replay)
        self._ids = {*self._saved, *self._store(self._HALF)}

    def check_that_it_went_back(self):
        """Each handle hears of the loss once."""
        for handle in (self.replay, self._other):
            try:
                size = get(handle.stats()).size
            except rb.DataLost as news:
                assert f"restored from {self._path}" in str(news)
            else:
                raise AssertionError(f"It holds {size} rows, and raised no DataLost.")
            assert held(handle) == self._saved
        assert not self._ids & set(self._store(2 * self._HALF))

    def _store(self, first):
        return get(self.replay.store(rows(range(first, first + self._HALF), self._WORDS))).tolist()
