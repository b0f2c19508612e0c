"""The fast way to write, and the way to continue trajectories from call to call."""

import math
import threading
import warnings
from typing import Any, Protocol

import numpy as np
from typing_extensions import Self

from raybuffer.core.errors import Closed, ConfigError, Error, NotReady, SchemaError
from raybuffer.core.field import label
from raybuffer.core.ring.budget import row_budget
from raybuffer.core.rows.checking import left_out, many_values
from raybuffer.core.rows.chunk import CUT, Chunk, ending_flags, mark_firsts
from raybuffer.core.rows.converting import to_mask, to_priorities
from raybuffer.core.rows.gpu_values import cannot_be_refused, is_on_host, on_host, rows_at
from raybuffer.core.rows.layout import Layout
from raybuffer.core.rows.unfilled import mark_unfilled
from raybuffer.core.spec import Spec
from raybuffer.core.write.lanes import Lanes, stream_name
from raybuffer.core.write.overlap import OverlapCheck
from raybuffer.core.write.stage import Stage, largest_row

MAX_STREAMS = 1 << 20
CHUNK_BYTES = 1 << 20
CHUNK_ROWS = 8192


class Owner(Protocol):
    """The buffer or the handle that checks a writer's rows."""

    _spec: Spec
    _layout: Layout | None
    _is_on_gpu: bool

    def _encode(
        self, layout: Layout, values: list[Any], keys: np.ndarray, lanes: np.ndarray
    ) -> Chunk: ...

    def _fit(
        self, rows: Any, leading: tuple[int, ...], check: Any
    ) -> tuple[Layout, Any] | None: ...

    def _takes_priorities(self) -> bool: ...

    def _check_max_bytes(self, chunk: Chunk) -> None: ...


class Sink(Protocol):
    """Where a writer's chunks go."""

    # Whether `send` can refuse a chunk, so that rows must go as they come.
    may_refuse: bool
    # Whether chunks go to another process or a device, so that their size matters.
    travels: bool

    def admit(self) -> int:
        """Waits until more may be written, and says how many rows. Raises an earlier failure."""

    def expect(self) -> None:
        """Hears that rows are about to be staged."""

    def send(self, chunk: Chunk, serial: int) -> None:
        """Takes a chunk once, however often it is given with the same serial number."""

    def flush(self) -> None: ...


class Writer:
    """Collects steps and stores them in chunks. Each of its streams is one environment.

    A writer made without `streams=` also takes `stream=key`, a string or an integer, for streams
    that come and go. The names are its own, and it forgets one whose trajectory has ended.
    """

    _sink: Sink

    def __init__(self, buffer: Owner, streams: int | None, shards: int) -> None:
        _check_streams(buffer._spec, streams or 1)
        self._buffer, self._streams, self._shards = buffer, streams, shards
        self._every_lane = np.arange(streams or 1, dtype=np.int32)
        self._lanes = Lanes(streams or 1)
        self._lock = threading.RLock()
        self._stage: Any = None
        self._ready = 0  # how many rows the stage may hold before the sink must be asked again
        # A chunk on its way from the stage to the sink, and each stream's last flags after it.
        self._leaving: tuple[Chunk, np.ndarray] | None = None
        self._serial = 0
        self._has_named = False  # until then, every row in the stage is in the first lane
        self._overlap = OverlapCheck()
        self._is_closed = self._is_flushed = False  # an interrupted `close` may be repeated

    def add(
        self, row: Any, priorities: Any = None, *, mask: Any = None, stream: Any = None
    ) -> None:
        """Takes one step; with `streams=N`, one step of each stream that `mask` does not leave out.

        The input is copied before this returns. It waits while too much is unacknowledged or a
        rate limit holds writers back. If it raises, the step was not taken.
        """
        with self._lock:
            lane = 0 if stream is None else self._lane_of(stream)
            if priorities is None is mask and (self._ready or self._resume()):
                stage = self._stage
                if self._streams is not None:
                    if stage.put_plain(row, self._ready, self._every_lane):
                        return
                elif stage.count < self._ready:
                    if self._has_named:
                        stage.lanes[stage.count] = lane
                    if stage.put_one(row):
                        if stage.varying_bytes > CHUNK_BYTES:
                            self._ready = 0
                        return
            expected = () if self._streams is None else (self._streams,)
            self._put(row, expected, priorities, mask, lane)

    def extend(self, rows: Any, priorities: Any = None, *, stream: Any = None) -> None:
        """Takes T steps, shaped [T, ...], or with `streams=N` shaped [T, N, ...]."""
        with self._lock:
            lane = 0 if stream is None else self._lane_of(stream)
            if self._streams is not None:
                self._put(rows, (-1, self._streams), priorities, None, lane)
                return
            is_ready = priorities is None and (self._ready or self._resume())
            if not (is_ready and self._stage.put_plain(rows, self._ready, lane)):
                self._put(rows, (-1,), priorities, None, lane)

    def cut(self, mask: Any = None, *, stream: Any = None) -> None:
        """Ends the trajectories of these streams, or of all, without marking them terminated."""
        with self._lock:
            self._check_open()
            if self._leaving is not None:
                self._hand_over()
            stage, lanes = self._stage, self._lanes
            if mask is None is stream and len(lanes.keys) == 1 and stage and stage.count:
                stage.cut[stage.count - 1] = True
                return
            chosen = self._chosen(mask, stream)
            if stage is None:
                return
            newest = np.full(len(chosen), -1)
            newest[stage.lanes[: stage.count]] = np.arange(stage.count)
            stage.cut[newest[chosen & (newest >= 0)]] = True
            lanes.cuts |= chosen & (newest < 0) & (lanes.last_flags & CUT == 0)
            self._sink.expect()

    def flush(self) -> None:
        """Returns when every step so far is stored. It does not wait for rate credit."""
        with self._lock:
            self._send()
            self._sink.flush()

    def close(self) -> None:
        """Cuts every stream and flushes."""
        with self._lock:
            if not self._is_closed:
                self.cut()
                self._is_closed, self._ready = True, 0
            elif self._is_flushed:
                return
            try:
                self.flush()
            except Error:
                self._is_flushed = True
                raise
            self._is_flushed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise ConfigError(
            "A writer stays in its process. Send the handle, and call writer() there."
        )

    def _check_open(self) -> None:
        if self._is_closed:
            raise Closed("This writer is closed. Call writer() for a new one.")

    def _name_of(self, stream: Any) -> str | int:
        if self._streams is not None:
            raise ConfigError(
                f"This writer has streams={self._streams}, which are chosen by mask=. "
                f"To name streams by a key, call writer() without streams=."
            )
        return stream if type(stream) in (str, int) else stream_name(stream)

    def _lane_of(self, stream: Any) -> int:
        name = self._name_of(stream)
        while (lane := self._lanes.take(name)) is None:
            self._check_open()
            self._send()  # since the lanes are about to be numbered again
            self._has_named = True
            self._lanes = self._lanes.renewed(
                ending_flags(self._buffer._spec.view.crosses_episodes)
            )
        return lane

    def _chosen(self, mask: Any, stream: Any) -> np.ndarray:
        """The lanes that a cut is for."""
        chosen = np.full(len(self._lanes.keys), mask is None is stream)
        if stream is None:
            if mask is not None:
                chosen[self._every_lane] = to_mask(mask, len(self._every_lane))
        elif mask is not None:
            raise ConfigError("cut() takes mask= or stream=, not both.")
        elif (lane := self._lanes.named.get(self._name_of(stream))) is not None:
            chosen[lane] = True
        return chosen

    def _resume(self) -> bool:
        """Opens the stage again after its rows were sent, if the next ones may go the quick way."""
        stage = self._stage
        if stage is None or stage.layout is not self._buffer._layout or self._sink.may_refuse:
            return False
        self._check_open()
        self._send()
        ready = min(self._sink.admit(), stage.room)
        self._sink.expect()
        self._ready = ready
        return True

    def _put(
        self, rows: Any, expected: tuple[int, ...], priorities: Any, mask: Any, lane: int
    ) -> None:
        self._check_open()

        def check(layout: Layout) -> tuple[Any, np.ndarray, np.ndarray | None]:
            leading, values = many_values(layout, rows, len(expected), keep_tensors=True)
            if self._streams is not None and leading[-1] != self._streams:
                raise SchemaError(
                    f'field "{label(layout.columns[0].key)}": the axis of streams has '
                    f"{leading[-1]}, but this writer has {self._streams}. Nothing was stored."
                )
            lanes = self._every_lane + np.int32(lane) if lane else self._every_lane
            if expected and expected[0] < 0:
                lanes = lanes[None].repeat(leading[0], axis=0).reshape(-1)
            given = None if priorities is None else to_priorities(priorities, leading or (1,))
            if mask is not None:
                kept = np.flatnonzero(to_mask(mask, len(lanes)))
                values, lanes = rows_at(values, kept), lanes[kept]
                given = None if given is None else given[kept]
            taken = values if is_on_host(values) else self._from_gpu(layout, values, lanes)
            return taken, lanes, given

        if (fitted := self._buffer._fit(rows, expected, check)) is None:
            return
        layout, (values, lanes, given) = fitted
        if given is not None and not self._buffer._takes_priorities():
            given = None
        self._take(layout, values, lanes, given, left_out(layout, rows) if layout.mutable else None)

    def _from_gpu(self, layout: Layout, values: list[Any], lanes: np.ndarray) -> list[Any] | Chunk:
        """A chunk that stays there; or values to stage, left there if they need not be seen now."""
        if self._buffer._is_on_gpu:
            return self._buffer._encode(layout, values, self._lanes.keys, lanes)
        fits_stage = len(lanes) <= max(self._chunk_rows(layout), len(self._every_lane))
        if fits_stage and not self._sink.may_refuse and cannot_be_refused(layout, values):
            return values
        return on_host(layout, values)

    def _take(
        self, layout: Layout, values: Any, lanes: np.ndarray, priorities: Any, lacks: Any
    ) -> None:
        """Stages checked values, or sends them in a chunk of their own. `lacks` is `left_out`."""
        stage, is_chunk = self._stage, isinstance(values, Chunk)
        budget = row_budget(self._buffer._spec, layout, self._shards)
        # Rows that max_bytes may refuse go alone, or they would take earlier steps with them.
        goes_alone = is_chunk or (budget < math.inf and largest_row(layout, values) > budget)
        # Sending a step at once would mean waiting for its GPU, so it is staged however large.
        least_room = 0 if goes_alone or is_on_host(values) else len(lanes)
        is_stale = stage is None or stage.layout is not layout or stage.room < least_room
        if is_stale or goes_alone or not self._ready or stage.count + len(lanes) > self._ready:
            self._send()
            allowed = self._sink.admit()
            if is_stale:
                room = max(self._chunk_rows(layout), least_room)
                stage = self._stage = Stage(layout, room, budget)
            self._ready = 0 if self._sink.may_refuse else min(allowed, stage.room)
        if goes_alone or len(lanes) > max(self._ready, least_room):
            self._send()  # first, since the sink expects no staged rows even if these are refused
            keys = self._lanes.keys
            chunk = values if is_chunk else self._buffer._encode(layout, values, keys, lanes)
            chunk.priorities = priorities
            if lacks is not None:
                mark_unfilled(chunk, lacks, self._sink.travels)
            self._buffer._check_max_bytes(chunk)
            self._dispatch(chunk)
            return
        self._sink.expect()
        stage.put_many(values, lanes, priorities, lacks)
        if stage.varying_bytes > CHUNK_BYTES:
            self._ready = 0

    def _chunk_rows(self, layout: Layout) -> int:
        spec = self._buffer._spec
        row_bytes = layout.row_bytes + sum(column.nbytes for column in layout.outside)
        # Shared and compressed parts shrink before they travel, so more of them fit a chunk.
        budget = CHUNK_BYTES * (8 if layout.outside else 1)
        rows = min(budget // row_bytes, CHUNK_ROWS)
        if spec.sampler.takes_rows:
            rows = min(rows, spec.capacity // self._shards // 4)
        return max(rows, 1)

    def _send(self) -> None:
        """Hands what is staged to the sink, without waiting."""
        self._ready = 0
        if self._leaving is not None:
            self._hand_over()
        if self._stage is not None and (self._stage.count or np.count_nonzero(self._lanes.cuts)):
            self._dispatch(self._stage.chunk(self._lanes.keys, self._sink.travels))

    def _dispatch(self, chunk: Chunk) -> None:
        self._overlap.look_at(chunk)
        lanes = self._lanes
        last_flags = lanes.last_flags.copy()
        if np.count_nonzero(lanes.cuts):
            chunk.cuts, last_flags[lanes.cuts] = lanes.keys[lanes.cuts], CUT
        mark_firsts(chunk.flags, chunk.lanes, last_flags)
        self._serial, self._leaving = self._serial + 1, (chunk, last_flags)
        self._hand_over()

    def _hand_over(self) -> None:
        """Each step may be repeated: after an interrupt, the writer's next call begins here."""
        assert self._leaving is not None
        (chunk, last_flags), lanes = self._leaving, self._lanes
        self._stage.empty()
        try:
            self._sink.send(chunk, self._serial)
        except Error as error:
            if not isinstance(error, NotReady):  # the rows are lost, and may or may not come again
                lanes.last_flags &= last_flags
            self._leaving = None
            raise
        if chunk.cuts is not None:
            lanes.cuts[:] = False
        lanes.last_flags, self._leaving = last_flags, None


def _check_streams(spec: Spec, streams: int) -> None:
    held_back = streams * (spec.view.span - 1) * spec.view.follows_streams
    text = (
        f"{streams:,} streams keep {held_back:,} rows undrawable under {spec.view}, "
        f"and the capacity is {spec.capacity:,}. Raise it, or use fewer streams."
    )
    if held_back >= spec.capacity and not spec.view.serves_tails:
        raise ConfigError(text)
    if held_back > 0.75 * spec.capacity and streams > 1:
        warnings.warn(text, stacklevel=4)
