"""Which rows start a sample that may be drawn. A view keeps this, and every sampler reads it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from raybuffer.core.memory.pages import untouched_zeros
from raybuffer.core.rows.value_bytes import Readable

Array = np.ndarray

MAX_SPAN = 65_536
NO_SLOTS = np.empty(0, np.int32)
# A row's status. COVERED is inside a sample that shares no rows. GONE was taken from a queue, or
# can never be. HELD starts a sample with an unfilled row, and EXPIRED one with a stale row.
WAITING, ELIGIBLE, COVERED, GONE, HELD, EXPIRED = range(6)
ELIGIBLE_ROWS, GONE_ROWS = range(2)  # the first words of `counts`


class Eligibility(ABC):
    """A sample is named by its oldest row. None of this is saved: a recovery appends all again."""

    # A sample needs `reach` rows at most: its first, and those that `following` leads to.
    following, reach = NO_SLOTS, 1
    overlaps = False  # whether a sample reads rows that start later ones
    longest = 1  # of the samples so far, if their length is not the view's to say

    def __init__(self, slots: int, *own_words: int) -> None:
        self.status = untouched_zeros((slots,), np.uint8)
        self.counts = np.array([0, 0, *own_words], np.int64)

    @property
    def eligible(self) -> int:
        return self.counts.item(ELIGIBLE_ROWS)

    @property
    def gone(self) -> int:
        return self.counts.item(GONE_ROWS)

    @property
    def due(self) -> float:
        """When `close_overdue` will next have something to do."""
        return math.inf

    @property
    def incomplete(self) -> int:
        """How many groups wait for more rows."""
        return 0

    def stragglers(self) -> tuple[str, ...]:
        """The oldest of those, in words."""
        return ()

    def awaited(self, rows: Readable) -> int:
        """How many of these new rows are for one of them."""
        return 0

    def close_overdue(self, now: float) -> Array:
        """Makes samples of those that have waited long enough. Gives their slots."""
        return NO_SLOTS

    def close_hopeless(self, is_stale: Callable[[Array], Array]) -> Array:
        """The same for those that have a stale row, given a test of slots."""
        return NO_SLOTS

    def close_replaced(self, is_stale: Callable[[Array], Array], rows: Readable) -> Array:
        """The same, but only where these new rows make whole samples without them."""
        return NO_SLOTS

    def count(self, span: int, size: int) -> int:
        """How many samples the ring's `size` rows make for a call's own view, of that span."""
        return self.eligible

    def starts_among(self, is_sound: Array, span: int, tail: int, head: int) -> Array:
        """The statuses for a call's own view, if only the sound rows may be in a sample."""
        return self.status

    def take(self, rows: Array, samples: int) -> None:
        """Marks the rows of some samples as taken from a queue."""
        self.status[rows] = GONE
        self.counts[ELIGIBLE_ROWS] -= samples
        self.counts[GONE_ROWS] += len(rows)

    @abstractmethod
    def append(self, head: int, previous: Array, flags: Array, streams: int, taken: Array) -> Array:
        """Adds rows, given each one's predecessor's position. Gives the slots made eligible.

        If it links rows other than by their streams, it changes `previous` to say how.
        """

    @abstractmethod
    def cut(self, slots: Array) -> Array:
        """Ends the trajectories whose last rows these are. Gives the slots made eligible."""

    @abstractmethod
    def evict(self, start: int, stop: int) -> None:
        """Forgets the rows at these positions, which are the oldest."""

    @abstractmethod
    def rows_of(self, starts: Array, span: int) -> Array:
        """The slots of each sample's first `span` rows, with -1 past its end."""
