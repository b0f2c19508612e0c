"""Which of the eligible samples a read gets.

The descriptions are here, where they need no Numba. Each has a file with the ring that draws for
it, and `ring/opening.py` pairs the two.
"""

from dataclasses import dataclass
from typing import ClassVar

from raybuffer.core import checks


class Sampler:
    takes_rows: ClassVar = False  # whether rows leave by being read, and never by eviction
    uses_priorities: ClassVar = False
    serves_other_views: ClassVar = False  # whether one call may ask for a view of its own
    bytes_per_row: ClassVar = 0
    beta = 0.0  # the exponent of the importance weights

    @property
    def is_distinct(self) -> bool:
        """Whether no row comes twice in a batch."""
        return self.takes_rows


@dataclass(frozen=True)
class Uniform(Sampler):
    """Every drawable sample is as likely as any other. `replace=False`: none twice in a batch."""

    replace: bool = True

    serves_other_views = True

    def __post_init__(self) -> None:
        checks.normalize(self, replace=checks.flag("replace", self.replace))

    @property
    def is_distinct(self) -> bool:
        return not self.replace


@dataclass(frozen=True)
class Prioritized(Sampler):
    """Probability is proportional to `(priority + eps) ** alpha`."""

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    uses_priorities = True
    bytes_per_row = 19

    def __post_init__(self) -> None:
        names = ("alpha", "beta", "eps")
        checks.normalize(self, **{name: checks.real(name, getattr(self, name)) for name in names})


@dataclass(frozen=True)
class Queue(Sampler):
    """Oldest first, each row once. Writes wait while it is full."""

    takes_rows = True
    bytes_per_row = 8


SAMPLERS: list[type[Sampler]] = [Uniform, Prioritized, Queue]
