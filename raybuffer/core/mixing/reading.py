"""`batches()` on a mix.

Nothing is taken until every source is ready. A handle's next samples are only looked at, and stay
with its reader until the mixed batch is returned. So that reader still answers for them: it gives
them back when it is closed, and puts them aside after `set_version`.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from raybuffer.core.batch import Batch
from raybuffer.core.buffer import Buffer
from raybuffer.core.errors import NotReady
from raybuffer.core.mixing.mixer import Feed, Mixer
from raybuffer.core.read.batches import Batches
from raybuffer.core.read.parts import Part
from raybuffer.core.spec import View
from raybuffer.core.views.selection import Selection


class MixedBatches(Batches):
    def __init__(
        self, mixer: Mixer, readers: Sequence[Batches], newest: int | None, device: str | None
    ) -> None:
        """`readers` has the `batches()` of each of the mixer's feeds."""
        super().__init__(device)
        self._mixer, self._newest, self._readers = mixer, newest, readers
        local = [feed for feed in mixer.feeds if isinstance(feed.buffer, Buffer)]
        # Queues are drawn last, since putting their rows back is slow.
        self._local = sorted(local, key=lambda feed: feed.buffer._spec.sampler.takes_rows)
        self._served: list[tuple[Feed, Any]] = [
            (feed, _Peeking(reader))
            for feed, reader in zip(mixer.feeds, readers, strict=True)
            if not isinstance(feed.buffer, Buffer)
        ]
        self._ahead: list[Batch] = []  # last first
        self._mixed_from: list[Batch] = []
        self._lock = threading.RLock()

    def __next__(self) -> Batch:
        began = time.monotonic()
        while not self._is_closed:
            if isinstance(outcome := self._attempt(), Batch):
                return outcome
            feed, reader = outcome
            try:
                reader._wait_for_run(began)
            except NotReady as error:
                raise _not_ready(feed, error) from None
        raise StopIteration

    async def __anext__(self) -> Batch:
        began = time.monotonic()
        while not self._is_closed:
            if isinstance(outcome := self._attempt(), Batch):
                return outcome
            feed, reader = outcome
            try:
                await reader._await_run(began)
            except NotReady as error:
                raise _not_ready(feed, error) from None
        raise StopAsyncIteration

    def close(self) -> None:
        with self._lock, ExitStack() as stack:
            super().close()
            self._ahead, self._mixed_from = [], []
            for reader in self._readers:
                stack.callback(reader.close)

    def _attempt(self) -> Batch | tuple[Feed, Any]:
        """The next batch, or else a handle to wait for."""
        with self._lock:
            runs = []
            for served in self._served:
                if (run := served[1]._run()) is None:
                    return served
                runs.append(run)
            batch = self._drawing(runs) if self._local else self._moved(self._from_runs(runs))
            for _, reader in self._served:
                reader._pass()
            del self._ahead[-1:]
            return batch

    def _from_runs(self, runs: list[Any]) -> Batch:
        """Small batches that the handles have copied ahead are mixed many at once."""
        wholes = [whole for whole, _, _ in runs]
        if not self._ahead or wholes != self._mixed_from:
            count = min(left for _, _, left in runs)
            self._ahead = self._mixer.mix((), self._copied(runs), count)[::-1]
            self._mixed_from = wholes
        return self._ahead[-1]

    def _copied(self, runs: list[Any]) -> list[tuple[Feed, Batch, int]]:
        paired = zip(self._served, runs, strict=True)
        return [(feed, whole, start) for (feed, _), (whole, start, _) in paired]

    def _drawing(self, runs: list[Any]) -> Batch:
        drawn: list[tuple[Feed, Part]] = []
        try:
            return self._draw_next(drawn, runs)
        except NotReady as error:
            raise _not_ready(self._local[len(drawn)], error) from None

    def _draw_next(self, drawn: list[tuple[Feed, Part]], runs: list[Any]) -> Batch:
        """Each Buffer's draw is made within the last one's, so that a failure undoes them all."""
        if len(drawn) == len(self._local):
            return self._moved(self._mixer.mix(drawn, runs and self._copied(runs), 1)[0])
        _, buffer, places = self._local[len(drawn)]
        return buffer._drawn(len(places), buffer._spec.view, self._newest, self._drew, drawn, runs)

    def _drew(
        self, _: View, selection: Selection, drawn: list[tuple[Feed, Part]], runs: list[Any]
    ) -> Batch:
        feed = self._local[len(drawn)]
        drawn.append((feed, Part(feed.buffer._ring.table.storage, selection, feed.places)))
        return self._draw_next(drawn, runs)


class _Peeking:
    """Looks at a handle's next batch by taking it from its reader, and putting it back."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def _run(self) -> tuple[Batch, int, int] | None:
        """Some batches as one, where the next of them starts, and how many are left."""
        return None if (batch := self._reader._peek()) is None else (batch, 0, 1)

    def _pass(self) -> None:
        self._reader._block.given += 1

    def _wait_for_run(self, began: float) -> None:
        next(self._reader)
        self._reader._block.given -= 1

    async def _await_run(self, began: float) -> None:
        await anext(self._reader)
        self._reader._block.given -= 1


def _not_ready(feed: Feed, error: NotReady) -> NotReady:
    return NotReady(f"buffers[{feed.source}] of the mix is not ready. {error}")
