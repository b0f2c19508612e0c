"""Samples that have been chosen, but whose rows have not been copied yet."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_NO_LABELS: dict[str, np.ndarray] = {}  # never changed


class Selection(NamedTuple):
    """Every array has one entry for each sample."""

    ids: np.ndarray  # of each sample's first row
    rows: np.ndarray  # int32[samples, steps]: where its rows are in the source; -1 is padding
    probabilities: Any = 1.0  # an array, or one number for all
    lasts: np.ndarray | None = None  # int32[samples, 1]: the row that some fields are read from
    others: np.ndarray | None = None  # int32[samples, k]: the rows that `folded` still needs
    folded: tuple[np.ndarray, ...] = ()  # the fields that the view works out from several rows
    # Attributes of the batch, such as "mask". Those that begin with "_" stay arrays.
    labels: dict[str, np.ndarray] = _NO_LABELS

    @property
    def oldest(self) -> np.ndarray:
        """The id of the oldest row that each sample reads."""
        return self.labels.get("_oldest", self.ids)

    @property
    def longest(self) -> int:
        """The steps of the longest sample, without its padding."""
        return int((self.rows >= 0).any(axis=0).sum())

    def labelled(self, **labels: np.ndarray) -> "Selection":
        return Selection(*self[:-1], self.labels | labels)

    def take(self, index: Any) -> "Selection":
        ids, rows, probabilities, lasts, others, folded, labels = self
        return Selection(
            ids[index],
            rows[index],
            probabilities if type(probabilities) is float else probabilities[index],
            None if lasts is None else lasts[index],
            None if others is None else others[index],
            tuple(each[index] for each in folded) if folded else folded,
            {name: each[index] for name, each in labels.items()} if labels else labels,
        )

    def resized(self, steps: int) -> "Selection":
        """With more padding or less, for a view whose samples differ in length."""
        if steps == self.rows.shape[1]:
            return self

        def fit(each: np.ndarray) -> np.ndarray:
            fitted = np.full((len(each), steps), each.dtype != bool and -1, each.dtype)
            fitted[:, : each.shape[1]] = each[:, :steps]
            return fitted

        labels = {name: fit(each) if each.ndim > 1 else each for name, each in self.labels.items()}
        return self._replace(rows=fit(self.rows), labels=labels)

    def with_samples(self, index: np.ndarray, other: "Selection") -> "Selection":
        """A copy in which the samples at `index` are those of `other`."""

        def put(mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
            mine = mine.copy()
            mine[index] = theirs
            return mine

        return Selection(*_combined(put, self, other))


def concatenate(selections: list[Selection]) -> Selection:
    if len(selections) == 1:
        return selections[0]
    steps = max(each.rows.shape[1] for each in selections)
    evened = (each.resized(steps) for each in selections)
    return Selection(*_combined(lambda *arrays: np.concatenate(arrays), *evened))


def _combined(function: Callable[..., np.ndarray], *alike: Any) -> Any:
    """Applies a function to the arrays that have the same place in several selections."""
    first = alike[0]
    if isinstance(first, tuple):
        return tuple(_combined(function, *each) for each in zip(*alike, strict=True))
    if isinstance(first, dict):
        return {name: function(*(each[name] for each in alike)) for name in first}
    return function(*alike) if isinstance(first, np.ndarray) else first
