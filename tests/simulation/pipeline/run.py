"""A run of generators, scorers and trainers around a queue with consumers."""

from collections import Counter

import raybuffer as rb
from raybuffer.service.protocol import LEASE_SECONDS
from tests.simulation.ledger import Ledger
from tests.simulation.pipeline import stages
from tests.simulation.pipeline.checks import PipelineAudit
from tests.simulation.pipeline.rollouts import MOST_OPEN, SCORES, Record, schema, size_of
from tests.simulation.run import Run
from tests.simulation.world import Stuck

MOST_SAMPLES = 3  # in one batch
DRAIN_SECONDS = 60
RETURN_SECONDS = 15  # by when a dead reader's samples are ready again
_ROW_BYTES = 900  # about the mean, when it is scored
_TEXT = ["serial", "prompt", "tokens"]
CONSUMERS = [
    {"score": _TEXT, "train": None},
    {"score": _TEXT, "reference": _TEXT, "train": None},
    {"score": _TEXT, "reference": [*_TEXT, "reward"], "train": None},
]


def random_spec(rng, shards):
    group = rb.Group(rng.randint(2, 4), "prompt", rng.choice([None, None, 0.5, 4]))
    view = rng.choices([group, rb.Rows(), rb.Window(2), rb.Episodes()], [9, 1, 1, 1])[0]
    consumers = rng.choices(CONSUMERS, [2, 1, 1])[0]
    lease = rng.choice([3, 20, stages.LONG_LEASE, stages.LONG_LEASE])
    queue = rb.Queue(consumers=consumers, lease=lease, attempts=rng.choice([2, 1000, 1000, 1000]))
    scores = [SCORES[name] for name in consumers if name in SCORES]
    # The least lets a shard hold the open groups and a batch, however the hash falls.
    capacity = rng.choice([MOST_OPEN + MOST_SAMPLES] * 2 + [12, 200]) * size_of(view) * shards
    max_bytes = rng.choice([None, None, capacity * _ROW_BYTES])
    return rb.Spec(
        capacity * (4 if max_bytes else 1) + rng.randrange(shards),
        schema(scores, rng.choice(["int64", "str"])),
        view,
        queue,
        rb.Limit(max_lag=rng.choice([None, None, None, 0, 1])),
        max_bytes=max_bytes,
    )


class PipelineRun(Run):
    def _start(self):
        rng, given = self.rng, self._given.get
        shards = given("shards", rng.randint(1, 3))
        spec = given("spec", random_spec(rng, shards))
        consumers, sizes = dict(spec.sampler.consumers), range(1, MOST_SAMPLES + 1)
        # Readers that never ask for less are the ones that a full queue could wedge.
        batch_sizes = {name: rng.choice([[*sizes], [rng.choice(sizes)]]) for name in consumers}
        self.history = Record(self.world, spec, rng.random() < 0.5, batch_sizes)
        self.ledger = Ledger(self.world, self._programs)
        self._serve(spec, shards)
        self._weather = self.cluster.network.weather
        self._tell(f"max_bytes {spec.max_bytes}, batches of {batch_sizes}")
        has_groups = isinstance(spec.view, rb.Group)
        for _ in range(rng.randint(1, 3)):
            self._launch(rng.choice([stages.Writing, stages.Storing][not has_groups :]))
        for name in consumers:
            for _ in range(rng.randint(1, 2)):
                self._launch(stages.READERS[name])

    def _kill(self, seconds):
        super()._kill(seconds)
        self.world.outside.after(RETURN_SECONDS, self._check_return, next(reversed(self._killed)))

    def _check_return(self, program):
        """Weather may deliver a dead process's last call late, which is a sign of life."""
        if self._weather.delay or self._weather.repeat or program.absent_seconds:
            return
        for server in (shard.server for shard in self.cluster.shards):
            if server.has_served_since(self._killed[program]):
                assert program.client.id not in server.host.shard.ring.borrowers(), (
                    f"{program.process.name} has samples {RETURN_SECONDS} s after its death."
                )

    def _audit(self):
        """The programs stay alive, so that a lease which one of them has mislaid shows."""
        self.world.sleep(2 * LEASE_SECONDS)  # a repeat of a call may still be on its way
        program = self.cluster.program("auditor")
        stats = self._drain(program)
        PipelineAudit(self.cluster, self.history, self.ledger, self._killed).check(stats)
        return self.ledger.landings, [(each.samples, each.counts) for each in self.history.seen]

    def _drain(self, program):
        """Finishes the groups and works off the queue. Gives its stats once it is empty."""
        cluster, handle, view = self.cluster, program.handle, self.cluster.recipe.spec.view
        arguments = cluster, self.history, self.ledger, program
        readers = [stages.READERS[name](*arguments) for name in self.history.batch_sizes]
        until = self.world.now + DRAIN_SECONDS
        while (stats := cluster.get(handle.stats())).size:
            if self.world.now > until:
                raise Stuck(f"{stats.size} rows never left the queue: {stats.consumers}")
            if sum(reader.take_one() for reader in readers):
                continue
            is_idle = not any(each.leased or each.unfilled for each in stats.consumers.values())
            if stats.incomplete and view.wait is None and is_idle:
                self._complete_a_group(stages.Storing(*arguments))
            else:
                self.world.sleep(1)
        return stats

    def _complete_a_group(self, generator):
        get, handle, record = self.cluster.get, generator.handle, self.history
        serials = get(handle.get(get(handle.ids()), ["serial"]))["serial"].tolist()
        prompt, rows = Counter(record.prompts[each] for each in serials).most_common(1)[0]
        assert rows < record.size, f"Prompt {prompt} has {rows} rows, and no whole group."
        generator.collect(generator.write(handle.store, [prompt] * (record.size - rows)))
