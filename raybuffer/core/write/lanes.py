"""A writer's streams. A staged row names its stream by a *lane*, which is an index into them."""

import numbers
import secrets
from typing import Any

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.errors import ConfigError
from raybuffer.core.rows.chunk import CUT

_LEAST_SPARE = 64


class Lanes:
    """The writer's own streams come first. Those that are named by a key take the spare lanes."""

    def __init__(self, own: int, spare: int = 0) -> None:
        self._own, self.named = own, dict[str | int, int]()
        self.keys = secrets.randbits(62) + 1 + np.arange(own + spare, dtype=np.int64)
        self.last_flags = np.full(own + spare, CUT, np.uint8)  # of the row that each sent last
        self.cuts = np.zeros(own + spare, bool)  # that are still to be sent

    def take(self, name: str | int) -> int | None:
        """The lane of a named stream. None if it is new, and no lane is spare."""
        lane = self.named.get(name, self._own + len(self.named))
        return self.named.setdefault(name, lane) if lane < len(self.keys) else None

    def renewed(self, ending: int) -> "Lanes":
        """Without the named streams whose trajectories are over, and with lanes to spare."""
        kept = {name: at for name, at in self.named.items() if not self.last_flags[at] & ending}
        old = [*range(self._own), *kept.values()]
        new = Lanes(self._own, len(kept) + max(len(kept), _LEAST_SPARE))
        new.named = {name: lane for lane, name in enumerate(kept, self._own)}
        new.keys[: len(old)], new.last_flags[: len(old)] = self.keys[old], self.last_flags[old]
        return new


def stream_name(stream: Any) -> str | int:
    if not isinstance(stream, str | numbers.Integral):
        raise ConfigError(f"stream must be a string or an integer, not {shown(stream)}.")
    return str(stream) if isinstance(stream, str) else int(stream)
