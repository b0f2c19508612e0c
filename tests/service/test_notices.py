"""A guarantee that is off is said once, with its cause and its remedy, and shown in `stats`."""

import copy
import ctypes
import errno
import logging
import sys
from types import SimpleNamespace

import pytest
import ray

import raybuffer as rb
from raybuffer.service import memory_files, shared_memory
from raybuffer.service.cluster import launch
from raybuffer.service.cluster.actor import Shard
from raybuffer.service.memory_files import OpenFile, Site
from tests.cluster.nodes import cluster_of
from tests.faults.kills import eventually, inside, keeper_of, kill, process_of, shard_of
from tests.faults.rows import get, held, numbers, rows, schema


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.WARNING, "raybuffer")
    return lambda: [each.getMessage() for each in caplog.records if each.module == "notices"]


def read_in_every_way(replay):
    """Gives whether the last batch came from shared memory."""
    for handle in (replay, copy.copy(replay)):
        for _ in range(5):
            assert set(numbers(get(handle.sample(4)))) <= set(range(10))
        with handle.batches(4, prefetch=0) as batches:
            for _ in range(5):
                assert set(numbers(next(batches))) <= set(range(10))
            is_mapped = batches._block.is_mapped
    return is_mapped


def flags(replay):
    return {(shard.survives_crash, shard.shares_memory) for shard in get(replay.stats()).shards}


def test_nothing_is_said_where_every_guarantee_holds_or_calls_were_chosen(serve, said, monkeypatch):
    replay = serve(rb.Spec(10, schema()))
    get(replay.store(rows(range(10))))
    assert read_in_every_way(replay)
    monkeypatch.setenv("RAYBUFFER_SHARED_MEMORY", "0")
    assert not read_in_every_way(replay)
    assert (flags(replay), get(replay.stats()).notices, said()) == ({(True, True)}, (), [])


class InSandbox(Shard):
    def __init__(self, *arguments):
        def refuse(*_):
            ctypes.set_errno(errno.ENOSYS)
            return -1

        library = SimpleNamespace(memfd_create=refuse)
        memory_files.ctypes = SimpleNamespace(
            CDLL=lambda *_, **__: library, get_errno=ctypes.get_errno
        )
        super().__init__(*arguments)


def test_a_node_without_files_in_memory_is_named_once_and_its_loss_is_told(
    serve, said, monkeypatch
):
    monkeypatch.setattr(launch, "_actor_class", lambda: ray.remote(InSandbox))
    replay = serve(rb.Spec(10, schema()), rb.Placement(2))

    (crash,) = said()
    get(replay.store(rows(range(10))))
    assert not read_in_every_way(replay)
    _, calls = said()
    assert "will not survive a crash" in crash and "sent to the reader" in calls
    assert all("not implemented" in each and "allows memfd_create" in each for each in said())
    assert list(get(replay.stats()).notices) == said() == [crash, calls]
    assert flags(replay) == {(False, False)}

    kill(process_of(shard_of(replay)))
    with pytest.raises(rb.DataLost):
        eventually(lambda: len(replay) is None)


def test_another_system_is_named(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "runs on darwin. Put it on a Linux node" in memory_files.why_unavailable.__wrapped__()


def test_rows_on_a_device_are_said_neither_to_survive_nor_to_be_shared_with_the_host(serve, said):
    replay = serve(rb.Spec(10, storage="torch:cpu"))  # the code of CUDA storage
    (notice,) = said()
    assert "will not survive" in notice and "on a GPU" in notice and "checkpoints" in notice
    assert get(replay.stats()).notices == (notice,) and flags(replay) == {(False, True)}

    get(replay.store(rows(range(10))))
    assert not read_in_every_way(replay)
    _, calls = said()
    assert "on a GPU that the reader does not use" in calls
    eventually(lambda: flags(replay) == {(False, False)})


@pytest.mark.parametrize(
    ("elsewhere", "error", "cause"),
    [
        ({"machine": "other"}, errno.ENOENT, "on another machine"),
        ({"container": 1}, errno.ENOENT, "in another container"),
        ({"user": 12345}, errno.EACCES, "to another user"),
        ({}, errno.EMFILE, "Too many open files"),
    ],
    ids=["machine", "container", "user", "limit"],
)
def test_a_reader_that_cannot_map_says_why_once(pooled, said, monkeypatch, elsewhere, error, cause):
    def refuse(*_):
        raise OSError(error, errno.errorcode[error] if elsewhere else cause)

    here = Site.here()._replace(**elsewhere)
    monkeypatch.setattr(shared_memory, "Site", SimpleNamespace(here=lambda: here))
    monkeypatch.setattr(OpenFile, "open", refuse)
    replay = pooled(rb.Spec(10, schema()))
    get(replay.store(rows(range(10))))

    assert not read_in_every_way(replay)

    (notice,) = said()
    assert cause in notice and "RAYBUFFER_SHARED_MEMORY=0" in notice
    assert notice in eventually(lambda: get(replay.stats()).notices)
    assert flags(replay) == {(True, False)}
    inside(shard_of(replay), lambda shard: shard.shard.unmapped.clear())


def test_a_reader_that_met_a_restart_says_nothing_and_maps_later(pooled, said, monkeypatch):
    def gone_once(*_):
        monkeypatch.undo()
        raise FileNotFoundError

    replay = pooled(rb.Spec(10, schema(), seed=0))
    get(replay.store(rows(range(10))))
    monkeypatch.setattr(OpenFile, "open", gone_once)
    with replay.batches(4, prefetch=0) as batches:
        eventually(lambda: next(batches) and batches._block.is_mapped)
    assert said() == []


def test_a_keeper_that_cannot_be_replaced_shows_in_stats_until_it_is(serve):
    replay = serve(rb.Spec(10, schema()))
    get(replay.store(rows(range(10))))
    python = inside(shard_of(replay), lambda _: sys.executable)
    inside(shard_of(replay), lambda _: setattr(sys, "executable", "/no/such/python"))

    kill(keeper_of(replay))

    (notice,) = eventually(lambda: get(replay.stats()).notices)
    assert "could not start" in notice and "/no/such/python" in notice
    assert flags(replay) == {(False, True)}
    inside(shard_of(replay), lambda _: setattr(sys, "executable", python))
    inside(shard_of(replay), lambda shard: setattr(shard.keeper, "_retry_at", 0))
    eventually(lambda: flags(replay) == {(True, True)})
    kill(process_of(shard_of(replay)))
    assert list(held(replay).values()) == list(range(10))


def notices_of_a_new_buffer():
    with rb.serve(rb.Spec(10)) as replay:
        return get(replay.stats()).notices


def test_a_ray_that_would_kill_the_keeper_is_named():
    setting = "RAY_kill_child_processes_on_worker_exit_with_raylet_subreaper"
    with cluster_of({setting: "true"}, head={"num_cpus": 0}) as cluster:
        (notice,) = cluster.job(notices_of_a_new_buffer)
    assert "will not survive" in notice and setting in notice
