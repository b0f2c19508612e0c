"""Whether every rollout reached the trainer as it should have. Each failure says what did not."""

import itertools
import math
from collections import Counter, defaultdict

import raybuffer as rb
from tests.simulation.checks import ABSENCE, assert_none, check_writes
from tests.simulation.pipeline.rollouts import scores_of


class PipelineAudit:
    """For when the queue is empty. A sample is known by the tuple of its rows' serials."""

    def __init__(self, cluster, record, ledger, killed):
        self.record, self.ledger, self.killed = record, ledger, killed
        self.spec, self.queue = cluster.recipe.spec, cluster.recipe.spec.sampler
        self.consumers = dict(self.queue.consumers)
        self.landed = {each.serial: each for each in ledger.landings}
        self.of_prompt = defaultdict(list)  # serials, in order of arrival
        for each in ledger.landings:
            self.of_prompt[record.prompts[each.serial]].append(each.serial)
        self.deliveries = {name: defaultdict(list) for name in self.consumers}  # by sample
        for each in record.seen:
            for rows in each.samples:
                self.deliveries[each.consumer][tuple(row["serial"] for row in rows)].append(each)
        self.samples = {sample for own in self.deliveries.values() for sample in own}

    def check(self, stats):
        check_writes(self.record.writes, self.ledger.landings, self.killed)
        self._check_values()
        self._check_groups()
        self._check_leases()
        self._check_arrivals(stats)
        self._check_counts(stats)

    def _check_values(self):
        for each in self.record.seen:
            names = self.consumers[each.consumer] or self.spec.schema
            for row in itertools.chain(*each.samples):
                made = self.record.rows[row["serial"]]
                due = made | scores_of(made["tokens"])
                due = {name: due[name] for name in names} | {"id": self.landed[row["serial"]].id}
                assert row == due, f"A rollout lacks its own values or scores: {row}, not {due}."
                is_stale = self._is_stale(row["serial"], each.version)
                assert not is_stale, f"A stale rollout came after set_version({each.version})."

    def _check_groups(self):
        times = Counter(itertools.chain(*self.samples))
        assert_none("were in two groups", [serial for serial in times if times[serial] > 1])
        view, size = self.spec.view, self.record.size
        wait = view.wait if isinstance(view, rb.Group) else None
        for own in self.deliveries.values():
            for sample, deliveries in own.items():
                arrivals = self.of_prompt[self.record.prompts[sample[0]]]
                start = arrivals.index(sample[0])
                is_whole = sample == tuple(arrivals[start : start + len(sample)])
                assert is_whole, f"The group {sample} is mixed or split: rows came as {arrivals}."
                if len(sample) < size:
                    waited = deliveries[0].got_at - self.landed[sample[0]].when
                    assert waited >= (wait or math.inf), f"{sample} came short after {waited} s."

    def _check_leases(self):
        for name, own in self.deliveries.items():
            for sample, deliveries in own.items():
                for a, b in itertools.combinations(deliveries, 2):
                    assert self._freed_at(a) <= b.got_at or self._freed_at(b) <= a.got_at, (
                        f"{sample} went to {name} twice on one lease, or after its ack: to "
                        f"{a.program.process.name} at {a.got_at:.3f}, and to "
                        f"{b.program.process.name} at {b.got_at:.3f}."
                    )

    def _freed_at(self, delivery):
        """The soonest that its lease can have ended, other than by its ack."""
        ends = [delivery.asked_at + self.queue.lease, self.killed.get(delivery.program, math.inf)]
        ends += [] if delivery.is_acked else [delivery.closed_at]
        ends += [delivery.asked_at] if delivery.program.absent_seconds > ABSENCE else []
        return min(ends) if min(ends) < delivery.confirmed_at else math.inf

    def _check_arrivals(self, stats):
        """Every row was trained on, unless it was filtered out, or is counted as gone."""
        trained = {*itertools.chain(*self._acked("train"))}
        assert_none(
            "were filtered out, and trained on", [*filter(self.record.is_filtered, trained)]
        )
        filtered = filter(self.record.is_filtered, itertools.chain(*self._acked("score")))
        missing = self.landed.keys() - trained - {*filtered}
        prompts = {self.record.prompts[serial] for serial in missing}
        stale = {each for each in prompts if any(map(self._is_stale, self.of_prompt[each]))}
        dropped = sum(each.dropped for each in stats.consumers.values())
        if len(prompts - stale) > dropped or len(prompts) > dropped + stats.expired:
            assert_none(f"never reached the trainer ({dropped} were dropped)", missing)
        spent = sum(times >= self.queue.attempts for times in self.ledger.leases.values())
        assert dropped <= spent, f"{dropped} were dropped, but only {spent} had all their attempts."
        mortal = sum(len(own) for own in self.of_prompt.values() if any(map(self._is_stale, own)))
        assert stats.expired <= mortal, f"{stats.expired} expired, of {mortal} that could."

    def _check_counts(self, stats):
        given = sum(len(each.samples) for each in self.record.seen)
        assert stats.sampled >= given, f"Callers had {given} samples, not {stats.sampled}."
        assert (stats.stored, stats.bytes, stats.incomplete) == (len(self.landed), 0, 0), stats
        is_whole = not (stats.expired or any(each.dropped for each in stats.consumers.values()))
        filtered = sum(self.record.is_filtered(sample[0]) for sample in self.samples)
        for name, counts in stats.consumers.items():
            own = [each for each in self.record.seen if each.consumer == name]
            least = sum(sum(each.counts) for each in own)
            unsure = sum(len(each.samples) for each in own if each.acks > len(each.counts))
            assert least <= counts.acknowledged <= least + unsure, (
                f"The acks of {name} gave {least}, with {unsure} in doubt, but it has {counts}."
            )
            again = sum(len(each) - 1 for each in self.deliveries[name].values())
            assert counts.redelivered >= again, f"{name} had {again} again, but it has {counts}."
            assert counts.acknowledged <= len(self.deliveries[name]), f"{name} has {counts}."
            assert not (counts.ready or counts.leased or counts.unfilled), f"{name} has {counts}."
            if is_whole:
                own_filtered = filtered if name == "score" else 0
                due = len(self.samples) - filtered + own_filtered
                # What the first scorer filters out, a second beside it may already have had.
                most = due + (filtered if name == "reference" else 0)
                is_right = due <= counts.acknowledged <= most and counts.filtered == own_filtered
                assert is_right, f"{name} should have acknowledged {due}, but it has {counts}."

    def _acked(self, name):
        return [x for x, own in self.deliveries[name].items() if any(each.acks for each in own)]

    def _is_stale(self, serial, version=None):
        lag, version = self.spec.limit.max_lag, self.record.version if version is None else version
        return lag is not None and self.record.rows[serial]["version"] < version - lag
