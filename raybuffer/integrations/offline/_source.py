"""What every format is read as."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raybuffer.core.errors import SchemaError
from raybuffer.core.field import Key
from raybuffer.integrations._steps import Arrays


@dataclass(frozen=True)
class Source:
    """An open dataset. Each piece is consecutive rows, and the number of their trajectory."""

    rows: int
    pieces: Iterator[tuple[Arrays, int]]


class BadDataset(SchemaError):
    """A dataset that is damaged, or that could be read in more than one way."""


def per_row(name: str, values: np.ndarray) -> np.ndarray:
    """`[N]` from `[N]` or `[N, 1]`."""
    if values.shape[1:] not in ((), (1,)):
        raise BadDataset(f'"{name}" must hold one value a row, but a row is {values.shape[1:]}')
    return values.reshape(-1)


def as_flags(name: str, values: np.ndarray) -> np.ndarray:
    values = per_row(name, values)
    if len(odd := values[(values != 0) & (values != 1)]):
        raise BadDataset(f'"{name}" must hold only 0 and 1, but holds {odd[0]}')
    return values.astype(bool)


def as_rewards(name: str, values: np.ndarray) -> np.ndarray:
    values = per_row(name, values)
    return values if values.dtype.kind == "f" else values.astype(np.float32)


def renamed(key: Key, name: str) -> Key:
    return (name, *key[1:])
