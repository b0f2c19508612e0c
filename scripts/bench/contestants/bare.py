"""The limit for any buffer: preallocated columns and `numpy.take`, with no check of any kind."""

import itertools

import numba
import numpy as np
from workloads import ALPHA, BETA, Operation, tensors


def operations(workload, wanted):
    columns = filled_columns(workload)
    if workload.prioritized:
        yield Operation("numpy", _prioritized(workload, columns))
    elif workload.batch:
        yield Operation("numpy", reader(workload, columns))
    else:
        step, slots = workload.step(), itertools.count()

        def add():
            slot = next(slots) % workload.held
            for name, column in columns.items():
                column[slot] = step[name]

        yield Operation("numpy", add)


def filled_columns(workload):
    blocks = list(workload.blocks())
    return {name: np.concatenate([block[name] for block in blocks]) for name in workload.fields}


def reader(workload, columns):
    rng, steps = np.random.default_rng(0), np.arange(workload.window)

    def read():
        slots = rng.integers(workload.held - workload.window, size=workload.batch)
        return _take(columns, slots[:, None] + steps if workload.window else slots)

    return read


def _take(columns, slots):
    return tensors({name: column.take(slots, axis=0) for name, column in columns.items()})


def _prioritized(workload, columns):
    rng, priorities = np.random.default_rng(0), workload.priorities()
    tree = np.zeros(2 << (workload.held - 1).bit_length())
    _update(tree, np.arange(workload.held), np.ones(workload.held, np.float32))

    def cycle():
        slots, masses = _draw(tree, rng.random(workload.batch))
        weights = (masses / masses.min()) ** -BETA
        batch = _take(columns, slots) | tensors({"weights": weights})
        _update(tree, slots, priorities**ALPHA)
        return batch

    return cycle


@numba.njit
def _draw(tree, uniforms):
    """Descends a level at a time, so that the batch's cache misses overlap."""
    leaves, rest = len(tree) // 2, uniforms * tree[1]
    nodes = np.ones(len(rest), np.int64)
    while nodes[0] < leaves:
        for i in range(len(nodes)):
            left = tree[2 * nodes[i]]
            goes_right = rest[i] > left
            rest[i] -= left * goes_right
            nodes[i] = 2 * nodes[i] + goes_right
    return nodes - leaves, tree[nodes]


@numba.njit
def _update(tree, slots, masses):
    nodes = slots + len(tree) // 2
    tree[nodes] = masses
    while nodes[0] > 1:
        for i in range(len(nodes)):
            nodes[i] //= 2
            tree[nodes[i]] = tree[2 * nodes[i]] + tree[2 * nodes[i] + 1]
