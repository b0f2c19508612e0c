"""Rows that say which step they are, and ways to read them back."""

import time
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import ray
import torch

import raybuffer as rb
from tests.contract.holders import BRIEFLY, PATIENCE


def steps(values, *, terminated=(), truncated=(), reward=None):
    """Steps from each value to the next number. Episodes end at the values listed."""
    obs = np.array(values, np.float32)
    return {
        "obs": obs,
        "next_obs": obs + np.float32(1),  # with a Python 1, NumPy 1 would widen a scalar
        "reward": np.ones_like(obs) if reward is None else np.array(reward, np.float32),
        "terminated": np.isin(obs, terminated),
        "truncated": np.isin(obs, truncated),
    }


STEP = rb.schema_of(steps(0))


def write(writer, values, **arguments):
    """Adds steps to a writer one at a time, and flushes."""
    for value in values:
        writer.add(steps(value, **arguments))
    writer.flush()


def held(buffer, name="obs"):
    """One field of the stored rows, in the order of `ids()`."""
    ids = buffer.ids()
    return buffer.get(ids, [name])[name].tolist() if len(ids) else []


def first_batch(buffer, n, **arguments):
    with closing(buffer.batches(n, **arguments)) as batches:
        return next(batches)


def is_direct(ref):
    """A put's ref names the task that made it, and a call's names the actor."""
    return ref.task_id() == ray.put(0).task_id()


def samples_directly(holder, spec):
    """Whether a warm handle must draw from its shards' memory, without a call."""
    fields = (spec.schema or {}).values()
    return (
        (holder.storage, holder.shared_memory) == ("cpu", True)
        and holder.shards is not None
        and (spec.view, spec.sampler, spec.seed) == (rb.Rows(), rb.Uniform(), None)
        and all(None not in f.shape and f == rb.Field(f.shape, f.dtype) for f in fields)
    )


def direct_sample(buffer, n):
    """Samples until the handle is warm, and gives a batch that it drew without a call."""
    deadline = time.monotonic() + PATIENCE
    while not is_direct(ref := buffer.raw.sample(n, timeout=PATIENCE)):
        ray.get(ref)
        assert time.monotonic() < deadline, "sample never drew from the shard's memory"
    return ray.get(ref)


def next_batches(buffer, n, count):
    with closing(buffer.batches(n)) as batches:
        return list(islice(batches, count))


def both_reads(buffer, n):
    """A batch from `sample` and one from `batches`, which take different paths on a handle."""
    return buffer.sample(n), first_batch(buffer, n, prefetch=1)


def distinct(batch, *names):
    """The different samples in a batch, in order. A name is a field, "mask" or "discounts"."""
    parts = [getattr(batch, n) if n in ("mask", "discounts") else batch[n] for n in names]
    by_id = {}
    for row_id, *sample in zip(batch.ids.tolist(), *(p.tolist() for p in parts), strict=True):
        assert by_id.setdefault(row_id, sample) == sample
    return sorted(tuple(sample) if len(names) > 1 else sample[0] for sample in by_id.values())


def served(buffer, *names):
    """Every drawable sample, on which `epochs`, `sample` and `batches` must agree."""
    names = names or ("obs",)
    batches = buffer.epoch_batches(10_000)
    if not batches:
        assert_not_ready(buffer)
        return []
    (everything,) = batches
    samples = distinct(everything, *names)
    assert len(samples) == len(everything)
    for batch in both_reads(buffer, 40 * len(samples)):
        assert distinct(batch, *names) == samples
    return samples


def chances(buffer):
    """The probability that is reported for each row that gets drawn, by its `obs`."""
    sampled, streamed = (
        dict(
            zip(b["obs"].reshape(len(b), -1)[:, 0].tolist(), b.probabilities.tolist(), strict=True)
        )
        for b in both_reads(buffer, 1000)
    )
    assert streamed == pytest.approx(sampled)
    return sampled


def assert_not_ready(buffer, n=1, **arguments):
    with pytest.raises(rb.NotReady):
        buffer.sample(n, timeout=BRIEFLY, **arguments)


def assert_same(actual, expected):
    """The same dtype, shape and bits."""
    actual, expected = actual.cpu(), torch.as_tensor(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(_bits(actual), _bits(expected)), f"{actual} != {expected}"


def _bits(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten()).view(torch.uint8)
