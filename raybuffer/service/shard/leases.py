"""What a client leaves behind when it dies: open streams, and credit for batches drawn ahead."""

import time

import numpy as np

from raybuffer.core.ring.ring import Ring
from raybuffer.core.spec import Spec

RENEW_SECONDS = 2
LEASE_SECONDS = 10


def needs_cuts(spec: Spec) -> bool:
    """Whether an open stream holds back samples, or takes up room that only a cut gives back."""
    return spec.view.serves_tails or (spec.sampler.takes_rows and spec.view.span > 1)


class Leases:
    """A living client renews them. Losing one by mistake costs a cut, or a little credit."""

    def __init__(self) -> None:
        self._streams: dict[int, float] = {}
        self._loans: dict[int, tuple[int, float]] = {}
        self._checked = time.monotonic()

    def renew_streams(self, keys: np.ndarray) -> None:
        self._streams.update(dict.fromkeys(keys.tolist(), time.monotonic()))

    def lend(self, reader: int, samples: int) -> None:
        self._loans[reader] = samples, time.monotonic()

    def renew_loan(self, reader: int, held: int, asked: int) -> None:
        """The reader has `held` samples unused, and may have been granted `asked` more."""
        if reader in self._loans:
            self.lend(reader, min(self._loans[reader][0], held + asked))

    def settle_loan(self, reader: int) -> None:
        self._loans.pop(reader, None)

    def expire(self, ring: Ring) -> bool:
        """Cuts the streams and returns the credit of silent clients. True if there were any."""
        now, checked, self._checked = time.monotonic(), self._checked, time.monotonic()
        if now - checked > LEASE_SECONDS / 2:  # it was this shard that stood still
            self._streams = {}
            self._loans = {reader: (samples, now) for reader, (samples, _) in self._loans.items()}
        watched = ring.open_streams if needs_cuts(ring.spec) else ()
        self._streams = {key: self._streams.get(key, now) for key in watched}
        silent = [key for key, heard in self._streams.items() if now - heard > LEASE_SECONDS]
        ring.cut(silent)
        gone = [reader for reader, (_, heard) in self._loans.items() if now - heard > LEASE_SECONDS]
        for reader in gone:
            ring.refund(self._loans.pop(reader)[0])
        return bool(silent or gone)
