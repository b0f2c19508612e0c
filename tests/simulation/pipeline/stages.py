"""A pipeline's programs: generators, and the readers of each consumer."""

import asyncio
import contextlib
import math
from functools import partial

import numpy as np

import raybuffer as rb
from tests.simulation.history import DONE, FAILED, Write
from tests.simulation.network import Cancelled
from tests.simulation.pipeline.rollouts import SCORES, Delivery, columns, samples_in, scores_of
from tests.simulation.workloads import Workload, acknowledge

MOST_ROWS = 4  # in one write
LONG_LEASE = 600  # which no run outlasts, so that a sample must come back in some other way


class _Generating(Workload):
    def prompts(self):
        """A few rows of the open groups, in any order. Other views need each sample whole."""
        if not isinstance(self.spec.view, rb.Group):
            return [self.history.new_prompt()] * self.history.size
        wanted = self.history.wanted(self.ledger.landings)
        return self.rng.sample(wanted, min(len(wanted), self.rng.randint(1, MOST_ROWS)))

    def write(self, call, prompts):
        """Gives the write and the call's result, if that returned."""
        rows = self.history.generate(prompts, write := Write(), self.program)
        try:
            result, write.has_returned = call(rows), True
            return [(write, result)]
        except rb.NotReady:
            write.outcome = FAILED
        except KeyboardInterrupt:
            self.history.give_up_on(write)
        return []


class Writing(_Generating):
    def run(self):
        while not self.is_stopping:
            writer, writes = self.insist(self.handle.writer, None, self.rng.choice([None, 0.5])), []
            self.kept.append(writer)
            while not self.is_stopping and self.rng.random() > 0.03:
                if prompts := self.prompts():
                    writes += self.write(partial(self.attempt, writer.extend), prompts)
                self.rest()
            self.insist(writer.close)
            self.insist(writer.flush)  # a close that timed out is not repeated by another
            acknowledge([write for write, _ in writes])


class Storing(_Generating):
    def run(self):
        waiting = []
        while not self.is_stopping:
            if prompts := self.prompts():
                store = partial(self.handle.store, timeout=self.rng.choice([None, None, 0.3]))
                waiting += self.write(partial(self.attempt, store), prompts)
            if self.rng.random() < 0.4:
                self.collect(waiting)
            self.rest()
        self.collect(waiting)
        self.await_lost_refs()

    def collect(self, waiting):
        while waiting:
            write, ref = waiting.pop()
            try:
                write.ids, write.outcome = self.cluster.get(ref).tolist(), DONE
            except rb.NotReady:
                write.outcome = FAILED


class Consuming(Workload):
    """Reads by `sample` and by `batches`, and does not always wait for its acks, or send them."""

    is_reader = True
    consumer: str
    version = -math.inf  # the latest that it has set

    def run(self):
        self._acks = []
        while not self.is_stopping:
            n = self.rng.choice(self.history.batch_sizes[self.consumer])
            self.rng.choice([self._sample, self._iterate])(n, self.rng.choice([0.05, 1, 3]))
        self._confirm()
        self.await_lost_refs()

    def take_one(self):
        """With no mishap. Gives whether there was a sample."""
        self._acks, began = [], self.world.now
        try:
            batch = self.cluster.get(self.handle.sample(1, consumer=self.consumer, timeout=0.01))
        except rb.NotReady:
            return False
        self._finish(batch, self._note(batch, 1, began))
        self._confirm()
        return True

    def work_on(self, batch, samples):
        """Gives the `keep` for its ack."""
        raise NotImplementedError

    def idle(self):
        pass

    def _sample(self, n, timeout):
        # Only its lease's end brings back a sample whose ref is lost, or that is never acked.
        may_lose = self.spec.sampler.lease < LONG_LEASE
        sample = partial(self.handle.sample, n, consumer=self.consumer, timeout=timeout)
        for _ in range(self.rng.randint(1, 6)):
            with contextlib.suppress(KeyboardInterrupt, rb.NotReady, Cancelled):
                began, ref = self.world.now, self.attempt(sample) if may_lose else sample()
                if ref.call and self.rng.random() < 0.15:
                    self.world.sleep(self.rng.choice([0, 0.001, 0.1]))
                    ref.call.cancel()
                batch = self.cluster.get(ref)
                self._use(batch, self._note(batch, n, began), may_lose)
            self.idle()

    def _iterate(self, n, timeout):
        began, deliveries = self.world.now, []
        options = {"prefetch": self.rng.choice([None, None, 0, 1, 3]), "timeout": timeout}
        batches = self.insist(self.handle.batches, n, consumer=self.consumer, **options)
        self.kept.append(batches)
        read = self.rng.choice([partial(self.attempt, next), self.next_or_cancel])
        for _ in range(self.rng.randint(1, 12)):
            if self.is_stopping:
                break
            with contextlib.suppress(KeyboardInterrupt, rb.NotReady, asyncio.TimeoutError):
                deliveries.append(self._note(batch := read(batches), n, began))
                self._use(batch, deliveries[-1], may_lose=True)
            self.idle()
        for each in deliveries:
            each.closed_at = self.world.now
        self.insist(batches.close)

    def _note(self, batch, n, began):
        samples = samples_in(batch)
        assert len(samples) == n, f"A batch of {n} has {len(samples)} samples."
        assert batch.consumer == self.consumer, f"{self.consumer} got {batch.consumer}'s batch."
        times = began, self.world.now
        self.history.seen.append(
            Delivery(self.consumer, self.program, samples, *times, self.version)
        )
        return self.history.seen[-1]

    def _use(self, batch, delivery, may_lose):
        self.rest()
        if not may_lose or self.rng.random() > 0.05:
            self._finish(batch, delivery)
        if self.rng.random() < 0.6:
            self._confirm()

    def _finish(self, batch, delivery):
        keep = self.work_on(batch, delivery.samples)

        def ack():
            delivery.acks += 1
            return self.handle.ack(batch, keep)

        for _ in range(1 + (self.rng.random() < 0.1)):
            self._acks.append((delivery, self.insist(ack)))
            delivery.is_acked = True

    def _confirm(self):
        for delivery, ref in self._acks:
            delivery.counts += (self.cluster.get(ref),)
            delivery.confirmed_at = min(delivery.confirmed_at, self.world.now)
        self._acks.clear()


class Scoring(Consuming):
    """It leaves unfilled what it filters out, so that the trainer cannot get there first."""

    consumer = "score"

    def keeps(self, sample):
        return not self.history.is_filtered(sample[0]["serial"])

    def work_on(self, batch, samples):
        keep, name = np.array([self.keeps(each) for each in samples]), SCORES[self.consumer]
        rows = [(row, kept) for each, kept in zip(samples, keep, strict=True) for row in each]
        ids = np.array([row["id"] if kept else -1 for row, kept in rows])
        values = columns([{name: scores_of(row["tokens"])[name]} for row, _ in rows])
        ref = self.insist(self.handle.update, ids, values)
        if self.rng.random() < 0.5:  # else the ack must follow it by itself
            self.cluster.get(ref)
            self.rest()
        return None if keep.all() else keep


class Referring(Scoring):
    """A second scorer, which adds a reference model's log-probabilities."""

    consumer = "reference"

    def keeps(self, sample):
        return True


class Training(Consuming):
    consumer = "train"

    def work_on(self, batch, samples):
        return None

    def idle(self):
        if self.spec.limit.max_lag is not None and self.rng.random() < 0.15:
            self.history.version += 1
            self.insist(self.handle.set_version, version := self.history.version)
            self.version = version


READERS = {kind.consumer: kind for kind in (Scoring, Referring, Training)}
