"""Plays the same history on a real buffer and on the model, and compares them after each step."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest

import raybuffer as rb
from tests.contract.history_checks import DISTINCT, Comparison
from tests.contract.history_steps import Steps, stacked
from tests.contract.holders import BRIEFLY, PATIENCE
from tests.contract.rows import assert_not_ready, direct_sample, samples_directly

WIDE = 3  # the environments of the writer that has several
KEYS = [None, None, None, "a", "1", 1]  # the streams of the other. None is its own
PRIORITIES = [0, 0.5, 1, 7, 1000]
WRITES = ["store", "store_to_stream", "add", "extend", "add_wide", "extend_wide"]


class History(Comparison):
    """The events that may `happen` are methods. Their details come from the seeded generator."""

    def __init__(self, make, directory, seed, **arguments):
        super().__init__(make, seed, **arguments)
        self.path, self.steps = directory / "saved", Steps(self.spec.schema, self.rng)
        self._open_writers()

    @property
    def is_prioritized(self):
        return isinstance(self.spec.sampler, rb.Prioritized)

    def happen(self, event, n):
        if self.model.is_queue and event in WRITES:
            self._make_room(n * (WIDE if event.endswith("wide") else 1))
        getattr(self, event)(n)
        self.check()

    def store(self, n):
        rows, priorities = self._play(["piece"] * n, self._left_out())
        if self.make.shards == 1 and self.rng.random() < 0.3:
            priorities = None
            for row in self.model.arrived:
                row.priority = max((held.priority for held in self.model.rows), default=1)
        ids = self.buffer.store(stacked(rows), priorities)
        self.ids |= zip([row["serial"] for row in rows], ids.tolist(), strict=True)
        self.model.cut("piece")

    def store_to_stream(self, n):
        rows, priorities = self._play(["named"] * n, self._left_out())
        self.buffer.store(stacked(rows), priorities, stream="named")

    def cut_stream(self, _):
        self.buffer.cut("named")
        self.model.cut("named")

    def add(self, n):
        keys = [self._any(KEYS), self._any(KEYS)]
        for _ in range(n):
            (row,), priorities = self._play([("narrow", key := self._any(keys))], self._left_out())
            self.narrow.add(row, priorities=priorities and priorities[0], stream=key)
            if self.rng.random() < 0.1:
                self.cut(n)

    def extend(self, n):
        rows, priorities = self._play([("narrow", key := self._any(KEYS))] * n, self._left_out())
        self.narrow.extend(stacked(rows), priorities=priorities, stream=key)

    def cut(self, _):
        self.narrow.cut(stream=(key := self._any(KEYS)))
        for each in KEYS if key is None else [key]:
            self.model.cut(("narrow", each))

    def add_wide(self, n):
        for _ in range(n):
            mask = self.rng.random(WIDE) < [0.95, 0.7, 0.3]
            streams = [i if mask[i] else None for i in range(WIDE)]
            rows, priorities = self._play(streams, self._left_out())
            self.wide.add(stacked(rows), mask=mask, priorities=priorities)
            if self.rng.random() < 0.1:
                self.cut_wide(n)

    def extend_wide(self, n):
        left_out = self._left_out()
        rows, priorities = zip(*(self._play(range(WIDE), left_out) for _ in range(n)), strict=True)
        self.wide.extend(stacked(rows), priorities=priorities if self.is_prioritized else None)

    def cut_wide(self, _):
        mask = self.rng.random(WIDE) < 0.5
        self.wide.cut(mask)
        for stream in np.flatnonzero(mask):
            self.model.cut(stream)

    def replace_writers(self, _):
        self.close()
        self._open_writers()

    def update_priorities(self, n):
        serials = [each for each in self._recent(n) if each is not None]
        priorities = self.rng.choice(PRIORITIES, len(serials)).tolist()
        with self._counting_late(serials):
            self.buffer.update_priorities([self.ids[serial] for serial in serials], priorities)
        self.model.update_priorities(serials, priorities)

    def update(self, n):
        """Some fields of any rows, even of those that are gone, as [B] or [B, T]."""
        mutable, shape = sorted(self.model.mutable), self._any([(n,), (n, 2)])
        names = [name for name in mutable if self.rng.random() < 0.6] or mutable
        self._update(self._recent(np.prod(shape)), names, shape)

    def fill(self, n):
        lacking = [row.serial for row in self.model.rows if self.model.mutable - row.values.keys()]
        if serials := self.rng.permutation(lacking)[: 2 * n].tolist():
            self._update(serials, sorted(self.model.mutable), (len(serials),))

    def set_version(self, _):
        self.steps.version += self._any([1, 1, 1, 0])
        self.buffer.set_version(version := self.steps.version - self._any([0, 0, 1, 2]))
        self.model.set_version(version)

    def describe(self, _):
        self.check_description()

    def mix(self, n):
        """With itself, so that the one model knows both sources."""
        if len(chances := self.model.probabilities()) < 2 * n:
            return
        fields, mix = self._some_fields(), rb.mix([self.buffer.raw] * 2, [1, 2])
        with mix.batches(3 * n, fields=fields, timeout=PATIENCE, device="cpu") as batches:
            batch = next(batches)
        serials = np.array(self._check_samples(batch, self.spec.view, fields))
        assert batch.sources.view(n, 3).sum(1).tolist() == [2] * n
        for own in (batch.sources == 0, batch.sources == 1):
            figures = batch.probabilities[own], batch.weights[own]
            self._check_chances(serials[own.numpy()], chances, *figures)

    def clear(self, _):
        self.buffer.clear()
        self.model.clear()

    def recover(self, _):
        """Rebuilds the bookkeeping from the rows, as a shard does after a crash."""
        if not self.make.is_handle:
            self.buffer.raw._settled().recover()

    def reload(self, n):
        """Saves with trajectories open. They end there, as their writers do not come back."""
        may_shrink = self.spec.capacity > 12 * self.make.shards and not self.model.is_queue
        capacity = self.spec.capacity + (n - 3 if may_shrink else n - 1)
        self.buffer.save(self.path)
        self.close()
        if self.make.is_handle:  # a stream's name is private to the handle that used it
            self.model.cut("named")
        self.buffer = self.make.restore(self.path, self.spec, capacity=capacity)
        self.model.spec = dataclasses.replace(self.spec, capacity=capacity)
        self._open_writers()

    def dequeue(self, n):
        waiting, view = list(self.model.samples()), self.spec.view
        if isinstance(view, rb.Window) and not view.pad and n * view.length > self.spec.capacity:
            with pytest.raises(rb.ConfigError, match="cannot fill"):
                self.buffer.sample(n)
            return
        if n > len(waiting):
            assert_not_ready(self.buffer, n)
            return
        fields = self._some_fields()
        serials = self._check_samples(self._read(n, fields=fields), view, fields)
        assert serials == waiting[:n] if self.make.shards == 1 else len(set(serials)) == n
        self.model.dequeue(serials)

    def close(self):
        self.narrow.close()
        self.wide.close()
        for stream in (*itertools.product(["narrow"], KEYS), *range(WIDE)):
            self.model.cut(stream)

    def check(self):
        self.narrow.flush()
        self.wide.flush()
        super().check()

    def _open_writers(self):
        self.narrow, self.wide = self.buffer.writer(), self.buffer.writer(streams=WIDE)

    def _make_room(self, rows):
        """Writes to a full queue wait, which other tests cover."""
        model, room = self.model, self.spec.capacity // self.make.shards
        while len(model.rows) + rows > room:
            if waiting := len(model.samples()):
                self.happen("dequeue", min(waiting, 8))
            else:
                is_unfilled = any(model.mutable - row.values.keys() for row in model.rows)
                self.happen("fill" if is_unfilled else "clear", 4)

    def _left_out(self):
        return [name for name in sorted(self.model.mutable) if self.rng.random() < 0.12]

    def _play(self, streams, left_out):
        """A step of each stream listed, told to the model unless the stream is None."""
        rows = [self.steps.step(stream, left_out) for stream in streams]
        priorities = self.rng.choice(PRIORITIES, len(rows)).tolist()
        for stream, row, priority in zip(streams, rows, priorities, strict=True):
            if stream is not None:
                self.model.add(stream, row, priority)
        return rows, priorities if self.is_prioritized else None

    def _recent(self, count):
        """Serials, some of them evicted or repeated. None stands for padding."""
        serials = [*sorted(self.ids)[-2 * self.spec.capacity :], None]
        return [self._any(serials) for _ in range(count)]

    def _update(self, serials, names, shape):
        values = [self.steps.values(names) for _ in serials]
        ids = np.reshape([self.ids.get(serial, -1) for serial in serials], shape)
        with self._counting_late(serials):
            changed = self.buffer.update(ids, stacked(np.reshape(values, shape).tolist()))
        assert changed == self.model.update(serials, values)

    @contextlib.contextmanager
    def _counting_late(self, serials):
        held = {None, *(row.serial for row in self.model.rows)}
        before = self.buffer.stats().stale_updates
        yield
        late = sum(serial not in held for serial in serials)
        assert self.buffer.stats().stale_updates - before == late


def events_for(spec):
    """Those that mean something under these arguments of a Spec, as often as each should come."""
    events = [*WRITES * 3, "cut", "cut_wide", "cut_stream", "replace_writers", "clear", "reload"]
    events += ["describe", "recover"]
    events += ["dequeue"] * 4 if spec["sampler"] == rb.Queue() else ["mix"]
    events += ["update_priorities"] * 4 * isinstance(spec["sampler"], rb.Prioritized)
    events += ["update", "fill"] * 3 * any(field.mutable for field in spec["schema"].values())
    return events + ["set_version"] * 3 * (spec["limit"].max_lag is not None)


class UnseededHistory(History):
    """Also checks the reads that may use mapped memory, or what a handle remembers of its shards.

    Any draw that the model allows passes, so the luck of the draws cannot fail a history.
    """

    PREFETCH = 2

    def __init__(self, *arguments, **spec):
        super().__init__(*arguments, **spec)
        self.n = 1 if self.spec.sampler == DISTINCT else 12
        self.reader = None  # stays open while the rows change

    def close(self):
        super().close()
        if self.reader:
            self.reader.close()
        self.reader = None

    def set_version(self, n):
        before = self.model.version
        super().set_version(n)
        if self.reader and self.model.version > before and self.model.samples():
            self._check_batch(next(self.reader), self.n)  # though it had drawn ahead

    def check(self):
        self.narrow.flush()
        self.wide.flush()
        # Drawn before any other call can tell the handle what has changed.
        batches = []
        if self.model.samples():
            with contextlib.suppress(rb.NotReady):
                batches.append(self.buffer.sample(self.n, timeout=BRIEFLY))
        super().check()
        if self.model.samples():
            batches += self._warm_reads()
            asked = {"fields": self._some_fields(), "newest": self._any([None, 1, 5])}
            with self.buffer.batches(self.n, **asked) as reader:
                for batch in itertools.islice(reader, 4):  # the first come before memory is mapped
                    self._check_batch(batch, self.n, **asked)
        for batch in batches:
            self._check_batch(batch, self.n)

    def _warm_reads(self):
        if samples_directly(self.make.holder, self.spec):
            yield direct_sample(self.buffer, self.n)
        self.reader = self.reader or self.buffer.batches(self.n, prefetch=self.PREFETCH)
        yield next(itertools.islice(self.reader, self.PREFETCH, None))  # earlier ones may be stale
