"""The range, mean and spread of a field's elements, in a form that can be merged."""

from typing import NamedTuple

import numpy as np

from raybuffer.core.field import is_float
from raybuffer.core.native import kernel

Array = np.ndarray

_BLOCK = 512  # elements whose running figures fit the fastest cache


class Moments(NamedTuple):
    """Each array has an entry for each element, or for each half of a complex one."""

    least: Array  # NaN if every value was
    most: Array
    finite: Array  # how many values the next two are of
    mean: Array  # of 64-bit integers, its distance above `least`: a float would round them
    squares: Array  # the sum of squared distances from the mean
    nans: Array  # in all elements together
    infinities: Array

    @classmethod
    def of(cls, values: Array) -> "Moments":
        """`values` is [values, elements], and not empty."""
        numbers = _numbers(values)
        least, most, size = numbers[0].copy(), numbers[0].copy(), numbers.shape[1]
        finite, mean, squares = np.zeros(size), np.zeros(size), np.zeros(size)
        _widen(numbers, least, most)
        _spread(_above(numbers, least) if _is_wide(least) else numbers, finite, mean, squares)
        odd = np.zeros(2, np.int64)
        if finite.min() < len(values):
            is_nan = np.isnan(values)
            odd[:] = np.count_nonzero(is_nan), np.count_nonzero(np.isinf(values) & ~is_nan)
        return cls(least, most, finite, mean, squares, odd[:1], odd[1:])

    def joined(self, other: "Moments") -> "Moments":
        least, finite = np.fmin(self.least, other.least), self.finite + other.finite
        mine, theirs = self.mean, other.mean
        if _is_wide(least):
            mine, theirs = mine + _above(self.least, least), theirs + _above(other.least, least)
        with np.errstate(all="ignore"):
            step = (theirs - mine) * (other.finite / np.maximum(finite, 1))
            squares = self.squares + other.squares + step * self.finite * (theirs - mine)
            most, mean = np.fmax(self.most, other.most), mine + step
        odd = self.nans + other.nans, self.infinities + other.infinities
        return Moments(least, most, finite, mean, squares, *odd)

    def mean_and_variance(self) -> tuple[Array, Array]:
        """As `np.nanmean` and `np.nanvar` give them, also where there are infinities."""
        mean = self.mean + self.least if _is_wide(self.least) else self.mean
        with np.errstate(all="ignore"):
            infinite = sum(np.where(np.isinf(end), end, 0.0) for end in (self.least, self.most))
            is_plain = (infinite == 0) & (self.finite > 0)
            mean = np.where(is_plain, mean, np.where(infinite == 0, np.nan, infinite))
            return mean, np.where(is_plain, self.squares / self.finite, np.nan)


def _numbers(values: Array) -> Array:
    """The same values in a type that kernels take."""
    if values.dtype.kind == "c":
        values = np.where(np.isnan(values), values.dtype.type(complex(np.nan, np.nan)), values)
        return np.ascontiguousarray(values).view(values.real.dtype)
    if values.dtype.kind == "b":
        values = values.view(np.uint8)
    elif is_float(values.dtype) and values.itemsize < 4:
        values = values.astype(np.float32)
    return np.require(values, None, ("C", "A", "W"))  # so that one compilation serves a dtype


def _is_wide(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.itemsize == 8


def _above(values: Array, least: Array) -> Array:
    """A difference that overflows a signed integer is right when read as an unsigned one."""
    return (values - least).view(np.uint64).astype(np.float64)


@kernel
def _widen(values: Array, least: Array, most: Array) -> None:
    for row in values:
        for at in range(len(row)):
            value, low, high = row[at], least[at], most[at]
            least[at] = value if (value < low) | (low != low) else low
            most[at] = value if (value > high) | (high != high) else high


@kernel
def _spread(values: Array, finite: Array, mean: Array, squares: Array) -> None:
    """Two passes, since a difference of large sums would lose a small spread."""
    for start in range(0, len(mean), _BLOCK):
        stop = start + _BLOCK
        counts, means, sums = finite[start:stop], mean[start:stop], squares[start:stop]
        for index in range(len(values)):
            row = values[index, start:stop]
            for at in range(len(row)):
                value = np.float64(row[at])
                counts[at] += 1.0 if abs(value) < np.inf else 0.0
                means[at] += value if abs(value) < np.inf else 0.0
        for at in range(len(means)):
            means[at] /= max(counts[at], 1.0)
        for index in range(len(values)):
            row = values[index, start:stop]
            for at in range(len(row)):
                value = np.float64(row[at])
                gap = value - means[at] if abs(value) < np.inf else 0.0
                sums[at] += gap * gap
