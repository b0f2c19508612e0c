"""Whether a run went as it should have, by `tests/model.py`. Each failure says what went wrong."""

import itertools
import math
from collections import Counter

from raybuffer.core.ring.limit import slack_of
from raybuffer.core.spec import share
from raybuffer.service.protocol import LEASE_SECONDS, RENEW_SECONDS
from tests.model import Model
from tests.simulation.history import DONE, FAILED, samples_in
from tests.simulation.workloads import MOST_PREFETCH, MOST_ROWS, MOST_SAMPLES, drain

_ABSENCE = LEASE_SECONDS - RENEW_SECONDS - 1  # that may cost a client its leases


class Audit:
    """For when every program has ended, and its leases have lapsed.

    `killed` says when each of those that were killed at their work died.
    """

    def __init__(self, cluster, history, ledger, killed, ended_at):
        self.cluster, self.history, self.ledger = cluster, history, ledger
        self.killed, self.ended_at = killed, ended_at
        self.spec, self.shards = cluster.recipe.spec, len(cluster.shards)
        self.handle = cluster.program("auditor").handle
        self.landed = {landing.serial: landing for landing in ledger.landings}

    def check(self, readers, writers):
        self._check_writes()
        self._check_lapses()
        model = self._model()
        if self.spec.sampler.takes_rows:
            self.history.seen += drain(self.cluster, self.handle)
        self._check_samples(self.history.seen, model.samples())
        if self.spec.sampler.takes_rows:
            self._check_queue(model.samples())
            return
        if self.spec.limit.samples_per_insert and not self.history.clears:
            self._check_ratio(readers, writers)
        self._check_held(model)

    def _check_writes(self):
        times = Counter(landing.serial for landing in self.ledger.landings)
        _assert_none("were stored twice", [serial for serial in times if times[serial] > 1])
        for stream in self.history.streams:
            for write in dict.fromkeys(step.write for step in stream.steps):
                stored = [serial for serial in write.serials if serial in times]
                if write.outcome == FAILED:
                    _assert_none("were refused, and yet stored", stored)
                elif write.outcome == DONE:
                    _assert_none("were acknowledged, and lost", {*write.serials} - {*stored})
                elif stored and stream.program not in self.killed:
                    _assert_none("are missing from their write", {*write.serials} - {*stored})
                if write.ids is not None:
                    ids = [self.landed[serial].id for serial in write.serials]
                    assert write.ids == ids, f"A store of {ids} was acknowledged with {write.ids}."
        clears = [self.ledger.clears[shard] for shard in range(self.shards)]
        assert set(clears) == {self.history.clears}, f"{self.history.clears} clears made {clears}."

    def _check_lapses(self):
        """Only a writer that was out of reach may be cut, and it must be told if it goes on."""
        for stream in self.history.streams:
            program, steps = stream.program, self._stored(stream)
            for step, following in itertools.zip_longest(steps, steps[1:]):
                serial = step.values["serial"]
                if (when := self.ledger.lapses.get(serial)) is None:
                    continue
                assert when < stream.closed_at, f"A close left row {serial} open."
                if when < self.killed.get(program, self.ended_at):
                    is_excused = program.absent_seconds > _ABSENCE
                    assert is_excused, f"A living writer was cut after row {serial}."
                if following and following.write.outcome == DONE and not step.is_last:
                    is_told = any("took it for dead" in line for line in program.process.log)
                    is_next = self._place(step) == self._place(following)
                    assert is_told or not is_next, f"A writer was cut after {serial}, and not told."

    def _model(self):
        """With every row that was ever stored, in the trajectories that the callers meant."""
        model = Model(self.spec, self.shards)
        for stream in self.history.streams:
            last = None
            for step in stream.steps:
                if (landing := self.landed.get(step.values["serial"])) is not None:
                    if last and last.shard == landing.shard and last.clears < landing.clears:
                        model.cut(stream)
                    model.add(stream, step.values, step.priority)
                    last = landing
                is_gap = landing is None and step.write.has_returned
                if is_gap or step.is_last or step.values["serial"] in self.ledger.lapses:
                    model.cut(stream)
            model.cut(stream)
        model.rows, model.arrived = model.arrived, []
        return model

    def _check_samples(self, seen, samples):
        for each in seen:
            expected = samples.get(each.serial)
            serials = [step["serial"] for step in each.steps]
            assert expected is not None, f"The sample of rows {serials} should not exist."
            assert (each.steps, each.discount) == (expected.steps, expected.discount), (
                f"A sample is torn, cut short or joined across a gap: {each}, not {expected}."
            )
            assert each.id == self.landed[each.serial].id, f"Row {each.serial} has another's id."

    def _check_queue(self, samples):
        times = Counter(each.serial for each in self.history.seen)
        _assert_none("left the queue twice", [serial for serial in times if times[serial] > 1])
        unseen = [self.landed[serial] for serial in samples if serial not in times]
        takers, dead = self.ledger.takers, {program.client.id for program in self.killed}
        stuck = [each for each in unseen if each.id not in takers and not self._is_cleared(each)]
        _assert_none("never left the queue", [each.serial for each in stuck])
        lost = [each.serial for each in unseen if each.id in takers and takers[each.id] not in dead]
        if len(lost) > self.history.forfeited:
            _assert_none("left the queue, and reached no caller", lost)

    def _check_held(self, model):
        expected = []
        for shard in range(self.shards):
            own = [x for x in self.ledger.landings if x.shard == shard and not self._is_cleared(x)]
            expected += own[-share(self.spec.capacity, shard, self.shards) :]
        ids = self.cluster.get(self.handle.ids())
        assert ids.tolist() == [each.id for each in expected], "The newest rows are not those held."
        rows = {row.serial: row for row in model.rows}
        model.rows = [rows[each.serial] for each in expected]
        if not expected:
            return
        held = samples_in(self.cluster.get(self.handle.get(ids)))
        assert [each.steps[0] for each in held] == [row.values for row in model.rows], "Torn rows."
        refs = list(self.handle.epochs(len(ids), ids=ids))
        seen = [each for ref in refs for each in samples_in(self.cluster.get(ref))]
        self._check_samples(seen, samples := model.samples())
        _assert_none("start no sample", samples.keys() - {each.serial for each in seen})
        if len(samples) >= self.spec.limit.min_size and not self.spec.limit.samples_per_insert:
            self._check_probabilities(model)

    def _check_probabilities(self, model):
        for row in model.rows:
            row.priority, program = self.history.updates.get(row.serial, (row.priority, None))
            if program in self.killed:  # its update may never have left
                self.handle.update_priorities([self.landed[row.serial].id], [row.priority])
        chances = model.probabilities()
        for each in samples_in(self.cluster.get(self.handle.sample(len(chances)))):
            assert math.isclose(each.probability, chances[each.serial], rel_tol=1e-4), (
                f"Row {each.serial} had the chance {each.probability}, not {chances[each.serial]}."
            )

    def _check_ratio(self, readers, writers):
        """The guide's bounds: each side may overshoot by a call, and a writer by half the slack."""
        limit = self.spec.limit
        ratio, slack = limit.samples_per_insert, slack_of(limit)
        changes = list(itertools.pairwise(self.ledger.counts))
        # A reader that is slow to pay loses its turn, and its call may be for several batches.
        a_call = max(after.drawn - before.drawn for before, after in changes)
        least = -slack - MOST_SAMPLES - (len(readers) - 1) * a_call
        refunds = len(readers) * (2 * slack + MOST_PREFETCH * MOST_SAMPLES)
        a_write = ratio * (MOST_ROWS + 2 * self.spec.view.span)
        most = slack + len(writers) * (slack / 2 + a_write) + refunds
        for before, after in changes:
            balance = ratio * (after.made - limit.min_size) - after.drawn
            if after.drawn > before.drawn and not after.is_outage:
                assert balance >= least, f"Readers ran ahead, to a balance of {balance}."
            if after.made > before.made and not after.is_outage:
                assert balance <= most, f"Writers ran ahead, to a balance of {balance}."
        if not any(each in self.killed or each.absent_seconds > _ABSENCE for each in readers):
            drawn, seen = self.ledger.counts[-1].drawn, len(self.history.seen)
            assert seen <= drawn <= seen + self.history.forfeited, (
                f"Readers had {seen} samples, and paid for {drawn}."
            )

    def _stored(self, stream):
        return [step for step in stream.steps if step.values["serial"] in self.landed]

    def _place(self, step):
        return self.landed[step.values["serial"]].shard

    def _is_cleared(self, landing):
        return landing.clears < self.ledger.clears[landing.shard]


def _assert_none(what, serials):
    assert not serials, f"{len(serials)} rows {what}: {sorted(serials)[:12]}."
