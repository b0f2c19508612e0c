"""What a shard does for a handle's ref. It reads as any client does, and changes nothing that a
repeat of the Ray call would change again, other than the count of samples."""

import pickle
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.read.requests import Delivery, Fetch, fetched_view
from raybuffer.core.read.scanning import Scanned
from raybuffer.core.ring.ids import shards_of
from raybuffer.core.rows.layout import Layout, layout_of
from raybuffer.core.spec import Spec, View
from raybuffer.core.stats import ConsumerStats, ShardStats, Stats
from raybuffer.service import protocol as p
from raybuffer.service.client import results
from raybuffer.service.client.block import Read
from raybuffer.service.client.client import Client
from raybuffer.service.client.news import News
from raybuffer.service.client.planner import Planner
from raybuffer.service.client.sender import Sender
from raybuffer.service.wait import Wait


class Job(NamedTuple):
    verb: str  # a method of `Leading`
    arguments: tuple[Any, ...]
    handle: tuple[int, float]  # whose news of a loss it raises
    promise: p.PromiseKey | None  # which it waits for first
    made: float  # seconds since 1970

    def pickled(self) -> bytes:
        """Ray's own pickler is slow to start."""
        return pickle.dumps(tuple(self), 5)


class Leading:
    """`promised` is the value of the job's promise."""

    def __init__(self, client: Client, news: News, spec: Spec, promised: Any = None) -> None:
        self._client, self._news, self._spec, self._promised = client, news, spec, promised

    async def pass_on(self, view: View | None = None, delivery: Delivery | None = None) -> Any:
        """For what the handle's own process has done: a write, or a read of a queue."""
        if view is not None and delivery is not None:
            return results.batch(view, self._promised.parts, delivery)
        promised = self._promised
        return results.ids(promised.ids) if isinstance(promised, p.Ids) else promised

    async def sample(
        self,
        n: int,
        view: View | None,
        timeout: float | None,
        delivery: Delivery,
        newest: int | None,
        version: int | None,
    ) -> Any:
        """Under a ratio, the handle has already paid, and takes its credit back if this fails."""
        spec, sender = self._spec, Sender(self._client, self._news, self._spec)
        is_paid = spec.limit.samples_per_insert is not None
        planner = Planner(self._client, sender, self._news)
        terms = delivery.fields, newest, version, delivery.slots
        read = Read(spec, view or spec.view, n, 1, *terms, is_paid=is_paid)
        try:
            block = await planner.insist(planner.attempt, read, Wait(timeout))
        finally:
            sender.flush()
        return results.batch(read.view, block.packed() or [], delivery)

    async def fetch(self, request: Fetch, delivery: Delivery) -> Any:
        keys, shards = request.keys, self._client.shards
        asked: dict[int, Any] = dict.fromkeys(range(shards))  # where each shard's keys are
        if keys is not None and shards > 1:
            owners = shards_of(keys, shards)
            holders = np.unique(owners).tolist() or [self._client.lead()]
            asked = {index: np.flatnonzero(owners == index) for index in holders}
        terms = request.by_slot, request.as_samples, delivery.fields
        finds = {
            i: p.Find(keys if at is None or keys is None else keys[at], *terms)
            for i, at in asked.items()
        }
        found = await self._told(self._client.ask_each(finds, is_patient=True))
        parts = [each.samples for each in found.values() if each.samples is not None]
        if len(found) > 1:
            _place(found, asked)
        view, evicted = (
            fetched_view(self._spec.view, request),
            sum(f.evicted for f in found.values()),
        )
        return results.batch(view, parts, delivery, evicted)

    async def ids(self, drawable: bool) -> Any:
        held = await self._told(self._client.ask_all(p.ListIds(drawable)))
        return results.ids(np.concatenate([each.ids for each in held.values()]))

    async def scan(self, shard: int, asked: p.Scan) -> Scanned:
        copied = await self._told(self._client.ask_each({shard: asked}, is_patient=True))
        return copied[shard].scanned()

    async def stats(self) -> Stats:
        reports = await self._told(self._client.ask_all(p.Report()))
        down = ShardStats(0, None, None, 0, replicas=0)
        shards = [reports[i].shard if i in reports else down for i in range(self._client.shards)]
        figures = [report.figures for report in reports.values()]
        names = set(Stats.__dataclass_fields__) - {"shards", "capacity", "consumers"}
        sums: Any = {name: sum(own[name] for own in figures) for name in names}
        sums["sample_age_seconds"] /= max(sum(own["sample_age_seconds"] > 0 for own in figures), 1)
        sums["consumers"] = _summed([report.consumers for report in reports.values()])
        return Stats(**sums, capacity=self._spec.capacity, shards=tuple(shards))

    async def describe(self) -> Any:
        from raybuffer.core.describing.description import described

        surveys = await self._told(self._client.ask_all(p.Survey(), is_patient=True))
        specs = [p.spec_from(each.spec, self._spec.storage) for each in surveys.values()]
        return described(_with_schema(specs), [each.arrays for each in surveys.values()])

    async def written(self) -> int:
        reports = await self._told(self._client.ask_all(p.Report(), is_patient=True))
        return sum(report.figures["written"] for report in reports.values())

    async def _told(self, asking: Any) -> Any:
        """News of a loss comes before any error, which it may explain."""
        try:
            return await asking
        finally:
            await self._news.catch_up(self._client.connections)


def _summed(shards: list[dict[str, ConsumerStats]]) -> dict[str, ConsumerStats]:
    return {
        name: ConsumerStats(
            *np.sum([astuple(own[name]) for own in shards if name in own], 0).tolist()
        )
        for name in shards[0]
    }


def _place(found: dict[int, p.Found], asked: dict[int, Any]) -> None:
    """Puts the shards' samples in the order of the keys, or else of the shards."""
    answered, start = [], 0
    for index, each in found.items():
        at = start + np.arange(len(each.answered)) if asked[index] is None else asked[index]
        answered.append(at[each.answered])
        start += len(at)
    order = np.sort(np.concatenate(answered))
    for each, at in zip(found.values(), answered, strict=True):
        if each.samples is not None:
            each.samples.places = np.searchsorted(order, at).astype(np.int32)


def _with_schema(specs: list[Spec]) -> Spec:
    """The shards' spec. Some may not have heard of its schema yet."""
    return next((each for each in specs if each.schema is not None), specs[0])


async def declare(client: Client, layout: Layout | None, storage: Any) -> Spec:
    """Gives every shard the schema that any has. Else the first shard takes the first offered."""
    specs = [p.spec_from(text, storage) for text in (await client.ask_all(p.GetSpec())).values()]
    spec = _with_schema(specs)
    if spec.schema is None and layout is not None:
        agreed = await client.ask_each({0: p.Declare(layout.text)}, is_patient=True)
        spec = p.spec_from(agreed[0], storage)
    if spec.schema is not None:
        await client.ask_all(p.Declare(layout_of(spec.schema).text))
    return spec
