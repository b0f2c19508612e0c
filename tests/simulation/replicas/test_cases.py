"""Failures of nodes, one at a time, with what each must lead to."""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.service.replication.leader import TRUST_SECONDS
from raybuffer.service.shard import kept_files
from raybuffer.service.shard.durable import Durable
from raybuffer.service.shard.receipts import FORGET_SECONDS
from tests.simulation.replicas.nodes import ReplicatedCluster
from tests.simulation.replicas.run import check_copies
from tests.simulation.world import World

VERDICT = 14
NEVER = 10**4
LARGE = {"n": rb.Field((), "int64"), "image": rb.Field((1 << 16,), "uint8")}


class Service:
    """One shard with a replica, and a program that stores rising numbers."""

    def __init__(self, world, spec, **options):
        self.world, self.cluster = world, ReplicatedCluster(world, spec, 1)
        self.program, (self.shard,) = self.cluster.program(**options), self.cluster.shards
        self.handle, self.get, self.count = self.program.handle, self.cluster.get, 0

    @property
    def replica_node(self):
        return next(node for node in self.shard.bundles if node is not self.shard.home)

    @property
    def stats(self):
        return self.get(self.handle.stats()).shards[0]

    def store(self, rows=4):
        numbers, self.count = np.arange(self.count, self.count + rows), self.count + rows
        values = {"n": numbers}
        if "image" in (self.handle.spec.schema or ()):
            values["image"] = (
                np.repeat(numbers % 255 + 1, 1 << 16).astype("uint8").reshape(rows, -1)
            )
        return self.handle.store(values)

    def held(self):
        ids = self.get(self.handle.ids())
        return self.get(self.handle.get(ids, ["n"]))["n"].tolist() if len(ids) else []

    def lose(self, node, how="powered off", verdict=VERDICT, replacement=0, return_=0):
        self.shard.lose(node, how, verdict, replacement, return_)

    def seconds(self, ref):
        began = self.world.now
        self.get(ref)
        return self.world.now - began

    def check_whole(self):
        assert self.held() == list(range(self.count))
        self.cluster.await_two_copies()
        self.world.sleep(1)
        check_copies(self.shard)


@contextlib.contextmanager
def service(spec=rb.Spec(1000), **options):  # noqa: B008 (it is frozen)
    with World(0, most_seconds=2000) as world:
        yield Service(world, spec, **options)


@pytest.mark.parametrize("storage", ["cpu", "torch:cpu"])
@pytest.mark.parametrize("replacement", [0, 30])
def test_one_node_after_another_can_be_lost(storage, replacement):
    with service(rb.Spec(1000, storage=storage)) as own:
        for _ in range(3):
            own.get(own.store())
            own.lose(own.shard.home, replacement=replacement)
            assert VERDICT < own.seconds(own.store()) < VERDICT + TRUST_SECONDS + 1
            own.check_whole()


def test_a_lost_replica_holds_writes_until_the_verdict_and_never_reads():
    with service() as own:
        own.get(own.store())
        own.lose(own.replica_node, replacement=60)
        stored, reader = own.store(), own.cluster.program("reader").handle
        for _ in range(VERDICT - 1):
            assert own.seconds(reader.sample(2)) < 0.1 and stored.pickled is None
            own.world.sleep(1)
        assert own.seconds(stored) < 2
        assert own.stats.replicas == 1 and "one copy" in own.stats.notices[0]
        assert sum("one copy" in line for line in own.program.process.log) == 1
        own.check_whole()
        assert (own.stats.replicas, own.stats.replica_node_id) == (2, own.replica_node.name)


def test_a_writer_without_sockets_is_not_cut_while_it_waits_for_the_verdict():
    with service(rb.Spec(100, view=rb.Window(3, pad=True)), has_sockets=False) as own:
        with own.handle.writer() as writer:
            for step in range(3):
                writer.add({"n": step})
                writer.flush()
                if step == 0:
                    own.lose(own.replica_node, verdict=25)
        batch = own.get(own.handle.sample(50))
        assert [0, 1, 2] in batch["n"].tolist()


@pytest.mark.parametrize("how", ["frozen", "cut off from the head"])
def test_a_client_that_missed_the_verdict_leaves_the_old_process(how):
    with service() as own:
        own.get(own.store())
        old = own.shard.server
        own.lose(own.shard.home, how, return_=60)
        own.world.sleep(VERDICT + TRUST_SECONDS + 3)
        assert old.process.is_alive and old.wires
        assert own.seconds(own.store()) < 4
        own.world.sleep(55)
        assert not old.process.is_alive
        own.check_whole()


def test_no_read_of_the_old_process_misses_what_the_new_one_has_acknowledged():
    with service() as own:
        reader = own.cluster.program("reader").client
        own.get(own.store())
        assert reader.call(reader.count).size == 4
        own.lose(own.shard.home, "cut off from the head", verdict=0.1, return_=60)
        own.world.sleep(1)
        own.get(own.cluster.program("newcomer").handle.store({"n": [4, 5, 6, 7]}))
        assert reader.call(reader.count).size == 8


def test_ids_that_never_reached_the_replica_name_no_other_rows():
    with service() as own:
        own.get(own.store())
        own.replica_node.replica.process.pause(1)
        own.world.sleep(0.6)  # so that a shipment without the next rows is on its way
        doomed = own.cluster.program("doomed")
        doomed.handle.store({"n": [-1, -2]})
        own.world.sleep(0.1)
        seen = own.get(own.handle.ids()).tolist()[4:]
        doomed.kill()
        own.lose(own.shard.home)
        assert len(seen) == 2 and not {*seen} & {*own.get(own.store()).tolist()}
        own.check_whole()


@pytest.mark.parametrize("victim", ["shard", "replica"])
def test_a_crash_leaves_two_copies_without_copying_the_rows_again(victim):
    with service(rb.Spec(100, LARGE)) as own:
        own.get(own.store(64))
        first, network = own.shard.roster.epoch, own.cluster.network
        before = network.bytes["shard 0"]
        for _ in range(8):
            own.shard.kill() if victim == "shard" else own.shard.kill_replica(own.replica_node)
            own.get(own.store(1))
        assert network.bytes["shard 0"] - before < 64 << 16  # less than one copy, in all
        assert {len(x.nodes) for x in own.shard.rosters.values() if x.epoch >= first} == {2}
        own.check_whole()


def test_rows_on_a_device_survive_their_process():
    with service(rb.Spec(100, LARGE, storage="torch:cpu")) as own:
        for _ in range(4):
            own.get(own.store())
            assert own.stats.survives_crash
            own.shard.kill()
            own.check_whole()


def slow_catch_up(own):
    """Leaves a new replica stopped, with a part of the rows."""
    own.get(own.store(200))
    own.lose(own.replica_node, verdict=1)
    own.world.sleep(1.1)
    while len(own.replica_node.keeper.files) < 4:
        own.world.sleep(1e-4)
    own.replica_node.replica.process.pause(1)
    assert own.shard.roster.nodes == (own.shard.home.name,)


@pytest.mark.parametrize("second", ["new node", "new replica", "shard"])
def test_a_second_failure_during_a_catch_up_loses_nothing(second):
    with service(rb.Spec(300, LARGE)) as own:
        slow_catch_up(own)
        if second == "new node":
            own.lose(own.replica_node)
        elif second == "new replica":
            own.shard.kill_replica(own.replica_node)
        else:
            own.shard.kill()
        own.get(own.store())
        own.check_whole()


def test_a_new_replica_that_falls_silent_is_given_up_without_a_verdict():
    with service(rb.Spec(300, LARGE)) as own:
        slow_catch_up(own)
        own.replica_node.replica.process.pause(NEVER)
        assert own.seconds(own.store()) < 11
        own.check_whole()


@pytest.mark.parametrize("storage", ["cpu", "torch:cpu"])
def test_a_shard_that_fails_to_open_its_rows_and_loses_its_keeper_still_has_them(storage):
    with service(rb.Spec(100, storage=storage)) as own:
        own.get(own.store())
        own.shard.next_home = own.shard.home
        with mock.patch.object(Durable, "_recover", side_effect=OSError("Too many open files")):
            own.shard.kill()
            own.world.sleep(15)
            own.shard.home.keeper.hold({})
        assert "Too many open files" in own.shard.server.process.log[-1]
        own.check_whole()


def test_a_lone_shard_that_cannot_reach_the_head_stops_answering_and_says_why():
    with service() as own:
        own.get(own.store())
        own.lose(own.replica_node, verdict=1, replacement=NEVER)
        own.world.sleep(5)
        own.shard.home.headless_until = own.world.now + 100
        own.world.sleep(TRUST_SECONDS)
        with own.handle.writer() as writer:
            writer.add({"n": 4})
        assert own.world.now > own.shard.home.headless_until
        assert "Ray's head" in own.shard.server.process.log[-1]
        assert "Ray's head" in own.world.outside.log[0]


def test_half_a_copy_is_never_taken_for_the_rows():
    with service(rb.Spec(300, LARGE)) as own:
        slow_catch_up(own)
        own.lose(own.shard.home, verdict=0.5)
        own.world.sleep(5)
        with pytest.raises(rb.DataLost, match="all its rows are gone"):
            own.held()
        assert own.held() == []


def test_a_copy_that_was_torn_by_its_replicas_death_is_made_again():
    with service() as own:
        own.get(own.store())
        files = own.replica_node.keeper.files
        own.shard.kill_replica(own.replica_node)
        kept_files.seal(files, False)
        os.pwrite(files[next(filter(kept_files.is_region, files))].fileno(), b"torn" * 40, 64)
        own.get(own.store())
        own.check_whole()


def kill_in_the_sweep(own):
    while len(own.replica_node.keeper.files) < 5:  # a second table
        own.world.sleep(1e-4)
    own.shard.kill_replica(own.replica_node)


@pytest.mark.parametrize("is_killed", [False, True], ids=["unharmed", "killed in the sweep"])
def test_a_reset_and_a_restore_reach_the_replica_before_they_are_acknowledged(tmp_path, is_killed):
    saved = rb.Buffer(rb.Spec(300, LARGE))
    saved.store({"n": np.arange(100), "image": np.ones((100, 1 << 16), "uint8")})
    saved.save(tmp_path / "saved")
    with service() as own:
        own.get(own.store())
        if is_killed:
            own.world.start(own.world.outside, kill_in_the_sweep, own)
        own.get(own.handle._restore(tmp_path / "saved", saved.spec))
        own.count = 100
        own.lose(own.shard.home)
        own.check_whole()
        assert own.get(own.handle.get(own.get(own.handle.ids())))["image"].eq(1).all()
        own.get(own.handle._reset(rb.Spec(10)))
        own.count = 0
        own.lose(own.shard.home)
        own.check_whole()
        assert len(own.replica_node.keeper.files) == 3  # the journal and the seal


def test_a_lease_goes_on_by_the_new_nodes_clock():
    queue = rb.Queue(consumers={"train": None}, lease=60)
    with service(rb.Spec(100, sampler=queue)) as own:
        own.get(own.store())
        own.get(own.handle.sample(4, consumer="train"))
        own.replica_node.clock_skew = own.shard.home.clock_skew + NEVER
        own.lose(own.shard.home, replacement=NEVER)
        for seconds, leased in ((VERDICT + 50, 4), (15, 0)):
            own.world.sleep(seconds)
            assert own.get(own.handle.stats()).consumers["train"].leased == leased


def test_a_store_may_wait_at_a_full_queue_for_any_time_after_its_lead_has_moved():
    with service(rb.Spec(4, sampler=rb.Queue())) as own:
        own.get(own.store())
        waiting = own.store()
        own.lose(own.shard.home)
        own.world.sleep(FORGET_SECONDS + 60)
        assert own.get(own.handle.sample(4))["n"].tolist() == [0, 1, 2, 3]
        assert len(own.get(waiting)) == 4
