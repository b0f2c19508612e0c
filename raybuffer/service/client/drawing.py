"""Drawing a block of samples from all the shards.

Each shard is asked for its part by the counts last heard, and a few more. The samples are then
split by the counts that came with them, and a shard that gave too few is asked again. So a block
mostly costs one round of messages, and its split is as fresh as its rows. Where draws must be
repeatable, or no row may come twice in a batch, nothing is guessed: the first round only counts.
"""

import math
from typing import Any

import numpy as np

from raybuffer.core.read.splitting import Split, by_chance, distinct_sizes, fractions_of, shuffled
from raybuffer.core.ring.census import Census, total
from raybuffer.core.ring.limit import lacking, part_of_newest
from raybuffer.core.spec import Rows, Spec, Uniform, device_of
from raybuffer.service import protocol as p
from raybuffer.service.client.block import Block, Pool, Read
from raybuffer.service.client.client import Client
from raybuffer.service.client.news import News

# Of rows that are sent for one block, unless one batch is larger. From 32 MiB, the C library would
# take fresh pages for each.
BLOCK_BYTES = 28 << 20
_PLAIN = Rows(), Uniform()


def needs_no_shard(spec: Spec) -> bool:
    """Whether a reader can draw alone. A seed or a ratio needs the shard's generator or balance."""
    is_plain = (spec.view, spec.sampler) == _PLAIN and not device_of(spec.storage)
    is_unlimited = spec.limit.samples_per_insert is None and spec.limit.max_lag is None
    return is_plain and is_unlimited and spec.seed is None


class Drawing:
    def __init__(self, client: Client, news: News) -> None:
        self._client, self._news = client, news

    async def count(self, read: Read) -> list[Census]:
        return self._censuses(await self._ask(read, self._sizes_of([0] * self._client.shards)))

    async def draw(self, read: Read, batches: int | None = None) -> Block | Census:
        """Gives the counts, if they are too low. It spends no credit, and is not counted."""
        batches = batches or self.most_batches(read)
        # Reads that are under way together may all see one state, and must still differ.
        under_way = self._client.draws
        under_way.add(place := max(under_way, default=-1) + 1)
        try:
            while (outcome := await self._try(read, batches, place)) is None:
                pass
        finally:
            under_way.remove(place)
        return outcome

    def draw_mapped(self, read: Read) -> Block | None:
        """For any thread: the same without a message, where all is mapped and no shard decides."""
        client, n = self._client, read.n
        if (mappings := self.plain_mappings()) is None:
            return None
        if any(map(self._news.is_new, client.connections)):
            client.background.soon(self._news.claim, *client.connections)
            return None
        tails, sizes = zip(*(mapping.extent() for mapping in mappings), strict=True)
        if sum(sizes) < max(mappings[0].spec.limit.min_size, 1):
            return None
        if read.newest is not None:
            parts = [part_of_newest(read.newest, i, client.shards) for i in range(client.shards)]
            tails = tuple(
                t + max(s - part, 0) for t, s, part in zip(tails, sizes, parts, strict=True)
            )
            sizes = tuple(map(min, sizes, parts))
        batches, pools, held = self.most_batches(read), [], sum(sizes)
        split = by_chance(client.rng, np.array(sizes) / held, batches * n)
        for mapping, tail, size, used, places in zip(mappings, tails, sizes, *split, strict=True):
            if used:
                offsets = client.rng.random(used + read.spares * size // held) * size
                selection = mapping.rows_at(tail + offsets.astype(np.int64), 1 / held)
                pools.append(Pool(mapping.source, selection, mapping))
                pools[-1].used, pools[-1].places = used, places
        return Block(pools, read, batches)

    def plain_mappings(self) -> list[Any] | None:
        """Every shard's, if a reader can draw from them alone."""
        mappings = [self._client.mappings.get(index) for index in range(self._client.shards)]
        for each in mappings:
            if each is None or each.source.layout.outside or each.is_abandoned():
                return None
            if each.source.layout is not mappings[0].source.layout:  # type: ignore[union-attr]
                return None
        return mappings if needs_no_shard(mappings[0].spec) else None  # type: ignore[union-attr]

    def most_batches(self, read: Read) -> int:
        client, row_bytes, steps = self._client, 16, read.view.steps
        for each in client.connections if read.batches > 1 else ():
            steps = max(steps, each.reply.steps)
            if not (read.may_map and client.mappings.get(each.index, read.device)):
                row_bytes = max(row_bytes, each.reply.row_bytes)
        return max(min(read.batches, BLOCK_BYTES // (row_bytes * read.n * steps)), 1)

    def generator(self, read: Read, whole: Census, place: int = 0) -> np.random.Generator:
        """Seeded by the shards' own state, so that a read is the same whoever plans it."""
        if not read.is_repeatable or self._client.shards == 1:
            return self._client.rng
        return np.random.default_rng([whole.generator, whole.size, whole.made, place])

    async def _try(self, read: Read, batches: int, place: int) -> Block | Census | None:
        """None if a shard no longer had what it was counted to have."""
        client, spec, n = self._client, read.spec, read.n
        guess = self._guess(read, batches * n)
        pools: list[list[Pool]] = [[] for _ in guess]
        drawn = await self._ask(read, self._sizes_of(guess), pools)
        censuses = self._censuses(drawn)
        if lacking(spec, whole := total(censuses), n):
            return whole

        fractions, rng = fractions_of(censuses), self.generator(read, whole, place)
        if spec.sampler.is_distinct:
            sizes = distinct_sizes(rng, censuses, n, batches)
            split, missing = shuffled(rng, sizes), dict(enumerate(sizes.T.tolist()))
        else:
            split = by_chance(rng, fractions, batches * n)
            missing = self._sizes_of(_shortfalls(split, pools))
        if missing := {index: sizes for index, sizes in missing.items() if any(sizes)}:
            await self._ask(read, missing, pools)
            if any(_shortfalls(split, pools)):
                return None
        if read.may_map:
            await client.mappings.follow({i: each.token for i, each in drawn.items()}, read.device)
        return Block(_arranged(pools, split, fractions), read, batches)

    async def _ask(
        self, read: Read, sizes: dict[int, list[int]], pools: Any = None
    ) -> dict[int, p.Drawn]:
        """Adds what is drawn to each shard's pools."""
        client, requests = self._client, {}
        view = None if read.view == read.spec.view else vars(read.view)
        mappings = {i: client.mappings.get(i, read.device) if read.may_map else None for i in sizes}
        for index, mapping in mappings.items():
            spares = math.ceil(read.spares / client.shards) if mapping else 0
            terms = read.slots, read.fields, read.newest, read.version
            token = mapping.token if mapping else None
            requests[index] = p.Draw(sizes[index], spares, view, token, *terms)
        drawn = await client.ask_each(requests)
        await self._news.catch_up(client.connections)
        for index, each in drawn.items():
            if each.samples is not None:
                pools[index].append(Pool.of(each.samples, mappings[index], each.arena_bytes))
        return drawn

    def _guess(self, read: Read, samples: int) -> list[int]:
        """A wrong guess moves the shards' generators. With one shard, none is wrong."""
        spec, known = read.spec, [each.census for each in self._client.connections]
        may_guess = not read.is_repeatable or len(known) == 1
        if not may_guess or spec.sampler.is_distinct or lacking(spec, total(known), read.n):
            return [0] * len(known)
        expected = samples * fractions_of(known)
        # Three deviations to spare, unless that would be much to send for nothing.
        extra = np.minimum(3 * np.sqrt(expected * (1 - expected / samples)), expected / 4)
        return (expected + extra).round().astype(int).tolist()

    def _sizes_of(self, sizes: list[int]) -> dict[int, list[int]]:
        return {index: [size] for index, size in enumerate(sizes)}

    def _censuses(self, drawn: dict[int, p.Drawn]) -> list[Census]:
        connections = self._client.connections
        return [drawn[c.index].census if c.index in drawn else c.balance for c in connections]


def _shortfalls(split: Split, pools: list[list[Pool]]) -> list[int]:
    had = (sum(pool.used for pool in own) for own in pools)
    return [max(size - have, 0) for size, have in zip(split.sizes, had, strict=True)]


def _arranged(pools: list[list[Pool]], split: Split, fractions: np.ndarray) -> list[Pool]:
    """Gives each pool its places, and each sample its chance among those of all the shards."""
    arranged = []
    for own, size, places, fraction in zip(pools, *split, fractions.tolist(), strict=True):
        start = 0
        for pool in own if size else ():
            pool.used = min(pool.used, size - start)
            if places is not None:
                pool.places = places[start : start + pool.used]
                chances = pool.selection.probabilities * fraction
                pool.selection = pool.selection._replace(probabilities=chances)
            arranged.append(pool)
            start += pool.used
    chances = [pool.selection.probabilities for pool in arranged]
    if not all(type(each) is float and math.isclose(each, chances[0]) for each in chances):
        for pool, each in zip(arranged, chances, strict=True):
            every = np.broadcast_to(each, pool.selection.ids.shape)
            pool.selection = pool.selection._replace(probabilities=every)
    return arranged
