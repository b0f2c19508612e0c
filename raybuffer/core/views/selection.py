"""Samples that have been chosen, but whose rows have not been copied yet."""

from typing import Any, NamedTuple

import numpy as np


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
    spans: np.ndarray | None = None  # NStep: the rows of every step, until `sums` are worked out

    def take(self, index: Any) -> "Selection":
        ids, rows, probabilities, lasts, discounts, sums, steps, slots, spans = self
        return Selection(
            ids[index],
            rows[index],
            probabilities if type(probabilities) is float else probabilities[index],
            None if lasts is None else lasts[index],
            None if discounts is None else discounts[index],
            tuple(each[index] for each in sums) if sums else sums,
            None if steps is None else steps[index],
            None if slots is None else slots[index],
            None if spans is None else spans[index],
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
