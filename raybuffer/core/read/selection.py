"""Samples that have been chosen, but whose rows have not been copied yet."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.field import is_float
from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.chunk import TERMINATED, Packed
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.spec import NStep, View


class Selection(NamedTuple):
    """Every array has one entry for each sample."""

    ids: np.ndarray  # of each sample's first row, which is also its oldest
    rows: np.ndarray  # int32[samples, steps]: where its rows are in the source; -1 is padding
    probabilities: Any = 1.0  # an array, or one number for all
    lasts: np.ndarray | None = None  # NStep: int32[samples, 1], the row of the last step
    discounts: np.ndarray | None = None
    sums: tuple[np.ndarray, ...] = ()
    steps: np.ndarray | None = None  # NStep: how many were summed
    slots: np.ndarray | None = None  # as the kinds count them

    def take(self, index: Any) -> "Selection":
        ids, rows, probabilities, lasts, discounts, sums, steps, slots = self
        return Selection(
            ids[index],
            rows[index],
            probabilities if type(probabilities) is float else probabilities[index],
            None if lasts is None else lasts[index],
            None if discounts is None else discounts[index],
            tuple(each[index] for each in sums) if sums else sums,
            None if steps is None else steps[index],
            None if slots is None else slots[index],
        )

    def with_samples(self, index: np.ndarray, other: "Selection") -> "Selection":
        """A copy in which the samples at `index` are those of `other`."""

        def put(mine: Any, theirs: Any) -> Any:
            if isinstance(mine, tuple):
                return tuple(map(put, mine, theirs))
            if isinstance(mine, np.ndarray):
                mine = mine.copy()
                mine[index] = theirs
            return mine

        return Selection(*map(put, self, other))


def concatenate(selections: list[Selection]) -> Selection:
    def join(*values: Any) -> Any:
        if isinstance(values[0], tuple):
            return tuple(map(join, *values))
        return np.concatenate(values) if isinstance(values[0], np.ndarray) else values[0]

    return selections[0] if len(selections) == 1 else Selection(*map(join, *selections))


class Part(NamedTuple):
    """One shard's share of a batch."""

    source: Source
    selection: Selection
    places: np.ndarray | None = None  # int32: where its samples go in the batch; None is in order


@lru_cache(maxsize=64)
def n_step_columns(layout: Layout, view: NStep) -> tuple[list[Column], list[Column]]:
    """The columns that are summed, and those that come from the last step."""
    sums = layout.select(view.sums)
    lasts = {*layout.select(view.lasts), *layout.roles.values()}
    return sums, [column for column in layout.columns if column in lasts and column not in sums]


def sum_dtype(column: Column) -> np.dtype:
    return column.dtype if is_float(column.dtype) else np.dtype(np.float32)


def n_step(source: Source, flags: np.ndarray, view: NStep, walked: Selection) -> Selection:
    """Folds each sample's steps into one row. Only the summed fields are read for every step."""
    real = walked.rows >= 0
    steps = real.sum(axis=1)
    lasts = walked.rows[np.arange(len(steps)), steps - 1]
    powers = view.gamma ** np.arange(view.n + 1)
    sums = []
    for column in n_step_columns(source.layout, view)[0]:
        values = source.column(column, walked.rows).astype(np.float64)
        values[~real] = 0
        sums.append((np.moveaxis(values, 1, -1) @ powers[:-1]).astype(sum_dtype(column)))
    return walked._replace(
        rows=walked.rows[:, :1].copy(),
        lasts=lasts[:, None],
        discounts=np.where(flags[lasts] & TERMINATED, 0, powers[steps]).astype(np.float32),
        sums=tuple(sums),
        steps=steps,
    )


def detach(
    source: Source, view: View, selection: Selection, wanted: list[Column] | None = None
) -> tuple[Packed, Selection]:
    """A private copy of just the bytes that the samples need, and the selection within it."""
    real = selection.rows >= 0
    rows = selection.rows[real]
    records, refs = source.host_records(rows), source.refs[rows]
    if selection.lasts is not None:
        assert isinstance(view, NStep)
        lasts = selection.lasts[:, 0]
        final = source.host_records(lasts)
        for column in n_step_columns(source.layout, view)[1]:
            if column.is_inline:
                span = slice(column.start, column.start + column.nbytes)
                records[:, span] = final[:, span]
            else:
                refs[:, column.references] = source.refs[lasts, column.references]
    for column in source.layout.outside:
        if wanted is not None and column not in wanted:
            refs[:, column.references] = 0
    within = np.full(selection.rows.shape, -1, np.int32)
    within[real] = np.arange(len(rows))
    return Packed(records, *source.host_blobs(refs)), selection._replace(rows=within, lasts=None)
