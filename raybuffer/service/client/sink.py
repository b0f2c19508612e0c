"""Where a handle's writer puts its chunks."""

import math
import time
import warnings
from collections import deque
from typing import Any

from raybuffer.core.ring.limit import rows_allowed, slack_of
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.spec import Spec
from raybuffer.core.write.router import Router
from raybuffer.core.write.writer import CHUNK_ROWS, Writer
from raybuffer.service import protocol as p
from raybuffer.service.client.client import Client
from raybuffer.service.client.news import News
from raybuffer.service.client.sender import Parcel, Sender
from raybuffer.service.wait import Wait

WRITER_BYTES = 8 << 20  # unacknowledged, beyond which `add` waits
WRITER_CHUNKS = 16


class RemoteSink:
    """Sends a writer's chunks without waiting for them, up to a bound."""

    may_refuse, travels = False, True

    def __init__(
        self, client: Client, news: News, spec: Spec, writer: Writer, timeout: float | None
    ) -> None:
        self._client, self._news, self._spec = client, news, spec
        self._writer, self._timeout = writer, timeout
        self._sender = Sender(client, news, spec, is_writer=True)
        self._routing = Routing(client, self._sender, spec)
        self._routing.begin(len(writer._every_lane))
        self._failures: deque[p.Failure] = deque()
        self._latest: tuple[int, Parcel] | None = None
        self._credit = 0  # the rows that it may add before it asks again, under a ratio

    def admit(self) -> int:
        is_queue = self._spec.sampler.takes_rows
        self._wait_below(2 * self._client.shards if is_queue else WRITER_CHUNKS, WRITER_BYTES)
        if self._spec.limit.samples_per_insert is None:
            return CHUNK_ROWS
        if self._credit > 0:
            return self._credit
        rows, limit = self._client.call(self._lease_credit), self._spec.limit
        # Every writer is offered all that a reader lacks, so only this much of it may be kept.
        self._credit = min(rows, int(slack_of(limit) / 2 / (limit.samples_per_insert or 1)))
        return rows

    def expect(self) -> None:
        self._client.linger(self._send_late)

    def send(self, chunk: Chunk, serial: int) -> None:
        self._client.check()
        if self._latest is None or self._latest[0] != serial:
            self._latest = serial, Parcel(chunk.owned(), self._note, chunk.nbytes)
        self._credit -= len(chunk)
        self._sender.send(self._latest[1])

    def flush(self) -> None:
        self._wait_below(1, math.inf)

    async def _lease_credit(self) -> int:
        client, spec, wait = self._client, self._spec, Wait(self._timeout)
        self._sender.flush()
        try:
            while True:
                whole = await client.answered(client.background.spawn(client.count()), wait)
                if (rows := rows_allowed(spec.limit, whole)) > 0:
                    return rows
                seconds = wait.check(lambda: client.why_write_waits(spec))
                await client.until(lambda now: rows_allowed(spec.limit, now) > 0, seconds)
        finally:
            if (waited := time.monotonic() - wait.began) > 0.005:
                self._sender.tally(p.Tally(write_wait_seconds=waited))

    def _wait_below(self, calls: int, nbytes: float) -> None:
        self._sender.wait_below(calls, nbytes, self._timeout)
        if self._failures:
            failures = [self._failures.popleft() for _ in range(len(self._failures))]
            raise failures[0].error()
        self._client.check()
        self._news.tell()
        self._routing.warn_of_empty_shards()

    def _send_late(self) -> None:
        self._writer._ready = 0  # if the writer is in use, its next `add` sends
        if not self._writer._lock.acquire(blocking=False):  # this thread must never wait
            self.expect()
            return
        try:
            if self._writer._stage is None or self._writer._stage.has_arrived():
                self._writer._send()
            else:
                self.expect()
        except Exception as error:
            self._note(p.Failure.of(error))
        finally:
            self._writer._lock.release()

    def _note(self, outcome: Any) -> None:
        if isinstance(outcome, p.Failure):
            self._failures.append(outcome)
            self._writer._ready = 0  # so that the very next `add` comes by `admit`


class Routing:
    """The caller's part in spreading a sender's rows over several shards."""

    def __init__(self, client: Client, sender: Sender, spec: Spec) -> None:
        self._client, self._sender, self._spec = client, sender, spec
        self._may_pin = client.shards > 1 and spec.view.crosses_episodes

    def begin(self, streams: int) -> None:
        client, sender = self._client, self._sender

        async def enlist() -> None:
            first = await client.ask_first(p.Enlist(streams))
            # Another thread may have been quicker, and its router knows where its streams are.
            sender.router = sender.router or Router(self._spec, client.shards, first)

        if client.shards > 1 and sender.router is None:
            client.call(enlist)

    def warn_of_empty_shards(self) -> None:
        """Once, when a stream that cannot move has filled its shard."""
        router, client = self._sender.router, self._client
        if not (self._may_pin and router and (router.loads >= router.capacities).any()):
            return
        self._may_pin = False
        client.call(client.count)
        if empty := sum(each.census.size == 0 for each in client.connections):
            warnings.warn(
                f"{empty} of {client.shards} shards are empty while another is full: a stream "
                f"whose windows cross episodes stays on one shard. "
                f"Use more streams or fewer shards.",
                stacklevel=2,
            )
