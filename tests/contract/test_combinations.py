"""Faults that random histories found, where several features meet."""

import numpy as np

import raybuffer as rb
from tests.contract.rows import STEP, steps


def test_a_recovered_queue_does_not_join_rows_across_one_that_was_taken(tmp_path):
    schema = STEP | {"score": rb.Field((), "int64", mutable=True)}
    buffer = rb.Buffer(rb.Spec(8, schema, sampler=rb.Queue()))
    ids = buffer.store(steps([1, 2, 3], terminated=[3]))
    buffer.update(ids[1:2], {"score": np.array([0])})
    assert buffer.sample(1)["obs"].tolist() == [2]

    buffer._ring.recover()

    assert buffer.describe().lengths.tolist() == []
    buffer.update(ids, {"score": np.zeros(3, np.int64)})
    buffer.save(tmp_path)
    assert rb.Buffer.load(tmp_path, view=rb.Window(2), sampler=rb.Uniform()).stats().drawable == 0
