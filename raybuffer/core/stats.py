"""What `stats()` reports."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ShardStats:
    """One shard. `node_id` is None in a `Buffer`; `pid` is None while the shard is down."""

    size: int
    pid: int | None
    node_id: str | None
    restarts: int
    survives_crash: bool = False  # whether its rows would outlive its process
    shares_memory: bool = False  # whether every reader that tried could map its rows
    notices: tuple[str, ...] = ()  # for each of those that is off, the cause and the remedy
    replicas: int = 1  # the current copies of its rows, its own included; 0 while it is down
    replica_node_id: str | None = None  # where the second is


@dataclass(frozen=True)
class ConsumerStats:
    """One consumer of a queue, in samples. The first three count those held, and the rest, ever."""

    ready: int = 0  # its backlog: they can be read now
    leased: int = 0  # read, and not yet acknowledged
    unfilled: int = 0  # whole, but waiting for a field that it reads
    acknowledged: int = 0
    redelivered: int = 0  # deliveries beyond a sample's first
    filtered: int = 0  # those of the acknowledged that it did not keep
    dropped: int = 0  # after it had used up their attempts


@dataclass(frozen=True)
class Stats:
    """A buffer's state and counters. The rates, waits and ages are 0 in a `Buffer`."""

    size: int  # rows held
    capacity: int
    stored: int  # rows ever written
    sampled: int  # samples ever drawn
    bytes: int  # taken by the rows held, bookkeeping included
    stale_updates: int  # updates, of priorities or fields, that came after their row was evicted
    shards: tuple[ShardStats, ...]
    drawable: int = 0  # samples of the spec's view that can be drawn now
    rejected_writes: int = 0
    insert_rate: float = 0.0  # rows a second, over the last few seconds
    sample_rate: float = 0.0  # samples a second, likewise
    read_wait_seconds: float = 0.0  # summed over every read that waited
    write_wait_seconds: float = 0.0  # summed over every write that waited
    sample_age_seconds: float = 0.0  # the mean age of the rows drawn lately
    expired: int = 0  # samples that became too old under max_lag
    incomplete: int = 0  # groups that wait for more rows
    consumers: dict[str, ConsumerStats] = field(default_factory=dict, hash=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases' pickles have no `consumers`."""
        vars(self).update({"consumers": {}} | state)

    @property
    def restarts(self) -> int:
        return sum(shard.restarts for shard in self.shards)

    @property
    def notices(self) -> tuple[str, ...]:
        """The shards' notices, each once."""
        return tuple(dict.fromkeys(notice for shard in self.shards for notice in shard.notices))
