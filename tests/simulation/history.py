"""What the callers did, and what they were told."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import raybuffer as rb

DONE, FAILED, UNKNOWN = "done", "failed", "unknown"


def schema(compress=None):
    return {
        "serial": rb.Field((), "int64"),
        "next_obs": rb.Field((4,), "int64", compress=compress),
        "reward": rb.Field((), "float32"),
        "terminated": rb.Field((), "bool"),
        "truncated": rb.Field((), "bool"),
    }


def row(serial, terminated=False, truncated=False):
    """Every value follows from the serial number, so that a torn row shows."""
    return {
        "serial": serial,
        "next_obs": [serial * k for k in (3, 5, 7, 11)],
        "reward": float(serial % 17),
        "terminated": terminated,
        "truncated": truncated,
    }


def columns(rows):
    return {name: np.array([row[name] for row in rows], f.dtype) for name, f in _FIELDS.items()}


_FIELDS = schema()


@dataclass(eq=False)
class Write:
    """One `add`, `extend` or `store`. It is done once it is acknowledged."""

    outcome: str = UNKNOWN
    has_returned: bool = False  # so that, if its rows are not stored, they leave a gap
    serials: list = field(default_factory=list)
    ids: list | None = None


@dataclass(eq=False)
class Step:
    values: dict
    priority: float
    write: Write
    is_last: bool = False  # its caller cut the stream after it


@dataclass(eq=False)
class Stream:
    program: Any
    steps: list = field(default_factory=list)
    closed_at: float = float("inf")


class Seen(NamedTuple):
    """A sample that a caller was given."""

    id: int
    steps: list
    discount: float | None
    probability: float

    @property
    def serial(self):
        return self.steps[0]["serial"]


class History:
    def __init__(self):
        self.streams, self.seen = [], []
        self.updates = {}  # each row's latest priority, and the program that gave it
        self.clears = 0
        self.forfeited = 0  # the most samples that callers may have thrown away unseen
        self._serials = itertools.count()

    def stream(self, program):
        self.streams.append(Stream(program))
        return self.streams[-1]

    def step(self, stream, write, terminated=False, truncated=False):
        serial = next(self._serials)
        write.serials.append(serial)
        stream.steps.append(Step(row(serial, terminated, truncated), serial % 5 + 1.0, write))
        return stream.steps[-1]


def samples_in(batch):
    ids, values = batch.ids.tolist(), {name: batch[name].tolist() for name in _FIELDS}
    discounts = [None] * len(ids) if batch.discounts is None else batch.discounts.tolist()
    steps = [[{name: values[name][i] for name in values}] for i in range(len(ids))]
    if batch["serial"].ndim > 1:
        lengths = [len(each) for each in values["serial"]]
        lengths = lengths if batch.mask is None else batch.mask.sum(1).tolist()
        steps = [
            [{name: window[name][t] for name in window} for t in range(length)]
            for (window,), length in zip(steps, lengths, strict=True)
        ]
    chances = [1.0] * len(ids) if batch.probabilities is None else batch.probabilities.tolist()
    return list(map(Seen, ids, steps, discounts, chances))
