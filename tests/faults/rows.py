"""Rows whose every part follows from their number, so that any mix of two rows shows."""

import numpy as np
import ray

import raybuffer as rb

PATIENCE = 90  # seconds, after which a wait counts as a hang


def schema(words=8):
    return {"number": rb.Field((), "int64"), "echo": rb.Field((words,), "int64")}


def rows(numbers, words=8):
    numbers = np.array(numbers, np.int64)
    return {"number": numbers, "echo": np.repeat(numbers[..., None], words, axis=-1)}


def numbers(batch):
    """The numbers in a batch, none of whose rows may be torn."""
    assert (batch["echo"] == batch["number"][..., None]).all()
    return batch["number"].tolist()


def get(ref):
    return ray.get(ref, timeout=PATIENCE)


def held(replay):
    """Each row's number, by its id."""
    ids = get(replay.ids())
    return dict(zip(ids.tolist(), numbers(get(replay.get(ids))), strict=True)) if len(ids) else {}
