"""Sequences of steps."""

from dataclasses import dataclass

from raybuffer.core import checks
from raybuffer.core.ring.eligibility import MAX_SPAN
from raybuffer.core.views.view import Consecutive


@dataclass(frozen=True)
class Window(Consecutive):
    """A sample is `length` consecutive steps of one stream.

    `pad=True` also serves windows that an episode's end or a cut leaves short, filled with zeros.
    """

    length: int
    cross_episodes: bool = False
    pad: bool = False

    per_call = ("length",)

    def __post_init__(self) -> None:
        checks.normalize(
            self,
            length=checks.whole("length", self.length, 1, MAX_SPAN),
            cross_episodes=checks.flag("cross_episodes", self.cross_episodes),
            pad=checks.flag("pad", self.pad),
        )

    @property
    def span(self) -> int:
        return self.length

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def serves_tails(self) -> bool:
        return self.pad

    @property
    def crosses_episodes(self) -> bool:
        return self.cross_episodes

    @property
    def heeds_episodes(self) -> bool:
        return not self.cross_episodes

    @property
    def is_padded(self) -> bool:
        return self.pad
