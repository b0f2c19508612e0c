"""`batches()` on a handle: one call draws a block of batches, and the next is already under way.

From a shard on this machine only the samples' ids and slots come back, and the reader copies the
rows out of the shard's memory itself.
"""

import asyncio
import contextlib
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import ray

from raybuffer.core.batch import Batch
from raybuffer.core.errors import Closed, DataLost, NotReady
from raybuffer.core.read.batches import Batches
from raybuffer.core.spec import device_of
from raybuffer.service import ticker
from raybuffer.service.block import Block
from raybuffer.service.channel import WHY_SILENT, result_of
from raybuffer.service.mapping import Mapping, map_or_explain, may_map
from raybuffer.service.recipe import is_up
from raybuffer.service.shard.leases import RENEW_SECONDS
from raybuffer.service.wait import ASK_SECONDS, Wait
from raybuffer.service.wire import Caller, Draw, Share

if TYPE_CHECKING:
    from raybuffer.service.handle import Handle

logger = logging.getLogger("raybuffer")

# By default a block is what the reader uses in this time, so a slow learner gets fresh draws and a
# fast one spreads a call over many. At most two blocks are drawn ahead.
BLOCK_SECONDS = 0.025
MOST_BATCHES = 256
MOST_PRIORITIZED_BATCHES = 64
_BLOCKS_BY_CALL = 8  # after rows were evicted faster than they could be copied


class Reader(Batches):
    def __init__(
        self,
        handle: "Handle",
        n: int,
        prefetch: int | None,
        device: str | None,
        timeout: float | None,
    ) -> None:
        super().__init__(self._next, device)
        self._handle, self._link, self._n, self._timeout = handle, handle._link, n, timeout
        spec = handle._spec
        self._is_queue = spec.sampler.takes_rows
        self._prefetch = 0 if prefetch is None and self._is_queue else prefetch
        self._most = MOST_PRIORITIZED_BATCHES if spec.sampler.uses_priorities else MOST_BATCHES
        self._id = secrets.randbits(63)
        # Under a ratio one shard keeps track of this reader's unused credit, in case it dies.
        self._home = None if spec.limit.samples_per_insert is None else self._link.lead()
        self._may_map = may_map() and not self._is_queue
        self._mappings: dict[int, Mapping] = {}
        self._tried: dict[int, Any] = {}
        self._blocks_by_call = self._spares = 0
        self._block: Block | None = None
        self._call: tuple[int, Any] | None = None  # its lead and its ref
        self._size, self._began = 1, 0.0
        self._lock = threading.RLock()
        self._unclaimed: deque[asyncio.Future[Any]] = deque()
        self._link.readers.add(self)
        if self._home is not None:
            ticker.repeat(RENEW_SECONDS, self._renew)

    async def __anext__(self) -> Batch:
        if self._is_closed:
            raise StopAsyncIteration
        # Kept until it is delivered, so that a cancelled wait loses none of a queue's rows.
        if not self._unclaimed:
            self._unclaimed.append(asyncio.ensure_future(asyncio.to_thread(self._next_or_none)))
        waited = self._unclaimed[0]
        try:
            batch = await asyncio.shield(waited)
        finally:
            if waited.done():
                self._unclaimed.popleft()
        if batch is None:
            raise StopAsyncIteration
        return self._moved(batch)  # here, since each thread has its own current CUDA stream

    def _next_or_none(self) -> Batch | None:
        try:
            return self._next()
        except StopIteration:
            return None

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            if not self._link.is_closed and ray.is_initialized():
                with self._keeping_news(), contextlib.suppress(Closed):
                    self._give_back()
            self.release()

    def release(self) -> None:
        """Lets go of the shards' memory."""
        with self._lock:
            for mapping in self._mappings.values():
                mapping.close()
            self._block, self._call, self._mappings = None, None, {}

    def _next(self) -> Batch:
        with self._lock:
            self._link.check()
            while True:
                block = self._block
                if block is None or not block.left:
                    block = self._block = self._receive()
                batch = block.next()
                if batch is not None:
                    if self._call is None and self._prefetch != 0:
                        with self._keeping_news():
                            self._ask_ahead(block.left)
                    return batch
                self._blocks_by_call = _BLOCKS_BY_CALL
                self._spares = max(self._spares, 2 * block.casualties)
                self._give_back()

    @contextlib.contextmanager
    def _keeping_news(self) -> Iterator[None]:
        """Leaves news of a loss to the handle's next call, when this one must not fail."""
        try:
            yield
        except DataLost as news:
            self._link.news.append(str(news))

    def _ask_ahead(self, left: int) -> None:
        batches = self._size if self._prefetch is None else min(self._size, self._prefetch - left)
        if batches > 0:
            self._ask(batches, 0.0, left)

    def _ask(self, batches: int, timeout: float, left: int) -> None:
        link, mapped = self._link, None
        if self._blocks_by_call:
            self._blocks_by_call -= 1
        elif self._mappings:
            mapped = {shard: mapping.token for shard, mapping in self._mappings.items()}
        loan = None if self._home is None else (self._id, left * self._n)
        request = Draw(self._n, None, timeout, None, False, batches, mapped, self._spares, loan)
        lead = link.lead(self._home)

        def read(caller: Caller, change: Any) -> Any:
            return self._handle._read(lead, "draw", caller, request, change)

        self._call = lead, link.carrying_updates(lead, read)

    def _receive(self) -> Block:
        self._adapt()
        wait = Wait(self._timeout)
        patience = ASK_SECONDS if self._timeout is None else min(self._timeout, ASK_SECONDS)
        while not self._is_closed:
            is_ahead = self._call is not None
            if not is_ahead:
                most = self._size if self._prefetch is None else min(self._size, self._prefetch + 1)
                self._ask(most, patience, 0)
            try:
                if shares := self._collect(wait):
                    return self._open(shares)
            except NotReady as refusal:
                if self._call is not None or not is_ahead:
                    patience = min(wait.check_after(refusal), ASK_SECONDS)
        raise StopIteration

    def _collect(self, wait: Wait) -> list[Share] | None:
        """The outcome of the call under way. None if it was given up, or is still under way."""
        assert self._call is not None
        lead, ref = self._call
        try:
            shares = result_of(ref, 2 * ASK_SECONDS)
        except BaseException as error:
            if isinstance(error, Exception) and ray.wait([ref], timeout=0, fetch_local=False)[0]:
                self._call = None
                return result_of(ref)
            if not isinstance(error, NotReady):
                raise  # an interrupt: the call is kept, since it may hold a queue's rows
            if (
                not self._is_queue
                and not is_up(self._link.actors[lead])
                and self._link.lead() != lead
            ):
                self._call = None
                self._link.abandon(ref)
            wait.check(lambda: f"Shard {lead} has not answered. {WHY_SILENT}")
            return None
        self._call = None
        return shares

    def _adapt(self) -> None:
        """Sizes the next blocks by how the last one went."""
        if (block := self._block) is None:
            return
        if self._prefetch is None:
            pace = block.batches * BLOCK_SECONDS / max(time.monotonic() - self._began, 1e-6)
            self._size = max(min(int(pace), 2 * self._size, self._most), 1)
        else:
            self._size = max(-(-self._prefetch // 2), 1)
        self._spares = max(
            3 * block.casualties, self._spares * 7 // 8, 64 if block.is_mapped else 0
        )
        self._block = None

    def _open(self, shares: list[Share]) -> Block:
        block = Block(shares, self._mappings, self._handle._spec, self._n, self._handle._beta())
        for share in shares if self._may_map else ():
            if share.packed is not None and self._tried.get(share.shard) != share.token:
                self._tried[share.shard] = share.token
                self._map(share.shard)
        self._began = time.monotonic()
        return block

    def _map(self, shard: int) -> None:
        gpu = None
        if self._device is not None and device_of(self._handle._spec.storage):
            from raybuffer.service import cuda_ipc

            gpu = cuda_ipc.identity(self._device)
        if old := self._mappings.pop(shard, None):
            old.close()
        actor, service = self._link.actors[shard], self._handle._recipe.token
        try:
            where = result_of(actor.whereabouts.remote(gpu), 2 * ASK_SECONDS)
            if mapping := map_or_explain(where, self._device, actor, service):
                self._mappings[shard] = mapping
        except (NotReady, FileNotFoundError):
            del self._tried[shard]

    def _give_back(self) -> None:
        """Drops what was drawn ahead, and returns its credit."""
        unused = self._block.left * self._n if self._block else 0
        self._block = None
        try:
            if self._call is not None:
                (_, ref), self._call = self._call, None
                unused += sum(len(share.selection.ids) for share in result_of(ref, 2 * ASK_SECONDS))
        except NotReady:
            self._link.abandon(ref)
        finally:
            if not self._is_queue and (unused or self._home is not None):
                self._link.channel.change(self._link.lead(self._home), "refund", self._id, unused)
            elif unused:
                logger.warning(
                    "%d samples that were prefetched from the queue are dropped.", unused
                )

    def _renew(self) -> bool:
        if self._is_closed or self._link.is_closed or self._home is None:
            return False
        block, home = self._block, self._link.actors[self._home]
        held, asked = block.left if block else 0, self._size if self._call else 0
        if is_up(home):
            home.renew.remote(None, (self._id, held * self._n, asked * self._n))
        return True
