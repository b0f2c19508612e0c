"""Where each stream's last row is."""

import numpy as np

_LEAST_TO_PRUNE = 64


class OpenStreams:
    """A writer names the same streams in every chunk, and may have thousands. So the last chunk's
    are kept as arrays, and go into the dict only when something else is asked."""

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}
        self._recent: tuple[bytes, np.ndarray, int] | None = None  # keys, positions, and the tail
        self._prune_at = _LEAST_TO_PRUNE

    def positions(self) -> dict[int, int]:
        """By stream. A position before the ring's tail stands for none."""
        if self._recent is not None:
            keys, last, tail = self._recent
            self._positions.update(zip(memoryview(keys).cast("q"), last.tolist(), strict=True))
            self._recent = None
            if len(self._positions) > self._prune_at:
                self._positions = {k: p for k, p in self._positions.items() if p >= tail}
                self._prune_at = 2 * len(self._positions) + _LEAST_TO_PRUNE
        return self._positions

    def last(self, keys: np.ndarray, tail: int) -> np.ndarray:
        """The position of each stream's last row from `tail` on, or -1."""
        if self._recent is not None and self._recent[0] == keys.tobytes():
            return np.where(self._recent[1] >= tail, self._recent[1], -1)
        known = self.positions().get
        return np.array([p if (p := known(k, -1)) >= tail else -1 for k in keys.tolist()], np.int64)

    def remember(self, keys: np.ndarray, last: np.ndarray, tail: int) -> None:
        """It follows `last` of the same keys, or comes first of all."""
        self._recent = keys.tobytes(), last, tail
