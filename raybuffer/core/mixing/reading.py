"""`batches()` on a mix.

Nothing is taken until every source is ready. A handle's next samples are copied, but stay in its
reader's block until the mixed batch is returned. So that reader still answers for them: it gives
them back when it is closed, and puts them aside after `set_version`.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from raybuffer.core.batch import Batch
from raybuffer.core.buffer import Buffer
from raybuffer.core.errors import NotReady
from raybuffer.core.mixing.mixer import Mixer
from raybuffer.core.read.batches import Batches
from raybuffer.core.read.parts import Part
from raybuffer.core.spec import View
from raybuffer.core.views.selection import Selection

_Drawn = list[Any]  # each feed's parts, once it has given them


class _Outrun(Exception):
    """A handle's rows changed faster than they could be copied, and it must draw again."""


class MixedBatches(Batches):
    def __init__(
        self, mixer: Mixer, readers: Sequence[Batches], newest: int | None, device: str | None
    ) -> None:
        """`readers` has the `batches()` of each of the mixer's feeds."""
        super().__init__(device)
        self._mixer, self._feeds, self._newest = mixer, mixer.feeds, newest
        self._readers: Sequence[Any] = readers
        buffers = dict(enumerate(feed.buffer for feed in self._feeds))
        self._served = [at for at, buffer in buffers.items() if not isinstance(buffer, Buffer)]
        # Queues are drawn last, since putting their rows back is slow.
        local = [at for at in buffers if at not in self._served]
        self._local = sorted(local, key=lambda at: buffers[at]._spec.sampler.takes_rows)
        self._ahead: list[Batch] = []  # last first
        self._mixed_from: list[Any] = []  # the blocks that those came from
        self._lock = threading.RLock()

    def __next__(self) -> Batch:
        began = time.monotonic()
        while not self._is_closed:
            if isinstance(outcome := self._attempt(), Batch):
                return outcome
            with self._naming(outcome):
                self._readers[outcome]._wait_for_block(began)
        raise StopIteration

    async def __anext__(self) -> Batch:
        began = time.monotonic()
        while not self._is_closed:
            if isinstance(outcome := self._attempt(), Batch):
                return outcome
            with self._naming(outcome):
                await self._readers[outcome]._await_block(began)
        raise StopAsyncIteration

    def close(self) -> None:
        with self._lock, ExitStack() as stack:
            super().close()
            self._ahead, self._mixed_from = [], []
            for reader in self._readers:
                stack.callback(reader.close)

    def _attempt(self) -> Batch | int:
        """The next batch, or else the feed of a handle to wait for."""
        with self._lock:
            blocks = [self._readers[at]._current_block() for at in self._served]
            if None in blocks:
                return self._served[blocks.index(None)]
            try:
                if self._local:
                    batch = self._draw(0, [None] * len(self._feeds), blocks)
                elif self._copies is None:
                    batch = self._moved(self._next_ahead(blocks))
                else:
                    batch = self._beside_the_learner(lambda: self._next_ahead(blocks))
            except _Outrun as outrun:
                return outrun.args[0]
            for block in blocks:
                block.given += 1
            del self._ahead[-1:]
            return batch

    def _next_ahead(self, blocks: list[Any]) -> Batch:
        """If all the sources are handles, small batches are mixed many at once."""
        if not self._ahead or blocks != self._mixed_from:
            count = min(block.run_length() for block in blocks)
            whole = self._copy(0, [None] * len(self._feeds), blocks, count)
            self._ahead, self._mixed_from = self._mixer.cut(whole, count)[::-1], blocks
        return self._ahead[-1]

    def _draw(self, depth: int, drawn: _Drawn, blocks: list[Any]) -> Batch:
        """Each Buffer's draw is made within the last one's, so that a failure undoes them all."""
        if depth == len(self._local):
            return self._moved(self._mixer.cut(self._copy(0, drawn, blocks, 1), 1)[0])
        _, buffer, places = self._feeds[at := self._local[depth]]

        def go_on(_: View, selection: Selection) -> Batch:
            drawn[at] = (Part(buffer._ring.table.storage, selection),)
            return self._draw(depth + 1, drawn, blocks)

        try:
            return buffer._drawn(len(places), buffer._spec.view, self._newest, go_on)
        except NotReady:
            with self._naming(at) if drawn[at] is None else nullcontext():
                raise

    def _copy(self, depth: int, drawn: _Drawn, blocks: list[Any], count: int) -> Batch:
        """Likewise, so that each block can see afterwards whether its rows were overwritten."""
        if depth == len(blocks):
            return self._mixer.copy(drawn, count)
        at = self._served[depth]

        def go_on(parts: list[Part]) -> Batch:
            drawn[at] = parts
            return self._copy(depth + 1, drawn, blocks, count)

        if (whole := blocks[depth].copy(count, go_on)) is None:
            self._readers[at]._give_up(blocks[depth])
            raise _Outrun(at)
        return whole

    @contextmanager
    def _naming(self, at: int) -> Iterator[None]:
        try:
            yield
        except NotReady as error:
            source = self._feeds[at].source
            raise NotReady(f"buffers[{source}] of the mix is not ready. {error}") from None
