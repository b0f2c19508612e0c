"""How many of a batch's samples each source gives, and where they go."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.native import kernel


def checked_shares(shares: Any, count: int) -> tuple[float, ...]:
    listed = shares.tolist() if hasattr(shares, "tolist") else shares
    if not isinstance(listed, list | tuple) or len(listed) != count:
        raise ConfigError(
            f"shares must be a list with a number for each of the {count} buffers, "
            f"not {checks.shown(shares)}."
        )
    numbers = tuple(checks.real(f"shares[{index}]", each) for index, each in enumerate(listed))
    if not any(numbers):
        raise ConfigError("shares are all 0. Give at least one buffer a share.")
    return numbers


def counts_of(shares: Sequence[float], n: int) -> list[int]:
    """Each is rounded down, and the samples left over go to those that lost the most."""
    total = sum(map(Fraction, shares))
    exact = [n * Fraction(share) / total for share in shares]
    counts = [int(each) for each in exact]
    by_loss = sorted(range(len(counts)), key=lambda index: counts[index] - exact[index])
    for index in by_loss[: n - sum(counts)]:
        counts[index] += 1
    return counts


def spread(counts: Sequence[int]) -> np.ndarray:
    """The source of each place. Up to any place, each has its share to within less than one."""
    sources = np.empty(sum(counts), np.int64)
    _spread(np.array(counts, np.int64), sources)
    return sources


@kernel
def _spread(counts: np.ndarray, sources: np.ndarray) -> None:
    """Tijdeman's rule: of the sources that are due a place, the one that can wait least gets it."""
    n, given = len(sources), np.zeros(len(counts), np.int64)
    # A source is due when it lacks 1 / parts of a place.
    parts = max(2 * np.count_nonzero(counts) - 2, 1)
    for place in range(n):
        soonest = np.inf
        for source in range(len(counts)):
            if ((place + 1) * counts[source] - given[source] * n) * parts >= n:
                deadline = ((given[source] + 1) * parts - 1) / counts[source]
                if deadline < soonest:
                    soonest, sources[place] = deadline, source
        given[sources[place]] += 1
