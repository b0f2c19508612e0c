"""Groups, and a queue with consumers, in plain lists. Everything is worked out on each call."""

import math
from collections import Counter
from dataclasses import dataclass, field

from raybuffer.core.stats import ConsumerStats


@dataclass(eq=False)
class Row:
    number: int
    prompt: int
    policy: int
    id: int
    score: float | None = None


@dataclass
class Place:
    """Where a sample stands with one consumer."""

    deliveries: int = 0
    was_given: bool = False  # since the last restore
    is_done: bool = False
    reader: object = None  # who has it on lease
    deadline: float = math.inf


@dataclass(eq=False)
class Sample:
    began: float
    rows: list[Row] = field(default_factory=list)
    is_closed: bool = False
    is_broken: bool = False  # its first row was evicted
    is_stale: bool = False
    places: dict[str, Place] = field(default_factory=dict)

    @property
    def numbers(self):
        return [row.number for row in self.rows]

    @property
    def is_filled(self):
        return all(row.score is not None for row in self.rows)


class RolloutModel:
    """Under `Rows`, each row is a group of one."""

    def __init__(self, spec):
        self.spec, self.consumers = spec, spec.sampler.consumers or {}
        self.size, wait = spec.view.span, getattr(spec.view, "wait", None)
        self.wait = math.inf if wait is None else wait
        self.rows, self.samples = [], []
        self.now, self.version, self.expired, self.sampled = 0, -math.inf, 0, 0
        self.totals = {name: Counter() for name in self.consumers}

    def store(self, rows):
        counts = Counter(row.prompt for row in rows)
        self._give_up_stale({prompt for prompt, n in counts.items() if n % self.size == 0})
        while len(self.rows) + len(rows) > self.spec.capacity:
            self._evict(self.rows.pop(0))
        for row in rows:
            self.rows.append(row)
            sample = next((s for s in self.incomplete() if s.rows[0].prompt == row.prompt), None)
            if sample is None:
                sample = Sample(self.now, places={name: Place() for name in self.consumers})
                self.samples.append(sample)
            sample.rows.append(row)
            sample.is_closed = len(sample.rows) == self.size
        self._expire()

    def update(self, rows, scores):
        for row, score in zip(rows, scores, strict=True):
            row.score = score
        return len({row for row in rows if row in self.rows})

    def set_version(self, version):
        if version > self.version:
            self._give_up_stale({row.prompt for row in self.rows})
        self.version = max(self.version, version)
        self._expire()

    def pass_time(self, seconds):
        self.now += seconds
        for sample in self.incomplete():
            sample.is_closed = sample.began + self.wait <= self.now
        self._expire()
        self._end_leases(lambda place: place.deadline <= self.now)

    def incomplete(self):
        return [sample for sample in self.samples if not sample.is_closed]

    def whole(self):
        """Oldest first."""
        found = [s for s in self.samples if s.is_closed and not s.is_broken and not s.is_stale]
        return sorted(found, key=lambda sample: self.rows.index(sample.rows[0]))

    def drawable(self):
        return [sample for sample in self.whole() if sample.is_filled]

    def stage(self, sample, consumer):
        place, fields = sample.places[consumer], self.consumers[consumer]
        if place.is_done or place.reader:
            return "done" if place.is_done else "leased"
        needs_score = fields is None or "score" in fields
        return "unfilled" if needs_score and not sample.is_filled else "ready"

    def ready(self, consumer):
        return [sample for sample in self.whole() if self.stage(sample, consumer) == "ready"]

    def stats(self, consumer):
        stages = Counter(self.stage(sample, consumer) for sample in self.whole())
        del stages["done"]
        return ConsumerStats(**stages, **self.totals[consumer])

    def lend(self, samples, consumer, reader):
        for place in (sample.places[consumer] for sample in samples):
            self.totals[consumer]["redelivered"] += place.deliveries > 0
            place.deliveries += 1
            place.was_given, place.reader = True, reader
            place.deadline = self.now + self.spec.sampler.lease

    def ack(self, samples, consumer, keep):
        count = 0
        for sample, is_kept in zip(samples, keep, strict=True):
            place = sample.places[consumer]
            if sample in self.samples and place.was_given and not place.is_done:
                count, place.is_done, place.reader = count + 1, True, None
                self.totals[consumer].update(acknowledged=1, filtered=int(not is_kept))
                if not is_kept or all(each.is_done for each in sample.places.values()):
                    self.remove(sample)
        return count

    def close(self, reader):
        self._end_leases(lambda place: place.reader is reader)

    def restore(self):
        for sample in self.samples:
            sample.began = self.now
            for place in sample.places.values():
                place.was_given, place.reader = False, None
                place.deliveries = min(place.deliveries, self.spec.sampler.attempts - 1)

    def clear(self):
        self.rows, self.samples = [], []

    def remove(self, sample):
        self.samples.remove(sample)
        self.rows = [row for row in self.rows if row not in sample.rows]

    def _evict(self, row):
        (sample,) = (each for each in self.samples if row in each.rows)
        sample.rows.remove(row)
        sample.is_broken = sample.is_closed
        if not sample.rows:
            self.samples.remove(sample)

    def _has_stale_row(self, sample):
        lag = self.spec.limit.max_lag
        return lag is not None and min(row.policy for row in sample.rows) < self.version - lag

    def _give_up_stale(self, prompts):
        for sample in self.incomplete():
            sample.is_closed = sample.rows[0].prompt in prompts and self._has_stale_row(sample)
        self._expire()

    def _expire(self):
        for sample in self.whole():
            if self._has_stale_row(sample):
                sample.is_stale, self.expired = True, self.expired + 1
                if self.spec.sampler.takes_rows:
                    self.remove(sample)

    def _end_leases(self, is_over):
        for sample in self.whole():
            for name, place in sample.places.items():
                if place.reader and is_over(place):
                    place.reader = None
                    if place.deliveries >= self.spec.sampler.attempts:
                        self.totals[name]["dropped"] += 1
                        self.remove(sample)
                        break
