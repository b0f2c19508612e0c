"""When a read may go ahead, and what it costs. `sample` and `batches()` both read through here."""

import asyncio
import time
import weakref
from functools import partial
from typing import Any

import numpy as np

from raybuffer.core.errors import DataLost
from raybuffer.core.read.splitting import distinct_sizes, shuffled
from raybuffer.core.ring.census import Census, total
from raybuffer.core.ring.limit import batches_allowed, lacking
from raybuffer.core.ring.reasons import why_read_waits
from raybuffer.core.spec import Spec
from raybuffer.service import protocol as p
from raybuffer.service.client.admission import is_limited
from raybuffer.service.client.block import Block, Pool, Read
from raybuffer.service.client.borrowing import Borrowing
from raybuffer.service.client.client import Client
from raybuffer.service.client.drawing import Drawing
from raybuffer.service.client.news import News
from raybuffer.service.client.sender import Sender
from raybuffer.service.wait import Wait

# A block, or the counts that stood in its way.
Outcome = Block | Census

_FOR_EVER = 1e9  # seconds. With None, `wait_for` would join a line a turn earlier than the others.


class Planner:
    def __init__(self, client: Client, sender: Sender, news: News) -> None:
        self._client, self._sender, self._news = client, sender, news
        self.drawing = Drawing(client, news)
        self.borrowing = Borrowing(client, sender, news)
        self._lines: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()

    async def insist(self, attempt: Any, read: Read, wait: Wait) -> Block:
        """Repeats an attempt until it gives a block. It is undone if it is given up."""
        client = self._client
        while True:
            task = client.background.spawn(attempt(read))
            try:
                outcome = await client.answered(task, wait)
            except BaseException:
                task.add_done_callback(partial(self._undo_attempt, read))
                raise
            if isinstance(outcome, Block):
                return outcome
            await self.wait(read, outcome, wait.check(partial(why_waiting, read, outcome)))

    async def attempt(self, read: Read) -> Outcome:
        """The whole read, if it can go ahead now."""
        if read.is_paid:
            return await self.drawing.draw(read)
        if not is_limited(read.spec):
            await self._sender.pass_held()
            outcome = await self.drawing.draw(read)
            if isinstance(outcome, Block):
                self._sender.tally(p.Tally(outcome.unused))
            return outcome
        paid = await self.reserve(read)
        if isinstance(paid, Census) or read.spec.sampler.takes_rows:
            return paid
        outcome = Census()
        try:
            outcome = await self.drawing.draw(read, paid.batches)
        finally:
            if not isinstance(outcome, Block):
                self.refund(paid.unused, read.loan)
        return outcome

    async def reserve(self, read: Read) -> Outcome:
        """Takes a queue's rows, or a ratio's credit. The second is a block without samples."""
        await self._sender.pass_held()
        if read.consumer is not None:
            return await self._tell_writers(read, await self.borrowing.lease(read))
        async with self._client.turn():
            outcome = await (self._take if read.spec.sampler.takes_rows else self._pay)(read)
            return await self._tell_writers(read, outcome)

    async def _tell_writers(self, read: Read, outcome: Outcome) -> Outcome:
        """They make way for a reader that lacks rows, even for one that only polls."""
        client = self._client
        if isinstance(outcome, Census) and (short := lacking(read.spec, outcome, read.n)):
            await client.ask_first(p.Want(outcome.drawable + short, read.consumer))
        elif isinstance(outcome, Block) and client.known().for_consumer(read.consumer).wanted:
            client.first_up().ask(p.Want(0, read.consumer))
        return outcome

    async def reserve_in_line(self, read: Read, wait: Wait) -> Block:
        """Reads of one size are served oldest first. One whose time is up has its last try."""
        line = self._lines.setdefault((read.consumer, read.n), asyncio.Lock())
        try:
            await asyncio.wait_for(line.acquire(), min(wait.left(), _FOR_EVER))
        except asyncio.TimeoutError:
            return await self.insist(self.reserve, read, wait)
        try:
            return await self.insist(self.reserve, read, wait)
        finally:
            line.release()

    async def wait(self, read: Read, seen: Census, seconds: float) -> None:
        """Until the read may be able to go ahead. It takes nothing, and so can be abandoned."""
        client, spec, began = self._client, read.spec, time.monotonic()
        wanted = client.known().for_consumer(read.consumer).wanted

        def may_be_ready(whole: Census) -> bool:
            now = whole.for_consumer(read.consumer)
            if now.wanted < wanted or any(map(self._news.is_new, client.connections)):
                return True
            if read.view != spec.view or read.newest:  # whose samples the counts do not show
                return (now.size, now.made, now.drawn) != (seen.size, seen.made, seen.drawn)
            if read.is_paid:
                return not lacking(spec, now, read.n)
            return batches_allowed(spec, self._with_leftovers(now), read.n, 1) > 0

        await client.until(may_be_ready, seconds)
        self._sender.tally(p.Tally(read_wait_seconds=time.monotonic() - began))

    def _undo_attempt(self, read: Read, task: Any) -> None:
        if (block := self.salvage(task)) is not None and not read.is_paid:
            self.undo(read, block)

    def salvage(self, task: Any) -> Block | None:
        """For a finished attempt that no caller waits for. Its news is left to the next call."""
        outcome = None if task.cancelled() else task.exception() or task.result()
        if isinstance(outcome, DataLost):
            self._news.untold.append(str(outcome))
        return outcome if isinstance(outcome, Block) else None

    def undo(self, read: Read, block: Block) -> None:
        """Gives back what no caller has had of a block."""
        if read.consumer is not None:
            self.borrowing.give_back(read, block.unused_pools())
        elif read.spec.sampler.takes_rows:
            self._client.leftovers[:0] = block.unused_pools()
            self._client.changed.notify()
        elif block.unused:
            self.refund(block.unused, None)

    def refund(self, samples: int, loan: tuple[int, int] | None) -> None:
        self._sender.flush()
        self._client.bookkeeper().ask(p.Tally(-samples))
        if loan is not None:
            self._client.lender.ask(p.Tally(loan=loan))

    async def _pay(self, read: Read) -> Outcome:
        client, whole = self._client, total(await self.drawing.count(read))
        batches = batches_allowed(read.spec, whole, read.n, self.drawing.most_batches(read))
        if not batches:
            return whole
        loan = read.loan and (read.loan[0], read.loan[1] + batches * read.n)
        bookkeeper = client.bookkeeper()
        tally = p.Tally(batches * read.n, loan=loan if bookkeeper is client.lender else None)
        await client.ask_each({bookkeeper.index: tally})
        return Block([], read, batches)

    async def _take(self, read: Read) -> Outcome:
        """What is taken joins the leftovers at once, so that no failure here loses a row."""
        client, spec, n = self._client, read.spec, read.n
        while True:
            censuses = await self.drawing.count(read)
            self._drop_stale(spec)
            whole = self._with_leftovers(total(censuses))
            most = self.drawing.most_batches(read) if client.shards == 1 else 1
            if not (batches := batches_allowed(spec, whole, n, most)):
                return whole
            rng = self.drawing.generator(read, whole)
            if (missing := batches * n - self._left()) > 0:
                sizes = distinct_sizes(rng, censuses, missing, 1)[0].tolist()
                asked = zip(client.connections, sizes, strict=True)
                takes = [each.ask(p.Take(size)) for each, size in asked if size]
                results = [await take for take in takes]
                client.leftovers += [Pool.of(r) for r in results if isinstance(r, p.Samples)]
                for result in results:
                    p.unwrap(result)
                self._drop_stale(spec)  # another read may have given some back meanwhile
            if self._left() >= batches * n:  # or this reader's turn ran out, and another came
                pools = self._oldest_leftovers(batches * n)
                mixer = rng if client.shards > 1 else None
                split = shuffled(mixer, np.array([[pool.used for pool in pools]]))
                for pool, places in zip(pools, split.places, strict=True):
                    pool.places = places
                return Block(pools, read, batches)

    def _drop_stale(self, spec: Spec) -> None:
        """Leftovers have left their shards, and so must expire here."""
        version, leftovers = self._sender.version, self._client.leftovers
        if version is None or spec.limit.max_lag is None or not (before := self._left()):
            return
        least = version - spec.limit.max_lag
        for index, pool in enumerate(leftovers):
            is_fresh = pool.selection.labels["_versions"] >= least
            leftovers[index] = Pool(pool.source, pool.selection.take(is_fresh))
        leftovers[:] = [pool for pool in leftovers if pool.used]
        if expired := before - self._left():
            self._sender.tally(p.Tally(expired=expired))

    def _left(self) -> int:
        return sum(pool.used for pool in self._client.leftovers)

    def _with_leftovers(self, whole: Census) -> Census:
        return whole._replace(asked=whole.drawable + self._left())

    def _oldest_leftovers(self, samples: int) -> list[Pool]:
        leftovers, pools = self._client.leftovers, []
        while samples:
            source, selection = leftovers[0].source, leftovers[0].selection
            rest = Pool(source, selection.take(slice(samples, None)))
            leftovers[:1] = [rest] if rest.used else []
            pools.append(Pool(source, selection.take(slice(samples))))
            samples -= pools[-1].used
        return pools


def why_waiting(read: Read, seen: Census) -> str:
    return why_read_waits(read.spec, read.view, seen, read.n, read.consumer)
