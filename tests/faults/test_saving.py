"""Checkpoints of a service that goes on running, or is killed."""

import os
import shutil
from pathlib import Path

import pytest
import ray

import raybuffer as rb
from raybuffer.core.checkpoint.manifest import series
from tests.faults.kills import (
    eventually,
    kill,
    process_of,
    shard_of,
    stall_next_save,
    with_memory,
)
from tests.faults.rows import get, held, numbers, rows, schema

WORDS = 1024  # 8 KiB a row


def fill(replay, start, stop, at_once=250):
    for first in range(start, stop, at_once):
        get(replay.store(rows(range(first, first + at_once), WORDS)))


def saved_in(path):
    buffer = rb.Buffer.load(path)
    return numbers(buffer.get(buffer.ids()))


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def test_a_save_under_writes_is_of_one_instant_and_does_not_double_memory(serve, tmp_path):
    capacity, gate = 25_000, tmp_path / "gate"
    replay = serve(rb.Spec(capacity, schema(WORDS)))
    get(replay.save(tmp_path / "empty"))  # so that the shard has loaded all that it needs
    fill(replay, 0, capacity)
    get(replay.sample(100))  # and has compiled it, which takes memory if nothing is cached
    shard = process_of(shard_of(replay))
    before = peak_bytes(shard)
    stall_next_save(replay, 0, gate)

    saving = replay.save(tmp_path / "full")
    eventually(gate.exists)
    # Over half of what it has yet to write. Larger writes would come through Ray's object store,
    # whose pages count as the shard's once it has read them.
    fill(replay, capacity, capacity * 3 // 2, at_once=10)
    assert min(numbers(get(replay.sample(100)))) >= capacity // 2
    assert not ray.wait([saving], timeout=0)[0]
    gate.unlink()
    get(saving)

    assert peak_bytes(shard) - before < get(replay.stats()).bytes / 3
    assert saved_in(tmp_path / "full") == list(range(capacity))


def test_a_kill_in_mid_save_leaves_the_previous_checkpoint_whole(serve, tmp_path):
    replay = serve(rb.Spec(6000, schema(WORDS)), rb.Placement(2))
    path, gate = tmp_path / "checkpoint", tmp_path / "gate"
    fill(replay, 0, 2000)
    get(replay.save(path))
    for index, stop in enumerate((4000, 6000)):  # the shard that leads the save, then the other
        fill(replay, stop - 2000, stop)
        stall_next_save(replay, index, gate)
        doomed, saving = process_of(shard_of(replay, index)), replay.save(path)
        eventually(gate.exists)
        doomed.suspend()
        shutil.copytree(path, tmp_path / f"as-left-{index}")  # the save is soon repeated
        kill(doomed)
        gate.unlink()

        assert sorted(saved_in(tmp_path / f"as-left-{index}")) == list(range(stop - 2000))
        get(saving)
        assert sorted(saved_in(path)) == list(range(stop))
        assert len([entry for entry in path.iterdir() if entry.is_dir()]) == 1


def test_periodic_checkpoints_write_only_what_is_new_and_restore_a_lost_shard(serve, tmp_path):
    capacity, directory = 10_000, tmp_path / "series"
    plan = rb.Checkpoints(directory, every_seconds=0.3, keep=2)
    replay = serve(rb.Spec(capacity, schema(WORDS)), checkpoints=plan)

    def next_checkpoint(name):
        """The files of one that began after now, by inode. Links keep them from being pruned."""
        now = max(series(directory), default=directory / "checkpoint-0")
        number = int(now.name.split("-")[1]) + 2
        eventually(lambda: (directory / f"checkpoint-{number:08}") in series(directory))
        process = process_of(shard_of(replay))
        process.suspend()
        shutil.copytree(series(directory)[-1], tmp_path / name, copy_function=os.link)
        process.resume()
        files = [path.stat() for path in (tmp_path / name).rglob("*") if path.is_file()]
        return {file.st_ino: file.st_size for file in files}

    fill(replay, 0, capacity)
    first = next_checkpoint("first")
    fill(replay, capacity, capacity + 1000)
    second = next_checkpoint("second")

    new_bytes = sum(size for inode, size in second.items() if inode not in first)
    assert 1000 <= new_bytes / (8 * WORDS) < 1300
    assert saved_in(tmp_path / "first") == list(range(capacity))
    assert saved_in(tmp_path / "second") == list(range(1000, capacity + 1000))
    eventually(lambda: len(series(directory)) == 2)

    before = held(replay)
    kill(*with_memory(replay, 0))
    with pytest.raises(rb.DataLost, match=r"restored from .*checkpoint-\d+"):
        len(replay)
    assert held(replay) == before
    fill(replay, capacity + 1000, capacity + 1250)
    next_checkpoint("third")
    assert saved_in(tmp_path / "third") == list(range(1250, capacity + 1250))
