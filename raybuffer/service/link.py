"""What one copy of a handle shares with its writers and readers: the way to the shards."""

import itertools
import logging
import math
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from raybuffer.core.errors import Closed, DataLost
from raybuffer.core.ring.ids import shards_of
from raybuffer.service import ticker, wire
from raybuffer.service.channel import SHUT_DOWN, Channel, ReadTickets, plain
from raybuffer.service.recipe import is_through_client, is_up
from raybuffer.service.wire import Caller, Ticket

logger = logging.getLogger("raybuffer")

MOST_UNACKNOWLEDGED_BYTES = 32 << 20
MOST_UNACKNOWLEDGED_CALLS = 1024
_MOST_UNSENT_UPDATES = 1 << 18


class Link:
    def __init__(self, actors: list[Any]) -> None:
        self.actors, self.shards = actors, len(actors)
        self.id, self._born = secrets.randbits(63), time.time()
        self.channel = Channel(actors, _log_failure)
        self.reads = ReadTickets(actors)
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_closed = False
        self._leads = itertools.count(secrets.randbelow(self.shards))
        self._updates: list[tuple[np.ndarray, np.ndarray]] = []
        self._unsent_updates = self._rejected = self._sampled = 0
        self._latest: np.ndarray | None = None  # some of the ids sampled, for their age
        self._is_flush_due = False
        self._lock = threading.RLock()
        self._heard: set[str] = set()
        self.news: deque[str] = deque()
        wire.LISTENERS[self.id] = self

    def hear(self, news: str) -> None:
        """Takes news of a loss, to raise at the next call."""
        if news not in self._heard:
            self._heard.add(news)
            self.news.append(news)

    def abandon(self, ref: Any) -> None:
        """For a call that nobody waits for any longer, but which may yet bring news of a loss."""

        def listen(future: Future[Any]) -> None:
            if (error := future.exception()) and isinstance(news := plain(error), DataLost):
                self.hear(str(news))

        ref.future().add_done_callback(listen)

    def check(self) -> None:
        if self.is_closed:
            raise Closed(SHUT_DOWN)
        if self.news:
            raise DataLost(self.news.popleft())

    def caller(self, channel: Channel | None = None) -> Caller:
        """For a call that must see what was written before it, by default through the handle."""
        self.check()
        self.flush()
        return Caller(self.id, self._born, (channel or self.channel).after())

    def writer_caller(self) -> Caller:
        """Ray Client opens a write's reply elsewhere, so there only a read tells of a loss."""
        return Caller(self.id, math.inf if is_through_client(self.actors[0]) else self._born, {})

    def lead(self, preferred: int | None = None) -> int:
        """The shards take turns to lead reads, so that none is on the path of every row."""
        if self.shards == 1:
            return 0
        first = next(self._leads) if preferred is None else preferred
        order = [(first + step) % self.shards for step in range(self.shards)]
        return next((index for index in order if is_up(self.actors[index])), order[0])

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Updates gather here until the next draw, so that they need not cost a call each."""
        with self._lock:
            self._updates.append((ids, priorities))
            self._unsent_updates += len(ids)
            self._flush_soon()
        if self._unsent_updates > _MOST_UNSENT_UPDATES:
            self.wait_for_room(None)
            self.flush()

    def count(self, rejected: int = 0, sampled: np.ndarray | None = None) -> None:
        """For what happened without a shard's hearing of it."""
        with self._lock:
            self._rejected += rejected
            if sampled is not None:
                self._sampled, self._latest = self._sampled + len(sampled), sampled[:64]
            self._flush_soon()

    def wait_for_room(self, timeout: float | None) -> None:
        why = "A rate limit or a full queue may hold them: is the learner running?"
        self.channel.wait_below(MOST_UNACKNOWLEDGED_CALLS, MOST_UNACKNOWLEDGED_BYTES, timeout, why)

    def flush(self) -> None:
        with self._lock:
            if self._rejected or self._sampled:
                counts = self._rejected, self._sampled, self._latest
                self.channel.change(self.lead(0), "count", *counts)
                self._rejected = self._sampled = 0
            for shard, updates in self._take_updates().items():
                self.channel.change(shard, "update", *updates)

    def carrying_updates(self, lead: int, read: Callable[[Caller, Any], Any]) -> Any:
        """Makes a read, on which the lead's own priority updates ride along. Gives its ref."""
        self.check()
        with self._lock:
            by_shard = self._take_updates()
            riding = by_shard.pop(lead, None)
            for shard, updates in by_shard.items():
                self.channel.change(shard, "update", *updates)
            caller = Caller(self.id, self._born, self.channel.after())
            if riding is None:
                return read(caller, None)

            def call(_: Any, ticket: Ticket) -> Any:
                return read(caller, (ticket, "update", *riding))

            return self.channel.send(lead, call, is_read=True)[0]

    def _take_updates(self) -> dict[int, tuple[np.ndarray, np.ndarray, list[int]]]:
        """For each shard: ids, priorities, and where each call's share of them starts."""
        updates, self._updates, self._unsent_updates = self._updates, [], 0
        if not updates:
            return {}
        ids, priorities = (np.concatenate(arrays) for arrays in zip(*updates, strict=True))
        bounds = np.cumsum([0, *(len(each) for each, _ in updates)])
        if self.shards == 1:
            return {0: (ids, priorities, bounds.tolist())}
        owners, by_shard = shards_of(ids, self.shards), {}
        for shard in np.flatnonzero(np.bincount(owners)).tolist():
            own = np.flatnonzero(owners == shard)
            by_shard[shard] = ids[own], priorities[own], np.searchsorted(own, bounds).tolist()
        return by_shard

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            ticker.later(ticker.LINGER_SECONDS, self._flush_late)

    def _flush_late(self) -> None:
        self._is_flush_due = False
        if not self.is_closed:
            self.flush()


def _log_failure(error: BaseException) -> None:
    if not isinstance(error, Closed):
        logger.warning("A write failed: %s", error)
