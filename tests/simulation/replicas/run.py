"""Runs in which nodes are lost too. At the end, each shard's two copies must be the same bytes."""

import dataclasses
from types import MappingProxyType

import numpy as np

from raybuffer.core.memory.spans import ARENA, RECORDS, REGIONS
from raybuffer.core.memory.storage import BEAT
from raybuffer.service.replication.leader import BEAT_SECONDS
from raybuffer.service.shard.kept_files import JOURNALS, is_region, region_name
from tests.faults.images import content_of
from tests.simulation.pipeline.run import PipelineRun
from tests.simulation.replicas.nodes import ReplicatedCluster
from tests.simulation.run import Run

# A node that is "cut off from the head" still reaches its replica or its shard, and all clients.
LOSSES = "powered off", "frozen", "cut off from the head"


class Replicated:
    cluster_kind = ReplicatedCluster
    # Short and thick, since what may go wrong here is one failure on the heels of another.
    storm_seconds, faults_a_second = 4, (1, 3)
    fault_seconds = MappingProxyType({0.3: 20, 2: 10, 7: 2, 17: 1})

    def _serve(self, spec, shards):
        fields = (spec.schema or {}).values()
        if self.rng.random() < 0.15 and not any(field.compress for field in fields):
            spec = dataclasses.replace(spec, storage="torch:cpu")  # which stands for a GPU
        super()._serve(spec, shards)
        self._tell(f"storage {spec.storage}")

    def _choose_faults(self):
        others = self._kill_replica, self._pause_replica, self._cut_off_head
        chosen = [fault for fault in others if self.rng.random() < 0.5]
        return [*super()._choose_faults(), *chosen, *[self._lose_node] * 3]

    def _heal(self):
        super()._heal()
        self.cluster.await_two_copies()

    def _audit(self):
        facts = super()._audit()
        self.world.sleep(2 * BEAT_SECONDS)
        for shard in self.cluster.shards:
            check_copies(shard)
        return facts

    def _kill_shard(self, seconds):
        """A process on a lost node is not Ray's to restart, and a device's rows go with it."""
        shards, is_kept = self.cluster.shards, self.cluster.recipe.spec.storage == "cpu"
        if all(not x.home.is_doomed and (is_kept or x.can_spare(x.home)) for x in shards):
            super()._kill_shard(seconds)

    def _lose_node(self, seconds):
        shard, rng = self.rng.choice(self.cluster.shards), self.rng
        node = shard.home if rng.random() < 0.6 else rng.choice(shard.bundles)
        if not node.is_doomed and shard.can_spare(node):
            how, verdict = rng.choice(LOSSES), rng.choice([0.3, 0.3, 0.3, 1, 1, 6])
            replacement, return_ = rng.choice([0, seconds]), rng.choice([0, 0.5, 0.5, 3])
            shard.lose(node, how, verdict, replacement, return_)
            self._healed_at = max(self._healed_at, self.world.now + verdict + max(return_, 2) + 1)
            self._tell(
                f"{node.name}{', with its shard,' * (node is shard.home)} is {how}: a verdict in "
                f"{verdict} s, then a new node in {replacement} s, and back in {return_} s"
            )

    def _kill_replica(self, _):
        shard, node = self._any_node()
        shard.kill_replica(node)
        self._tell(f"any replica on {node.name} is killed")

    def _pause_replica(self, seconds):
        if replica := self._any_node()[1].replica:
            replica.process.pause(seconds)
            self._tell(f"the {replica.process.name} is paused for {seconds} s")

    def _cut_off_head(self, seconds):
        node = self._any_node()[1]
        node.headless_until = max(node.headless_until, self.world.now + seconds)
        self._tell(f"{node.name} cannot reach the head for {seconds} s")

    def _any_node(self):
        shard = self.rng.choice(self.cluster.shards)
        return shard, self.rng.choice(shard.bundles)


class ReplicatedRun(Replicated, Run):
    pass


class ReplicatedPipelineRun(Replicated, PipelineRun):
    pass


def check_copies(shard):
    host, world = shard.server.host, shard.cluster.world
    durable = host.shard.durable
    while host._leader._safe < durable.commits:  # a change that no one waits for
        world.sleep(BEAT_SECONDS)
    assert durable.loss is None, durable.loss
    own, other = (bytes_of(shard.nodes[name].keeper.files) for name in shard.roster.nodes)
    own |= bytes_on_device(durable)
    differing = [name for name in own | other if own.get(name) != other.get(name)]
    assert not differing, f"The copies on {shard.roster.nodes} differ in {differing}."


def bytes_of(files):
    """Without the shard's sign of life, which is newer than its last shipment."""
    found = {}
    for name in filter(lambda name: is_region(name) or name in JOURNALS, files):
        content = bytearray(content_of(files[name].fileno())[1])
        if name.endswith("table"):
            content[8 * BEAT : 8 * BEAT + 8] = bytes(8)
        found[name] = content.rstrip(b"\0")
    return found


def bytes_on_device(durable):
    storage = durable.ring.layout and durable.ring.table.storage
    return {
        region_name(durable.generation, REGIONS[region]): (
            storage.bytes_at(region, *np.array([[0], [storage.region_sizes[region]]]))
            .tobytes()
            .rstrip(b"\0")
        )
        for region in ((ARENA, RECORDS) if storage and storage.device else ())
    }
