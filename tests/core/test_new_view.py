"""A view that the core has never heard of works with every sampler, once it is registered."""

import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.core.ring.eligibility import ELIGIBLE, ELIGIBLE_ROWS, WAITING, Eligibility
from raybuffer.core.views import VIEWS, View


@dataclass(frozen=True)
class Above(View):
    """A sample is a row whose `x` is above `least`."""

    least: int

    needs_neighbours = True

    def eligibility(self, stored, takes_rows):
        return ByValue(stored, self.least)

    def arrange(self, stored, eligibility, selection, rng):
        return selection.labelled(first_rows=selection.ids)


class ByValue(Eligibility):
    def __init__(self, stored, least):
        super().__init__(stored.slots)
        self._stored, self._least = stored, least

    def append(self, head, previous, flags, streams, taken):
        slots = np.arange(head, head + len(flags), dtype=np.int32) % len(self.status)
        slots = slots[self._stored.column(self._stored.layout.columns[0], slots) > self._least]
        self.status[slots] = ELIGIBLE
        self.counts[ELIGIBLE_ROWS] += len(slots)
        return slots

    def cut(self, slots):
        return slots[:0]

    def evict(self, start, stop):
        slots = np.arange(start, stop) % len(self.status)
        self.counts[ELIGIBLE_ROWS] -= np.count_nonzero(self.status[slots] == ELIGIBLE)
        self.status[slots] = WAITING

    def rows_of(self, starts, span):
        return starts[:, None]


@pytest.fixture(autouse=True)
def registered():
    VIEWS.append(Above)
    yield
    VIEWS.remove(Above)


@pytest.mark.parametrize(
    ("sampler", "n"),
    [(rb.Uniform(), 200), (rb.Uniform(replace=False), 3), (rb.Prioritized(), 200), (rb.Queue(), 3)],
    ids=str,
)
def test_every_sampler_draws_only_what_the_view_makes_eligible(sampler, n):
    buffer = rb.Buffer(rb.Spec(8, view=Above(4), sampler=sampler, seed=0))
    buffer.store({"x": np.array([5, 0, 7, 4, 6, 1])})

    for each in (pickle.loads(pickle.dumps(buffer)), buffer):
        assert each.stats().drawable == 3
        batch = each.sample(n)
        assert set(batch["x"].tolist()) == {5, 6, 7}
        assert batch.first_rows.tolist() == batch.ids.tolist()


def test_describing_a_buffer_imports_nothing_heavy():
    script = """
import sys, raybuffer as rb
rb.Spec(8, {"reward": rb.Field((), float)}, rb.NStep(2, 0.9, lasts=()), rb.Prioritized())
assert not {"numba", "ray", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
