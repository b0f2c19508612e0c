"""The verbs of a served buffer.

A verb that gives a ref makes one call to a shard, which *leads* it. Whatever changes a shard is
done from this process, directly, and the call then only waits for a promise of the outcome. A read
waits for such a promise too, if this handle has changes under way that it must see.
"""

import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import Closed, ConfigError, Error, SchemaError
from raybuffer.core.read.batches import Batches
from raybuffer.core.read.requests import Delivery, Fetch
from raybuffer.core.read.scanning import Scanned
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.rows.layout import Layout, layout_of
from raybuffer.core.spec import Spec, View, check_room
from raybuffer.core.verbs import Verbs
from raybuffer.core.write.storing import Undo
from raybuffer.core.write.writer import Writer
from raybuffer.service import protocol as p
from raybuffer.service.client import results
from raybuffer.service.client.admission import is_limited
from raybuffer.service.client.background import Errand
from raybuffer.service.client.block import Read
from raybuffer.service.client.client import Client
from raybuffer.service.client.drawing import needs_no_shard
from raybuffer.service.client.earlier import EarlierReads
from raybuffer.service.client.leading import Job, Leading, declare
from raybuffer.service.client.mappings import may_map
from raybuffer.service.client.news import News
from raybuffer.service.client.planner import Planner
from raybuffer.service.client.promises import Promise
from raybuffer.service.client.reader import Reader
from raybuffer.service.client.sender import Parcel, Sender
from raybuffer.service.client.sink import RemoteSink, Routing
from raybuffer.service.wait import Wait

logger = logging.getLogger("raybuffer")

MOST_UNACKNOWLEDGED_BYTES = 32 << 20
MOST_UNACKNOWLEDGED_CALLS = 1024
_MOST_UNSENT_UPDATES = 1 << 18
_MOST_MAPPED_BYTES = 256 << 10  # a larger copy is left to a shard, so that `sample` returns at once
_CALLS_BEFORE_MAPPING = 2  # a handle that reads only once or twice need not map anything
_MAPPING_SECONDS = 2  # between tries
# How long a change waits for an earlier read. A sample may itself be waiting for that change.
_READ_SECONDS, _SAMPLE_SECONDS = 1.0, 0.05


class Remote(Verbs):
    def __init__(self, client: Client, spec: Spec) -> None:
        self._client, self._shards, self._news = client, client.shards, News()
        self._stream_salt = secrets.token_bytes(16)
        self._updates = self._samples = 0
        self._map_at = 0.0
        self._reads = EarlierReads(client)
        self._start(spec)

    def stats(self) -> Any:
        return self._read("stats")

    def describe(self) -> Any:
        return self._read("describe")

    def save(self, path: Any) -> Any:
        return self._read("save", checks.absolute("path", path), shard=0)

    def clear(self) -> Any:
        self._check()
        return self._change(p.Clear())

    def __len__(self) -> int:
        return self._led_here(Leading.stats).size

    def _start(self, spec: Spec) -> None:
        self._use(spec)
        self._midway, self._version = set(), None
        self._sender = Sender(self._client, self._news, spec)
        self._routing = Routing(self._client, self._sender, spec)
        self._planner = Planner(self._client, self._sender, self._news)

    def _use(self, spec: Spec) -> None:
        self._spec, self._layout = spec, None if spec.schema is None else layout_of(spec.schema)
        self._draws_alone = needs_no_shard(spec) and not (self._layout and self._layout.outside)

    def _check(self) -> None:
        self._client.check()
        self._news.tell()

    # Calls that block

    def _call(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        async def in_order() -> Any:
            await self._sender.pass_held()
            return await work()

        return self._client.call(in_order)

    def _led_here(self, verb: Any) -> Any:
        self._check()
        return self._call(partial(verb, Leading(self._client, self._news, self._spec)))

    def _written(self) -> int:
        return self._led_here(Leading.written)

    def _current_spec(self) -> Spec:
        text = self._call(partial(self._client.ask_first, p.GetSpec()))
        self._use(p.spec_from(text, self._spec.storage))
        return self._spec

    def _agree(self, layout: Layout) -> None:
        self._use(self._call(partial(declare, self._client, layout, self._spec.storage)))

    def _reset(self, spec: Spec) -> Any:
        check_room(spec, self._shards)
        if spec.storage != self._spec.storage:
            raise ConfigError("A served buffer keeps the storage that it started with.")
        return self._start_over(p.Reset(p.spec_text(spec)))

    def _restore(self, path: Any, spec: Spec | None = None) -> Any:
        from raybuffer.core.checkpoint.manifest import read_manifest

        manifest = read_manifest(checks.absolute("path", path))
        check_room(spec or manifest.spec, self._shards)
        text = None if spec is None else p.spec_text(spec)
        return self._start_over(p.Restore(os.fsencode(manifest.path), text))

    def _start_over(self, change: p.Change) -> Any:
        """It blocks, or a write could reach a shard that has started over ahead of the others."""
        self._check()
        ref = self._change(change)
        self._call(partial(self._client.ask_all, p.Ping(), is_patient=True))
        self._start(self._current_spec())
        self._epoch_seeds = None
        return ref

    # Refs

    def _job(
        self,
        verb: str,
        *arguments: Any,
        shard: int | None = None,
        waits: bool = True,
        on_failure: Callable[[Any], None] | None = None,
    ) -> Promise:
        client, key = self._client, next(self._client.promises.keys) if waits else None
        shard = client.lead() if shard is None else shard
        job = Job(verb, arguments, (self._news.handle, self._news.born), key, time.time())
        if key is not None:
            client.promises.unkept[key] = shard
        tell = None if on_failure is None else partial(client.background.soon, on_failure)
        return Promise(key, shard, client.link.run(shard, job.pickled(), tell), verb == "pass_on")

    def _promise(self, promise: Promise, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Has the background thread keep a promise with the result of some work."""
        client = self._client

        async def keep() -> None:
            try:
                value = await work()
            except Exception as error:
                value = p.Failure.of(error)
            client.promises.forget_ready()
            client.promises.keep(promise, value)

        client.background.soon(lambda: client.background.spawn(keep()))
        return promise.ref

    def _read(
        self, verb: str, *arguments: Any, shard: int | None = None, timeout: float | None = None
    ) -> Any:
        async def settle() -> None:
            task = self._client.background.spawn(self._sender.settle())
            await self._client.answered(task, Wait(timeout))

        self._check()
        is_settled = self._sender.is_idle and not (self._sender.has_tallies and verb != "sample")
        promise = self._job(verb, *arguments, shard=shard, waits=not is_settled)
        self._reads.add(promise.ref, _SAMPLE_SECONDS if verb == "sample" else _READ_SECONDS)
        return promise.ref if is_settled else self._promise(promise, settle)

    def _change(
        self,
        content: Any,
        nbytes: int = 0,
        timeout: float | None = None,
        wants_ids: bool = False,
        undo: Undo = lambda: None,
    ) -> Any:
        # The samples of a queue, or under a ratio, often wait for a store or an acknowledgement.
        has_limit = isinstance(content, Chunk | p.Acknowledge) and is_limited(self._spec)
        self._reads.let_pass(_SAMPLE_SECONDS if has_limit else 0)
        client, wait = self._client, Wait(timeout)

        def give_up(_: Any) -> None:
            wait.is_cancelled = True
            client.changed.notify()

        may_be_held = has_limit and isinstance(content, Chunk) and content.ids is None
        promise = self._job("pass_on", on_failure=give_up if may_be_held else None)

        def on_done(outcome: Any) -> None:
            if isinstance(outcome, p.Failure):
                undo()
                client.link.silence(promise.ref)
                if outcome.kind != Closed.__name__:
                    logger.warning("A write failed: %s", outcome.text)
            if isinstance(content, p.Clear | p.Reset | p.Restore):
                client.leftovers.clear()
            client.promises.keep(promise, outcome)

        self._sender.send(Parcel(content, on_done, nbytes, wait, wants_ids))
        return promise.ref

    # Writing

    def _fit(self, rows: Any, leading: tuple[int, ...], check: Any) -> Any:
        self._check()
        try:
            return super()._fit(rows, leading, check)
        except SchemaError:
            self._count_refusal()
            raise

    def _count_refusal(self) -> None:
        self._sender.tally(p.Tally(rejected_writes=1))

    def _wait_for_room(self, timeout: float | None) -> None:
        self._sender.wait_below(MOST_UNACKNOWLEDGED_CALLS, MOST_UNACKNOWLEDGED_BYTES, timeout)
        client = self._client
        if len(client.promises.kept) >= MOST_UNACKNOWLEDGED_CALLS:  # the refs lag behind the rows
            fewer = partial(client.promises.fall_below, MOST_UNACKNOWLEDGED_CALLS // 2)
            client.call(lambda: client.answered(client.background.spawn(fewer()), Wait(timeout)))

    def _write(
        self, chunk: Chunk, timeout: float | None, want_ids: bool, undo: Undo = lambda: None
    ) -> Any:
        try:
            self._check()
            self._wait_for_room(timeout)
        except Error:
            undo()
            raise
        self._routing.begin(1)
        self._routing.warn_of_empty_shards()
        return self._change(chunk.owned(), chunk.nbytes, timeout, want_ids, undo)

    def _at_once(self, ids: np.ndarray | None) -> Any:
        return self._client.link.put(None if ids is None else results.ids(ids))

    def _update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        if self._client.ended is not None or self._news.untold:
            self._check()
        if len(ids):
            self._sender.update(ids, priorities)
        self._updates += len(ids)
        if self._updates > _MOST_UNSENT_UPDATES:
            self._updates = 0
            self._client.background.soon(self._sender.flush)
            self._sender.wait_below(math.inf, MOST_UNACKNOWLEDGED_BYTES, None)

    def _revise(self, chunk: Chunk) -> Any:
        self._check()
        self._wait_for_room(None)
        return self._change(chunk.owned(), chunk.nbytes)

    def _acknowledge(self, consumer: str, ids: np.ndarray, keep: np.ndarray) -> Any:
        self._check()
        return self._change(p.Acknowledge(consumer, ids, keep))

    def _set_version(self, version: int) -> Any:
        self._check()
        if self._spec.limit.max_lag is not None:
            self._sender.version = version
        return self._change(p.SetVersion(version))

    def _writer(self, streams: int | None, timeout: float | None) -> Writer:
        self._check()
        writer = Writer(self, streams, self._shards)
        writer._sink = RemoteSink(self._client, self._news, self._spec, writer, timeout)
        return writer

    # Reading

    def _draw(
        self, n: int, view: View, newest: int | None, timeout: float | None, delivery: Delivery
    ) -> Any:
        self._check()
        spec, delivery = self._spec, results.for_wire(delivery)
        read = Read(spec, view, n, 1, delivery.fields, newest, self._sender.version, delivery.slots)
        if self._draws_alone and not delivery.slots and (parts := self._draw_mapped(read)):
            return self._client.link.put(results.batch(view, parts, delivery))
        own_view = None if view is spec.view else view
        job: Any = "sample", n, own_view, timeout, delivery, newest, read.version
        if not is_limited(spec):
            return self._read(*job, timeout=timeout)
        read = read._replace(consumer=delivery.consumer, holder=secrets.randbits(62))
        job = ("pass_on", view, delivery) if spec.sampler.takes_rows else job
        return self._reserve(read, Wait(timeout), job)

    def _reserve(self, read: Read, wait: Wait, job: tuple[Any, ...]) -> Any:
        """This process takes the rows or the credit, and gets them back if the ref fails."""
        planner, is_queue = self._planner, read.spec.sampler.takes_rows
        errand = Errand(self._client.background, partial(planner.reserve_in_line, read, wait))

        def undo(_: Any) -> None:
            if block := errand.outcome():
                planner.undo(read, block)

        def give_up(_: Any) -> None:
            errand.task().cancel()
            errand.task().add_done_callback(undo)

        async def deal() -> p.Dealt | None:
            block = await errand.task()
            self._sender.flush()
            return p.Dealt(block.packed() or []) if is_queue else None

        promise = self._job(*job, on_failure=give_up)
        return self._reads.add(self._promise(promise, deal), _SAMPLE_SECONDS)

    def _draw_mapped(self, read: Read) -> list[p.Samples] | None:
        """It is quicker than a call, and costs the shards nothing."""
        is_small = self._layout is None or read.n * self._layout.row_bytes <= _MOST_MAPPED_BYTES
        if not (is_small and may_map() and self._sender.is_idle):
            return None
        block = self._planner.drawing.draw_mapped(read._replace(may_map=True))
        if block is not None and (parts := block.packed()):
            self._sender.tally(p.Tally(read.n, ids=parts[0].columns[0][:64]))
            return parts
        self._samples += 1
        if self._samples > _CALLS_BEFORE_MAPPING and time.monotonic() >= self._map_at:
            self._map_at = time.monotonic() + _MAPPING_SECONDS
            Errand(self._client.background, self._map_all).start()
        return None

    async def _map_all(self) -> None:
        drawn = await self._client.ask_all(p.Draw([]))
        await self._client.mappings.follow({i: each.token for i, each in drawn.items()}, None)

    def _fetch(self, request: Fetch, delivery: Delivery) -> Any:
        return self._read("fetch", request, results.for_wire(delivery))

    def _scan(self, shard: int, start: int, stop: int | None, nbytes: int) -> Scanned:
        return self._led_here(partial(Leading.scan, shard=shard, asked=p.Scan(start, stop, nbytes)))

    def _ids(self, drawable: bool) -> Any:
        return self._read("ids", drawable)

    def _batches(
        self,
        n: int,
        newest: int | None,
        prefetch: int | None,
        timeout: float | None,
        delivery: Delivery,
    ) -> Batches:
        self._check()
        spec, device = self._spec, delivery.device
        read = Read(spec, spec.view, n, 1, delivery.fields, newest, consumer=delivery.consumer)
        return Reader(self._client, self._sender, self._news, read, prefetch, device, timeout)
