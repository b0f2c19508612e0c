"""A shard's running figures, for `stats()` and for Ray's metrics."""

import time
from collections import deque

import numpy as np
from ray.util import metrics

from raybuffer.core.ring.ring import Ring
from raybuffer.core.stats import ConsumerStats

PREFIX = "raybuffer_"
TAGS = ("buffer", "shard")
GAUGES = {
    "size": "Rows held",
    "capacity": "Rows that fit",
    "bytes": "Bytes that the rows held take",
    "insert_rate": "Rows written a second",
    "sample_rate": "Samples drawn a second",
    "sample_age_seconds": "Mean age of the rows drawn lately",
    "incomplete": "Groups that wait for more rows",
    "restarts": "Times that the shard's process has restarted",
    "replicas": "Current copies of the shard's rows, its own included",
}
COUNTERS = {
    "stored": "Rows written",
    "sampled": "Samples drawn",
    "read_wait_seconds": "Time that reads have waited",
    "write_wait_seconds": "Time that writes have waited",
    "stale_updates": "Updates for rows already evicted",
    "expired": "Samples that became too old under max_lag",
    "rejected_writes": "Writes that were refused",
}
# For each consumer of a queue, named as in `ConsumerStats` after a "consumer_".
CONSUMER_GAUGES = {
    "consumer_ready": "Samples that the consumer can read now",
    "consumer_leased": "Samples that it has read and not acknowledged",
    "consumer_unfilled": "Samples that lack a field that it reads",
}
CONSUMER_COUNTERS = {
    "consumer_acknowledged": "Samples that the consumer has acknowledged",
    "consumer_redelivered": "Deliveries to it beyond a sample's first",
    "consumer_filtered": "Samples that it did not keep",
    "consumer_dropped": "Samples whose attempts it used up",
}

_RATE_SECONDS = 5
_MARK_SECONDS = 0.02
_MOST_MARKS = 2048


class Meter:
    def __init__(self) -> None:
        self.read_wait_seconds = self.write_wait_seconds = self._age = 0.0
        self._history: deque[tuple[float, int, int]] = deque()
        self._marks: list[tuple[int, float]] = []  # (an id, when the rows just before it came)
        self._drawn: deque[tuple[float, np.ndarray]] = deque(maxlen=16)

    def drew(self, ids: np.ndarray) -> None:
        self._drawn.append((time.monotonic(), ids[:64].copy()))

    def tick(self, ring: Ring) -> None:
        now, state = time.monotonic(), ring.state
        self._history.append((now, state.stored, state.sampled))
        while now - self._history[0][0] > _RATE_SECONDS:
            self._history.popleft()
        self.wrote(state.next_id)  # rows that a restart or a restore brought count from now

    def wrote(self, next_id: int) -> None:
        now, marks = time.monotonic(), self._marks
        if marks and (marks[-1][0] == next_id or now - marks[-1][1] < _MARK_SECONDS):
            marks[-1] = next_id, marks[-1][1]
        else:
            marks.append((next_id, now))
        if len(marks) > _MOST_MARKS:  # older times are kept ever more coarsely
            marks[: _MOST_MARKS // 2] = marks[: _MOST_MARKS // 2 : 2]

    def figures(self, ring: Ring, restarts: int, replicas: int) -> dict[str, float]:
        now, state = time.monotonic(), ring.state
        then, stored, sampled = (
            self._history[0] if self._history else (now, state.stored, state.sampled)
        )
        seconds = max(now - then, 1e-3)
        if self._drawn:
            issued, times = map(np.array, zip(*self._marks, (state.next_id, now), strict=True))
            born = [times[np.searchsorted(issued[:-1], ids, "right")] for _, ids in self._drawn]
            ages = [when - each for (when, _), each in zip(self._drawn, born, strict=True)]
            self._age = float(np.concatenate(ages).clip(0).mean())
            self._drawn.clear()
        return {
            "size": ring.size,
            "capacity": ring.capacity,
            "bytes": ring.nbytes,
            "drawable": ring.drawable(),
            "incomplete": ring.incomplete,
            "insert_rate": max(state.stored - stored, 0) / seconds,
            "sample_rate": max(state.sampled - sampled, 0) / seconds,
            "sample_age_seconds": self._age,
            "restarts": restarts,
            "replicas": replicas,
            "stored": state.stored,
            "sampled": state.sampled,
            "read_wait_seconds": self.read_wait_seconds,
            "write_wait_seconds": self.write_wait_seconds,
            "stale_updates": state.stale_updates,
            "expired": state.expired,
            "rejected_writes": state.rejected_writes,
        }


class Exporter:
    """Hands a meter's figures to Ray."""

    def __init__(self, buffer: str, shard: int) -> None:
        self._tags = dict(zip(TAGS, (_label(buffer), str(shard)), strict=True))
        self._own = _Family(GAUGES, COUNTERS, TAGS)
        self._consumers = _Family(CONSUMER_GAUGES, CONSUMER_COUNTERS, (*TAGS, "consumer"))

    def export(self, figures: dict[str, float], consumers: dict[str, ConsumerStats]) -> None:
        self._own.export(figures, self._tags)
        for name, stats in consumers.items():
            own = {f"consumer_{kind}": count for kind, count in vars(stats).items()}
            self._consumers.export(own, self._tags | {"consumer": _label(name)})


class _Family:
    """Metrics that have the same tags."""

    def __init__(
        self, gauges: dict[str, str], counters: dict[str, str], tags: tuple[str, ...]
    ) -> None:
        self._gauges = {k: metrics.Gauge(PREFIX + k, text, tags) for k, text in gauges.items()}
        self._counters = {
            k: metrics.Counter(PREFIX + k, text, tags) for k, text in counters.items()
        }
        self._exported: dict[tuple[str, ...], float] = {}

    def export(self, figures: dict[str, float], tags: dict[str, str]) -> None:
        for name, gauge in self._gauges.items():
            gauge.set(figures[name], tags)
        for name, counter in self._counters.items():
            series = name, *tags.values()
            if (growth := figures[name] - self._exported.get(series, 0)) > 0:  # Ray refuses 0
                counter.inc(growth, tags)
                self._exported[series] = figures[name]


def _label(text: str) -> str:
    """Ray refuses some characters in a label, and a name is the user's text."""
    return text.encode("unicode_escape").decode()[:255]
