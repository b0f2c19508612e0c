"""Rows in torch tensors, on a GPU. Their bookkeeping and references stay on the host."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from raybuffer.core.errors import StorageFull
from raybuffer.core.memory.arena import BLOCK
from raybuffer.core.memory.device_blobs import DeviceBlobs
from raybuffer.core.memory.machine import size_text
from raybuffer.core.memory.regions import Memory
from raybuffer.core.memory.spans import ARENA, RECORDS, TABLE
from raybuffer.core.memory.storage import Source, Storage
from raybuffer.core.rows.chunk import NO_BYTES, aligned, distinct_blobs, end_to_end, expected_parts
from raybuffer.core.rows.copying import copy_blobs
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.spec import Spec, device_of
from raybuffer.core.tensors import signed, torch_dtype, unusable, usable_device
from raybuffer.core.transfers import Download, downloaded, staging, uploaded

Array = np.ndarray

_NO_SHIFT = 1  # of a blob, all of which are aligned


class DeviceSource(Source):
    """Rows whose `records` are a tensor of bytes. The last is all zeros, and padding reads it."""

    def __init__(self, layout: Layout, records: Any, refs: Array, blobs: DeviceBlobs) -> None:
        Source.__init__(self, layout, records, refs, blobs)
        self.device, self._padding = records.device, len(records) - 1
        with torch.inference_mode(False):  # or they could not be written outside that mode
            self.typed = {column: self._typed(column) for column in layout.inline}
        self._signed = {column: signed(typed) for column, typed in self.typed.items()}

    @classmethod
    def copy_of(cls, source: Source, device: torch.device) -> "DeviceSource":
        records, blobs = uploaded([np.pad(source.records, ((0, 1), (0, 0))), source.blobs], device)
        return cls(source.layout, records, source.refs, DeviceBlobs(blobs))

    def _typed(self, column: Column) -> torch.Tensor:
        flat = self.records[:, column.in_record]
        dtype = torch_dtype(column.dtype)
        if not column.nbytes:
            return flat.new_empty((len(flat), *column.shape), dtype=dtype)
        return flat.view(dtype).view(len(flat), *column.shape)

    def indices(self, *arrays: Array) -> tuple[torch.Tensor, ...]:
        """Each array of rows as a flat index of `records`. They go to the device in one copy."""
        sizes = [rows.size for rows in arrays]
        staged, start = staging(4 * sum(sizes), self.device), 0
        memory = staged.numpy().view(np.uint32)
        for rows, size in zip(arrays, sizes, strict=True):
            # As an unsigned number, the -1 of padding is the largest.
            unsigned = rows.astype(np.int32, copy=False).ravel().view(np.uint32)
            np.minimum(unsigned, self._padding, out=memory[start : (start := start + size)])
        whole = staged.to(self.device, non_blocking=True).view(torch.int32)
        return (whole,) if len(sizes) == 1 else whole.split_with_sizes(sizes)

    def gather(self, column: Column, rows: Array, index: torch.Tensor) -> torch.Tensor:
        """A fixed-size field of these rows, as `signed` gives it. `index` is from `indices`."""
        if column.is_inline:
            return self._signed[column].index_select(0, index)
        dtype, shape = torch_dtype(column.dtype), (rows.size, *column.shape)
        if not (column.nbytes and rows.size):
            return signed(torch.empty(shape, dtype=dtype, device=self.device))
        offsets = self.refs[np.maximum(rows, 0).ravel(), column.references, 0]
        values = self.blobs.take(offsets, column.nbytes // column.parts).view(rows.size, -1)
        if column.run:
            values = values.view(rows.size, column.parts, -1, column.run).transpose(1, 2)
            values = values.contiguous().view(rows.size, -1)
        if rows.min() < 0:
            values.masked_fill_((index == self._padding)[:, None], 0)
        return signed(values.view(dtype)).view(shape)

    def column(self, column: Column, rows: Array) -> Array:
        if not rows.size:
            return np.empty((*rows.shape, *column.shape), column.dtype)
        values = downloaded(self.gather(column, rows, *self.indices(rows)))
        return values.view(column.dtype).reshape((*rows.shape, *column.shape))

    def host_records(self, rows: Array) -> Array:
        return downloaded(self.records.index_select(0, *self.indices(rows)))

    def host_blobs(self, refs: Array) -> tuple[Array, Array]:
        found = distinct_blobs(refs)
        if not len(found.sizes):
            return refs, NO_BYTES
        blobs = downloaded(self.blobs.joined(found.offsets, found.sizes))
        return found.moved(refs, end_to_end(found.sizes)[0]), blobs

    comparable_blobs = host_blobs

    def settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


class DeviceStorage(DeviceSource, Storage):
    """It takes at once what the footprint expects, since a tensor can grow only by being copied."""

    def __init__(self, spec: Spec, layout: Layout, slots: int, memory: Memory) -> None:
        Storage.__init__(self, spec, layout, slots, memory)
        self.device = usable_device(device_of(spec.storage))
        expected = slots * expected_parts(layout)
        if spec.max_bytes is not None:
            expected = min(expected, spec.max_bytes * slots // spec.capacity)
        self.wall = expected and (expected // BLOCK + 2) * BLOCK
        table = aligned((slots + 1) * layout.row_bytes)
        whole = self._allocate(self.wall + table, "The buffer needs")
        records = whole[self.wall :][: (slots + 1) * layout.row_bytes].view(-1, layout.row_bytes)
        DeviceSource.__init__(self, layout, records, self.refs, DeviceBlobs(whole[: self.wall]))
        if layout.row_bytes:
            self._by_slot["records"] = RECORDS, 0, layout.row_bytes

    @property
    def region_sizes(self) -> dict[int, int]:
        records = self.slots * self.layout.row_bytes
        return {TABLE: self.table.nbytes, ARENA: len(self.blobs), RECORDS: records}

    def bytes_at(self, region: int, offsets: Array, sizes: Array) -> Array:
        if region == TABLE or not len(sizes):
            return super().bytes_at(TABLE, offsets, sizes)
        spans = zip(offsets.tolist(), sizes.tolist(), strict=True)
        views = [view for span in spans for view in self._views_of(region, *span)]
        return np.concatenate(Download(views).arrays())

    def put_bytes(self, region: int, offset: int, copied: bytes) -> None:
        """Fills the device from a copy. What lies past the records is the copy's own padding."""
        data = np.frombuffer(copied, np.uint8)
        if region == ARENA:
            self.grow_arena(-(-(offset + len(data)) // BLOCK) * BLOCK)
        for view in self._views_of(region, offset, len(data)):
            view.copy_(uploaded([data[: len(view)]], self.device)[0])
            data = data[len(view) :]

    def _views_of(self, region: int, offset: int, size: int) -> list[torch.Tensor]:
        if region == RECORDS:
            return [self.records[: self.slots].view(-1)[offset : offset + size]]
        first = self.blobs.span(offset, size)
        rest = size - len(first)
        return [first, self.blobs.span(self.wall, rest)] if rest else [first]

    def _allocate(self, nbytes: int, purpose: str) -> torch.Tensor:
        try:
            with torch.inference_mode(False):  # or it could not be written outside that mode
                return torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            if "memory" not in str(error).partition("\n")[0]:
                raise unusable(self.device, error) from None
            raise StorageFull(
                f"{purpose} {size_text(nbytes)} on {self.device}, and nothing was stored. Lower "
                f'the capacity, or use storage="cpu" and read with device="cuda". {error}'
            ) from None

    def write_records(self, slot: int, records: Any, start: int, stop: int) -> None:
        """It takes no memory on the device, so it cannot fail once rows are being overwritten."""
        slots, count = slice(slot, slot + stop - start), stop - start
        if isinstance(records, list) and records and isinstance(records[0], torch.Tensor):
            is_whole = count == len(records[0])
            for target, values in zip(self.typed.values(), records, strict=True):
                target[slots] = values if is_whole else values[start:stop]
            return
        staged = staging(count * self.layout.row_bytes, self.device).view(count, -1)
        if isinstance(records, list):
            packed = staged.zero_().numpy()
            for view, values in zip(self.layout.views(packed), records, strict=True):
                view[...] = values[start:stop]
        else:
            staged.numpy()[...] = records[start:stop]
        self.records[slots].copy_(staged, non_blocking=True)

    def grow_arena(self, nbytes: int) -> None:
        """Only the overflow is copied, which is small if rows overlap as declared."""
        if nbytes <= len(self.blobs):
            return
        held = len(self.blobs.overflow)
        size = aligned(max(nbytes - self.wall, held * 5 // 4, self.wall // 128))
        grown = self._allocate(size, "The buffer's frames and varying fields need a further")
        grown[:held] = self.blobs.overflow
        self.blobs = DeviceBlobs(self.blobs.base, grown)
        if held and self.device.type == "cuda":  # or torch would keep each outgrown one reserved
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def ready_blobs(self, source: Any, offsets: Array, sizes: Array) -> tuple[Any, Array]:
        starts, total = end_to_end(sizes)
        if isinstance(source, DeviceBlobs):
            return source.joined(offsets, sizes), starts
        joined = staging(total, self.device).zero_()
        copy_blobs(source, offsets, sizes, joined.numpy(), starts)
        return joined, starts

    def ready_cells(
        self, source: Any, offsets: Array, sizes: Array, cells: Array
    ) -> Callable[[], None]:
        writes = []
        for side in (cells < self.wall, cells >= self.wall):
            if side.any():
                joined = self.ready_blobs(source, offsets[side], sizes[side])[0]
                values = joined.to(self.device, non_blocking=True)
                writes.append(self.blobs.scattering(values, sizes[side], cells[side]))

        def write() -> None:
            for each in writes:
                each(self.blobs)  # which may have grown since

        return write

    def write_blobs(self, source: Any, offsets: Array, sizes: Array, starts: Array) -> None:
        """One copy for each run of blobs that stay end to end."""
        firsts = np.flatnonzero(np.diff(starts - offsets, prepend=_NO_SHIFT))
        edges = [*offsets[firsts].tolist(), len(source)]
        for start, (first, last) in zip(starts[firsts].tolist(), pairwise(edges), strict=True):
            self.blobs.span(start, last - first).copy_(source[first:last], non_blocking=True)
