"""Taking a consumer's samples on lease from all the shards, and giving them back."""

import numpy as np

from raybuffer.core.read.splitting import by_owner
from raybuffer.core.ring.census import Census
from raybuffer.core.ring.limit import lacking
from raybuffer.service import protocol as p
from raybuffer.service.client.block import Block, Pool, Read
from raybuffer.service.client.client import Client
from raybuffer.service.client.news import News
from raybuffer.service.client.sender import Parcel, Sender


class Borrowing:
    def __init__(self, client: Client, sender: Sender, news: News) -> None:
        self._client, self._sender, self._news = client, sender, news

    async def lease(self, read: Read) -> Block | Census:
        """One whole batch, or else the counts as its consumer sees them."""
        client = self._client
        while True:
            if client.shards == 1:  # which checks and lends in one step
                owners = np.zeros(read.n, np.int32)
                block = await self._lease(read, owners, max(read.n, read.spec.limit.min_size))
            else:
                async with client.turn():
                    owners = await self._owners_of_oldest(read)
                    block = await self._lease(read, owners, 0) if len(owners) else None
            if block is not None:
                self._news.claim(*client.connections)
                return block
            await self._sender.settle()  # what it gave back is then counted
            await self._news.catch_up(client.connections)
            if lacking(read.spec, seen := client.known().for_consumer(read.consumer), read.n):
                return seen

    def give_back(self, read: Read, pools: list[Pool]) -> None:
        if pools:
            assert read.consumer is not None
            ids = np.concatenate([pool.selection.ids for pool in pools])
            self._send(p.GiveBack(read.consumer, read.holder, ids))

    def recall(self, read: Read) -> None:
        self._send(p.Recall(read.holder))

    def _send(self, change: p.Change) -> None:
        """By the handle's sender, so that it comes after the handle's acknowledgements."""
        self._sender.send(Parcel(change, lambda _: None))

    async def _owners_of_oldest(self, read: Read) -> np.ndarray:
        """The shard of each sample for the batch, in order. It is empty if too few are ready."""
        client = self._client
        assert read.consumer is not None
        peeked = await client.ask_each(
            dict.fromkeys(range(client.shards), p.Peek(read.consumer, read.n))
        )
        times = [each.times for each in peeked.values()]
        owners = np.repeat(np.array(list(peeked), np.int32), [len(each) for each in times])
        seen = client.known().for_consumer(read.consumer)
        if len(owners) < read.n or lacking(read.spec, seen, read.n):
            return owners[:0]
        return owners[np.argsort(np.concatenate(times), kind="stable")[: read.n]]

    async def _lease(self, read: Read, owners: np.ndarray, least: int) -> Block | None:
        """None if a shard had too few. What the others lent then goes back."""
        client, split = self._client, by_owner(owners, self._client.shards)
        assert read.consumer is not None
        asked = {}
        for index in np.flatnonzero(split.sizes).tolist():
            size = split.sizes[index]
            terms = size, max(size, least), read.fields, read.version
            asked[index] = client.connections[index].ask(
                p.Lease(read.consumer, read.holder, *terms)
            )
        pools: list[Pool] = []
        block = None
        try:
            for index, answer in asked.items():
                if isinstance(lent := await answer, p.Samples):
                    client.borrowed.add(index)
                    pools.append(Pool.of(lent))
                    pools[-1].places = split.places[index] if len(asked) > 1 else None
            for answer in asked.values():
                p.unwrap(answer.result())
            if sum(pool.used for pool in pools) == read.n:
                block = Block(pools, read, 1)
        finally:
            if block is None:
                self.give_back(read, pools)
        return block
