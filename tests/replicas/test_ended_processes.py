"""Processes are killed, Ray drains nodes, and buffers end, on hosts that keep their power."""

import contextlib
import os

from tests.cluster import nodes
from tests.faults.kills import eventually
from tests.replicas.cluster import There
from tests.replicas.traffic import Queued, Trajectories


def test_killing_a_shard_or_its_replica_loses_nothing(cluster, start):
    traffic = start(Trajectories)

    def kill_the_shard():
        host, pid = cluster.holders(traffic)[0], traffic.stats().shards[0].pid
        host.kill(pid)
        return host, pid

    _, pid = kill_the_shard()
    eventually(lambda: traffic.stats().shards[0].pid not in (None, pid), "a new shard")
    assert set(cluster.holders(traffic)) == set(cluster.workers)
    assert traffic.faults() == {}

    host, pid = cluster.holders(traffic)[1], traffic.replica_pid()
    host.kill(pid)
    eventually(lambda: traffic.replica_pid() not in (None, pid), "a new replica")
    assert set(cluster.holders(traffic)) == set(cluster.workers)
    assert traffic.faults() == {}

    host, _ = kill_the_shard()
    cluster.power_off(host)
    traffic.first_write_after(cluster.verdict_on(host))
    assert traffic.faults() == {}


def test_draining_a_node_loses_nothing(cluster, start):
    traffic = start(Trajectories)
    for host in cluster.holders(traffic):
        assert not cluster.drain(host, "IDLE_TERMINATION"), "Ray takes a copy's node for idle."

    for holder in (1, 0):  # the replica's, then the shard's
        host = cluster.holders(traffic)[holder]
        assert cluster.drain(host, "PREEMPTION", seconds=30)
        traffic.go_on()
        cluster.stop(host)
        cluster.boot()
        traffic.go_on()
        assert set(cluster.holders(traffic)) == set(cluster.workers)
        assert traffic.faults() == {}


def test_nothing_is_left_after_a_shutdown(cluster):
    traffic = cluster.start(Queued)
    check_that_all_is_there(cluster)
    traffic.close()
    assert nodes.eventually(lambda: not cluster.remains()), cluster.remains()


def test_nothing_is_left_after_the_drivers_death(cluster):
    with contextlib.closing(cluster.driver_on(cluster.head)) as driver:
        There(driver, Queued)
        check_that_all_is_there(cluster)
        cluster.head.kill(driver(os.getpid))
        assert nodes.eventually(lambda: not cluster.remains()), cluster.remains()


def check_that_all_is_there(cluster):
    """Or it would mean little that it is not found later."""
    parts = "shard/", "replica/", "a placement group", *(host.name for host in cluster.workers)
    remains = cluster.remains()
    assert all(any(each.startswith(part) for each in remains) for part in parts), remains
