"""A shard's running figures, for `stats()` and for Ray's metrics."""

import time
from collections import deque

import numpy as np
from ray.util import metrics

from raybuffer.core.ring.ring import Ring

PREFIX = "raybuffer_"
TAGS = ("buffer", "shard")
GAUGES = {
    "size": "Rows held",
    "capacity": "Rows that fit",
    "bytes": "Bytes that the rows held take",
    "insert_rate": "Rows written a second",
    "sample_rate": "Samples drawn a second",
    "sample_age_seconds": "Mean age of the rows drawn lately",
    "restarts": "Times that the shard's process has restarted",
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

    def figures(self, ring: Ring, restarts: int) -> dict[str, float]:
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
            "insert_rate": max(state.stored - stored, 0) / seconds,
            "sample_rate": max(state.sampled - sampled, 0) / seconds,
            "sample_age_seconds": self._age,
            "restarts": restarts,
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
        # Ray refuses some characters in a label, and a name is the user's text.
        label = buffer.encode("unicode_escape").decode()[:255]
        self._tags = dict(zip(TAGS, (label, str(shard)), strict=True))
        self._gauges = {k: metrics.Gauge(PREFIX + k, text, TAGS) for k, text in GAUGES.items()}
        self._counters = {
            k: metrics.Counter(PREFIX + k, text, TAGS) for k, text in COUNTERS.items()
        }
        self._exported: dict[str, float] = {}

    def export(self, figures: dict[str, float]) -> None:
        for name, gauge in self._gauges.items():
            gauge.set(figures[name], self._tags)
        for name, counter in self._counters.items():
            if (growth := figures[name] - self._exported.get(name, 0)) > 0:  # Ray refuses 0
                counter.inc(growth, self._tags)
                self._exported[name] = figures[name]
