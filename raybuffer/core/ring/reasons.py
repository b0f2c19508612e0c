"""Why a reader or a writer waits, in words."""

from collections.abc import Iterable, Sequence

from raybuffer.core.field import flatten, label
from raybuffer.core.memory.machine import size_text
from raybuffer.core.ring.census import Census
from raybuffer.core.ring.limit import Load, balance, can_go_on, fullness, lacking, slack_of
from raybuffer.core.spec import Spec, View


def why_read_waits(
    spec: Spec, view: View, census: Census, n: int, consumer: str | None = None
) -> str:
    """`census` is as the reader sees it."""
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
    is_min_size = needed == spec.limit.min_size and not (spec.sampler.is_distinct and needed == n)
    asker = "min_size asks for" if is_min_size else f"a batch of {n:,} needs"
    reader = "The reader" if consumer is None else f'Consumer "{consumer}"'
    text = f"{reader} waits for rows: {census.asked:,} of the {needed:,} samples that {asker}."
    text += _stragglers(census)
    if consumer is not None:
        return text + _why_consumer_waits(census, consumer)
    if (idle := census.size - census.asked - census.unfilled - census.stale) > 0 and (
        why := view.why_rows_wait()
    ):
        text += f" {idle:,} of the {census.size:,} rows held start no {why}."
    if census.stale:
        text += f" {census.stale:,} samples are older than max_lag={spec.limit.max_lag} allows."
    if census.unfilled:
        return text + _unfilled(census.unfilled, _mutable_fields(spec))
    if census.size >= census.capacity and not census.stale:
        return f"{text} The buffer is full, so {_remedy(spec, census)}."
    return f"{text} Are the writers running?"


def why_write_waits(spec: Spec, census: Census, shards: Sequence[Census] = ()) -> str:
    if spec.sampler.takes_rows:
        return _why_queue_is_full(spec, census, shards)
    if spec.limit.samples_per_insert is None:  # it was reset under the wait
        return "The writer waits for readers. Is the learner running?"
    return (
        f"The writer waits for readers: they are {balance(spec.limit, census):,.0f} samples "
        f"behind samples_per_insert={spec.limit.samples_per_insert:g}, "
        f"and slack is {slack_of(spec.limit):,.0f}. Is the learner running?"
    )


def _why_consumer_waits(census: Census, consumer: str) -> str:
    text, own = "", census.backlogs.get(consumer)
    if own and own.leased:
        text += f" Its readers have {own.leased:,} more on lease, until they call ack()."
    if own and own.unfilled:
        return text + _unfilled(own.unfilled, own.fields)
    if census.size >= census.capacity or census.nbytes >= census.max_bytes > 0:
        return f"{text} The queue is full.{_backlogs(census)}"
    return f"{text} Are the writers running?"


def _why_queue_is_full(spec: Spec, census: Census, shards: Sequence[Census]) -> str:
    text = (
        f"The writer waits for readers: the queue holds {census.size:,} rows of {census.capacity:,}"
    )
    if census.max_bytes:
        text += f", in {size_text(census.nbytes)} of the {size_text(census.max_bytes)} of max_bytes"
    text += f".{_skew(spec, census, shards)}{_stragglers(census)}{_backlogs(census)}"
    if census.unfilled and not census.backlogs:
        return text + _unfilled(census.unfilled, _mutable_fields(spec))
    if can_go_on(spec, census) or any(each.unfilled for each in census.backlogs.values()):
        readers = "Are its consumers running, and do they call ack()?"
        return f"{text} {readers if census.backlogs else 'Is the learner running?'}"
    if census.backlogs:
        return f"{text} That is too few for a read, so {_remedy(spec, census)}."
    return (
        f"{text} The rows make only {census.drawable:,} samples, too few for a read, "
        f"so {_remedy(spec, census)}."
    )


def _remedy(spec: Spec, census: Census) -> str:
    is_for_bytes = census.nbytes * census.capacity > census.size * census.max_bytes
    text = "raise max_bytes" if is_for_bytes else "raise its capacity"
    if not spec.view.chooses_shards:
        return f"{text} or use fewer streams"
    if census.incomplete and not spec.view.is_timed:
        return f"{text}, or let short groups go with Group(wait=...)"
    return f"{text}, or read smaller batches"


def _skew(spec: Spec, whole: Census, shards: Sequence[Census]) -> str:
    shares = [fullness(each, Load(0)) for each in shards]
    if not spec.view.chooses_shards or not fullness(whole, Load(0)) < 1 < max(shares, default=0):
        return ""
    return (
        f" But shard {shares.index(max(shares))} holds {max(shares):.1f} times its part, "
        f"since groups go to shards by a hash."
    )


def _stragglers(census: Census) -> str:
    if not census.incomplete:
        return ""
    more = census.incomplete - len(census.stragglers)
    named = "; ".join(census.stragglers) + (f"; and {more:,} more" if more else "")
    return f" Groups that are short: {named}."


def _backlogs(census: Census) -> str:
    return "".join(
        f' Consumer "{name}" has {own.ready:,} samples ready and {own.leased:,} on lease'
        + (f", and {own.unfilled:,} lack {_either(own.fields)}." if own.unfilled else ".")
        for name, own in census.backlogs.items()
    )


def _unfilled(samples: int, fields: Iterable[str]) -> str:
    return (
        f" {samples:,} samples have a row in which {_either(fields)} is unfilled. "
        f"Is update() being called?"
    )


def _either(fields: Iterable[str]) -> str:
    return " or ".join(f'"{name}"' for name in fields) or "a field"


def _mutable_fields(spec: Spec) -> list[str]:
    fields = flatten(spec.schema) if spec.schema else {}
    return [label(key) for key, field in fields.items() if field.mutable]
