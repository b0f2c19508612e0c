"""Getting chunks to the right shards, for a handle's stores and for its writers."""

import math
import threading
import warnings
from typing import Any

import numpy as np

from raybuffer.core.errors import NotReady
from raybuffer.core.rows.chunk import CUT, ENDED, Chunk
from raybuffer.core.spec import Spec
from raybuffer.core.write.router import Router
from raybuffer.core.write.writer import CHUNK_ROWS, Writer
from raybuffer.service import ticker
from raybuffer.service.channel import Channel, result_of
from raybuffer.service.link import Link
from raybuffer.service.recipe import is_up
from raybuffer.service.shard.leases import RENEW_SECONDS, needs_cuts
from raybuffer.service.shard.writing import Terms
from raybuffer.service.wait import ASK_SECONDS, Wait
from raybuffer.service.wire import Ticket, send_chunk

WRITER_BYTES = 8 << 20  # unacknowledged, beyond which `add` waits
WRITER_CHUNKS = 16


class Sender:
    def __init__(self, link: Link, channel: Channel, spec: Spec, streams: int) -> None:
        self._link, self._channel, self.spec = link, channel, spec
        self._lock = threading.Lock()
        self._router = None
        if link.shards > 1:
            first = result_of(link.actors[link.lead(0)].first_shard.remote(streams))
            self._router = Router(spec, link.shards, first)
        self._may_pin = self._router is not None and spec.view.crosses_episodes
        self._open: set[int] = set()  # the streams to keep from being cut as a dead writer's
        self._is_renewing = False

    def send(self, chunk: Chunk, terms: Terms) -> list[tuple[Any, np.ndarray | None]]:
        """The ref of each shard's piece, and its rows' indices. One piece keeps the terms' form."""
        with self._lock:
            if needs_cuts(self.spec):
                self._note_open(chunk)
            if self._router is None:
                return [(self._send(0, chunk, terms)[0], None)]
            up = np.array([is_up(actor) for actor in self._link.actors])
            pieces = self._router.split(chunk, up) or [(self._link.lead(), None, chunk)]
            if len(pieces) > 1:
                terms = terms._replace(form="first")
            sent = []
            for shard, index, piece in pieces:
                ref, ticket = self._send(shard, piece, terms)
                sent.append((ref, index))
                if terms.follows is None and not terms.has_credit:
                    terms = terms._replace(timeout=None, follows=(shard, ticket, ref))
            return sent

    def warn_of_empty_shards(self) -> None:
        """Once, when a stream that cannot move has filled its shard."""
        if not self._may_pin or self._router is None:
            return
        loads, link = self._router.loads, self._link
        if (loads >= self._router.capacities).any():
            self._may_pin = False
            caller = link.writer_caller()._replace(born=math.inf, after=self._channel.after())
            shards = result_of(link.actors[link.lead()].stats.remote(caller)).shards
            if empty := sum(shard.size == 0 for shard in shards):
                warnings.warn(
                    f"{empty} of {len(shards)} shards are empty while another is full: a stream "
                    f"whose windows cross episodes stays on one shard. "
                    f"Use more streams or fewer shards.",
                    stacklevel=2,
                )

    def _send(self, shard: int, chunk: Chunk, terms: Terms) -> tuple[Any, Ticket]:
        caller, message = self._link.writer_caller(), send_chunk(chunk)

        def call(actor: Any, ticket: Ticket) -> Any:
            return actor.write.remote(caller, ticket, message, terms)

        return self._channel.send(shard, call, chunk.nbytes)

    def _note_open(self, chunk: Chunk) -> None:
        if chunk.cuts is not None:
            self._open.difference_update(chunk.cuts.tolist())
        newest = np.full(len(chunk.keys), -1)
        newest[chunk.lanes] = np.arange(len(chunk))
        keys, flags = chunk.keys[newest >= 0], chunk.flags[newest[newest >= 0]]
        is_over = flags & (CUT if self.spec.view.crosses_episodes else CUT | ENDED) > 0
        self._open.difference_update(keys[is_over].tolist())
        self._open.update(keys[~is_over].tolist())
        if self._open and not self._is_renewing:
            self._is_renewing = True
            ticker.repeat(RENEW_SECONDS, self._renew)

    def _renew(self) -> bool:
        with self._lock:
            by_shard: dict[int, list[int]] = {}
            for key in self._open:
                home = self._router.homes.get(key, (0, 0))[0] if self._router else 0
                by_shard.setdefault(home, []).append(key)
            self._is_renewing = bool(by_shard) and not self._link.is_closed
            for shard, keys in by_shard.items():
                if self._is_renewing and is_up(self._link.actors[shard]):
                    self._link.actors[shard].renew.remote(np.array(keys), None)
            return self._is_renewing


class RemoteSink:
    """Sends a writer's chunks without waiting for them, up to a bound."""

    may_refuse, travels = False, True

    def __init__(self, link: Link, spec: Spec, writer: Writer, timeout: float | None) -> None:
        self._link, self._spec, self._writer, self._timeout = link, spec, writer, timeout
        self._failures: list[BaseException] = []
        self._channel = Channel(link.actors, self._fail)
        self._sender = Sender(link, self._channel, spec, len(writer._keys))
        self._is_send_due = False
        self._is_queue = spec.sampler.takes_rows

    def admit(self) -> int:
        self._raise_failure()
        self._wait_below(2 * self._link.shards if self._is_queue else WRITER_CHUNKS, WRITER_BYTES)
        self._sender.warn_of_empty_shards()
        if self._spec.limit.samples_per_insert is None:
            return CHUNK_ROWS
        link, wait = self._link, Wait(self._timeout)
        patience = min(ASK_SECONDS, math.inf if self._timeout is None else self._timeout)
        while True:  # in short calls, so that a shard that goes down is passed over
            ref = link.actors[link.lead()].credit.remote(link.caller(self._channel), patience)
            try:
                return result_of(ref, 5 * ASK_SECONDS)
            except NotReady as refusal:
                link.abandon(ref)
                patience = min(wait.check_after(refusal), ASK_SECONDS)

    def expect(self) -> None:
        if not self._is_send_due:
            self._is_send_due = True
            ticker.later(ticker.LINGER_SECONDS, self._send_late)

    def send(self, chunk: Chunk) -> None:
        if self._link.is_closed:
            self._link.check()
        most = self._writer._stage.room
        if not self._is_queue or len(chunk) <= most:
            self._sender.send(chunk, Terms(has_credit=True))
            return
        for start in range(0, len(chunk), most):  # in pieces that a queue can take as it drains
            piece = chunk.take(slice(start, start + most))
            piece.cuts = None if start else chunk.cuts
            self._sender.send(piece, Terms(has_credit=True))

    def flush(self) -> None:
        self._wait_below(1, math.inf)
        self._sender.warn_of_empty_shards()

    def _wait_below(self, calls: int, nbytes: float) -> None:
        why = (
            "The queue is full: is the learner running?" if self._is_queue else "The shard is busy."
        )
        self._channel.wait_below(calls, nbytes, self._timeout, why)
        self._raise_failure()

    def _send_late(self) -> None:
        self._is_send_due = False
        if not self._writer._lock.acquire(blocking=False):  # the one thread must never wait
            self.expect()
            return
        try:
            self._writer._send()
        except Exception as error:
            self._fail(error)
        finally:
            self._writer._lock.release()

    def _fail(self, error: BaseException) -> None:
        self._failures.append(error)
        self._writer._ready = 0  # so that the very next `add` comes by `admit`

    def _raise_failure(self) -> None:
        if self._failures:
            first, self._failures = self._failures[0], []
            raise first
        self._link.check()
