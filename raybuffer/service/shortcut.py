"""`sample` without a call, for a handle on its shard's own machine.

Where the shard has nothing to decide, the handle draws from the shard's memory itself and puts the
rows in the object store, which is quicker than a call and costs the shard nothing. Whenever it is
in any doubt, it makes the call after all.
"""

import contextlib
import threading
import time
from concurrent.futures import Future
from typing import Any

import numpy as np

from raybuffer.core.memory.storage import BEAT, FLOOR_POSITION, HEAD, TAIL
from raybuffer.core.native import generator, observe, publish
from raybuffer.core.read.selection import Selection
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.samplers.uniform import draw_uniform
from raybuffer.core.spec import Rows, Spec, Uniform, device_of
from raybuffer.service.mapping import EVERYTHING, Mapping, map_or_explain, may_map
from raybuffer.service.wire import Share

MOST_BYTES = 256 << 10  # a larger copy is left to the shard, so that `sample` returns at once
_STALE_NANOSECONDS = 1_500_000_000  # memory whose shard has been silent so long may be lost
_CALLS_FIRST = 2  # a handle that reads only once or twice need not map anything
_RETRY_SECONDS = 2


def allows_shortcut(spec: Spec, shards: int) -> bool:
    """A seed or a ratio needs the shard's own generator or balance."""
    is_plain = (spec.view, spec.sampler) == (Rows(), Uniform()) and not device_of(spec.storage)
    is_plain &= spec.schema is None or not layout_of(spec.schema).outside
    return is_plain and shards == 1 and spec.seed is None and not spec.limit.samples_per_insert


def announce(ring: Ring) -> None:
    """The shard's part: says which rows are committed, and that it is alive."""
    if ring.layout is not None:
        header = ring.table.header
        header[BEAT] = time.monotonic_ns()
        # Read in the other order, so that a torn pair spans too many rows and never too few.
        publish(header, HEAD, ring.state.head)
        publish(header, TAIL, ring.state.tail)


class Shortcut:
    def __init__(self, actor: Any, service: str) -> None:
        self._actor, self._service, self._rng = actor, service, generator(None)
        self._rng_lock = threading.Lock()
        self._mapping: Mapping | None = None
        self._calls, self._ask_at = 0, 0.0

    def draw(self, n: int) -> Share | None:
        if not may_map():
            return None
        if (mapping := self._mapping) is None:
            self._ask()
            return None
        header, source = mapping.header, mapping.source
        tail, head = observe(header, TAIL), observe(header, HEAD)
        is_stale = abs(time.monotonic_ns() - header.item(BEAT)) > _STALE_NANOSECONDS
        if is_stale or mapping.floor() == EVERYTHING:
            self._mapping = None
            return None
        size, slots = head - tail, len(mapping.ids)
        if not max(mapping.spec.limit.min_size, 1) <= size <= slots:
            return None
        if n * source.layout.row_bytes > MOST_BYTES:
            return None
        with self._rng_lock:
            rows = draw_uniform(self._rng, tail % slots, size, slots, n, size, None, 0, True)
        ids, packed = mapping.ids[rows], source.pack(rows)
        overwritten = observe(header, FLOOR_POSITION) - tail
        if overwritten > 0 and ((rows.astype(np.int64) - tail) % slots).min() < overwritten:
            return None
        if mapping.floor() == EVERYTHING:
            return None
        selection = Selection(ids, np.arange(n, dtype=np.int32)[:, None], 1 / size)
        return Share(0, source.layout.text, selection, packed)

    def _ask(self) -> None:
        self._calls += 1
        if self._calls > _CALLS_FIRST and time.monotonic() >= self._ask_at:
            self._ask_at = np.inf
            self._actor.whereabouts.remote(None).future().add_done_callback(self._map)

    def _map(self, answer: Future[Any]) -> None:
        self._ask_at = time.monotonic() + _RETRY_SECONDS
        where = None if answer.exception() else answer.result()
        with contextlib.suppress(FileNotFoundError):
            mapping = map_or_explain(where, None, self._actor, self._service)
            if mapping and allows_shortcut(mapping.spec, 1):
                self._mapping = mapping
