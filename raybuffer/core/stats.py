"""What `stats()` reports."""

from dataclasses import dataclass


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

    @property
    def restarts(self) -> int:
        return sum(shard.restarts for shard in self.shards)

    @property
    def notices(self) -> tuple[str, ...]:
        """The shards' notices, each once."""
        return tuple(dict.fromkeys(notice for shard in self.shards for notice in shard.notices))
