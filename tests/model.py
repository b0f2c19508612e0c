"""A buffer made of lists: slow, plainly right, and the oracle for random histories.

Every row has a unique number in its "serial" field. The design leaves open where the rows of
different streams fall within one write, and which shard takes them. So the model is told which
rows the real buffer holds, and checks that the rules allow that answer.
"""

from dataclasses import dataclass, field

import numpy as np

import raybuffer as rb


@dataclass(eq=False)
class Trajectory:
    rows: list = field(default_factory=list)
    finished: bool = False


@dataclass(eq=False)
class Row:
    values: dict
    priority: float
    trajectory: Trajectory
    position: int

    @property
    def serial(self):
        return int(self.values["serial"])


@dataclass
class Sample:
    steps: list  # each step's values; a single one unless the view is a Window
    priority: float
    discount: float | None = None


class Model:
    def __init__(self, spec, shards=1):
        self.spec, self.shards = spec, shards
        self.rows = []  # oldest first
        self.arrived = []  # written since the last `settle`
        self.trajectories = {}  # the open one of each stream
        self.dequeued = set()

    def add(self, stream, values, priority=1.0):
        trajectory = self.trajectories.setdefault(stream, Trajectory())
        row = Row(values, priority, trajectory, len(trajectory.rows))
        trajectory.rows.append(row)
        self.arrived.append(row)
        ends = values["terminated"] or values["truncated"]
        if ends and not getattr(self.spec.view, "cross_episodes", False):
            self.cut(stream)

    def cut(self, stream):
        if stream in self.trajectories:
            self.trajectories.pop(stream).finished = True

    def clear(self):
        self.rows, self.trajectories = [], {}

    def update(self, serials, priorities):
        """Gives the number of updates that came too late."""
        for row in self.rows:
            pairs = zip(serials, priorities, strict=True)
            row.priority = max((p for s, p in pairs if s == row.serial), default=row.priority)
        return sum(serial not in [row.serial for row in self.rows] for serial in serials)

    def settle(self, serials):
        """Takes the rows that the real buffer holds, oldest first, if it may hold just those."""
        written = {row.serial: row for row in self.rows + self.arrived}
        assert len(set(serials)) == len(serials) <= self.spec.capacity
        assert set(serials) <= set(written)
        kept = [written[serial] for serial in serials]
        if isinstance(self.spec.sampler, rb.Queue):
            self.rows = sorted(written.values(), key=lambda row: row.serial)
            self._check_nothing_owed_is_gone(kept)
        elif self.shards == 1:
            self._check_oldest_went_first(kept)
        else:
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

    def _check_nothing_owed_is_gone(self, kept):
        for row in self.rows:
            may_yet_be_served = not row.trajectory.finished or self._is_in_a_sample(row)
            assert row in kept or row.serial in self.dequeued or not may_yet_be_served

    def _is_in_a_sample(self, row):
        view = self.spec.view
        if not isinstance(view, rb.Window) or view.pad:
            return True
        return row.position // view.length < len(row.trajectory.rows) // view.length

    def dequeue(self, serial):
        steps = self.samples()[serial].steps
        self.dequeued |= {int(step["serial"]) for step in steps}

    def samples(self, view=None):
        """Every drawable sample, by the serial of its first row, oldest first."""
        view = view or self.spec.view
        samples = {row.serial: self._sample_at(row, view) for row in self.rows}
        return {serial: sample for serial, sample in samples.items() if sample}

    def _sample_at(self, row, view):
        if row.serial in self.dequeued:
            return None
        if isinstance(view, rb.Rows):
            return Sample([row.values], row.priority)
        is_window = isinstance(view, rb.Window)
        span = view.length if is_window else view.n
        steps = [each.values for each in row.trajectory.rows[row.position :][:span]]
        serves_short = row.trajectory.finished and (not is_window or view.pad)
        if len(steps) < span and not serves_short:
            return None
        if is_window:
            overlaps = isinstance(self.spec.sampler, rb.Queue) and row.position % span
            return None if overlaps else Sample(steps, row.priority)
        values = dict(steps[0])
        for name in (*view.lasts, "terminated", "truncated"):
            values[name] = steps[-1][name]
        for name in view.sums:
            values[name] = sum(view.gamma**k * step[name] for k, step in enumerate(steps))
        discount = 0 if values["terminated"] else view.gamma ** len(steps)
        return Sample([values], row.priority, discount)

    def probabilities(self, view=None):
        samples, sampler = self.samples(view), self.spec.sampler
        masses = np.zeros(len(samples))
        if isinstance(sampler, rb.Prioritized):
            masses += [(each.priority + sampler.eps) ** sampler.alpha for each in samples.values()]
        if not masses.any():
            masses += 1
        return dict(zip(samples, masses / masses.sum(), strict=True))
