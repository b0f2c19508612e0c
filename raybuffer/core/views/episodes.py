"""Whole episodes."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.ring.eligibility import Eligibility
from raybuffer.core.rows.layout import Layout
from raybuffer.core.views.view import Array, Consecutive, Stored

logger = logging.getLogger("raybuffer")


@dataclass(frozen=True)
class Episodes(Consecutive):
    """A sample is a whole episode: its end flag has come, and its first row is still held.

    A batch is padded with zeros to its longest. Episodes longer than `max_length` are not drawn.
    """

    max_length: int | None = None

    shape = (None,)
    is_padded = heeds_episodes = True
    bytes_per_row = 25

    def __post_init__(self) -> None:
        if self.max_length is not None:
            checks.normalize(self, max_length=checks.whole("max_length", self.max_length))

    def check_fields(self, layout: Layout) -> None:
        super().check_fields(layout)
        if not layout.roles:
            raise ConfigError(
                f"Episodes needs a flag that ends them, but the fields are {layout.names}. Add "
                f'"terminated", "truncated" or "done", or give a field one of those as its role.'
            )

    def is_too_short(self, rows: int, has_ended: bool) -> bool:
        return not has_ended

    def why_rows_wait(self) -> str:
        longer = f", and at most {self.max_length:,} steps" if self.max_length else ""
        return f"episode that is whole, with its first row and its end flag{longer}"

    def eligibility(self, stored: Stored, takes_rows: bool) -> Eligibility:
        from raybuffer.core.ring.trajectories import Trajectories  # only now: it imports Numba
        from raybuffer.core.rows.chunk import ENDED, FIRST

        has_warned = False

        def is_sample(firsts: Array, lasts: Array, lengths: Array) -> Array:
            nonlocal has_warned
            is_whole = (stored.flags[firsts] & FIRST > 0) & (stored.flags[lasts] & ENDED > 0)
            is_long = is_whole & (lengths > (self.max_length or np.inf))
            if is_long.any() and not has_warned:
                has_warned = True
                logger.warning("%s never draws an episode of %d steps.", self, lengths[is_long][0])
            return is_whole & ~is_long

        return Trajectories(stored.slots, takes_rows, reads_on=True, is_sample=is_sample)

    def rows_of(self, eligibility: Any, starts: Array) -> Array:
        return eligibility.rest_of(starts)
