"""Who must wait. These are pure functions of counts, so one shard or many answer alike."""

from typing import NamedTuple

from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.ring.census import Census
from raybuffer.core.spec import Limit, Spec, View, most_samples, share

# How full a queue's shard may become. Between the two there is room only for rows that an
# incomplete group awaits, so that new groups cannot crowd out the ends of older ones.
_MOST_FOR_NEW_GROUPS, _MOST_FULLNESS = 1.5, 2


class Load(NamedTuple):
    """What a write would bring to a queue."""

    rows: int
    nbytes: int = 0
    awaited: int = 0  # those of the rows that are for incomplete groups


def slack_of(limit: Limit) -> float:
    """By default, the credit of 64 rows or of a few batches, whichever is more."""
    assert limit.samples_per_insert is not None
    return max(64 * limit.samples_per_insert, 1024) if limit.slack is None else limit.slack


def balance(limit: Limit, census: Census) -> float:
    assert limit.samples_per_insert is not None
    return limit.samples_per_insert * (census.made - limit.min_size) - census.drawn


def check_batch_size(spec: Spec, view: View, n: int) -> None:
    """Refuses a batch that no amount of waiting could fill."""
    if spec.sampler.is_distinct and n > most_samples(spec, view, 1):
        raise ConfigError(
            f"{spec.sampler} serves no row twice in a batch, "
            f"so a capacity of {spec.capacity:,} cannot fill a batch of {n:,} of {view}."
        )


def check_newest(spec: Spec, n: int, newest: int) -> None:
    if spec.sampler.takes_rows:
        raise ConfigError("A Queue gives its oldest samples, so it takes no newest=.")
    if spec.sampler.is_distinct and n > newest:
        raise ConfigError(
            f"{spec.sampler} serves no row twice in a batch, "
            f"so newest={newest:,} cannot fill a batch of {n:,}."
        )


def part_of_newest(newest: int, shard: int, shards: int) -> int:
    """At least one, or a read could wait on the only shards that are empty."""
    return max(share(newest, shard, shards), 1)


def check_write_size(spec: Spec, shards: int, rows: int) -> None:
    """Refuses a write that a queue could never take whole."""
    if not spec.sampler.takes_rows:
        return
    most = spec.capacity
    if spec.view.needs_neighbours and not spec.view.chooses_shards:  # it is one shard's trajectory
        most = min(most, 2 * (spec.capacity // shards))
    if rows > most:
        raise SchemaError(
            f"{rows:,} rows can never fit: this queue takes at most {most:,} in one write. "
            f"Nothing was stored."
        )


def lacking(spec: Spec, census: Census, n: int) -> int:
    """How many more samples must become drawable before a batch of n can be drawn."""
    distinct = n if spec.sampler.is_distinct else 1
    return max(spec.limit.min_size - census.asked, distinct - census.among, 0)


def batches_allowed(spec: Spec, census: Census, n: int, most: int) -> int:
    """How many batches of n may be drawn now. Each is admitted in turn, and may overshoot."""
    if lacking(spec, census, n):
        return 0
    if spec.sampler.takes_rows:
        return min(most, (census.asked - max(n, spec.limit.min_size)) // n + 1)
    if spec.limit.samples_per_insert is None:
        return most
    credit = balance(spec.limit, census) + slack_of(spec.limit)
    return 0 if credit < 0 else int(min(most, credit // n + 1))


def rows_allowed(limit: Limit, census: Census) -> int:
    """How many rows a writer may add before it must ask again, under a ratio."""
    assert limit.samples_per_insert is not None
    slack = slack_of(limit)
    credit = slack - balance(limit, census)
    # Each writer is told the same, so no one is promised much of the credit.
    allowed = 0 if credit < 0 else int(min(credit, slack / 2, 2**40) / limit.samples_per_insert) + 1
    # Whatever the balance, holding writers back while readers lack rows would stop both sides.
    return max(allowed, max(limit.min_size, census.wanted) - census.drawable)


def fullness(census: Census, load: Load) -> float:
    """With the load, as a share of the capacity or of max_bytes, whichever is the greater."""
    by_bytes = (census.nbytes + load.nbytes) / census.max_bytes if census.max_bytes else 0
    return max((census.size + load.rows) / max(census.capacity, 1), by_bytes)


def can_go_on(spec: Spec, whole: Census) -> bool:
    """Whether a queue's readers can make room without any more rows."""
    least = spec.limit.min_size
    if not whole.backlogs:
        return whole.drawable >= max(least, whole.wanted)
    return any(
        own.ready >= max(least, own.wanted, 1) or (own.leased and not own.wanted)
        for own in whole.backlogs.values()
    )


def queue_takes(spec: Spec, shard: Census, whole: Census, load: Load) -> bool:
    """Whether a write fits a queue's shard. It may overshoot where waiting would not help."""
    if (full := fullness(shard, load)) <= 1:
        return True
    if full > _MOST_FULLNESS:
        return False
    if not (spec.sampler.consumers or spec.view.chooses_shards):
        return not can_go_on(spec, whole)
    if shard.incomplete and full > _MOST_FOR_NEW_GROUPS and not load.awaited:
        return False
    if spec.view.is_timed and load.awaited == load.rows:  # or their groups would be given short
        return True
    # Rows of a group have no choice of shard, and a hash does not fill the shards evenly.
    if not shard.size or (spec.view.chooses_shards and fullness(whole, load) <= 1):
        return True
    is_wanted = whole.wanted or any(own.wanted for own in whole.backlogs.values())
    return bool(load.awaited or is_wanted) and not can_go_on(spec, whole)


def admits_write(spec: Spec, shard: Census, whole: Census, load: Load) -> bool:
    if not load.rows:
        return True
    if spec.sampler.takes_rows:
        return queue_takes(spec, shard, whole, load)
    return not spec.limit.samples_per_insert or rows_allowed(spec.limit, whole) > 0
