"""One run: a seed chooses a buffer, its programs and their faults. Then it heals and audits."""

import hashlib
import warnings

import raybuffer as rb
from raybuffer.service.protocol import LEASE_SECONDS
from tests.simulation import workloads
from tests.simulation.checks import Audit
from tests.simulation.cluster import Cluster
from tests.simulation.history import History, schema
from tests.simulation.interrupts import stalls_in_copies
from tests.simulation.ledger import Ledger
from tests.simulation.network import Weather
from tests.simulation.world import World

# How long a fault lasts, and how often. A client goes on without a shard after 5 s, a lease lapses
# after 10, and an idle connection is closed after 30.
FAULT_SECONDS = {0.3: 8, 2: 6, 7: 2, 14: 4, 35: 1}


def random_spec(rng, shards):
    window = rb.Window(rng.randint(2, 4), cross_episodes=rng.random() < 0.3, pad=rng.random() < 0.5)
    hindsight = rb.Hindsight("next_obs", "goal", 0.8, rng.choice(["future", "final", "episode"]))
    episodes = rb.Episodes(rng.choice([None, 12]))
    view = rng.choice([rb.Rows(), rb.NStep(3, 0.5), window, episodes, hindsight])
    sampler = rng.choice([rb.Uniform(replace=rng.random() < 0.8), rb.Prioritized(), rb.Queue()])
    max_lag = rng.choice([None, None, None, 0, 1])
    limit = rb.Limit(max_lag=max_lag)
    if not sampler.takes_rows:
        ratio = rng.choice([(), (), (1, 8), (2, 20)])
        limit = rb.Limit(rng.choice([1, 1 if view is episodes else 8]), *ratio, max_lag=max_lag)
    sizes = [24 if view.needs_neighbours else 8, 48, 2000]
    if sampler.takes_rows and view in (episodes, hindsight):  # it must hold every open episode
        sizes = [200, 2000]
    capacity = rng.choice(sizes) * shards + rng.randrange(shards)
    mutable = rng.choice([(), (), (), ["mark"], ["mark", "note"]])
    compress = rng.choice([None, None, "lz4"])
    fields = schema(compress, mutable, view is hindsight, max_lag is not None)
    fields = None if not mutable and rng.random() < 0.3 else fields
    return rb.Spec(capacity, fields, view, sampler, limit, seed=rng.choice([None, None, 0]))


class Run:
    """`story` says what happened when, and is there to be read after a failure too.

    A `spec`, `shards`, `weather` or `upsets` that is given is not left to the seed.
    """

    cluster_kind = Cluster
    storm_seconds, faults_a_second, fault_seconds = 15, (0.3, 1), FAULT_SECONDS

    def __init__(self, seed, **given):
        self._given = given
        self.world, self.story = World(seed), []
        self.rng = self.world.rng
        self._writing, self._updating, self._reading = {}, {}, {}  # each workload's caller
        self._programs, self._killed = [], {}
        self._healed_at = 0.0

    def play(self):
        """Raises if anything went wrong. Gives a digest of all that happened."""
        with warnings.catch_warnings(), self.world:
            warnings.filterwarnings("ignore", "store.. got a piece|.* shards are empty")
            self._start()
            self._storm()
            self._heal()
            facts = self._audit()
        return hashlib.sha256(repr((self.world.now, self.story, *facts)).encode()).hexdigest()[:16]

    def _audit(self):
        """Gives what the digest should cover."""
        ended_at = self.world.now
        for program in self._programs:
            program.kill()
        self.world.sleep(2 * LEASE_SECONDS)  # a repeat of a call may still be on its way
        audit = Audit(self.cluster, self.history, self.ledger, self._killed, ended_at)
        audit.check([each.program for each in self._reading], self._writing)
        seen = [sample for sample, _ in self.history.seen]
        return self.ledger.landings, self.ledger.revisions, seen

    def _start(self):
        rng, given = self.rng, self._given.get
        shards = given("shards", rng.randint(1, 3))
        spec = given("spec", random_spec(rng, shards))
        self.history, self.ledger = History(spec), Ledger(self.world, self._programs)
        self.world.enter_context(stalls_in_copies(self.world))
        self._serve(spec, shards)
        self._tell(f"fields: {', '.join(self.history.names)}")
        for kind in rng.choices(
            [workloads.Writing, workloads.Storing], [2, 1], k=rng.randint(1, 3)
        ):
            self._launch(kind)
        for index in range(rng.randint(1, 2)):
            self._launch(workloads.Reading).updates = index == 0
        if self.history.mutable:
            self._launch(workloads.Updating)
        if rng.random() < 0.15:
            self._launch(workloads.Clearing)

    def _serve(self, spec, shards):
        self.cluster = self.cluster_kind(self.world, spec, shards)
        self._upsets = self._given.get("upsets", self.rng.choice([0, 0.05, 0.25]))
        chances = self.rng.choices([0, 0.01, 0.05, 0.2], [3, 3, 3, 1], k=3)
        weather = self.cluster.network.weather = self._given.get("weather", Weather(*chances))
        self._tell(f"{spec.capacity} rows in {shards} shards: {spec.view}, {spec.sampler}")
        self._tell(f"{spec.limit}, seed {spec.seed}, {weather}, upsets {self._upsets}")

    def _launch(self, kind):
        """A reader may share its process, and so its connections, with a writer."""
        rng, is_reader = self.rng, kind.is_reader
        if is_reader and not self._reading and rng.random() < 0.3:
            program = self._programs[0]
        else:
            options = {"is_near": rng.random() < 0.6, "has_sockets": rng.random() < 0.8}
            program = self.cluster.program(f"{kind.__name__} {len(self._programs)}", **options)
            self._programs.append(program)
        workload = kind(self.cluster, self.history, self.ledger, program, self._upsets)
        others = self._updating if kind is workloads.Updating else self._writing
        (self._reading if is_reader else others)[workload] = program.start(workload.run)
        self._tell(f"{kind.__name__} starts in {program.process.name}")
        return workload

    def _storm(self):
        faults = self._choose_faults()
        until, rate = self.world.now + self.storm_seconds, self.rng.choice(self.faults_a_second)
        while self.world.now < until:
            self.world.sleep(self.rng.expovariate(rate))
            seconds = self.rng.choices([*self.fault_seconds], self.fault_seconds.values())[0]
            if faults:
                self._healed_at = max(self._healed_at, self.world.now + seconds + 1)
                self.rng.choice(faults)(seconds)

    def _choose_faults(self):
        """A run has only some kinds of fault, since one can hide what another would show."""
        kinds = self._kill_shard, self._pause_shard, self._kill, self._pause, self._cut_off
        return [fault for fault in kinds if self.rng.random() < 0.5]

    def _heal(self):
        self.world.sleep(self._healed_at - self.world.now + 2)
        self.cluster.network.weather = Weather()
        self._tell("all is healed")
        for callers in (self._writing, self._updating, self._reading):
            for workload in callers:
                workload.is_stopping = True
            self.world.finish(callers.values())

    def _kill_shard(self, seconds):
        index, is_silent = self.rng.randrange(len(self.cluster.shards)), self.rng.random() < 0.3
        down, unusable = (0.5, seconds) if self.rng.random() < 0.3 else (seconds, 0)
        if (shard := self.cluster.shards[index]).server.process.is_alive:
            shard.kill(down, unusable, is_silent)
            self._tell(f"shard {index} is killed: down for {down} s, unusable for {unusable} s")

    def _pause_shard(self, seconds):
        index = self.rng.randrange(len(self.cluster.shards))
        self.cluster.shards[index].pause(seconds)
        self._tell(f"shard {index} is paused for {seconds} s")

    def _kill(self, _):
        """Its work goes on in a new process."""
        program = self._victim()
        everyone = *self._writing, *self._updating, *self._reading
        own = [each for each in everyone if each.program is program]
        if not any(isinstance(each, workloads.Clearing) for each in own):
            program.kill()
            self._killed[program] = self.world.now
            self._tell(f"{program.process.name} is killed")
            for each in own:
                self._launch(type(each))

    def _pause(self, seconds):
        (program := self._victim()).process.pause(seconds)
        self._tell(f"{program.process.name} is paused for {seconds} s")

    def _cut_off(self, seconds):
        (program := self._victim()).link.cut_off(seconds)
        self._tell(f"{program.process.name} is cut off for {seconds} s")

    def _victim(self):
        return self.rng.choice([each for each in self._programs if each.process.is_alive])

    def _tell(self, text):
        self.story.append(f"{self.world.now - self.world.began:8.3f}  {text}")
