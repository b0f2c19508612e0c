"""Rollouts that say which they are. Number 172 is for prompt 17."""

import time
from functools import partial

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.core.verbs import resolve
from tests.contract.holders import BRIEFLY, PATIENCE

ROLLOUT = {
    "obs": rb.Field((), "int64"),
    "prompt": rb.Field((), "int64"),
    "tokens": rb.Field((None,), "int32"),
    "policy": rb.Field((), "int64", role="version"),
}
SCORED = ROLLOUT | {"score": rb.Field((), "float32", mutable=True)}
PAIRS = rb.Group(2, "prompt")
STAGES = {"score": ["obs", "tokens"], "train": None}
PIPELINE = rb.Queue(STAGES)
SIDE_BY_SIDE = rb.Queue({"left": None, "right": None})
ALONE = rb.Queue({"train": None})
HOUR = 3600


def tokens_of(number):
    return [number] * (1 + number % 3)


def rollouts(*numbers, policy=0, length=None):
    obs = np.array(numbers, np.int64)
    tokens = [np.array([n] * length if length else tokens_of(n), np.int32) for n in numbers]
    policies = np.zeros_like(obs) + np.array(policy, np.int64)
    return {"obs": obs, "prompt": obs // 10, "tokens": tokens, "policy": policies}


def pairs(*prompts, **arguments):
    """Two rollouts for each prompt."""
    return rollouts(*(10 * prompt + i for prompt in prompts for i in (0, 1)), **arguments)


def fill(buffer, batch):
    """Gives each rollout the score that is minus its number."""
    ids = batch.ids if batch.row_ids is None else batch.row_ids
    return buffer.update(ids, {"score": -batch["obs"].float().numpy()})


def score(buffer, n):
    """Does the scorer's work on its next n samples."""
    batch = buffer.sample(n, consumer="score")
    fill(buffer, batch)
    assert buffer.ack(batch) == n
    return batch


def numbers(batch):
    """Sorted, since shards may give them in any order."""
    return sorted(batch["obs"].tolist())


def drain(buffer, consumer):
    """Reads and acknowledges all that is ready."""
    if not (ready := buffer.stats().consumers[consumer].ready):
        return []
    batch = buffer.sample(ready, consumer=consumer)
    assert buffer.ack(batch) == ready
    return numbers(batch)


def counts(buffer, consumer):
    """Those of a consumer's counts that are not 0."""
    return {name: n for name, n in vars(buffer.stats().consumers[consumer]).items() if n}


def why_read_waits(buffer, n=1, **arguments):
    with pytest.raises(rb.NotReady) as raised:
        buffer.sample(n, timeout=BRIEFLY, **arguments)
    return _own_words(raised.value)


def why_write_waits(buffer, rows):
    with pytest.raises(rb.NotReady) as raised:
        buffer.store(rows, timeout=BRIEFLY)
    return _own_words(raised.value)


def begin_read(buffer, n=1, **arguments):
    """Makes a reader wait for more than is ready. Gives a function that ends the read."""
    if isinstance(buffer.raw, rb.Buffer):
        why_read_waits(buffer, n, **arguments)
        return partial(buffer.sample, n, **arguments)
    return partial(resolve, buffer.raw.sample(n, timeout=PATIENCE, **arguments))


def until(is_true):
    deadline = time.monotonic() + PATIENCE
    while not is_true():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.002)


def _own_words(error):
    """Without the traceback that Ray puts before them."""
    return str(getattr(error, "cause", error))
