"""The quantiles of any number of priorities, in bounded memory."""

from typing import NamedTuple

import numpy as np

Array = np.ndarray

QUANTILES = (0.0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1.0)
MOST_EXACT = 10_000
_STEPS = 1024  # of a mantissa from 0.5 to 1, so rounding moves a value by less than 0.1%


class Histogram(NamedTuple):
    """How often each value came. Beyond `MOST_EXACT` different ones, they are rounded."""

    values: Array  # rising
    counts: Array
    ends: Array  # the least and the greatest, never rounded

    @classmethod
    def of(cls, values: Array) -> "Histogram":
        return _counted(values, np.ones(len(values)), np.array([values.min(), values.max()]))

    def joined(self, other: "Histogram") -> "Histogram":
        values, counts, ends = map(np.concatenate, zip(self, other, strict=True))
        return _counted(values, counts, np.array([ends.min(), ends.max()]))

    def quantiles(self) -> dict[float, float]:
        """Each lies between its two nearest values, as with `np.quantile`."""
        passed = np.cumsum(self.counts)
        ranks = np.array(QUANTILES) * (passed[-1] - 1)
        low, high = (
            self.values[np.searchsorted(passed, nearest(ranks), "right")]
            for nearest in (np.floor, np.ceil)
        )
        found = low + (high - low) * (ranks % 1)
        found[[0, -1]] = self.ends
        return dict(zip(QUANTILES, found.tolist(), strict=True))


def _counted(values: Array, counts: Array, ends: Array) -> Histogram:
    distinct, which = np.unique(values, return_inverse=True)
    if len(distinct) > MOST_EXACT:
        mantissas, exponents = np.frexp(values)
        with np.errstate(over="ignore"):
            rounded = np.ldexp(np.round(mantissas * _STEPS) / _STEPS, exponents)
        distinct, which = np.unique(np.clip(rounded, *ends), return_inverse=True)
    return Histogram(distinct, np.bincount(which, counts), ends)
