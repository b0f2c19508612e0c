"""No wait is endless if it was given a timeout, and none goes without an explanation."""

import logging
import math
import time
from collections.abc import Callable

from raybuffer.core.errors import NotReady

logger = logging.getLogger("raybuffer")

EXPLAIN_SECONDS = 10
ASK_SECONDS = 1.0  # a writer or reader waits in calls no longer than this, so none outlives it


class Wait:
    """One call's wait: it ends at a deadline, and says why it lasts."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self.began = timeout, time.monotonic()
        self._explain_at = EXPLAIN_SECONDS

    def lift_timeout(self) -> None:
        self._timeout = None

    def check(self, why: Callable[[], str]) -> float:
        """How long to sleep at most before checking again."""
        waited = time.monotonic() - self.began
        if self._timeout is not None and waited >= self._timeout:
            raise NotReady(f"{why()} (Waited {self._timeout:g} s.)")
        if waited >= self._explain_at:
            self._explain_at *= 3
            logger.warning("%s (Still waiting after %.0f s.)", why(), waited)
        return min(self._explain_at, math.inf if self._timeout is None else self._timeout) - waited

    def check_after(self, refusal: NotReady) -> float:
        """As `check`, giving the reason of a shorter wait that has just run out."""
        return self.check(lambda: str(refusal).rpartition(" (Waited")[0])
