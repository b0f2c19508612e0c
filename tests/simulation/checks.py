"""Whether a run went as it should have, by `tests/model.py`. Each failure says what went wrong."""

import itertools
import math
from collections import Counter

import raybuffer as rb
from raybuffer.core.ring.ids import SHARD_SHIFT
from raybuffer.core.ring.limit import slack_of
from raybuffer.core.spec import share
from raybuffer.service.protocol import LEASE_SECONDS, RENEW_SECONDS
from tests.model import Model
from tests.simulation.history import DONE, FAILED, MUTABLE, Asking, samples_in
from tests.simulation.history import row as row_of
from tests.simulation.update_checks import UpdateAudit
from tests.simulation.workloads import MOST_PREFETCH, MOST_ROWS, MOST_SAMPLES, drain

ABSENCE = LEASE_SECONDS - RENEW_SECONDS - 1  # that may cost a client its leases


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
        self.updates = UpdateAudit(history, ledger, self.landed, killed)

    def check(self, readers, writers):
        self._check_writes()
        self._check_lapses()
        self.updates.check()
        model = self._model()
        if self.history.versioner in self.killed:  # its call may have reached only some shards
            self.cluster.get(self.handle.set_version(self.history.version))
        if self.spec.sampler.takes_rows:
            self.history.seen += self._asked_now(drain(self.cluster, self.handle), model)
        self._check_samples(self.history.seen, model)
        if self.spec.sampler.takes_rows:
            self._check_queue(model)
            return
        if self.spec.limit.samples_per_insert and not self.history.clears:
            self._check_ratio(readers, writers)
        self._check_held(model)

    @property
    def _absence(self):
        """Finding a shard that has moved takes two more trips, and a slow one takes up to 2 s."""
        return ABSENCE - 4 * (self.cluster.replicas > 1 and self.cluster.network.was_slow)

    def _check_writes(self):
        writes = {step.write: each.program for each in self.history.streams for step in each.steps}
        check_writes(writes, self.ledger.landings, self.killed)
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
                    is_excused = program.absent_seconds > self._absence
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
            for before, step in itertools.pairwise([None, *stream.steps]):
                if (landing := self.landed.get(step.values["serial"])) is not None:
                    if last and last.shard == landing.shard and last.clears < landing.clears:
                        model.cut(stream)
                    values = step.values | self.updates.last_values(landing.serial)
                    row = model.add(stream, values, step.priority, self._begins(before, landing))
                    row.shard = landing.shard
                    last = landing
                is_gap = landing is None and step.write.has_returned
                if is_gap or step.is_last or step.values["serial"] in self.ledger.lapses:
                    model.cut(stream)
            model.cut(stream)
        model.rows, model.arrived = model.arrived, []
        if self.history.versioner:
            model.set_version(self.history.version)
        return model

    def _begins(self, before, landing):
        """After a write that failed, its caller may or may not have meant to go on from it."""
        if before is not None and before.values["serial"] not in self.landed:
            return landing.is_first
        return before is None or before.ends_episode

    def _asked_now(self, samples, model):
        return [(each, Asking(began=self.ended_at, version=model.version)) for each in samples]

    def _check_samples(self, seen, model):
        rows = {row.serial: row for row in model.rows}
        for each, asking in seen:
            if self._may_be_undone(each, asking):
                self._check_rows_alone(each)
                continue
            expected = each.serial in rows and model.sample_at(rows[each.serial], self.spec.view)
            serials = [step["serial"] for step in each.steps]
            assert expected, f"The sample of rows {serials} should not exist."
            names = each.steps[0].keys() - MUTABLE.keys()
            if each.is_relabelled and "goal" in names:
                names.remove("goal")
                goals = [row.values["next_obs"] for row in expected.outcomes]
                assert each.steps[0]["goal"] in goals, f"A goal is not of its episode: {each}."
            found, due = (
                [{n: step[n] for n in names} for step in x.steps] for x in (each, expected)
            )
            assert (found, each.discount) == (due, expected.discount), (
                f"A sample is torn, cut short or joined across a gap: {each}, not {due}."
            )
            ids = [self.landed[row.serial].id for row in expected.rows]
            assert (each.id, each.row_ids or ids) == (ids[0], ids), f"{each} has another's id."
            assert not model.is_stale(expected.rows, asking.version), (
                f"A stale sample came after set_version({asking.version}): {each}."
            )
            self.updates.check_sample(each, asking, [row.serial for row in expected.rows])

    def _may_be_undone(self, sample, asking):
        """A read does not wait for the replica, unless it takes from a queue."""
        doubts = (
            () if self.spec.sampler.takes_rows else self.ledger.doubts[sample.id >> SHARD_SHIFT]
        )
        return any(asking.began <= last and first <= asking.ended for first, last in doubts)

    def _check_rows_alone(self, sample):
        serials = [self.ledger.serials.get(id_) for id_ in sample.row_ids or [sample.id]]
        assert serials == [step["serial"] for step in sample.steps], f"{sample} has another's id."
        for step in (
            sample.steps if self.spec.view.shape or not self.spec.view.needs_neighbours else ()
        ):
            due = row_of(step["serial"])["next_obs"]
            assert step.get("next_obs", due) == due, f"A row is torn: {step}."

    def _check_queue(self, model):
        times = Counter(each.serial for each, _ in self.history.seen)
        assert_none("left the queue twice", [serial for serial in times if times[serial] > 1])
        unseen = [self.landed[serial] for serial in model.samples() if serial not in times]
        takers, dead = self.ledger.takers, {program.client.id for program in self.killed}
        stuck = [each for each in unseen if each.id not in takers and not self._is_cleared(each)]
        assert_none("never left the queue", [each.serial for each in stuck])
        lost = [each.serial for each in unseen if each.id in takers and takers[each.id] not in dead]
        if len(lost) > self.history.forfeited:
            assert_none("left the queue, and reached no caller", lost)
        stale = [r.serial for r in model.rows if r.serial not in times and model.has_expired(r)]
        dropped = [x for x in map(self.landed.get, stale) if x.id not in takers]
        least = sum(not self._is_cleared(each) for each in dropped)
        expired = self.cluster.get(self.handle.stats()).expired
        assert least <= expired <= len(stale), f"{expired} expired, not {least} to {len(stale)}."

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
        self._check_values(model.rows)
        # An epoch refuses the id of a sample that waits for an update, and skips any other.
        ids = [self.landed[row.serial].id for row in model.rows if not model.is_waiting(row)]
        refs = list(self.handle.epochs(len(expected), ids=ids))
        seen = [each for ref in refs for each in samples_in(self.cluster.get(ref))]
        self._check_samples(self._asked_now(seen, model), model)
        samples, served = model.samples().keys(), {each.serial for each in seen}
        assert_none("start no sample", samples - served)
        assert_none("start a sample too soon", served - samples)
        if len(samples) >= self.spec.limit.min_size and not self.spec.limit.samples_per_insert:
            self._check_probabilities(model)

    def _check_values(self, rows):
        for names in dict.fromkeys(tuple(row.values) for row in rows):
            own = [row for row in rows if tuple(row.values) == names]
            ids = [self.landed[row.serial].id for row in own]
            held = samples_in(self.cluster.get(self.handle.get(ids, list(names))))
            wrong = [x.serial for x, y in zip(own, held, strict=True) if x.values != y.steps[0]]
            assert_none("are torn, or lack their last update", wrong)

    def _check_probabilities(self, model):
        for row in model.rows:
            id_ = self.landed[row.serial].id
            row.priority, program = self.history.priorities.get(id_, (row.priority, None))
            if program in self.killed:  # its update may never have left
                self.handle.update_priorities([id_], [row.priority])
        for newest in (None, 5):
            chances = model.probabilities(newest=newest)
            batch = self.cluster.get(self.handle.sample(len(chances), newest=newest))
            for each in samples_in(batch):
                chance = chances.get(each.serial, 0)
                assert math.isclose(each.probability, chance, rel_tol=1e-4), (
                    f"Row {each.serial} had the chance {each.probability}, not {chance}."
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
        if self.history.mutable or isinstance(self.spec.view, rb.Hindsight):
            most = math.inf  # an update or an episode's end makes samples of any number of rows
        for before, after in changes:
            balance = ratio * (after.made - limit.min_size) - after.drawn
            if after.drawn > before.drawn and not after.is_outage:
                assert balance >= least, f"Readers ran ahead, to a balance of {balance}."
            if after.made > before.made and not after.is_outage:
                assert balance <= most, f"Writers ran ahead, to a balance of {balance}."
        if not any(each in self.killed or each.absent_seconds > ABSENCE for each in readers):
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


def check_writes(writes, landings, killed):
    """`writes` has the program that made each."""
    times, id_of = Counter(each.serial for each in landings), {x.serial: x.id for x in landings}
    assert_none("were stored twice", [serial for serial in times if times[serial] > 1])
    for write, program in writes.items():
        stored = [serial for serial in write.serials if serial in times]
        if write.outcome == FAILED:
            assert_none("were refused, and yet stored", stored)
        elif write.outcome == DONE:
            assert_none("were acknowledged, and lost", {*write.serials} - {*stored})
        elif stored and program not in killed:
            assert_none("are missing from their write", {*write.serials} - {*stored})
        if write.ids is not None:
            ids = [id_of[serial] for serial in write.serials]
            assert write.ids == ids, f"A store of {ids} was acknowledged with {write.ids}."


def assert_none(what, serials):
    assert not serials, f"{len(serials)} rows {what}: {sorted(serials)[:12]}."
