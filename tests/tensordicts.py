"""Random TensorDicts, and a way to compare two exactly."""

import math
import random
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict.utils import is_non_tensor

DTYPES = ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float32", "float64"]
VALUES = {
    "str": ["lift the cup", "", "7", "null", "é\0", "\udc80"],
    "bytes": [b"", b"\0\xff", b"cup\0"],
    "json": [None, True, 2, 0.5, 2**70, [], ["1", [None]], {"a": {"b": -0.0}}],
}
# Some of these mean something to a buffer or to the adapter.
NAMES = ["a", "b.c", "d/e", "é%2E", "observation", "obs", "next_obs", "reward", "done", "_root"]


class Tensor(NamedTuple):
    shape: tuple
    dtype: str


class NonTensor(NamedTuple):
    kind: str
    is_shared: bool  # one value for all rows


class Group(NamedTuple):
    shape: tuple  # its batch size, after its parent's
    entries: dict


shapes = st.sampled_from([(), (1,), (3,), (1, 1), (2, 1), (0,)])
tensors = st.builds(Tensor, shapes, st.sampled_from(DTYPES))
non_tensors = st.builds(NonTensor, st.sampled_from(list(VALUES)), st.booleans())


def entries(depth=2):
    parts = [tensors, non_tensors]
    if depth:
        parts.append(st.builds(Group, st.sampled_from([(), (1,), (2,)]), entries(depth - 1)))
    return st.dictionaries(st.sampled_from(NAMES), st.one_of(parts), max_size=3)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )


def made(form, size, rng: random.Random, has_agents=False):
    """Random values of that form, with that batch size."""
    if isinstance(form, Tensor):
        shape, most = (*size, *form.shape), 2 if form.dtype == "bool" else 100
        numbers = [rng.randrange(most) for _ in range(math.prod(shape))]
        return torch.tensor(numbers).reshape(shape).to(getattr(torch, form.dtype))
    if isinstance(form, Group):
        size, has_agents = (*size, *form.shape), has_agents or bool(form.shape)
        values = {name: made(part, size, rng, has_agents) for name, part in form.entries.items()}
        return TensorDict(values, size)
    if size and not form.is_shared:
        return NonTensorStack(*(made(form, size[1:], rng, has_agents) for _ in range(size[0])))
    kind = "str" if form.kind == "bytes" and has_agents else form.kind  # bytes come one to a row
    return NonTensorData(rng.choice(VALUES[kind]), batch_size=size)


def described(data):
    """Every key, batch size, dtype and value, as plain objects that are equal only if those are."""
    if isinstance(data, torch.Tensor):
        return str(data.dtype), tuple(data.shape), data.tolist()
    if is_non_tensor(data):
        return tuple(data.batch_size), repr(_listed(data))
    return tuple(data.batch_size), {name: described(value) for name, value in data.items()}


def _listed(entry):
    return [_listed(part) for part in entry.unbind(0)] if entry.batch_size else entry.data
