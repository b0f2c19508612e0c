"""Dividing a read's samples among shards, so that they are drawn as if from one."""

from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.native import kernel
from raybuffer.core.ring.census import Census

Array = np.ndarray


class Split(NamedTuple):
    """For each shard, how many samples it gives, and their places among all (None is in order)."""

    sizes: list[int]
    places: list[Any]


def fractions_of(censuses: list[Census]) -> Array:
    """Each shard's chance of giving a sample: by its priorities, or by its count if all are 0."""
    masses = [census.mass for census in censuses]
    masses = masses if any(masses) else [float(census.among) for census in censuses]
    return np.array(masses) / (sum(masses) or 1)


def by_chance(rng: np.random.Generator, fractions: Array, samples: int) -> Split:
    """Each sample chooses its shard by itself."""
    if len(fractions) == 1:
        return Split([samples], [None])
    ends = fractions.cumsum()
    return by_owner(_owners(rng.random(samples), ends / ends[-1]), len(fractions))


def distinct_sizes(rng: np.random.Generator, censuses: list[Census], n: int, batches: int) -> Array:
    """[batches, shards]: each shard's part of each batch, where no row may come twice in one."""
    if len(censuses) == 1:
        return np.full((batches, 1), n)
    return rng.multivariate_hypergeometric([census.among for census in censuses], n, size=batches)


def shuffled(rng: np.random.Generator | None, sizes: Array) -> Split:
    """Mixes the shards' parts of each batch, if given a generator. Each keeps its own order."""
    batches, shards = sizes.shape
    if shards == 1:
        return Split([int(sizes.sum())], [None])
    owners = np.repeat(np.tile(np.arange(shards, dtype=np.int32), batches), sizes.ravel())
    if rng is not None:
        owners = rng.permuted(owners.reshape(batches, -1), axis=1).ravel()
    return by_owner(owners, shards)


def by_owner(owners: Array, shards: int) -> Split:
    places, ends = _sort_by_owner(owners, shards)
    spans = list(zip([0, *ends.tolist()], ends.tolist(), strict=False))
    return Split([stop - start for start, stop in spans], [places[a:b] for a, b in spans])


@kernel
def _owners(points: Array, ends: Array) -> Array:
    """Starts from a table, since each step of a search would be a coin toss for the processor."""
    steps = 32 * len(ends)
    table, owners = np.zeros(steps + 1, np.int32), np.empty(len(points), np.int32)
    for step in range(1, steps + 1):
        table[step] = table[step - 1]
        while ends[table[step]] <= (step - 0.01) / steps:
            table[step] += 1
    for index in range(len(points)):
        owner = table[np.uint64(points[index] * steps)]
        while ends[np.uint64(owner)] <= points[index]:
            owner += 1
        owners[index] = owner
    return owners


@kernel
def _sort_by_owner(owners: Array, shards: int) -> tuple[Array, Array]:
    places, ends = np.empty(len(owners), np.int32), np.zeros(shards + 1, np.int64)
    for owner in owners:
        ends[np.uint64(owner + 1)] += 1
    ends = ends.cumsum()
    for place in range(len(owners)):
        owner = np.uint64(owners[place])
        places[np.uint64(ends[owner])] = place
        ends[owner] += 1
    return places, ends[:-1]
