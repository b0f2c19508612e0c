"""What the callers did, and what they were told."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import raybuffer as rb

DONE, FAILED, UNKNOWN = "done", "failed", "unknown"
MUTABLE = {
    "mark": rb.Field((2,), "int64", mutable=True),
    "note": rb.Field((None,), "int64", mutable=True),
}
NEVER_STALE = 10**6  # a version that no run reaches


def schema(compress=None, mutable=(), has_goal=False, has_version=False):
    fields = {
        "serial": rb.Field((), "int64"),
        "next_obs": rb.Field((4,), "int64", compress=compress),
        "reward": rb.Field((), "float32"),
        "terminated": rb.Field((), "bool"),
        "truncated": rb.Field((), "bool"),
    }
    fields |= {"goal": rb.Field((4,), "int64")} if has_goal else {}
    fields |= {"version": rb.Field((), "int64", role="version")} if has_version else {}
    return fields | {name: MUTABLE[name] for name in mutable}


def row(serial, terminated=False, truncated=False):
    """Every value follows from the serial number, so that a torn row shows."""
    return {
        "serial": serial,
        "next_obs": [serial * k for k in (3, 5, 7, 11)],
        "reward": float(serial % 17),
        "terminated": terminated,
        "truncated": truncated,
    }


def stamped(serial, stamp, names):
    """Mutable values that say which row they are for, and which update wrote them: 0 is none."""
    values = {"mark": [serial, stamp], "note": [serial + stamp] * (stamp % 4)}
    return {name: values[name] for name in names}


def columns(rows):
    return {name: _column([row[name] for row in rows], _FIELDS[name]) for name in rows[0]}


def _column(values, field):
    if None not in field.shape:
        return np.array(values, field.dtype)
    return np.fromiter((np.array(each, field.dtype) for each in values), object)


_FIELDS = schema(None, MUTABLE, has_goal=True, has_version=True)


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

    @property
    def ends_episode(self):
        return self.is_last or self.values["terminated"] or self.values["truncated"]


@dataclass(eq=False)
class Stream:
    program: Any
    steps: list = field(default_factory=list)
    closed_at: float = math.inf
    lead: int = 0  # of its rows' versions over the latest that was set


@dataclass(eq=False)
class Update:
    """One call of `update`."""

    program: Any
    stamps: dict  # that should win, by serial. They rise from call to call
    returned_at: float = math.inf
    changed: int | None = None  # once it is acknowledged


class Asking(NamedTuple):
    """A caller's read. For an iterator it began when that was made."""

    program: Any = None
    began: float = -math.inf
    ended: float = math.inf
    version: float = -math.inf  # that its handle had set
    is_outage: bool = False  # whether it went on without a shard, and so without its own changes


class Seen(NamedTuple):
    """A sample that a caller was given."""

    id: int
    steps: list
    discount: float | None
    probability: float
    row_ids: list | None
    is_relabelled: bool | None

    @property
    def serial(self):
        return self.steps[0]["serial"]


class History:
    def __init__(self, spec):
        self.streams, self.updates = [], []
        self.seen = []  # each sample, and how it was asked for
        self.priorities = {}  # each id's latest, and the program that gave it
        self.clears = 0
        self.version, self.versioner = 0, None  # the latest, and the program that set it
        self.forfeited = 0  # the most samples that callers may have thrown away unseen
        self.mutable = [name for name in MUTABLE if name in (spec.schema or ())]
        has_goal, has_version = isinstance(spec.view, rb.Hindsight), spec.limit.max_lag is not None
        self.names = list(schema(None, self.mutable, has_goal, has_version))
        self._serials, self._stamps = itertools.count(), itertools.count(1)

    def stream(self, program, lead=0):
        self.streams.append(Stream(program, lead=lead))
        return self.streams[-1]

    def step(self, stream, write, terminated, truncated, is_filled):
        serial = next(self._serials)
        others = {"goal": [-serial] * 4, "version": self.version + stream.lead - (serial % 11 == 0)}
        values = row(serial, terminated, truncated)
        values |= {name: value for name, value in others.items() if name in self.names}
        values |= stamped(serial, 0, self.mutable if is_filled else ())
        write.serials.append(serial)
        stream.steps.append(Step(values, serial % 5 + 1.0, write))
        return stream.steps[-1]

    def update(self, program, serials):
        """A new update, and its values. A serial of -1 is padding."""
        pairs = [(serial, next(self._stamps)) for serial in serials]
        self.updates.append(Update(program, dict(each for each in pairs if each[0] >= 0)))
        return self.updates[-1], columns([stamped(*each, self.mutable) for each in pairs])


def samples_in(batch):
    ids, is_long = batch.ids.tolist(), batch.row_ids is not None
    values = {name: _listed(batch[name]) for name in _FIELDS if name in batch}
    steps = [[{name: values[name][i] for name in values}] for i in range(len(ids))]
    row_ids = [None] * len(ids)
    if is_long:
        real = batch.row_ids >= 0
        assert batch.mask is None or batch.mask.equal(real), "The mask and the row ids differ."
        row_ids = [each[mask].tolist() for each, mask in zip(batch.row_ids, real, strict=True)]
        steps = [
            [{name: window[name][t] for name in window} for t in range(len(own))]
            for (window,), own in zip(steps, row_ids, strict=True)
        ]
    discounts, relabelled = (
        [None] * len(ids) if each is None else each.tolist()
        for each in (batch.discounts, batch.relabelled)
    )
    return list(map(Seen, ids, steps, discounts, batch.probabilities.tolist(), row_ids, relabelled))


def _listed(values):
    return list(map(_listed, values)) if isinstance(values, list) else values.tolist()
