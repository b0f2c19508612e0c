"""A buffer made of lists: slow, plainly right, and the oracle for random histories.

Every row has a unique number in its "serial" field. The design leaves open where the rows of
different streams fall within one write, and which shard takes them. So the model is told which
rows the real buffer holds, and checks that the rules allow that answer.
"""

import math
from dataclasses import dataclass, field

import numpy as np

import raybuffer as rb


@dataclass(eq=False)
class Trajectory:
    rows: list = field(default_factory=list)
    finished: bool = False


@dataclass(eq=False)
class Row:
    values: dict  # without its unfilled fields
    priority: float
    trajectory: Trajectory
    position: int
    begins: bool  # an episode
    shard: int = 0

    def __post_init__(self):
        self.serial = int(self.values["serial"])
        self.ends = bool(self.values["terminated"] or self.values["truncated"])

    @property
    def onward(self):
        """This row and the later ones of its trajectory."""
        return self.trajectory.rows[self.position :]


@dataclass
class Sample:
    rows: list  # all that must be filled and fresh
    steps: list  # each step's values; a single one unless the view is a Window or Episodes
    discount: float | None = None
    outcomes: list = field(default_factory=list)  # the rows that Hindsight may take a goal from


class Model:
    def __init__(self, spec, shards=1):
        self.spec, self.shards = spec, shards
        self.rows = []  # oldest first
        self.arrived = []  # written since the last `settle`
        self.trajectories = {}  # the open one of each stream
        self.midway = set()  # the streams that are in an episode, whose start may be gone
        self.dequeued = set()
        self.version = -math.inf
        # A stale sample that is evicted by the write that completes it may not have been counted.
        self.surely_expired, self.maybe_expired = set(), set()
        self.mutable = {name for name, each in (spec.schema or {}).items() if each.mutable}

    @property
    def is_queue(self):
        return isinstance(self.spec.sampler, rb.Queue)

    # Changes

    def add(self, stream, values, priority=1.0, begins=None):
        trajectory = self.trajectories.setdefault(stream, Trajectory())
        begins = stream not in self.midway if begins is None else begins
        row = Row(dict(values), priority, trajectory, len(trajectory.rows), begins)
        trajectory.rows.append(row)
        self.arrived.append(row)
        (self.midway.discard if row.ends else self.midway.add)(stream)
        if row.ends and not getattr(self.spec.view, "cross_episodes", False):
            self.cut(stream)
        return row

    def cut(self, stream):
        self.midway.discard(stream)
        if stream in self.trajectories:
            self.trajectories.pop(stream).finished = True

    def clear(self):
        self.rows, self.trajectories = [], {}

    def update(self, serials, values):
        """`values` has a dict for each serial. Gives how many rows changed."""
        held = {row.serial: row for row in self.rows}
        for serial, new in zip(serials, values, strict=True):
            if serial in held:
                held[serial].values |= new
        return len(held.keys() & set(serials))

    def update_priorities(self, serials, priorities):
        for row in self.rows:
            pairs = zip(serials, priorities, strict=True)
            row.priority = max((p for s, p in pairs if s == row.serial), default=row.priority)

    def set_version(self, version):
        self.version = max(self.version, version)

    def dequeue(self, serials):
        samples = self.samples()
        self.dequeued |= {int(step["serial"]) for each in serials for step in samples[each].steps}

    # Which rows are held

    def settle(self, serials, shards):
        """Takes the rows that the real buffer holds, oldest first, if it may hold just those."""
        written = {row.serial: row for row in self.rows + self.arrived}
        assert len(set(serials)) == len(serials) <= self.spec.capacity
        assert set(serials) <= set(written)
        kept = [written[serial] for serial in serials]
        for row, shard in zip(kept, shards, strict=True):
            row.shard = shard
        expired = {serial for serial, row in written.items() if self.has_expired(row)}
        self.maybe_expired |= expired
        self.surely_expired |= expired if self.is_queue else expired & set(serials)
        if self.is_queue:
            self._check_just_what_is_owed_is_held(written.values(), kept)
        elif self.shards == 1:
            self._check_oldest_went_first(kept)
        elif self.spec.max_bytes is None:
            assert len(kept) >= min(len(written), self.spec.capacity // self.shards)
        self.rows, self.arrived = kept, []

    def _check_oldest_went_first(self, kept):
        if self.spec.max_bytes is None:
            assert len(kept) == min(self.spec.capacity, len(self.rows) + len(self.arrived))
        assert kept or not self.rows + self.arrived
        older = max(len(kept) - len(self.arrived), 0)
        assert kept[:older] == self.rows[len(self.rows) - older :]
        assert set(kept[older:]) <= set(self.arrived)
        for trajectory in {row.trajectory for row in kept}:
            its_rows = [row for row in kept if row.trajectory is trajectory]
            assert its_rows == trajectory.rows[-len(its_rows) :]

    def _check_just_what_is_owed_is_held(self, written, kept):
        owed = [row.serial for row in written if self._may_yet_be_served(row)]
        assert sorted(row.serial for row in kept) == sorted(owed)

    def _may_yet_be_served(self, row):
        view, first = self.spec.view, row.position
        if isinstance(view, rb.Episodes):
            first = 0
        elif isinstance(view, rb.Window):
            first -= row.position % view.length
        start = row.trajectory.rows[first]
        if row.serial in self.dequeued or self.has_expired(start):
            return False
        return bool(self._rows_of(start, view)) or not row.trajectory.finished

    # Samples

    def samples(self, view=None):
        """Every drawable sample, by the serial of its first row, oldest first."""
        view = view or self.spec.view
        drawable = (row for row in self.rows if self._is_drawable(row, view))
        return {row.serial: self.sample_at(row, view) for row in drawable}

    def sample_at(self, row, view):
        """None if the row starts none. Its rows may be unfilled or stale."""
        if not (rows := self._rows_of(row, view)):
            return None
        if isinstance(view, rb.Hindsight):
            return Sample(rows, [row.values], outcomes=self._outcomes(row, view.strategy))
        steps = [each.values for each in rows]
        if not isinstance(view, rb.NStep):
            return Sample(rows, steps)
        values = dict(steps[0])
        for name in (*view.lasts, "terminated", "truncated"):
            values[name] = steps[-1][name]
        for name in view.sums:
            values[name] = sum(view.gamma**k * step[name] for k, step in enumerate(steps))
        return Sample(rows, [values], 0 if values["terminated"] else view.gamma ** len(steps))

    def probabilities(self, view=None, newest=None):
        view, sampler = view or self.spec.view, self.spec.sampler
        rows = [row for row in self.rows if self._is_drawable(row, view)]
        if newest:
            rows = [row for shard in range(self.shards) for row in self._part(rows, shard, newest)]
        masses = np.zeros(len(rows))
        if isinstance(sampler, rb.Prioritized):
            masses += [(row.priority + sampler.eps) ** sampler.alpha for row in rows]
        if not masses.any():
            masses += 1
        return dict(zip([row.serial for row in rows], masses / masses.sum(), strict=True))

    def episodes(self):
        """The rows of each whole episode that is held."""
        found = filter(None, map(_episode_from, self.rows))
        return [rows for rows in found if set(rows) <= set(self.rows)]

    def has_expired(self, row):
        """Whether it starts a sample of the spec's view that has."""
        view = self.spec.view
        if self.spec.limit.max_lag is None or not self._rows_of(row, view):
            return False
        starts = row.onward if self._must_keep_order else [row]
        return any(self.is_stale(self._rows_of(each, view), self.version) for each in starts)

    def is_waiting(self, row):
        """Whether it starts a sample of the spec's view that lacks only an update."""
        view = self.spec.view
        is_settled = self._is_drawable(row, view) or self.has_expired(row)
        return bool(self._rows_of(row, view)) and not is_settled

    def is_stale(self, rows, version):
        lag = self.spec.limit.max_lag
        return lag is not None and any(row.values["version"] < version - lag for row in rows)

    @property
    def _must_keep_order(self):
        """In a queue, a row must not leave while an earlier sample may still read it."""
        view = self.spec.view
        shares_rows = isinstance(view, rb.Hindsight) or (isinstance(view, rb.NStep) and view.n > 1)
        return self.is_queue and shares_rows

    def _is_drawable(self, row, view):
        if not (rows := self._rows_of(row, view)) or self.is_stale(rows, self.version):
            return False
        if self._must_keep_order:
            if self.has_expired(row):
                return False
            for earlier in row.trajectory.rows[: row.position]:
                rows = rows + ([] if self.has_expired(earlier) else self._rows_of(earlier, view))
        return all(self.mutable <= each.values.keys() for each in rows)

    def _rows_of(self, row, view):
        """Those that the sample which starts here needs. Empty if none does, or none does yet."""
        is_finished = row.trajectory.finished
        if row.serial in self.dequeued:
            return []
        if isinstance(view, rb.Rows):
            return [row]
        if isinstance(view, rb.Hindsight):
            return [] if not is_finished else row.onward if view.achieved in self.mutable else [row]
        if isinstance(view, rb.Episodes):
            rows = _episode_from(row) if row.position == 0 else []
            return rows if len(rows) <= (view.max_length or math.inf) else []
        is_window = isinstance(view, rb.Window)
        span = view.length if is_window else view.n
        if is_window and self.is_queue and row.position % span:
            return []
        rows = row.trajectory.rows[row.position : row.position + span]
        serves_short = is_finished and (not is_window or view.pad)
        return rows if len(rows) == span or serves_short else []

    def _outcomes(self, row, strategy):
        if strategy == "episode" and not self.is_queue:
            held = set(self.rows)
            return [each for each in row.trajectory.rows if each in held]
        return row.onward[-1:] if strategy == "final" else row.onward

    def _part(self, rows, shard, newest):
        count = newest // self.shards + (shard < newest % self.shards)
        return [row for row in rows if row.shard == shard][-max(count, 1) :]


def _episode_from(row):
    """Its rows, if it begins here and its end flag has come."""
    for length, each in enumerate(row.onward if row.begins else [], 1):
        if each.ends:
            return row.onward[:length]
    return []
