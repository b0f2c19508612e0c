"""Shards on a GPU, their readers through CUDA IPC, and refs that are opened on a GPU."""

import asyncio
import os
import re
import signal
from itertools import islice

import pytest
import ray
import torch

import raybuffer as rb
from raybuffer.service import handle
from tests.cluster.nodes import eventually
from tests.contract.holders import PATIENCE
from tests.gpu.stand_in import installed
from tests.gpu.steps import PLAIN, SHARING, VIEWS, assert_whole, filled


def through_ipc(batches):
    """The next batch that is gathered from every shard's own memory. A fallback fails."""
    for batch in islice(batches, 200):
        if all(pool.mapping for pool in batches._block.pools):
            return batch
    raise AssertionError("the batches came in messages")


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_a_reader_on_the_shards_gpu_gets_whole_batches_by_ipc_unless_that_is_off(
    any_gpu, pooled, monkeypatch, shared_memory
):
    monkeypatch.setenv("RAYBUFFER_SHARED_MEMORY", shared_memory)
    replay = pooled(rb.Spec(2048, SHARING, storage="cuda"), shards=2)
    writer = filled(replay, 256)
    with replay.batches(64, prefetch=1, device="cuda", timeout=PATIENCE) as batches:
        if shared_memory == "0":
            with pytest.raises(AssertionError, match="in messages"):
                through_ipc(batches)
            return
        kept = [through_ipc(batches)]
        for _ in range(10):  # the ring turns, and its overflow grows
            writer = filled(replay, 256, steps=3)
            kept.append(through_ipc(batches))
    writer.close()
    for batch in kept:
        assert_whole(batch)


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_ipc_never_waits_for_the_learners_stream(stand_in, pooled, view):
    replay = pooled(rb.Spec(4096, PLAIN, view, storage="cuda"), shards=2)
    filled(replay, 64)
    with replay.batches(256, device="cuda", timeout=PATIENCE) as batches:
        through_ipc(batches)
        with stand_in.costs() as costs:
            through_ipc(batches)
    assert costs.waits and torch.cuda.current_stream() not in costs.waits
    assert costs.downloads == []


@pytest.mark.cuda
def test_ipc_does_not_wait_for_a_real_learner(outlasts, pooled):
    replay = pooled(rb.Spec(4096, PLAIN, rb.NStep(3, 0.99), storage="cuda"))
    filled(replay, 64)
    with replay.batches(256, device="cuda", timeout=PATIENCE) as batches:
        assert outlasts(lambda: through_ipc(batches))


def test_unsigned_and_varying_fields_come_from_two_shards_by_ipc(any_gpu, pooled):
    schema = {name: rb.Field((), name) for name in ("uint16", "uint32", "uint64")}
    schema |= {"padded": rb.Field((None,), "uint16", pad="edge"), "list": rb.Field((None,), "int8")}
    view = rb.NStep(1, 0.5, sums=("uint32",), lasts=())
    replay = pooled(rb.Spec(64, schema, view, storage="cuda"), shards=2)
    for value in range(1, 9):
        row = dict.fromkeys(schema, (value,)) | dict.fromkeys(
            ("padded", "list"), ([value] * value,)
        )
        ray.get(replay.store({name: list(each) for name, each in row.items()}))
    with replay.batches(64, device="cuda", timeout=PATIENCE) as batches:
        batch = through_ipc(batches)
        assert len({pool.mapping for pool in batches._block.pools}) == 2
    values = batch["uint16"].tolist()
    assert batch["uint32"].tolist() == batch["uint64"].tolist() == values
    assert batch["padded"].tolist() == [[value] * max(values) for value in values]
    assert [each.tolist() for each in batch["list"]] == [[value] * value for value in values]
    assert batch.lengths["padded"].tolist() == values


def test_an_idle_reader_lets_go_of_a_dead_shards_gpu_and_the_new_shard_waits_for_room(
    serve, tmp_path
):
    room = tmp_path / "room"
    room.write_text("100000000")
    with installed(str(room)) as gpu:
        replay = serve(rb.Spec(4096, PLAIN, storage="cuda"))
        filled(replay, 64).close()
        ray.get(replay.save(tmp_path / "saved"))
        batches = replay.batches(4, device="cuda", timeout=PATIENCE)
        through_ipc(batches)
        assert gpu.taken > 4096 * 400
        room.write_text("0")
        os.kill(ray.get(replay.stats()).shards[0].pid, signal.SIGKILL)
        assert eventually(lambda: gpu.taken < 4096, PATIENCE)
        assert eventually(
            lambda: re.search("manifest.json.*out of memory", why_not_ready(replay)), PATIENCE
        )
        room.write_text("100000000")
        with pytest.raises(rb.DataLost, match="restored from"):
            hear_of_loss(replay, batches)
        assert len(replay) == 64 * 12
        assert_whole(through_ipc(batches))


def hear_of_loss(replay, batches):
    """The news goes to one call, which may be a draw that was under way."""
    for _ in range(10):
        ray.get(replay.stats())
        next(batches)


def why_not_ready(replay):
    with pytest.raises(rb.NotReady) as raised, replay.batches(1, timeout=0.1) as batches:
        next(batches)
    return str(raised.value)


@pytest.mark.cuda
def test_a_real_gpu_gets_its_memory_back_from_an_idle_reader(serve):
    replay = serve(rb.Spec(1 << 20, PLAIN, storage="cuda"), rb.Placement(gpus=0.25))
    filled(replay, 64)
    batches = replay.batches(4, device="cuda", timeout=PATIENCE)
    through_ipc(batches)
    mapping = batches._block.pools[0].mapping
    os.kill(ray.get(replay.stats()).shards[0].pid, signal.SIGKILL)
    assert eventually(lambda: mapping.source.device is None, PATIENCE)
    with pytest.raises(rb.DataLost):
        hear_of_loss(replay, batches)
    filled(replay, 64)
    assert_whole(through_ipc(batches))


def test_an_awaited_batch_arrives_on_the_callers_gpu(stand_in, pooled):
    replay = pooled(rb.Spec(64, PLAIN, seed=0))
    filled(replay, 4)
    stand_in.set_device(1)

    async def read():
        return await replay.sample(4, device="cuda")

    assert asyncio.run(read())["obs"].device == torch.device("cuda", 1)


def test_a_caller_without_a_gpu_is_refused_before_a_row_is_taken(stand_in, pooled, monkeypatch):
    monkeypatch.setattr(handle, "_cluster_has_gpus", lambda: True)
    replay = pooled(rb.Spec(64, PLAIN, sampler=rb.Queue()))
    filled(replay, 4)
    stand_in.count = 0
    with pytest.raises(rb.ConfigError, match="needs a CUDA GPU"):
        replay.sample(4, device="cuda")
    assert len(replay) == 48


def test_a_ref_that_cannot_be_opened_says_why_and_can_be_opened_later(stand_in, pooled):
    replay = pooled(rb.Spec(64, PLAIN, sampler=rb.Queue()))
    filled(replay, 4)
    ref = replay.sample(48, device="cuda")

    async def opened():
        return await ref

    for get in (lambda: ray.get(ref), lambda: asyncio.run(opened())):
        stand_in.count, stand_in.room = 0, 0
        with pytest.raises(rb.ConfigError, match="needs a CUDA GPU"):
            get()
        stand_in.count = 1
        with pytest.raises(torch.OutOfMemoryError):
            get()
    stand_in.room = 1 << 40
    assert_whole(ray.get(ref))
