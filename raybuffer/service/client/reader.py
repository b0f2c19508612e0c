"""`batches()` on a handle: batches are drawn in blocks, and the next block is already under way."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from raybuffer.core.batch import Batch
from raybuffer.core.read.batches import Batches
from raybuffer.core.spec import Spec, device_of
from raybuffer.service import protocol as p
from raybuffer.service.client.background import Errand
from raybuffer.service.client.block import Block, Read
from raybuffer.service.client.client import SILENCE_SECONDS, Client
from raybuffer.service.client.mappings import may_map
from raybuffer.service.client.news import News
from raybuffer.service.client.planner import Outcome, Planner, why_waiting
from raybuffer.service.client.sender import Sender
from raybuffer.service.wait import Wait

logger = logging.getLogger("raybuffer")

# By default a block is what the reader uses in this time, so a slow learner gets fresh draws and a
# fast one spreads a round of messages over many. At most two blocks are drawn ahead.
BLOCK_SECONDS = 0.025
MOST_BATCHES = 256
MOST_PRIORITIZED_BATCHES = 64
_BLOCKS_UNMAPPED = 8  # after rows were evicted faster than they could be copied
_LEASE_SPENT_AHEAD = 0.1  # the most of its lease that a batch may spend before it is asked for
_WAIT_SECONDS = 1  # that an errand waits for rows, so that none outlives its caller for long


class Reader(Batches):
    """A batch leaves its block only as it is returned, so an interrupted wait loses none."""

    def __init__(
        self,
        client: Client,
        sender: Sender,
        news: News,
        read: Read,
        prefetch: int | None,
        device: str | None,
        timeout: float | None,
    ) -> None:
        super().__init__(device)
        spec: Spec = read.spec
        self._client, self._sender, self._news = client, sender, news
        self._planner, self._timeout = Planner(client, sender, news), timeout
        self._prefetch = 0 if prefetch is None and spec.sampler.takes_rows else prefetch
        self._most = MOST_PRIORITIZED_BATCHES if spec.sampler.uses_priorities else MOST_BATCHES
        self._id = secrets.randbits(62)
        self._read = read._replace(
            holder=self._id,
            is_repeatable=spec.seed is not None,
            may_map=may_map() and not spec.sampler.takes_rows,
            device=self._device if device_of(spec.storage) else None,
        )
        self._block: Block | None = None
        self._outdated: tuple[Block, ...] = ()  # too old to give, newest first
        self._errand: Errand[Outcome] | None = None
        self._closing: Errand[None] | None = None
        self._is_ahead = False  # whether the errand was started before its block was needed
        self._asked_at = 0.0  # when the errand was started
        self._may_ask_ahead = False
        self._size, self._spares, self._blocks_unmapped, self._began = 1, 0, 0, 0.0
        self._lock = threading.RLock()
        client.background.soon(client.readers.add, self)

    def __next__(self) -> Batch:
        wait = None
        while not self._is_closed:
            with self._lock:
                batch, block = self._peek(), self._block
                given = block.given if block else 0
                if batch is None:
                    errand = self._advance(wait := wait or Wait(self._timeout))
            if batch is not None:
                # Ctrl-C can come as the lock is released, but neither it nor a thread after that.
                if block is not None and block.given == given and not self._is_closed:
                    block.given += 1
                    return batch
            elif errand and wait and not errand.wait(SILENCE_SECONDS):
                wait.check(self._client.why_silent)
        raise StopIteration

    async def __anext__(self) -> Batch:
        wait = None
        while not self._is_closed:
            with self._lock:
                if (batch := self._peek()) is not None:
                    self._block.given += 1  # type: ignore[union-attr]
                    return batch
                errand = self._advance(wait := wait or Wait(self._timeout))
            if errand is not None and not await errand.wait_async(SILENCE_SECONDS):
                wait.check(self._client.why_silent)
        raise StopAsyncIteration

    def close(self) -> None:
        """May be repeated, by a caller that was interrupted."""
        with self._lock:
            if not self._is_closed:
                work = partial(self._give_back, (self._block, *self._outdated), self._errand)
                self._closing, self._is_closed = Errand(self._client.background, work), True
            if (closing := self._closing) is not None and self._client.ended is None:
                closing.wait(SILENCE_SECONDS)
            self.release()

    def release(self) -> None:
        """Lets go of the shards' memory."""
        self._block = self._errand = self._closing = None
        self._outdated = ()

    def loan(self) -> tuple[int, int] | None:
        """Under a ratio, the samples that it has paid for and not used, in case it dies."""
        if self._is_closed or self._read.spec.limit.samples_per_insert is None:
            return None
        errand = self._errand
        blocks = self._block, *self._outdated, errand.outcome() if errand else None
        return self._id, sum(each.unused for each in blocks if isinstance(each, Block))

    # A mix copies from the block itself, and counts each batch that it gives in `block.given`.

    def _wait_for_block(self, began: float) -> None:
        for errand, wait in self._steps_to_a_block(began):
            if not errand.wait(SILENCE_SECONDS):
                wait.check(self._client.why_silent)

    async def _await_block(self, began: float) -> None:
        for errand, wait in self._steps_to_a_block(began):
            if not await errand.wait_async(SILENCE_SECONDS):
                wait.check(self._client.why_silent)

    def _steps_to_a_block(self, began: float) -> Iterator[tuple[Errand[Outcome], Wait]]:
        """The timeout counts from `began`."""
        wait = Wait(self._timeout)
        wait.began = began
        while True:
            with self._lock:
                if self._is_closed or self._current_block():
                    return
                errand = self._advance(wait)
            if errand is not None:
                yield errand, wait

    def _current_block(self) -> Block | None:
        """The one that has the next batch, if that has been drawn."""
        if self._client.ended is not None or self._news.untold:
            self._client.check()
            self._news.tell()
        if (block := self._block) is None or block.given == block.batches:
            return None
        if block.version != self._sender.version:
            self._block, self._outdated = None, (block, *self._outdated)
            return None
        if self._may_ask_ahead:
            self._ask_ahead(block.batches - block.given - 1)
        return block

    def _give_up(self, block: Block) -> None:
        """Its rows changed faster than they could be copied."""
        self._block, self._blocks_unmapped = None, _BLOCKS_UNMAPPED
        self._spares = max(self._spares, 2 * block.evicted)
        self._client.background.soon(self._planner.undo, self._read, block)

    def _peek(self) -> Batch | None:
        if (block := self._current_block()) is None:
            return None
        is_gathered = block.is_mapped and self._read.device is not None
        if (batch := self._beside_the_learner(block.peek) if is_gathered else block.peek()) is None:
            self._give_up(block)
        return batch if batch is None or self._device is None else self._moved(batch)

    def _ask_ahead(self, left: int) -> None:
        batches = self._size if self._prefetch is None else min(self._size, self._prefetch - left)
        if batches > 0:
            self._may_ask_ahead = False
            self._ask(self._next_read(batches, left), None)

    def _advance(self, wait: Wait) -> Errand[Outcome] | None:
        """Takes a step towards the next block. Gives the errand to wait for, if there is one."""
        self._client.check()
        self._adapt()
        if (errand := self._errand) is None:
            if self._outdated:  # only now, so that a queue's samples go back in order
                self._client.background.soon(self._undo_all, self._outdated)
                self._outdated = ()
            most = self._size if self._prefetch is None else min(self._size, self._prefetch + 1)
            read = self._next_read(most, 0)
            is_plain = read.may_map and self._sender.is_idle
            if not (block := is_plain and self._planner.drawing.draw_mapped(read)):
                return self._ask(read, min(max(wait.left(), 0), _WAIT_SECONDS))
            self._sender.tally(p.Tally(block.unused, ids=block.pools[0].selection.ids[:64]))
            self._open(block)
        elif not errand.is_done():
            return errand
        elif isinstance(outcome := errand.outcome(), Block):
            if self._is_short_of_lease(wait):
                self._errand, self._outdated = None, (outcome, *self._outdated)
            else:
                self._open(outcome)
        else:
            self._errand = None
            seen: Any = errand.result()
            if not self._is_ahead:
                wait.check(partial(why_waiting, self._read, seen))
        return None

    def _is_short_of_lease(self, wait: Wait) -> bool:
        """Whether the errand's batch might go to another reader while this one still used it."""
        queue: Any = self._read.spec.sampler
        age = wait.began - self._asked_at
        return self._read.consumer is not None and age > _LEASE_SPENT_AHEAD * queue.lease

    def _undo_all(self, blocks: tuple[Block, ...]) -> None:
        """May be repeated, by a caller that was interrupted."""
        for block in blocks:
            self._planner.undo(self._read, block)
            block.given = block.batches

    def _next_read(self, batches: int, left: int) -> Read:
        read, has_ratio = self._read, self._read.spec.limit.samples_per_insert is not None
        return read._replace(
            batches=batches,
            may_map=read.may_map and not self._blocks_unmapped,
            spares=self._spares,
            version=self._sender.version,
            loan=(self._id, left * read.n) if has_ratio else None,
        )

    def _ask(self, read: Read, patience: float | None) -> Errand[Outcome]:
        planner = self._planner

        async def attempt() -> Outcome:
            outcome = await planner.attempt(read)
            if patience and not isinstance(outcome, Block):
                await planner.wait(read, outcome, patience)
            return outcome

        self._is_ahead, self._asked_at = patience is None, time.monotonic()
        errand = self._errand = Errand(self._client.background, attempt)
        errand.start()
        return errand

    def _open(self, block: Block) -> None:
        self._block, self._errand = block, None
        self._began, self._blocks_unmapped = time.monotonic(), max(self._blocks_unmapped - 1, 0)
        is_mapped = self._read.may_map and not self._blocks_unmapped
        draws_alone = is_mapped and self._sender.is_idle and self._planner.drawing.plain_mappings()
        self._may_ask_ahead = self._prefetch != 0 and not draws_alone

    def _adapt(self) -> None:
        """Sizes the next blocks by how the last one went."""
        if (block := self._block) is None:
            return
        if self._prefetch is None:
            pace = block.batches * BLOCK_SECONDS / max(time.monotonic() - self._began, 1e-6)
            self._size = max(min(int(pace), 2 * self._size, self._most), 1)
        else:
            self._size = max(-(-self._prefetch // 2), 1)
        self._spares = max(3 * block.evicted, self._spares * 7 // 8, 64 * block.is_mapped)
        self._block = None

    async def _give_back(self, held: tuple[Any, ...], errand: Errand[Outcome] | None) -> None:
        """The credit of what was drawn ahead returns. Rows that it was told to prefetch do not,
        unless they are only on lease."""
        spec, ahead = self._read.spec, None
        if errand is not None:
            await asyncio.wait([errand.task()])
            ahead = self._planner.salvage(errand.task())
        blocks = [each for each in (*held, ahead) if isinstance(each, Block) and each.unused]
        unused = sum(each.unused for each in blocks)
        if not spec.sampler.takes_rows:
            self._planner.refund(unused, (self._id, 0) if spec.limit.samples_per_insert else None)
            await self._sender.settle()
        elif self._read.consumer is not None or not self._prefetch:
            for each in blocks:
                self._planner.undo(self._read, each)
        elif unused:
            logger.warning("%d samples that were prefetched from the queue are dropped.", unused)
        if self._read.consumer is not None:
            self._planner.borrowing.recall(self._read)
            await self._sender.settle()
