"""Updates of mutable fields, under kills, readers of shared memory and checkpoints."""

import os
import threading

import numpy as np
import pytest
import ray

import raybuffer as rb
from raybuffer.core.checkpoint.manifest import read_manifest, series
from tests.faults.kills import (
    eventually,
    kill,
    kill_after_commit,
    process_of,
    restarts,
    shard_of,
    stall_next_save,
)
from tests.faults.rows import PATIENCE, get, rows, schema

WORDS = 2048
SCHEMA = schema() | {
    "latent": rb.Field((WORDS,), "int64", mutable=True),
    "mark": rb.Field((), "int64", mutable=True),
}


def values(marks):
    return {"mark": np.array(marks), "latent": rows(marks, WORDS)["echo"]}


def marks_in(batch):
    """No row may have half of an update."""
    assert (batch["latent"] == batch["mark"][..., None]).all()
    return batch["mark"].tolist()


def saved_marks(path):
    buffer = rb.Buffer.load(path)
    return marks_in(buffer.get(buffer.ids()))


@pytest.mark.parametrize("storage", ["cpu", "disk"])
def test_acknowledged_updates_and_the_version_survive_kills(serve, tmp_path, storage):
    storage = rb.Disk(tmp_path) if storage == "disk" else storage
    fields = SCHEMA | {"number": rb.Field((), "int64", role="version")}
    replay = serve(rb.Spec(64, fields, limit=rb.Limit(max_lag=0), storage=storage), rb.Placement(2))
    ids = get(replay.store(rows(range(40))))
    get(replay.update(ids[:30], values(range(100, 130))))
    get(replay.set_version(10))

    kill(process_of(shard_of(replay, 1)))
    kill_after_commit(replay, 0, calls=2)
    refs = [replay.update(ids[20:35], values([turn] * 15)) for turn in range(5)]

    assert get(refs) == [15] * 5
    assert marks_in(get(replay.get(ids[:35]))) == [*range(100, 120), *[4] * 15]
    assert set(get(replay.sample(1000))["number"].tolist()) == set(range(10, 35))
    assert (restarts(replay), get(replay.stats()).expired) == ([1, 1], 10)


def test_a_reader_of_shared_memory_never_sees_half_an_update(serve):
    replay, stop = serve(rb.Spec(8, SCHEMA)), threading.Event()
    ids = get(replay.store(rows(range(8)) | values([0] * 8)))

    @ray.remote(num_cpus=0)
    def overwrite(turns):
        for turn in range(1, turns + 1):
            ref = replay.update(ids, values([turn] * 8))
        return ray.get(ref)

    writing, seen = overwrite.remote(400), set()
    writing.future().add_done_callback(lambda _: stop.set())
    with replay.batches(64, timeout=PATIENCE) as batches:
        while not stop.is_set():
            seen.update(marks_in(next(batches)))

    assert get(writing) == 8 and len(seen) > 10
    assert get(replay.stats()).shards[0].shares_memory


def test_a_save_under_updates_is_of_one_instant(serve, tmp_path):
    replay, gate = serve(rb.Spec(2000, SCHEMA)), tmp_path / "gate"
    ids = get(replay.store(rows(range(2000)) | values(range(2000))))
    stall_next_save(replay, 0, gate)

    saving = replay.save(tmp_path / "saved")
    eventually(gate.exists)
    for turn in range(3):
        get(replay.update(ids[::2], {"latent": values([-turn] * 1000)["latent"]}))
        get(replay.update(ids[::2], {"mark": [-turn] * 1000}))
    gate.unlink()
    get(saving)

    assert saved_marks(tmp_path / "saved") == list(range(2000))
    assert marks_in(get(replay.get(ids[:4]))) == [-2, 1, -2, 3]


def test_a_periodic_checkpoint_shares_its_rows_and_has_the_newest_values(serve, tmp_path):
    plan = rb.Checkpoints(tmp_path, every_seconds=0.2, keep=1000)
    replay = serve(rb.Spec(1500, SCHEMA), checkpoints=plan)

    def next_checkpoint():
        count = len(series(tmp_path))
        eventually(lambda: len(series(tmp_path)) >= count + 2)  # the first may have begun already
        return series(tmp_path)[count + 1]

    ids = get(replay.store(rows(range(1500)) | values(range(1500))))
    before = next_checkpoint()
    get(replay.store(rows(range(100)) | values([7] * 100)))  # which evicts a part of a segment
    get(replay.update(ids[::3], values([-1] * 500)))
    after = next_checkpoint()

    assert saved_marks(before) == list(range(1500))
    assert saved_marks(after) == [mark if mark % 3 else -1 for mark in range(100, 1500)] + [7] * 100
    old, new = (m.data / m.shards[0].segments[0].name for m in map(read_manifest, (before, after)))
    assert os.path.samefile(old, new)
