"""The counts by which readers and writers are held back. Every reply of a shard carries its own."""

from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import NamedTuple

_MOST_STRAGGLERS = 6


class Backlog(NamedTuple):
    """One consumer's samples."""

    ready: int = 0
    leased: int = 0
    unfilled: int = 0
    wanted: int = 0  # how many ready ones a reader is waiting for
    fields: tuple[str, ...] = ()  # that the unfilled ones lack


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
    nbytes: int = 0  # this and the next are 0 unless max_bytes holds writers back
    max_bytes: int = 0
    incomplete: int = 0  # groups that wait for more rows
    # The rest are not added up.
    wanted: int = 0  # how many drawable samples a reader is waiting for
    stragglers: tuple[str, ...] = ()  # the oldest incomplete groups, in words
    backlogs: dict[str, Backlog] = {}  # noqa: RUF012  # by consumer, and never changed

    @property
    def among(self) -> int:
        """The samples that the call draws from."""
        return self.asked - self.beyond

    def for_consumer(self, name: str | None) -> "Census":
        """As that consumer's readers see it. None is a reader of any other buffer."""
        if name is None:
            return self
        ready, _, unfilled, wanted, _ = self.backlogs.get(name, Backlog())
        return self._replace(drawable=ready, asked=ready, unfilled=unfilled, wanted=wanted)


def total(censuses: Iterable[Census]) -> Census:
    *counts, wanted, stragglers, backlogs = zip(*censuses, strict=True)
    whole = Census._make((*map(sum, counts), max(wanted), (), {}))
    if whole.incomplete:
        in_turn = filter(None, chain.from_iterable(zip_longest(*stragglers)))
        whole = whole._replace(stragglers=tuple(in_turn)[:_MOST_STRAGGLERS])
    for name in dict.fromkeys(chain.from_iterable(backlogs)):
        whole.backlogs[name] = _total_backlog([each[name] for each in backlogs if name in each])
    return whole


def _total_backlog(backlogs: list[Backlog]) -> Backlog:
    ready, leased, unfilled, wanted, fields = zip(*backlogs, strict=True)
    lacked = tuple(dict.fromkeys(chain.from_iterable(fields)))
    return Backlog(sum(ready), sum(leased), sum(unfilled), max(wanted), lacked)
