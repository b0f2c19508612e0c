"""Compares all that a real buffer shows with the model."""

import dataclasses
import itertools

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.core.ring.ids import SHARD_SHIFT
from tests.contract.rows import assert_not_ready, first_batch
from tests.model import Model

DISTINCT = rb.Uniform(replace=False)


class Comparison:
    """Which fields and samples each read asks for comes from a seeded generator."""

    def __init__(self, make, seed, **arguments):
        self.make, self.rng = make, np.random.default_rng(seed)
        self.buffer = make(**arguments)
        self.model = Model(self.buffer.spec, make.shards)
        self.ids = {}  # by serial

    @property
    def spec(self):
        return self.model.spec

    def check(self):
        self._check_rows()
        model, view, stats = self.model, self.spec.view, self.buffer.stats()
        samples = list(model.samples())
        assert (stats.size, stats.drawable) == (len(model.rows), len(samples))
        assert len(model.surely_expired) <= stats.expired <= len(model.maybe_expired)
        assert stats.bytes <= (self.spec.max_bytes or np.inf)
        batches = self.buffer.epoch_batches(1000, fields=(fields := self._some_fields()))
        epoch = [s for batch in batches for s in self._check_samples(batch, view, fields)]
        assert epoch == samples if self.make.shards == 1 else sorted(epoch) == sorted(samples)
        if not model.is_queue:
            self._check_draw(None)
        if isinstance(self.spec.sampler, rb.Uniform) and isinstance(view, rb.Window | rb.NStep):
            reach = "length" if isinstance(view, rb.Window) else "n"
            self._check_draw(dataclasses.replace(view, **{reach: self._between(1, 5)}))

    def check_description(self):
        found, rows = self.buffer.describe(), self.model.rows
        assert found.rows == len(rows)
        for name, field in self.spec.schema.items():
            self._check_figures(found.fields[name], field, _filled(rows, name), len(rows))
        if rows and isinstance(self.spec.sampler, rb.Prioritized):
            priorities = [row.priority for row in rows]
            assert (found.priorities[0], found.priorities[1]) == (min(priorities), max(priorities))
        if not rows or (self.make.shards > 1 and self.spec.view == rb.Rows()):
            assert found.lengths is None is found.returns
            return
        episodes = [(len(each), sum(_filled(each, "reward"))) for each in self.model.episodes()]
        assert sorted(zip(found.lengths, found.returns, strict=True)) == sorted(episodes)

    def _check_figures(self, found, field, values, rows):
        assert found.unfilled == rows - len(values)
        if not len(values := list(itertools.chain(*values)) if None in field.shape else values):
            assert found.mean is None
            return
        for figure in ("min", "max", "mean", "std"):
            expected = getattr(np.array(values, np.float64), figure)(axis=0)
            np.testing.assert_allclose(getattr(found, figure), expected, atol=1e-9)

    def _between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def _any(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _some_fields(self):
        if self.rng.random() < 0.6:
            return None
        names = list(self.spec.schema)
        return [name for name in names if self.rng.random() < 0.4] or [self._any(names)]

    def _read(self, n, **arguments):
        if self.rng.random() < 0.5:
            return self.buffer.sample(n, **arguments)
        return first_batch(self.buffer, n, prefetch=0, **arguments)

    def _check_rows(self):
        ids, mutable = self.buffer.ids(), sorted(self.model.mutable)
        fields = [name for name in self.spec.schema if name not in mutable] if mutable else None
        batch = self.buffer.get(ids, fields)
        serials = batch["serial"].tolist()
        self.model.settle(serials, (ids >> SHARD_SHIFT).tolist())
        for serial, row_id in zip(serials, ids.tolist(), strict=True):
            assert self.ids.setdefault(serial, row_id) == row_id
        assert len(set(self.ids.values())) == len(self.ids)
        self._check_values(batch, [[row.values] for row in self.model.rows], fields)
        if mutable:
            self._check_mutable(ids, self._any(mutable))

    def _check_mutable(self, ids, name):
        filled = [row for row in self.model.rows if name in row.values]
        batch = self.buffer.get([self.ids[row.serial] for row in filled], name)
        self._check_values(batch, [[row.values] for row in filled], [name])
        if len(filled) < len(ids):
            with pytest.raises(KeyError, match=f'"{name}" is unfilled'):
                self.buffer.get(ids, name)

    def _check_draw(self, view):
        newest = self._between(1, 8) if self.rng.random() < 0.3 else None
        if not (chances := self.model.probabilities(view, newest)):
            assert_not_ready(self.buffer, view=view, newest=newest)
            return
        n = min(len(chances), newest or np.inf) if self.spec.sampler == DISTINCT else 12
        asked = {"fields": self._some_fields(), "newest": newest}
        batch = self.buffer.sample(n, view=view, **asked) if view else self._read(n, **asked)
        self._check_batch(batch, n, view, **asked)

    def _check_batch(self, batch, n, view=None, fields=None, newest=None):
        assert len(batch) == n
        serials = self._check_samples(batch, view or self.spec.view, fields)
        chances = self.model.probabilities(view, newest)
        self._check_chances(serials, chances, batch.probabilities, batch.weights)

    def _check_chances(self, serials, chances, probabilities, weights):
        expected, sampler = np.array([chances.get(each, 0) for each in serials]), self.spec.sampler
        assert expected.all()
        np.testing.assert_allclose(probabilities.numpy(), expected, rtol=1e-5)
        expected = (expected / expected.min()) ** -getattr(sampler, "beta", 0)
        np.testing.assert_allclose(weights.numpy(), expected, rtol=1e-5)
        assert sampler != DISTINCT or len(set(serials)) == len(serials)

    def _check_samples(self, batch, view, fields=None):
        """Gives the serials of the batch's samples, once each is known to be the model's."""
        drawable = self.model.samples(view)
        by_id = {self.ids[serial]: serial for serial in drawable}
        assert set(batch.ids.tolist()) <= set(by_id)
        serials = [by_id[row_id] for row_id in batch.ids.tolist()]
        samples = [drawable[serial] for serial in serials]
        steps, length = [sample.steps for sample in samples], getattr(view, "length", None)
        if isinstance(view, rb.NStep):
            assert batch.discounts.tolist() == [sample.discount for sample in samples]
        elif isinstance(view, rb.Hindsight):
            steps = _relabelled(batch, view, samples)
        elif isinstance(view, rb.Episodes):
            length = max(map(len, steps))
        if length:
            ids = [[self.ids[row.serial] for row in sample.rows] for sample in samples]
            assert batch.row_ids.tolist() == [each + [-1] * (length - len(each)) for each in ids]
            if getattr(view, "pad", True):
                assert batch.mask.tolist() == (batch.row_ids >= 0).tolist()
        self._check_values(batch, steps, fields, length)
        return serials

    def _check_values(self, batch, samples, fields, length=None):
        for name, field in self.spec.schema.items():
            if fields is not None and name not in fields:
                assert name not in batch
                continue
            nothing = np.zeros([size or 0 for size in field.shape], field.dtype)
            expected = [
                steps[t][name] if t < len(steps) else nothing
                for steps in samples
                for t in range(length or 1)
            ]
            if field.pad:
                assert batch.lengths[name].flatten().tolist() == list(map(len, expected))
                expected = [_padded(x, max(map(len, expected)), field.pad) for x in expected]
            if isinstance(batch[name], list):
                actual = itertools.chain(*batch[name]) if length else batch[name]
                assert [x.tolist() for x in actual] == [x.tolist() for x in expected]
            else:
                actual = batch[name].flatten(0, 1) if length else batch[name]
                assert actual.tolist() == np.array(expected).tolist(), name


def _relabelled(batch, view, samples):
    """Each sample's step, with the goal that it was given if that is one that it may have."""
    steps, goals = [sample.steps for sample in samples], [g for g in view.goals if g in batch]
    if view.share in (0, 1):
        assert set(batch.relabelled.tolist()) == {view.share}
    for index in np.flatnonzero(batch.relabelled.numpy()) if goals else ():
        goal = batch[goals[0]][index].numpy()
        assert any((row.values[view.achieved] == goal).all() for row in samples[index].outcomes)
        steps[index] = [steps[index][0] | dict.fromkeys(goals, goal)]
    return steps


def _filled(rows, name):
    return [row.values[name] for row in rows if name in row.values]


def _padded(values, size, pad):
    filler = values[-1] if pad == "edge" and len(values) else 0
    return np.concatenate([values, np.full(size - len(values), filler, values.dtype)])
