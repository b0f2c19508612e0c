"""The writers and readers of `raybuffer bench`. Each is a Ray actor that loops in a thread."""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import raybuffer as rb
from raybuffer.cli.synthetic import loop_of_steps
from raybuffer.core.field import Schema

_BUCKET = math.log(1.01)


@dataclass
class Tally:
    """Calls and how long they took. Times are counted in buckets 1% wide, so any run fits."""

    rows: int = 0
    buckets: Counter[int] = field(default_factory=Counter)

    def add(self, rows: int, seconds: float) -> None:
        self.rows += rows
        self.buckets[round(math.log(max(seconds, 1e-9)) / _BUCKET)] += 1

    def percentile(self, percent: float) -> float | None:
        """The time in which that share of the calls returned."""
        left = math.ceil(self.buckets.total() * percent / 100)
        for bucket in sorted(self.buckets):
            left -= self.buckets[bucket]
            if left <= 0:
                return math.exp(bucket * _BUCKET)
        return None


class Load:
    def __init__(self) -> None:
        self._tally, self._since = Tally(), time.perf_counter()
        self._lock = threading.Lock()
        self._failure: Exception | None = None

    def write(self, replay: "rb.Handle", schema: Schema, chunk: int, seed: int) -> None:
        def calls() -> Iterator[int]:
            view = replay.spec.view
            ends = isinstance(view, rb.Episodes | rb.Hindsight)  # or none is drawable
            group = view if isinstance(view, rb.Group) else None
            rows, writer = loop_of_steps(schema, chunk, seed, ends, group), replay.writer()
            while True:
                writer.extend(rows)
                if ends:
                    writer.cut()
                yield chunk

        self._start(calls)

    def read(self, replay: "rb.Handle", size: int) -> None:
        def calls() -> Iterator[int]:
            sampler = replay.spec.sampler
            readers = [replay.batches(size, consumer=name) for name in sampler.consumers or [None]]
            for batch in map(next, itertools.cycle(readers)):
                if sampler.uses_priorities:
                    replay.update_priorities(batch.ids, batch.ids % 7 + 1.0)
                if sampler.consumers:
                    replay.ack(batch)
                yield len(batch)

        self._start(calls)

    def take(self) -> tuple[Tally, float]:
        """The calls since the last `take`, and the seconds since then."""
        if self._failure:
            raise self._failure
        with self._lock:
            tally, since = self._tally, self._since
            self._tally, self._since = Tally(), time.perf_counter()
        return tally, self._since - since

    def _start(self, calls: Callable[[], Iterator[int]]) -> None:
        threading.Thread(target=self._loop, args=(calls(),), daemon=True).start()

    def _loop(self, calls: Iterator[int]) -> None:
        try:
            start = time.perf_counter()
            for rows in calls:
                with self._lock:
                    self._tally.add(rows, time.perf_counter() - start)
                start = time.perf_counter()
        except Exception as error:
            self._failure = error
