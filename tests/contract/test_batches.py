"""`batches()`, the streaming reader."""

import asyncio
import threading
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import BRIEFLY, HANDLES, held_by
from tests.contract.rows import first_batch, steps


@pytest.mark.parametrize("prefetch", [None, 0, 1, 7])
def test_batches_go_on_for_ever_and_each_is_a_new_draw(make, prefetch):
    buffer = make()
    buffer.store(steps(range(20)))
    with closing(buffer.batches(16, prefetch=prefetch)) as batches:
        drawn = list(islice(batches, 40))
    assert len({tuple(batch["obs"].tolist()) for batch in drawn}) == 40
    for batch in drawn:
        assert len(batch) == 16
        assert torch.equal(batch["next_obs"], batch["obs"] + 1)


def test_batches_serve_async_for(make):
    async def read(batches):
        values = []
        async for batch in batches:
            values += batch["obs"].tolist()
            if len(values) == 6:
                batches.close()
        return values

    buffer = make()
    buffer.store(steps([3]))
    assert asyncio.run(read(buffer.batches(2))) == [3] * 6


def test_a_closed_iterator_ends(make):
    buffer = make()
    buffer.store(steps([3]))
    batches = buffer.batches(2)
    next(batches)
    batches.close()
    batches.close()
    assert list(islice(batches, 1)) == []


def test_an_iterator_that_timed_out_carries_on_when_rows_come(make):
    buffer = make()
    with closing(buffer.batches(2, timeout=BRIEFLY)) as batches:
        with pytest.raises(rb.NotReady):
            next(batches)
        buffer.store(steps([5]))
        assert next(batches)["obs"].tolist() == [5, 5]


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_prefetch_bounds_how_many_batches_are_drawn_ahead(make, prefetch):
    buffer = make()
    buffer.store(steps([0]))
    with closing(buffer.batches(8, prefetch=prefetch)) as batches:
        for taken in range(1, 7):
            next(batches)
            assert buffer.stats().sampled <= 8 * (taken + prefetch)
        buffer.clear()
        buffer.store(steps([1]))
        assert next(islice(batches, prefetch, None))["obs"].tolist() == [1] * 8


def test_only_the_batches_taken_count_as_sampled_after_close(make):
    buffer = make()
    buffer.store(steps([0]))
    first_batch(buffer, 8, prefetch=5)
    assert buffer.stats().sampled == 8


@held_by(*HANDLES)
@pytest.mark.parametrize("view", [rb.Rows(), rb.Window(3)], ids=repr)
@pytest.mark.parametrize("size", [4096, None], ids=["fixed", "varying"])
def test_no_row_is_torn_by_writes_to_a_tiny_ring(make, view, size):
    schema = {"step": rb.Field((), "int32"), "x": rb.Field((size,), "int32", pad=_pad(size))}
    buffer = make(8, schema, view=view)

    def write_quickly():
        for start in range(0, 240, 4):
            values = np.arange(start, start + 4, dtype=np.int32)
            x = [np.full(size or 2048 + 31 * value, value) for value in values]
            buffer.store({"step": values, "x": x})

    writing = threading.Thread(target=write_quickly)
    writing.start()
    with closing(buffer.batches(8, prefetch=2)) as batches:
        for batch in batches:
            assert (batch["x"] == batch["step"][..., None]).all()
            assert view == rb.Rows() or (batch["step"].diff() == 1).all()
            if not writing.is_alive():
                break
    assert buffer.stats().stored == 240


def _pad(size):
    return None if size else "edge"
