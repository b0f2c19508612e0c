"""Who must wait. These are pure functions of counts, so one shard or many answer alike."""

from collections.abc import Iterable
from typing import NamedTuple

from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.field import flatten, label
from raybuffer.core.spec import Limit, Spec, View, most_samples, share


class Census(NamedTuple):
    """The counts of one shard, or the sum of several."""

    size: int = 0
    capacity: int = 0
    drawable: int = 0  # samples of the spec's view
    asked: int = 0  # samples of the view that the call asks for
    mass: float = 0.0
    made: int = 0  # samples made drawable since the last clear
    drawn: int = 0
    generator: int = 0  # its state
    beyond: int = 0  # those of the asked that are older than the call's `newest`
    unfilled: int = 0  # samples that wait for a mutable field
    stale: int = 0  # samples that have expired, but are still held
    wanted: int = 0  # how many drawable samples a reader is waiting for

    @property
    def among(self) -> int:
        """The samples that the call draws from."""
        return self.asked - self.beyond


def total(censuses: Iterable[Census]) -> Census:
    columns = list(zip(*censuses, strict=True))
    return Census(*map(sum, columns))._replace(wanted=max(columns[-1]))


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
    if spec.view.needs_neighbours:  # a trajectory goes to one shard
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


def queue_takes(spec: Spec, shard: Census, whole: Census, rows: int) -> bool:
    """Whether a write fits a queue's shard. It may overshoot for a reader that lacks rows."""
    if shard.size + rows <= shard.capacity:
        return True
    starved = whole.drawable < max(spec.limit.min_size, whole.wanted)
    return starved and shard.size + rows <= 2 * shard.capacity


def admits_write(spec: Spec, shard: Census, whole: Census, rows: int) -> bool:
    if spec.sampler.takes_rows:
        return not rows or queue_takes(spec, shard, whole, rows)
    return not rows or not spec.limit.samples_per_insert or rows_allowed(spec.limit, whole) > 0


def why_read_waits(spec: Spec, view: View, census: Census, n: int) -> str:
    if not lacking(spec, census, n):
        return (
            f"The reader waits for writers: it is {-balance(spec.limit, census):,.0f} samples "
            f"ahead of samples_per_insert={spec.limit.samples_per_insert:g}, "
            f"and slack is {slack_of(spec.limit):,.0f}. Are the writers running?"
        )
    if census.beyond and census.asked >= spec.limit.min_size:
        return (
            f"The reader waits for rows: newest= leaves {census.among:,} of the {n:,} samples that "
            f"a batch needs. Each shard gives only its part of newest, and some have fewer."
        )
    needed = census.asked + lacking(spec, census, n)
    asker = "min_size asks for" if needed == spec.limit.min_size else f"a batch of {n:,} needs"
    text = f"The reader waits for rows: {census.asked:,} of the {needed:,} samples that {asker}."
    if (idle := census.size - census.asked - census.unfilled - census.stale) > 0 and (
        why := view.why_rows_wait()
    ):
        text += f" {idle:,} of the {census.size:,} rows held start no {why}."
    if census.stale:
        text += f" {census.stale:,} samples are older than max_lag={spec.limit.max_lag} allows."
    if census.unfilled:
        return f"{text} {_why_unfilled(spec, census)}"
    if census.size >= census.capacity and not census.stale:
        return f"{text} The buffer is full, so raise its capacity or use fewer streams."
    return f"{text} Are the writers running?"


def _why_unfilled(spec: Spec, census: Census) -> str:
    fields = flatten(spec.schema) if spec.schema else {}
    names = " or ".join(f'"{label(key)}"' for key, field in fields.items() if field.mutable)
    return (
        f"{census.unfilled:,} samples have a row in which {names or 'a field'} is unfilled. "
        f"Is update() being called?"
    )


def why_write_waits(spec: Spec, census: Census) -> str:
    if spec.sampler.takes_rows:
        text = (
            f"The writer waits for readers: the queue holds {census.size:,} rows "
            f"of {census.capacity:,}."
        )
        if census.unfilled:
            return f"{text} {_why_unfilled(spec, census)}"
        if census.drawable < max(spec.limit.min_size, census.wanted):
            return (
                f"{text} They make only {census.drawable:,} samples, too few for a read, "
                f"so raise its capacity or use fewer streams."
            )
    elif spec.limit.samples_per_insert is None:  # it was reset under the wait
        text = "The writer waits for readers."
    else:
        text = (
            f"The writer waits for readers: they are {balance(spec.limit, census):,.0f} samples "
            f"behind samples_per_insert={spec.limit.samples_per_insert:g}, "
            f"and slack is {slack_of(spec.limit):,.0f}."
        )
    return f"{text} Is the learner running?"
