"""Delivery to a GPU, and asking for one where there is none."""

from contextlib import closing
from itertools import islice

import pytest
import torch

import raybuffer as rb
from tests.contract.holders import BOTH, EVERY, held_by
from tests.contract.rows import STEP, first_batch, steps

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@without_gpu
@pytest.mark.parametrize("schema", [None, STEP], ids=["inferred", "declared"])
def test_cuda_storage_without_a_gpu_is_refused_at_construction(schema):
    with pytest.raises(rb.Error, match=r"(?i)cuda"):
        rb.Buffer(rb.Spec(8, schema, storage="cuda"))


@without_gpu
@held_by(*BOTH)
def test_delivery_to_a_gpu_that_is_not_there_takes_nothing(make):
    buffer = make(sampler=rb.Queue())
    buffer.store(steps([0]))
    with pytest.raises(rb.Error, match=r"(?i)cuda"):
        first_batch(buffer, 1, device="cuda")
    assert len(buffer) == 1


@pytest.mark.usefixtures("any_gpu")
@held_by(*EVERY)
def test_every_read_delivers_to_the_gpu(make):
    varying = {"list": rb.Field((None,), "int8"), "edge": rb.Field((None,), "int8", pad="edge")}
    buffer = make(schema=STEP | varying, view=rb.Window(2, pad=True), sampler=rb.Prioritized())
    ids = buffer.store(steps([1, 2]) | dict.fromkeys(varying, ([1], [2, 2])))
    assert buffer.get(ids, device="cuda")["list"][1].is_cuda
    reads = [buffer.sample(8, device="cuda"), first_batch(buffer, 8, device="cuda")]
    for batch in [*reads, *buffer.epoch_batches(2, device="cuda")]:
        parts = [*batch.data.values(), batch.weights, batch.mask, batch.lengths["edge"]]
        assert all(part.is_cuda for part in parts)
        assert torch.equal(batch["edge"][..., 0].float(), batch["obs"])
        buffer.update_priorities(batch.ids, batch.weights)


@pytest.mark.usefixtures("any_gpu")
@held_by(*EVERY)
def test_rows_may_be_written_from_the_gpu(make):
    buffer, rows = make(), {"x": torch.arange(3, device="cuda").bfloat16()}
    buffer.store(rows)
    with buffer.writer() as writer:
        writer.extend(rows)
        writer.add({"x": rows["x"][2]})
        rows["x"].zero_()
    assert sorted(buffer.get(buffer.ids())["x"].tolist()) == [0, 0, 1, 1, 2, 2, 2]


@pytest.mark.usefixtures("any_gpu")
@held_by(*EVERY)
def test_batches_copied_to_the_gpu_stay_whole(make):
    """Keeps many large batches while the ring turns, so that reused memory would show."""
    buffer = make(8)

    def store(value):
        buffer.store({"step": [value] * 4, "x": torch.full((4, 50_000), float(value))})

    store(0)
    kept = []
    with closing(buffer.batches(16, device="cuda", prefetch=2)) as batches:
        for value, batch in enumerate(islice(batches, 50), 1):
            kept.append(batch)
            store(value)
    for batch in kept:
        assert batch["x"].is_cuda
        assert (batch["x"] == batch["step"][:, None]).all()
    assert kept[-1]["step"].min() > 40
