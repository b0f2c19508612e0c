"""A node dies. These nodes share a machine, so the test also sees that its memory really went."""

import contextlib
import copy
import tempfile
from pathlib import Path

import pytest
import ray

import raybuffer as rb
from raybuffer.core.ring.ids import shards_of
from tests.cluster import nodes
from tests.cluster.jobs import environment
from tests.faults.kills import eventually, is_gone, kill, restarts, with_memory
from tests.faults.rows import PATIENCE, get, held, numbers, rows, schema

SLOT = {"num_cpus": 0, "resources": {"slot": 1}}
# Ray would take about 14 s to notice.
QUICK = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "200"}
QUICK["RAY_worker_niceness"] = "0"  # or any busy process would starve the shards


def lose_a_node(path):
    (cluster,) = nodes._RUNNING
    replay = rb.serve(rb.Spec(1000, schema()), rb.Placement(2, resources={"slot": 1}))
    other, batches = copy.copy(replay), replay.batches(50, timeout=PATIENCE)
    replay.store(rows(range(100)))
    get(replay.save(path))
    saved = held(replay)
    get(replay.store(rows(range(100, 200))))
    before = held(replay)
    for _ in range(3):
        next(batches)
    survivors = {i: n for i, n in before.items() if shards_of(i, 2) == 1}
    assert 0 < len(survivors) < len(before)

    node_id, doomed = get(replay.stats()).shards[0].node_id, with_memory(replay, 0)
    (node,) = (node for node in cluster.worker_nodes if node.node_id == node_id)
    for process in doomed:  # or they would have time to say goodbye
        process.suspend()
    cluster.remove_node(node, allow_graceful=False)
    kill(*(process for process in doomed if not is_gone(process)))
    eventually(lambda: ray.cluster_resources()["slot"] == 1)
    eventually(lambda: not replay._client.link.is_up(0))

    assert held(replay) == survivors
    meanwhile = get(replay.store(rows(range(200, 220)))).tolist()
    survivors |= dict(zip(meanwhile, range(200, 220), strict=True))
    assert set(numbers(get(replay.sample(200)))) <= set(survivors.values())
    eventually(lambda: max(numbers(next(batches))) >= 200)
    assert get(replay.stats()).shards[0].pid is None

    cluster.add_node(object_store_memory=100_000_000, **SLOT)
    with pytest.raises(rb.DataLost, match=f"Shard 0 .* restored from {path}"):
        restarts(other)
    with pytest.raises(rb.DataLost, match="Shard 0"):
        eventually(lambda: next(batches) is None)

    assert held(replay) == held(other) == saved | survivors
    eventually(lambda: (shards_of(next(batches).ids.numpy(), 2) == 0).any())
    new = get(replay.store(rows(range(300, 400)))).numpy()
    assert (shards_of(new, 2) == 0).any()
    assert not set(new.tolist()) & {*before, *survivors}
    assert restarts(replay) == [1, 0]
    batches.close()
    replay.shutdown()


def test_the_other_shard_serves_until_a_new_node_is_restored_from_the_checkpoint(tmp_path):
    with tempfile.TemporaryDirectory(prefix="rb", ignore_cleanup_errors=True) as home:
        variables = environment(Path(home), RAY_TMPDIR=home, RAY_AUTH_TOKEN="for-tests", **QUICK)
        cluster = nodes.Nodes(variables, {"head": {"num_cpus": 0}, "one": SLOT, "two": SLOT})
        with contextlib.closing(cluster.job):
            cluster.job(lose_a_node, tmp_path)
