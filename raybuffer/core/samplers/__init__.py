"""Which of the eligible samples a read gets.

The descriptions are here, where they need no Numba. Each has a file with the ring that draws for
it, and `ring/opening.py` pairs the two.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Name, field_names, label

MAX_CONSUMERS = 64
MAX_ATTEMPTS = 2**28
Fields = tuple[Name, ...] | None  # None is all
Consumers = Mapping[str, Fields]


class Sampler:
    takes_rows: ClassVar = False  # whether rows leave by being read, and never by eviction
    uses_priorities: ClassVar = False
    serves_other_views: ClassVar = False  # whether one call may ask for a view of its own
    beta = 0.0  # the exponent of the importance weights
    consumers: Consumers | None = None

    @property
    def bytes_per_row(self) -> int:
        return 0

    @property
    def is_distinct(self) -> bool:
        """Whether no row comes twice in a batch."""
        return self.takes_rows

    def fields_for(self, consumer: Any, asked: Fields) -> Fields:
        """What a read gets that names this consumer, or None, and asks for these fields."""
        if self.consumers is None:
            if consumer is None:
                return asked
            raise ConfigError(
                f"There is no consumer {checks.shown(consumer)}: that needs "
                f"sampler=Queue(consumers=...), but the sampler is {self}."
            )
        if not isinstance(consumer, str) or consumer not in self.consumers:
            names = ", ".join(map(repr, self.consumers))
            if consumer is None:
                raise ConfigError(f"A read of this queue needs consumer=, one of {names}.")
            raise ConfigError(f"There is no consumer {checks.shown(consumer)}; there are {names}.")
        if (own := self.consumers[consumer]) is None or asked is None:
            return own or asked
        for name in asked:
            if not any(f"{label(name)}/".startswith(f"{label(each)}/") for each in own):
                raise ConfigError(
                    f'fields names "{label(name)}", but consumer {consumer!r} reads only '
                    f"{', '.join(map(label, own))}."
                )
        return asked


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

    def __post_init__(self) -> None:
        names = ("alpha", "beta", "eps")
        checks.normalize(self, **{name: checks.real(name, getattr(self, name)) for name in names})

    @property
    def bytes_per_row(self) -> int:
        return 19


@dataclass(frozen=True)
class Queue(Sampler):
    """Oldest first, each row once. Writes wait while it is full.

    `consumers` maps names to the fields that each reads, where None is all. Each then gets each
    sample once those fields are filled, and has `lease` seconds to `ack` it. A sample that one
    consumer has left unacknowledged `attempts` times is dropped.
    """

    consumers: Consumers | None = None
    lease: float = 600
    attempts: int = 3

    takes_rows = True

    def __post_init__(self) -> None:
        checks.normalize(
            self,
            consumers=None if self.consumers is None else _consumers(self.consumers),
            lease=checks.positive("lease", self.lease),
            attempts=checks.whole("attempts", self.attempts, 1, MAX_ATTEMPTS),
        )
        for name in ("lease", "attempts"):
            if self.consumers is None and getattr(self, name) != getattr(Queue, name):
                raise ConfigError(f"{name} means nothing without consumers.")

    def __hash__(self) -> int:
        return hash((frozenset(self.consumers or ()), self.lease, self.attempts))

    def __repr__(self) -> str:
        terms = f"consumers={self.consumers}, lease={self.lease:g}, attempts={self.attempts}"
        return f"Queue({terms if self.consumers else ''})"

    @property
    def bytes_per_row(self) -> int:
        return 8 + (5 + 41 * len(self.consumers) if self.consumers else 0)


def _consumers(given: Any) -> Consumers:
    if not isinstance(given, Mapping) or not 0 < len(given) <= MAX_CONSUMERS:
        raise ConfigError(
            f"consumers must map 1 to {MAX_CONSUMERS} names to their fields, as "
            f'{{"score": ["tokens"], "train": None}} does, not {checks.shown(given)}.'
        )
    consumers = {}
    for name, fields in given.items():
        if not isinstance(name, str) or not name.isprintable() or not name:
            raise ConfigError(f"consumers must be named by text, not {checks.shown(name)}.")
        where = f"consumers[{name!r}]"
        consumers[str(name)] = None if fields is None else field_names(where, fields)
        if consumers[name] == ():
            raise ConfigError(f"{where} names no field. None means all of them.")
    return consumers


SAMPLERS: list[type[Sampler]] = [Uniform, Prioritized, Queue]
