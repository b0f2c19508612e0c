"""The runs with replicas can fail: each fault that is planted is caught."""

from unittest import mock

import pytest

import raybuffer as rb
from raybuffer.core.memory.storage import Storage
from raybuffer.service.replication import succession
from raybuffer.service.replication.leader import Leader
from raybuffer.service.replication.replica import Replica
from raybuffer.service.shard.durable import Durable
from tests.simulation.history import schema
from tests.simulation.replicas.run import ReplicatedRun

_touch, _answer = Storage.touch, Replica.answer


async def _at_once(leader, call):
    pass


def _all_but_priorities(storage, slots, *names):
    if names != ("priorities",):
        _touch(storage, slots, *names)


def _in_any_order(replica, call):
    replica._latest = 0, 0
    return _answer(replica, call)


async def _never(*_):
    return []


LOST = "and lost|was lost|acknowledged with|clears made"
BUGS = {
    "an acknowledgement does not wait for the replica": (Leader, "safeguard", _at_once, LOST),
    "priorities are not shipped": (Storage, "touch", _all_but_priorities, "differ in|the chance"),
    "a replica takes old shipments": (Replica, "answer", _in_any_order, f"differ in|{LOST}"),
    "ids go on after a move": (Durable, "_settle_in", lambda *_: None, "names two rows"),
    "an empty shard ignores its replica": (
        succession.Succession,
        "_fetch_from_any",
        _never,
        "lost",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_audit_catches(bug):
    *fault, complaint = BUGS[bug]
    spec = rb.Spec(2000, schema(), sampler=rb.Prioritized())
    with mock.patch.object(*fault), pytest.raises((AssertionError, rb.DataLost), match=complaint):
        for seed in range(200):
            ReplicatedRun(seed, shards=1, spec=spec, upsets=0).play()
