"""What a client leaves behind when it dies: open streams, and credit for batches drawn ahead.

Each is on lease. A lease lasts while its client's connection is open, even if that process is
stopped, and for `LEASE_SECONDS` after the client last named it. The ring itself knows who has a
queue's samples, and has only to be told who is dead.
"""

from collections.abc import Container, Iterable, Mapping

from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import ending_flags
from raybuffer.service.protocol import LEASE_SECONDS, Lapse, needs_cuts
from raybuffer.service.shard.receipts import Account


class Leases:
    def __init__(self, now: float) -> None:
        self._held: dict[int, set[int]] = {}  # each client's streams and readers
        self._heard: dict[int, float] = {}  # when each of those was last known to be alive
        self._loans: dict[int, int] = {}  # each reader's unused samples
        self._checked = self._awake_since = now

    def hold(self, client: int, keys: Iterable[int]) -> None:
        self._held.setdefault(client, set()).update(keys)

    def lend(self, client: int, reader: int, samples: int) -> None:
        self.hold(client, [reader])
        self._loans[reader] = samples

    def renew(self, client: int, streams: list[int], loans: list[tuple[int, int]]) -> None:
        self._held[client] = set(streams)
        for loan in loans:
            self.lend(client, *loan)

    def start_afresh(self, now: float) -> None:
        """No silence before now counts against a client."""
        self._heard, self._awake_since = {}, now

    def lapsed(self, ring: Ring, alive: Iterable[int], now: float) -> Lapse | None:
        """`alive` are the clients that are connected, or were heard since the last check."""
        if now - self._checked > LEASE_SECONDS / 2:  # it was this shard that stood still
            self.start_afresh(now)
        self._checked = now
        streams = ring.streams.positions() if needs_cuts(ring.spec) else {}
        self._heard = {key: self._heard.get(key, now) for key in (*streams, *self._loans)}
        for client in alive:
            self._heard |= dict.fromkeys(self._heard.keys() & self._held.get(client, ()), now)
        silent = {key for key, heard in self._heard.items() if now - heard > LEASE_SECONDS}
        living = self._heard.keys() - silent
        self._held = {k: held for k, keys in self._held.items() if (held := keys & living)}
        ending = ending_flags(ring.spec.view.crosses_episodes)
        cuts = [key for key in silent if ring.is_open(key, ending)]
        unused = sum(self._loans.pop(key, 0) for key in silent)
        return Lapse(cuts, unused) if cuts or unused else None

    def dead_borrowers(
        self, ring: Ring, connected: Container[int], accounts: Mapping[int, Account]
    ) -> list[int]:
        """As of the last `lapsed`. Silence counts from a client's last call, even if its socket
        closed much later, as it does when a machine is lost."""
        since = self._checked - LEASE_SECONDS
        if self._awake_since > since:
            return []
        away = [client for client in ring.borrowers() if client not in connected]
        return [each for each in away if each not in accounts or accounts[each].heard < since]
