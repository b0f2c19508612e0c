"""Plays the same history on a real buffer and on the model, and compares them after each step."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest

import raybuffer as rb
from tests.contract.holders import BRIEFLY
from tests.contract.rows import (
    assert_not_ready,
    direct_sample,
    first_batch,
    next_batches,
    samples_directly,
)
from tests.model import Model

STACK = (3, 8)
WIDE = 3  # the environments of the writer that has several
PRIORITIES = [0, 0.5, 1, 7, 1000]
WRITES = ["store", "store_to_stream", "add", "extend", "add_wide", "extend_wide"]


def schema_with(*, next_of, frames, compress, varying):
    shared = {"frames": STACK[0] if frames else None, "compress": "lz4" if compress else None}
    schema = {
        "serial": rb.Field((), "int64"),
        "obs": rb.Field(STACK, "uint8", **shared),
        "next_obs": rb.Field(STACK, "uint8", next_of="obs" if next_of else None, **shared),
        "reward": rb.Field((), "float32"),
        "terminated": rb.Field((), "bool"),
        "truncated": rb.Field((), "bool"),
    }
    if varying:
        pad = None if varying == "list" else varying
        schema["text"] = rb.Field((None,), "int16", pad=pad, compress=shared["compress"])
    return schema


def stacked(rows):
    """Lists of rows, nested to any depth, as one dict of nested lists."""
    if isinstance(rows, dict):
        return rows
    rows = [stacked(row) for row in rows]
    return {name: [row[name] for row in rows] for name in rows[0]}


class History:
    """The events that may `happen` are methods. Their details come from a seeded generator."""

    def __init__(self, make, directory, seed, **arguments):
        self.make, self.path, self.rng = make, directory / "saved", np.random.default_rng(seed)
        self.buffer = make(**arguments)
        self.model = Model(self.buffer.spec, make.shards)
        self.serials, self.stacks, self.ids = itertools.count(), {}, {}
        self._open_writers()

    @property
    def spec(self):
        return self.model.spec

    @property
    def is_queue(self):
        return isinstance(self.spec.sampler, rb.Queue)

    @property
    def is_prioritized(self):
        return isinstance(self.spec.sampler, rb.Prioritized)

    def happen(self, event, n):
        if self.is_queue and event in WRITES:
            self._make_room(n * (WIDE if event.endswith("wide") else 1))
        getattr(self, event)(n)
        self.check()

    def store(self, n):
        rows, priorities = self._play(["piece"] * n)
        if self.make.shards == 1 and self.rng.random() < 0.3:
            priorities = None
            for row in self.model.arrived:
                row.priority = max((held.priority for held in self.model.rows), default=1)
        ids = self.buffer.store(stacked(rows), priorities)
        self.ids |= zip([row["serial"] for row in rows], ids.tolist(), strict=True)
        self.model.cut("piece")

    def store_to_stream(self, n):
        rows, priorities = self._play(["named"] * n)
        self.buffer.store(stacked(rows), priorities, stream="named")

    def add(self, n):
        for _ in range(n):
            (row,), priorities = self._play(["narrow"])
            self.narrow.add(row, priorities=priorities and priorities[0])
            if self.rng.random() < 0.1:
                self.cut(n)

    def extend(self, n):
        rows, priorities = self._play(["narrow"] * n)
        self.narrow.extend(stacked(rows), priorities=priorities)

    def cut(self, _):
        self.narrow.cut()
        self.model.cut("narrow")

    def add_wide(self, n):
        for _ in range(n):
            mask = self.rng.random(WIDE) < [0.95, 0.7, 0.3]
            rows, priorities = self._play([i if mask[i] else None for i in range(WIDE)])
            self.wide.add(stacked(rows), mask=mask, priorities=priorities)
            if self.rng.random() < 0.1:
                self.cut_wide(n)

    def extend_wide(self, n):
        rows, priorities = zip(*(self._play(range(WIDE)) for _ in range(n)), strict=True)
        self.wide.extend(stacked(rows), priorities=priorities if self.is_prioritized else None)

    def cut_wide(self, _):
        mask = self.rng.random(WIDE) < 0.5
        self.wide.cut(mask)
        for stream in np.flatnonzero(mask):
            self.model.cut(stream)

    def replace_writers(self, _):
        self.close()
        self._open_writers()

    def update(self, n):
        if not (self.is_prioritized and self.ids):
            return
        serials = self.rng.choice(sorted(self.ids)[-2 * self.spec.capacity :], n).tolist()
        priorities = self.rng.choice(PRIORITIES, n).tolist()
        before = self.buffer.stats().stale_updates
        self.buffer.update_priorities([self.ids[serial] for serial in serials], priorities)
        assert self.buffer.stats().stale_updates - before == self.model.update(serials, priorities)

    def clear(self, _):
        self.buffer.clear()
        self.model.clear()

    def reload(self, n):
        """Saves with trajectories open. They end there, as their writers do not come back."""
        may_shrink = self.spec.capacity > 12 * self.make.shards and not self.is_queue
        capacity = self.spec.capacity + (n - 3 if may_shrink else n - 1)
        self.buffer.save(self.path)
        self.close()
        if self.make.is_handle:  # a stream's name is private to the handle that used it
            self.model.cut("named")
        self.buffer = self.make.restore(self.path, self.spec, capacity=capacity)
        self.model.spec = dataclasses.replace(self.spec, capacity=capacity)
        self._open_writers()

    def dequeue(self, n):
        if not self.is_queue:
            return
        waiting, view = list(self.model.samples()), self.spec.view
        if isinstance(view, rb.Window) and not view.pad and n * view.length > self.spec.capacity:
            with pytest.raises(rb.ConfigError, match="cannot fill"):
                self.buffer.sample(n)
            return
        if n > len(waiting):
            assert_not_ready(self.buffer, n)
            return
        serials = self._check_samples(self._read(n), self.spec.view)
        if self.make.shards == 1:
            assert serials == waiting[:n]
        for serial in serials:
            self.model.dequeue(serial)

    def close(self):
        self.narrow.close()
        self.wide.close()
        for stream in ("narrow", *range(WIDE)):
            self.model.cut(stream)

    def check(self):
        self.narrow.flush()
        self.wide.flush()
        self._check_rows()
        samples = list(self.model.samples())
        assert self.buffer.stats().drawable == len(samples)
        batches = self.buffer.epoch_batches(1000)
        epoch = [s for batch in batches for s in self._check_samples(batch, self.spec.view)]
        assert epoch == samples if self.make.shards == 1 else sorted(epoch) == sorted(samples)
        if not self.is_queue:
            self._check_draw(None)
        if isinstance(self.spec.sampler, rb.Uniform) and self.spec.view != rb.Rows():
            reach = "length" if isinstance(self.spec.view, rb.Window) else "n"
            self._check_draw(dataclasses.replace(self.spec.view, **{reach: self._between(1, 5)}))

    def _open_writers(self):
        self.narrow, self.wide = self.buffer.writer(), self.buffer.writer(streams=WIDE)

    def _make_room(self, rows):
        """Writes to a full queue wait, which other tests cover."""
        room = self.spec.capacity // self.make.shards
        while len(self.model.rows) + rows > room:
            waiting = len(self.model.samples())
            self.happen("dequeue" if waiting else "clear", min(waiting, 8))

    def _between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def _play(self, streams):
        """A step of each stream listed, told to the model unless the stream is None."""
        rows = [self._step(stream) for stream in streams]
        priorities = self.rng.choice(PRIORITIES, len(rows)).tolist()
        for stream, row, priority in zip(streams, rows, priorities, strict=True):
            if stream is not None:
                self.model.add(stream, row, priority)
        return rows, priorities if self.is_prioritized else None

    def _step(self, stream):
        """Mostly a stack that moves on by a frame; at times one that jumps, or stands still."""
        luck = self.rng.random(5)
        noise = self.rng.integers(256, size=(2, *STACK), dtype=np.uint8)
        obs = self.stacks.get(stream, noise[0]) if luck[0] < 0.8 else noise[0][[0, 0, 0]]
        next_obs = np.concatenate([obs[1:], obs[-1:] if luck[1] < 0.2 else noise[1][:1]])
        self.stacks[stream] = next_obs = next_obs if luck[2] < 0.9 else noise[1]
        row = {"serial": next(self.serials), "obs": obs, "next_obs": next_obs}
        row |= {"reward": float(self._between(-8, 8))}
        row |= {"terminated": luck[3] < 0.08, "truncated": luck[4] < 0.08}
        if "text" in self.spec.schema:
            size = self.rng.choice([0, 1, 5, 200])
            row["text"] = self.rng.integers(1, 1000, size, dtype=np.int16)
        return row

    def _read(self, n):
        if self.rng.random() < 0.5:
            return self.buffer.sample(n)
        return first_batch(self.buffer, n, prefetch=0)

    def _check_rows(self):
        ids = self.buffer.ids()
        batch = self.buffer.get(ids)
        serials = batch["serial"].tolist()
        self.model.settle(serials)
        for serial, row_id in zip(serials, ids.tolist(), strict=True):
            assert self.ids.setdefault(serial, row_id) == row_id
        assert len(set(self.ids.values())) == len(self.ids)
        self._check_values(batch, [[row.values] for row in self.model.rows])
        if self.spec.max_bytes:
            assert self.buffer.stats().bytes <= self.spec.max_bytes

    def _check_draw(self, view):
        chances, sampler = self.model.probabilities(view), self.spec.sampler
        if not chances:
            assert_not_ready(self.buffer, view=view)
            return
        n = len(chances) if sampler == rb.Uniform(replace=False) else 12
        self._check_batch(self.buffer.sample(n, view=view) if view else self._read(n), n, view)

    def _check_batch(self, batch, n, view=None):
        chances, sampler = self.model.probabilities(view), self.spec.sampler
        assert len(batch) == n
        serials = self._check_samples(batch, view or self.spec.view)
        expected = np.array([chances[serial] for serial in serials])
        assert expected.all()
        assert batch.probabilities.tolist() == pytest.approx(expected.tolist(), rel=1e-5)
        weights = (expected / expected.min()) ** -getattr(sampler, "beta", 0)
        assert batch.weights.tolist() == pytest.approx(weights.tolist(), rel=1e-5)
        assert sampler != rb.Uniform(replace=False) or len(set(serials)) == n

    def _check_samples(self, batch, view):
        """Gives the serials of the batch's samples, once each is known to be the model's."""
        serials = batch["serial"].reshape(len(batch), -1)[:, 0].tolist()
        drawable = self.model.samples(view)
        assert set(serials) <= set(drawable)
        assert batch.ids.tolist() == [self.ids[serial] for serial in serials]
        samples = [drawable[serial] for serial in serials]
        length = getattr(view, "length", None)
        self._check_values(batch, [sample.steps for sample in samples], length)
        if isinstance(view, rb.NStep):
            assert batch.discounts.tolist() == [sample.discount for sample in samples]
        if length and view.pad:
            real = [[step < len(sample.steps) for step in range(length)] for sample in samples]
            assert batch.mask.tolist() == real
        return serials

    def _check_values(self, batch, samples, length=None):
        for name, field in self.spec.schema.items():
            nothing = np.zeros([size or 0 for size in field.shape], field.dtype)
            expected = [
                steps[t][name] if t < len(steps) else nothing
                for steps in samples
                for t in range(length or 1)
            ]
            if field.pad:
                assert batch.lengths[name].flatten().tolist() == list(map(len, expected))
                expected = [_padded(x, max(map(len, expected)), field.pad) for x in expected]
            if isinstance(batch[name], list):
                actual = itertools.chain(*batch[name]) if length else batch[name]
                assert [x.tolist() for x in actual] == [x.tolist() for x in expected]
            else:
                actual = batch[name].flatten(0, 1) if length else batch[name]
                assert actual.tolist() == np.array(expected).tolist(), name


class UnseededHistory(History):
    """Also checks the reads that may use mapped memory, or what a handle remembers of its shards.

    Any draw that the model allows passes, so the luck of the draws cannot fail a history.
    """

    PREFETCH = 2

    def __init__(self, *arguments, **spec):
        super().__init__(*arguments, **spec)
        self.n = 1 if self.spec.sampler == rb.Uniform(replace=False) else 12
        self.reader = None  # stays open while the rows change

    def close(self):
        super().close()
        if self.reader:
            self.reader.close()
        self.reader = None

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
        for batch in batches:
            self._check_batch(batch, self.n)

    def _warm_reads(self):
        if samples_directly(self.make.holder, self.spec):
            yield direct_sample(self.buffer, self.n)
        yield from next_batches(self.buffer, self.n, 4)  # the first come before memory is mapped
        self.reader = self.reader or self.buffer.batches(self.n, prefetch=self.PREFETCH)
        yield next(itertools.islice(self.reader, self.PREFETCH, None))  # earlier ones may be stale


def _padded(values, size, pad):
    filler = values[-1] if pad == "edge" and len(values) else 0
    return [*values, *[filler] * (size - len(values))]
