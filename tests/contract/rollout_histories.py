"""Does the same things to a buffer of rollouts and to its model, and compares them after each."""

from itertools import chain

import numpy as np

from tests.contract.rollout_model import RolloutModel, Row
from tests.contract.rollouts import HOUR, SCORED, rollouts, tokens_of
from tests.contract.rows import assert_not_ready

PROMPTS = 5
# With repeats, for how often each happens.
EVENTS = (
    *["store", "read"] * 20,
    *["update", "ack"] * 14,
    *["close", "pass_time"] * 5,
    *["set_version", "restore", "recover"] * 3,
    "clear",
)


class RolloutHistory:
    def __init__(self, make, directory, pass_time, chance, **spec):
        self.make, self.directory, self._pass_time = make, directory, pass_time
        self.buffer, self.random = make(schema=SCORED, **spec), chance
        self.model = RolloutModel(self.buffer.spec)
        self.written, self.batches, self.iterators = [], [], {}

    def play(self, events):
        try:
            for event in self.random.choices(EVENTS, k=events):
                print(event, end=" ")
                getattr(self, event)()
                self.check()
        finally:
            self.end()

    def end(self):
        while self.iterators:
            self.iterators.popitem()[1].close()

    def check(self):
        model, stats = self.model, self.buffer.stats()
        assert sorted(self.buffer.ids().tolist()) == sorted(row.id for row in model.rows)
        counts = len(model.drawable()), len(model.incomplete()), model.expired, model.sampled
        assert (stats.drawable, stats.incomplete, stats.expired, stats.sampled) == counts
        assert stats.consumers == {name: model.stats(name) for name in model.consumers}

    # Events

    def store(self):
        model, count = self.model, self.random.randint(1, 4)
        if model.spec.sampler.takes_rows or self.make.shards > 1:  # it must neither wait nor evict
            count = min(count, model.spec.capacity // self.make.shards - len(model.rows))
        if not count:
            return
        numbers = range(len(self.written) + 1, len(self.written) + 1 + count)
        prompts = [self.random.randrange(PROMPTS) for _ in numbers]
        policies = [max(model.version, 0) + self.random.choice([-1, 0, 0, 1]) for _ in numbers]
        values = rollouts(*numbers, policy=policies) | {"prompt": prompts}
        scores = self._scores(count) if self.random.random() < 0.4 else None
        ids = self.buffer.store(values | {"score": scores} if scores else values).tolist()
        rows = list(map(Row, numbers, prompts, policies, ids, scores or [None] * count))
        self.written += rows
        model.store(rows)

    def update(self):
        """Most of the rows held, and a few that may be gone."""
        rows = [row for row in self.model.rows if self.random.random() < 0.7]
        if rows := rows + self.random.sample(self.written, min(len(self.written), 2)):
            scores = self._scores(len(rows))
            changed = self.buffer.update([row.id for row in rows], {"score": scores})
            assert changed == self.model.update(rows, scores)

    def read(self):
        model, n = self.model, self.random.randint(1, 2)
        consumer = self.random.choice([*model.consumers] or [None])
        named = {"consumer": consumer} if consumer else {}
        ready, is_queue = model.ready(consumer) if consumer else model.drawable(), self._is_queue
        if len(ready) < (n if is_queue else 1):
            if not self.make.is_handle:  # where it would take a real wait
                assert_not_ready(self.buffer, n, **named)
            return
        if consumer and self.random.random() < 0.7:
            key = consumer, n, self.random.randrange(2)
            if key not in self.iterators:
                self.iterators[key] = self.buffer.batches(n, **named)
            batch = next(reader := self.iterators[key])
        else:
            batch, reader = self.buffer.sample(n, **named), "a call"
        by_id = {sample.rows[0].id: sample for sample in ready}
        samples = [by_id[each] for each in batch.ids.tolist()]
        assert len(set(samples) if is_queue else samples) == n
        if is_queue and self.make.shards == 1:
            assert samples == ready[:n]
        self._check_batch(batch, samples)
        model.sampled += n
        if consumer:
            model.lend(samples, consumer, reader)
            self.batches.append((batch, samples))
        for sample in samples if is_queue and not consumer else ():
            model.remove(sample)

    def ack(self):
        if self.batches:
            batch, samples = self.random.choice(self.batches[-self.random.choice([1, 3, 99]) :])
            keep = [self.random.random() < 0.85 for _ in samples]
            acknowledged = self.buffer.ack(batch, keep=keep)
            assert acknowledged == self.model.ack(samples, batch.consumer, keep)

    def close(self):
        if self.iterators:
            iterator = self.iterators.pop(self.random.choice([*self.iterators]))
            iterator.close()
            self.model.close(iterator)

    def pass_time(self):
        if not self.make.is_handle:
            self._pass_time(HOUR)
            self.model.pass_time(HOUR)

    def set_version(self):
        if self.model.spec.limit.max_lag is not None:
            self.buffer.set_version(version := max(self.model.version, 0) + 1)
            self.model.set_version(version)

    def restore(self):
        """Batches from before are kept, to be acknowledged late."""
        self.buffer.save(self.directory)
        self.end()
        self.buffer = self.make.restore(self.directory, self.model.spec)
        self.model.restore()

    def clear(self):
        self.buffer.clear()
        self.model.clear()

    def recover(self):
        """Rebuilds the bookkeeping from the rows, as a shard does after a crash."""
        if not self.make.is_handle:
            self.buffer.raw._ring.recover()

    @property
    def _is_queue(self):
        return self.model.spec.sampler.takes_rows

    def _scores(self, count):
        return [float(self.random.randrange(1, 1000)) for _ in range(count)]

    def _check_batch(self, batch, samples):
        def padded(name, filler=0):
            each = ([getattr(row, name) for row in sample.rows] for sample in samples)
            return [values + [filler] * (self.model.size - len(values)) for values in each]

        def given(values):
            return values.reshape(len(samples), -1).tolist()

        assert given(batch["obs"]) == padded("number")
        assert given(batch.ids if batch.row_ids is None else batch.row_ids) == padded("id", -1)
        if "score" in batch:
            assert given(batch["score"]) == padded("score")
        if batch.mask is not None:
            assert given(batch.mask) == (np.array(padded("number")) > 0).tolist()
        if "tokens" in batch:
            tokens = batch["tokens"] if batch.row_ids is None else chain(*batch["tokens"])
            expected = [tokens_of(n) if n else [] for each in padded("number") for n in each]
            assert [each.tolist() for each in tokens] == expected
