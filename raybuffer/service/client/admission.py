"""Writes that a full queue or a ratio may hold back.

A shard holds nothing back: it refuses the write, and the client tries again when the counts look
right. Behind a write that is held wait its sender's later writes to that shard, and nothing else.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from raybuffer.core.errors import Closed, Error, NotReady
from raybuffer.core.ring.budget import load_of
from raybuffer.core.ring.census import Census, total
from raybuffer.core.ring.limit import admits_write
from raybuffer.core.rows.chunk import only_cuts
from raybuffer.core.spec import Spec
from raybuffer.service import protocol as p
from raybuffer.service.client.client import Client
from raybuffer.service.wait import Wait


def is_limited(spec: Spec) -> bool:
    """Whether readers and writers wait for each other."""
    return spec.sampler.takes_rows or spec.limit.samples_per_insert is not None


class _Attempt:
    """One change to one shard."""

    task: "asyncio.Task[None]"  # ends when it, and every write before it, is out of the way

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.result: asyncio.Future[Any] = loop.create_future()
        self.tried = asyncio.Event()  # it has been applied, or is held


class Admission:
    def __init__(self, client: Client, spec: Spec, tally: Callable[[p.Tally], None]) -> None:
        self._client, self._spec, self._tally = client, spec, tally
        self._latest: dict[int, _Attempt] = {}  # for each shard
        self._attempts: dict[asyncio.Future[Any], _Attempt] = {}  # by result, until they end
        self.held: set[_Attempt] = set()

    def submit(self, shard: int, change: Any, wait: Wait, first: Any = None) -> asyncio.Future[Any]:
        """`first` is the result of its store's first piece, with which it is admitted."""
        previous = self._latest.get(shard)
        if not isinstance(change, p.Append) and (previous is None or previous.tried.is_set()):
            return self._client.connections[shard].ask(change)  # which keeps the order from here
        attempt = _Attempt(self._client.background.loop)
        work = self._run(attempt, shard, change, previous, self._attempts.get(first), wait)
        attempt.task = self._client.background.spawn(work)
        self._latest[shard] = self._attempts[attempt.result] = attempt
        return attempt.result

    async def all_tried(self) -> None:
        for shard, attempt in list(self._latest.items()):
            while not attempt.tried.is_set() and not self._client.connections[shard].is_down:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(attempt.tried.wait(), 1)

    async def _run(
        self,
        attempt: _Attempt,
        shard: int,
        change: Any,
        previous: _Attempt | None,
        first: _Attempt | None,
        wait: Wait,
    ) -> None:
        connection, is_dropped = self._client.connections[shard], False
        for earlier in filter(None, (previous, first)):
            await earlier.tried.wait()
        try:
            if isinstance(change, p.Append):
                await self._follow(attempt, previous, first, wait)
                result = await self._append(attempt, shard, change, first is not None, wait)
            else:
                result = await connection.ask(change)
        except Error as error:
            result, is_dropped = p.Failure.of(error), True
            self._tally(p.Tally(rejected_writes=1))
        if attempt in self.held:
            self.held.remove(attempt)
            self._tally(p.Tally(write_wait_seconds=time.monotonic() - wait.began))
        attempt.result.set_result(result)
        if previous is not None and not previous.task.done():
            attempt.tried.set()
            await previous.task
        if is_dropped:
            connection.ask(_gap(change))
        del self._attempts[attempt.result]
        attempt.tried.set()

    async def _follow(
        self, attempt: _Attempt, previous: _Attempt | None, first: _Attempt | None, wait: Wait
    ) -> None:
        earlier = [each for each in (previous and previous.task, first and first.result) if each]
        while earlier := [each for each in earlier if not each.done()]:
            await asyncio.wait(earlier, timeout=self._hold(attempt, wait, is_quiet=True))
        if first is not None:
            p.unwrap(first.result.result())

    async def _append(
        self, attempt: _Attempt, shard: int, append: p.Append, has_credit: bool, wait: Wait
    ) -> Any:
        client, connection = self._client, self._client.connections[shard]

        async def offer(elsewhere: Census | None) -> Any:
            if wait.is_cancelled:
                raise Closed("This write was cancelled.")
            return await connection.ask(msgspec.structs.replace(append, elsewhere=elsewhere))

        def is_due(refused_at: Census | None, whole: Census) -> bool:
            """Only the shard knows if a group awaits the rows, so it is asked after each change."""
            own = connection.reply.census
            may_be_awaited = own.incomplete > 0 and whole != refused_at
            hoped = load._replace(awaited=load.rows if may_be_awaited else 0)
            return wait.is_cancelled or admits_write(self._spec, own, whole, hoped)

        needs_no_counts = has_credit or self._spec.sampler.takes_rows
        if needs_no_counts and not _is_refusal(result := await offer(None)):
            return result
        load = load_of(self._spec, append.chunk())
        while True:
            whole = client.known() if client.shards == 1 else await client.count()
            if client.shards == 1 or is_due(None, whole):  # a lone shard counts itself
                others = [each.census for each in client.connections if each is not connection]
                result = await offer(total([Census(), *others])._replace(generator=0))
                if not _is_refusal(result):
                    return result
            await client.until(partial(is_due, whole), self._hold(attempt, wait))

    def _hold(self, attempt: _Attempt, wait: Wait, is_quiet: bool = False) -> float:
        """Gives how long to wait before looking again. The oldest write explains for them all."""
        seconds = wait.check(lambda: self._client.why_write_waits(self._spec), is_quiet)
        self.held.add(attempt)
        attempt.tried.set()
        return seconds


def _is_refusal(result: Any) -> bool:
    return isinstance(result, p.Failure) and result.kind == NotReady.__name__


def _gap(append: p.Append) -> p.Append:
    """Cuts the streams of rows that were dropped, since their next rows may be on their way."""
    chunk = append.chunk()
    keys = np.unique(chunk.keys[chunk.lanes])
    keys = keys if chunk.cuts is None else np.union1d(keys, chunk.cuts)
    return p.Append.of(only_cuts(chunk.layout, keys))
