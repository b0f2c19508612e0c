"""Rows that any process can check, and a ledger of what became of them.

Every row names its stream and step, and the rest of it follows from those two.
"""

from collections import Counter, defaultdict

import numpy as np

import raybuffer as rb
from raybuffer.core.ring.ids import shards_of

FAULTS = ("lost", "repeated", "torn", "reordered")
WORDS, EPISODE, WINDOW = 32, 100, 4

SCHEMA = {
    "stream": rb.Field((), "int64"),
    "step": rb.Field((), "int64"),
    "checksum": rb.Field((WORDS,), "int64"),
    "done": rb.Field((), "bool"),
}


def checksum(stream, step):
    """Every word differs from row to row, so any mix of two rows shows."""
    key = (stream << 32 | step)[..., None] * WORDS + np.arange(1, WORDS + 1)
    return key * 0x2545F4914F6CDD1D


def make_rows(stream, start, stop):
    step = np.arange(start, stop)
    streams, done = np.full(len(step), stream), step % EPISODE == EPISODE - 1
    return {"stream": streams, "step": step, "checksum": checksum(streams, step), "done": done}


def arrays(batch):
    return {name: batch[name].numpy() for name in SCHEMA}


def is_torn(rows):
    wrong = (rows["checksum"] != checksum(rows["stream"], rows["step"])).any(axis=-1)
    return wrong | (rows["done"] != (rows["step"] % EPISODE == EPISODE - 1))


def is_disordered(windows):
    """Which windows are not consecutive steps of one episode."""
    follows = (np.diff(windows["step"]) == 1) & (np.diff(windows["stream"]) == 0)
    return ~(follows & ~windows["done"][:, :-1]).all(axis=1)


class Ledger:
    """Follows every row through looks at the whole buffer, which come faster than eviction."""

    def __init__(self, shards, least_when_full):
        self._shards, self._least_when_full = shards, least_when_full
        self._ids = defaultdict(lambda: np.empty(0, np.int64))  # by stream and step; -1 if unseen
        self._held = np.empty(0, np.int64)
        self._faulty = {fault: set() for fault in FAULTS}

    def see_ids(self, ids):
        """A row may only leave as the oldest of a full shard."""
        gone, self._held = np.setdiff1d(self._held, ids), ids
        for shard in range(self._shards):
            held, left = (each[shards_of(each, self._shards) == shard] for each in (ids, gone))
            if len(held) >= self._least_when_full:
                left = left[left > held.min()]
            self._faulty["lost"].update(left.tolist())

    def see_rows(self, ids, rows):
        """The ids are oldest first within each shard."""
        torn, shards = is_torn(rows), shards_of(ids, self._shards)
        self._faulty["torn"].update(ids[torn].tolist())
        for stream in np.unique(rows["stream"][~torn]).tolist():
            own = (rows["stream"] == stream) & ~torn
            own_ids, steps = ids[own], rows["step"][own]
            known = self._known(stream, steps.max() + 1)
            known[steps] = np.where(known[steps] < 0, own_ids, known[steps])
            self._faulty["repeated"].update(own_ids[known[steps] != own_ids].tolist())
            is_late = (np.diff(steps) < 0) & (np.diff(shards[own]) == 0)
            self._faulty["reordered"].update(own_ids[1:][is_late].tolist())

    def faults(self, acknowledged):
        """`acknowledged` has, for each stream, how many of its first steps were."""
        faults = Counter({fault: len(ids) for fault, ids in self._faulty.items()})
        for stream, steps in acknowledged.items():
            faults["lost"] += int((self._known(stream, steps)[:steps] < 0).sum())
        seen = np.concatenate([np.empty(0, np.int64), *self._ids.values()])
        seen = seen[seen >= 0]
        faults["lost"] += len(seen) - len(np.unique(seen))  # an id came to name another row
        return faults

    def _known(self, stream, steps):
        lacking = max(steps - len(self._ids[stream]), 0)
        self._ids[stream] = np.pad(self._ids[stream], (0, lacking), constant_values=-1)
        return self._ids[stream]
