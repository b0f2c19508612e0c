"""A buffer in this process."""

import dataclasses
import os
import secrets
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.errors import ConfigError, Error, NotReady, StorageFull
from raybuffer.core.memory.regions import private_memory
from raybuffer.core.memory.table import NO_VERSION, State
from raybuffer.core.read.assembling import assembler, deliver
from raybuffer.core.read.batches import Batches
from raybuffer.core.read.parts import Part
from raybuffer.core.read.requests import Delivery, Fetch, fetch, fetched_view, with_slots
from raybuffer.core.read.scanning import Scanned, scan
from raybuffer.core.ring.budget import check_write_load
from raybuffer.core.ring.census import Census
from raybuffer.core.ring.direct import allows_direct, store_directly
from raybuffer.core.ring.ids import leap_from
from raybuffer.core.ring.limit import batches_allowed, check_write_size, lacking, rows_allowed
from raybuffer.core.ring.opening import consumed, open_ring
from raybuffer.core.ring.reasons import why_read_waits, why_write_waits
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import CUT, ENDED, Chunk
from raybuffer.core.rows.encoding import encode
from raybuffer.core.rows.gpu_encoding import Held, encode_on_gpu
from raybuffer.core.rows.gpu_values import is_on_host, on_host
from raybuffer.core.rows.layout import Layout
from raybuffer.core.samplers.ledger import Holder
from raybuffer.core.spec import Spec, View, device_of, is_timed, with_layout
from raybuffer.core.stats import ShardStats, Stats
from raybuffer.core.tensors import usable_device
from raybuffer.core.verbs import Verbs
from raybuffer.core.views.passed_flags import warn_of_passed_flags
from raybuffer.core.views.selection import Selection
from raybuffer.core.write.storing import Undo
from raybuffer.core.write.writer import CHUNK_ROWS, Writer

if TYPE_CHECKING:
    from raybuffer.core.describing.description import Description


class Buffer(Verbs):
    """A replay buffer in this process, for one thread. Where a handle would wait, it raises."""

    def __init__(self, spec: Spec) -> None:
        checks.instance("spec", spec, Spec)
        self._start(open_ring(spec, _memory_for(spec)))

    @classmethod
    def load(cls, path: Any, **changes: Any) -> "Buffer":
        """Opens a checkpoint, or the newest in a directory of them. `changes` alter its Spec.

        At a smaller capacity the newest rows are kept. Storage is "cpu" unless it is changed.
        """
        buffer = cls.__new__(cls)
        buffer._start(*_load(path, changes))
        return buffer

    def stats(self) -> Stats:
        ring = self._settled()
        state, shard = ring.state, ShardStats(ring.size, os.getpid(), None, 0)
        counts = ring.size, ring.capacity, state.stored, state.sampled, ring.nbytes
        more = state.stale_updates, (shard,), ring.drawable(), state.rejected_writes
        return Stats(
            *counts,
            *more,
            expired=state.expired,
            incomplete=ring.incomplete,
            consumers=ring.consumer_stats(),
        )

    def describe(self) -> "Description":
        from raybuffer.core.describing.description import described
        from raybuffer.core.describing.survey import survey

        pieces = survey(self._settled())
        while True:
            try:
                next(pieces)
            except StopIteration as end:
                return described(self._spec, [end.value])

    def save(self, path: Any) -> None:
        from raybuffer.core.checkpoint.save import save_ring

        save_ring(self._settled(), checks.absolute("path", path), self._midway)

    def clear(self) -> None:
        self._settled().clear()

    def __len__(self) -> int:
        return self._settled().size

    def __repr__(self) -> str:
        return f"Buffer({len(self):,} of {self._spec.capacity:,} rows)"

    def __getstate__(self) -> dict[str, Any]:
        """A copy carries the rows, as a checkpoint's files."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            paths = [path for path in Path(folder).rglob("*") if path.is_file()]
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return {"storage": self._spec.storage, "files": files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state["files"].items():
                (Path(folder) / name).parent.mkdir(exist_ok=True)
                (Path(folder) / name).write_bytes(content)
            self._start(*_load(folder, {"storage": state["storage"]}))

    def _start(self, ring: Ring, midway: Iterable[int] = ()) -> None:
        self._unsent: dict[Any, None] = {}  # writers, in the order in which they staged rows
        warn_of_passed_flags(ring.spec)
        self._use(ring, midway)

    def _use(self, ring: Ring, midway: Iterable[int] = ()) -> None:
        self._ring, self._spec, self._layout = ring, ring.spec, ring.layout
        self._is_on_gpu = device_of(ring.spec.storage) not in (None, "cpu")
        self._is_direct, self._is_timed = allows_direct(ring), is_timed(ring.spec)
        self._version = None if ring.state.version == NO_VERSION else ring.state.version
        self._midway = set(midway)

    def _settled(self) -> Ring:
        """The ring, once it holds every step that a writer has taken, and is up to date."""
        while self._unsent:
            writer = next(iter(self._unsent))
            del self._unsent[writer]
            writer._send()
        if self._is_timed and self._ring.due <= (now := time.monotonic()):
            self._ring.keep_time(now)
        return self._ring

    def _current_spec(self) -> Spec:
        return self._spec

    def _written(self) -> int:
        return self._settled().state.written

    def _reset(self, spec: Spec) -> None:
        state = State(next_id=self._settled().state.next_id)
        self._use(open_ring(spec, _memory_for(spec), state=state))

    def _restore(self, path: Any) -> None:
        issued = self._settled().state.next_id
        ring, midway = _load(path, {"storage": self._spec.storage})
        ring.state.next_id = leap_from(max(issued, ring.state.next_id))
        self._use(ring, midway)

    def _agree(self, layout: Layout) -> None:
        spec, old = with_layout(self._spec, layout), self._ring
        self._use(open_ring(spec, _memory_for(spec), state=old.state))
        self._ring.wanted, self._ring.wants = old.wanted, old.wants

    def _fit(self, rows: Any, leading: tuple[int, ...], check: Any) -> Any:
        try:
            return super()._fit(rows, leading, check)
        except Error:
            self._count_refusal()
            raise

    def _count_refusal(self) -> None:
        self._ring.state.rejected_writes += 1

    def _store(
        self, rows: Any, priorities: Any, stream: Any, timeout: float | None, want_ids: bool
    ) -> torch.Tensor | None:
        is_direct = self._is_direct and priorities is None is stream
        if not (is_direct and (count := store_directly(self._settled(), rows))):
            return super()._store(rows, priorities, stream, timeout, want_ids)
        stop = self._ring.state.next_id
        return torch.from_numpy(np.arange(stop - count, stop)) if want_ids else None

    def _encode(
        self, layout: Layout, values: list[Any], keys: np.ndarray, lanes: np.ndarray
    ) -> Chunk:
        # A full queue, or a stale group, must see which groups a write is for before it lands.
        spec = self._spec
        may_look = spec.sampler.takes_rows or spec.limit.max_lag is not None
        is_looked_at = spec.view.chooses_shards and may_look
        if not self._is_on_gpu or not len(lanes) or is_looked_at or is_on_host(values):
            return encode(layout, on_host(layout, values), keys, lanes, travels=self._is_on_gpu)
        ring, held = self._settled(), None
        is_first = layout is not ring.layout  # these rows are about to set the schema
        device = usable_device(ring.spec.storage) if is_first else ring.table.storage.device
        if layout.shares_parts and not is_first:
            last = ring.streams.last(keys, ring.state.tail)
            held = Held(last, ring.table.refs_at(last), ring.table.storage.blobs)
        return encode_on_gpu(layout, values, keys, lanes, device, held)

    def _write(
        self, chunk: Chunk, timeout: float | None, want_ids: bool, undo: Undo = lambda: None
    ) -> torch.Tensor | None:
        try:
            self._settled()
            if len(chunk):
                self._rows_allowed()
            first = self._apply(chunk)
        except Error:
            undo()
            raise
        return torch.from_numpy(np.arange(first, first + len(chunk))) if want_ids else None

    def _at_once(self, ids: np.ndarray | None) -> torch.Tensor | None:
        return None if ids is None else torch.from_numpy(ids)

    def _rows_allowed(self) -> int:
        if self._spec.limit.samples_per_insert is None:
            return CHUNK_ROWS
        census = self._ring.census()
        if (allowed := rows_allowed(self._spec.limit, census)) <= 0:
            raise NotReady(why_write_waits(self._spec, census))
        return allowed

    def _apply(self, chunk: Chunk) -> int:
        if self._spec.sampler.takes_rows and len(chunk):
            check_write_size(self._spec, 1, len(chunk))
            check_write_load(self._spec, 1, chunk)
            if not self._ring.takes(chunk, elsewhere=Census()):
                raise NotReady(why_write_waits(self._spec, self._ring.census()))
        return self._ring.append(chunk)

    def _update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._settled().update_priorities(ids, priorities)

    def _revise(self, chunk: Chunk) -> int:
        return self._settled().update(chunk)

    def _acknowledge(self, consumer: str, ids: np.ndarray, keep: np.ndarray) -> int:
        return consumed(self._settled(), consumer).acknowledge(consumer, ids, keep)

    def _set_version(self, version: int) -> None:
        self._settled().set_version(version)

    def _draw(
        self, n: int, view: View, newest: int | None, timeout: float | None, delivery: Delivery
    ) -> Any:
        if delivery.consumer is not None:
            return self._leased(n, delivery.consumer, (0, 0), self._deliver, delivery)
        return self._drawn(n, view, newest, self._deliver, delivery)

    def _drawn(
        self, n: int, view: View, newest: int | None, deliver: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Gives `deliver(view, selection, *arguments)`. If that fails, nothing was taken."""
        ring, spec = self._settled(), self._spec
        # A census is a tenth of a small read, and most reads plainly need none.
        if spec.limit.samples_per_insert or ring.drawable(view) < max(n, spec.limit.min_size):
            census = ring.census(view, newest)
            if not batches_allowed(spec, census, n, 1):
                ring.wanted = census.drawable + lacking(spec, census, n)
                raise NotReady(why_read_waits(spec, view, census, n))
        ring.wanted = 0
        state = ring.state
        before = state.tail, state.takes
        try:
            result = deliver(view, ring.draw(n, view, ring.rng, newest), *arguments)
        except Exception:  # such as a GPU that is out of memory
            ring.put_back(*before)
            raise
        state.sampled += n
        state.drawn += n
        return result

    def _leased(
        self, n: int, consumer: str, holder: Holder, deliver: Callable[..., Any], *arguments: Any
    ) -> Any:
        """As `_drawn`, for a consumer."""
        ring, spec = consumed(self._settled(), consumer), self._spec
        if ring.ready(consumer) < (needed := max(n, spec.limit.min_size)):
            ring.wants[consumer] = needed
            census = ring.census().for_consumer(consumer)
            raise NotReady(why_read_waits(spec, spec.view, census, n, consumer))
        ring.wants[consumer], selection = 0, ring.lease(consumer, n, holder)
        try:
            return deliver(spec.view, selection, *arguments)
        except Exception:
            ring.give_back(consumer, holder, selection.ids)
            raise

    def _fetch(self, request: Fetch, delivery: Delivery) -> Any:
        selection, _, evicted = fetch(self._settled(), request, delivery.fields)
        return self._deliver(fetched_view(self._spec.view, request), selection, delivery, evicted)

    def _deliver(
        self, view: View, selection: Selection | None, delivery: Delivery, evicted: int = 0
    ) -> Any:
        if selection is None:
            return deliver(view, (), delivery, evicted)
        if delivery.slots:
            selection = with_slots(self._ring, selection)
        return deliver(view, (Part(self._ring.table.storage, selection),), delivery, evicted)

    def _scan(self, shard: int, start: int, stop: int | None, nbytes: int) -> Scanned:
        return scan(self._settled(), start, stop, nbytes)

    def _ids(self, drawable: bool) -> torch.Tensor:
        return torch.from_numpy(self._settled().ids(drawable))

    def _batches(
        self,
        n: int,
        newest: int | None,
        prefetch: int | None,
        timeout: float | None,
        delivery: Delivery,
    ) -> Batches:
        def assemble(view: View, selection: Selection, move: Callable[[Batch], Batch]) -> Batch:
            storage = self._ring.table.storage
            make = assembler(storage.layout, view, n, delivery.fields)
            return move(make((Part(storage, selection),), self._beta()))

        def read(move: Callable[[Batch], Batch]) -> Batch:
            return self._drawn(n, self._spec.view, newest, assemble, move)

        if (consumer := delivery.consumer) is None:
            return Batches(delivery.device, read)
        holder, unmoved = (0, secrets.randbits(62) + 1), delivery._replace(device=None)

        def lease(move: Callable[[Batch], Batch]) -> Batch:
            def make(view: View, selection: Selection) -> Batch:
                return move(self._deliver(view, selection, unmoved))

            return self._leased(n, consumer, holder, make)

        return Batches(delivery.device, lease, lambda: self._settled().recall(holder))

    def _writer(self, streams: int | None, timeout: float | None) -> Writer:
        writer = Writer(self, streams, shards=1)
        writer._sink = _LocalSink(self, writer)
        return writer

    def _device(self, device: Any) -> str | None:
        return None if device is None else str(usable_device(device))


class _LocalSink:
    """Staged rows are stored before the buffer's next call, so no thread is needed."""

    def __init__(self, buffer: Buffer, writer: Writer) -> None:
        # Weakly, so that a buffer's memory is freed as soon as nothing uses it or its writers.
        self._buffer, self._writer = buffer, weakref.ref(writer)
        self._serial = 0
        self.travels = buffer._is_on_gpu
        # Rows whose time of arrival matters must not be staged either.
        self.may_refuse = buffer._spec.sampler.takes_rows or buffer._is_timed

    def admit(self) -> int:
        self._buffer._settled()
        return self._buffer._rows_allowed()

    def expect(self) -> None:
        self._buffer._unsent[self._writer()] = None

    def send(self, chunk: Chunk, serial: int) -> None:
        is_repeat, self._serial = serial == self._serial, serial
        # Of a chunk from before a reset, only cuts are left.
        if is_repeat or chunk.layout is not self._buffer._layout:
            return
        try:
            self._buffer._apply(chunk)
        except StorageFull:
            self._buffer._ring.leave_gap(chunk)
            raise

    def flush(self) -> None:
        self._buffer._unsent.pop(self._writer(), None)


def _memory_for(spec: Spec) -> Any:
    if device := device_of(spec.storage):
        usable_device(device)
    return private_memory(spec.storage)


def _load(path: Any, changes: dict[str, Any]) -> tuple[Ring, list[int]]:
    """Also gives the named streams that are in the middle of an episode."""
    from raybuffer.core.checkpoint.load import load_ring
    from raybuffer.core.checkpoint.manifest import read_manifest

    names = [field.name for field in dataclasses.fields(Spec)]
    if unknown := sorted(set(changes) - set(names)):
        raise ConfigError(f"load() can change {', '.join(names)}, but not {unknown[0]}.")
    manifest = read_manifest(checks.absolute("path", path))
    spec = dataclasses.replace(manifest.spec, **changes)
    ring = load_ring(manifest, spec, _memory_for(spec))
    ring.cut([key for key in ring.streams.positions() if key > 0])  # their writers are gone
    held = [key for key in ring.streams.positions() if ring.is_open(key, ENDED | CUT)]
    return ring, held + manifest.shards[0].midway
