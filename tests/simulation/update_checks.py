"""Whether the shards applied the callers' updates as they should, and readers saw them whole."""

import math
from collections import defaultdict

from tests.simulation.history import stamped


class UpdateAudit:
    def __init__(self, history, ledger, landed, killed):
        self._history, self._ledger, self._killed = history, ledger, killed
        self._values = defaultdict(list)  # by serial: each stamp that it had, and from when
        for step in (step for stream in history.streams for step in stream.steps):
            if "mark" in step.values and (serial := step.values["serial"]) in landed:
                self._values[serial].append((0, landed[serial].when))
        for revision in ledger.revisions:
            for serial, stamp in revision.written.items():
                self._values[serial].append((stamp, revision.when))
        self._missed = {  # stamps that came with an id which an undone change gave
            stamp
            for x in ledger.revisions
            for stamp in {*x.stamps.values()} - {*x.written.values()}
        }
        self._sent = defaultdict(list)  # by program and serial
        for update in history.updates:
            for serial in update.stamps:
                self._sent[update.program, serial].append(update)

    def check(self):
        owners = {stamp: each for each in self._history.updates for stamp in each.stamps.values()}
        parts, latest = defaultdict(list), {}
        for revision in (each for each in self._ledger.revisions if each.stamps):
            update = owners[stamp := max(revision.stamps.values())]
            before = latest.get((update.program, revision.shard), 0)
            assert stamp > before, f"Update {stamp} was applied out of order, after {before}."
            latest[update.program, revision.shard] = stamp
            parts[update].append(revision)
        for update in self._history.updates:
            applied = {serial: s for each in parts[update] for serial, s in each.stamps.items()}
            has_begun = applied or update.returned_at < math.inf
            if update.changed is not None or (has_begun and update.program not in self._killed):
                assert applied == update.stamps, f"An update was lost: {update.stamps}, {applied}."
            changed = sum(each.changed for each in parts[update])
            assert update.changed in (None, changed), f"{update} changed {changed} rows."

    def last_values(self, serial):
        stamps = self._values[serial]
        return stamped(serial, stamps[-1][0], self._history.mutable) if stamps else {}

    def check_sample(self, sample, asking, needed):
        """Each row has the values of one update, which were its own at some time in the read.

        `needed` are the serials of the rows that had to be filled.
        """
        if not self._history.mutable:
            return
        taken_at = self._ledger.taken_at.get(sample.id)
        for serial in needed:
            filled_at = min((when for _, when in self._values[serial]), default=math.inf)
            assert filled_at < math.inf and filled_at <= (taken_at or asking.ended), (
                f"Row {serial} was drawn unfilled."
            )
        for step in sample.steps:
            serial, stamp = step["serial"], step["mark"][1]
            names = [name for name in self._history.mutable if name in step]
            assert step | stamped(serial, stamp, names) == step, f"Half an update was read: {step}."
            began, ended = taken_at or self._start(asking, serial), taken_at or asking.ended
            past = [each for each in self._values[serial] if each[1] <= ended]
            held = [s for s, when in past if when <= began][-1:]
            held += [s for s, when in past if when > began]
            assert stamp in held and began <= ended, f"A read missed an update: {step}, not {held}."

    def _start(self, asking, serial):
        """A read comes after its handle's earlier updates, even those not yet acknowledged."""
        if asking.is_outage:
            return asking.began
        applied = dict(self._values[serial])
        earlier = [x for x in self._sent[asking.program, serial] if x.returned_at <= asking.began]
        earlier = [x for x in earlier if x.stamps[serial] not in self._missed]
        return max([asking.began, *(applied.get(x.stamps[serial], math.inf) for x in earlier)])
