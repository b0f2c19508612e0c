"""Rows in torch tensors, on a GPU. Their bookkeeping and references stay on the host."""

from typing import Any

import numpy as np
import torch

from raybuffer.core.errors import StorageFull
from raybuffer.core.memory.machine import size_text
from raybuffer.core.memory.regions import Memory
from raybuffer.core.memory.storage import Source, Storage
from raybuffer.core.rows.chunk import NO_BYTES, distinct_blobs, end_to_end
from raybuffer.core.rows.converting import to_array
from raybuffer.core.rows.copying import copy_blobs
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.spec import Spec, device_of
from raybuffer.core.tensors import as_tensor, moved, signed, torch_dtype, usable_device


class DeviceSource(Source):
    """Rows whose `records` and `blobs` are byte tensors."""

    def __init__(self, layout: Layout, records: Any, refs: np.ndarray, blobs: Any) -> None:
        Source.__init__(self, layout, records, refs, blobs)
        self.device = records.device
        self.typed = {column: self._typed(column) for column in layout.inline}

    def _typed(self, column: Column) -> torch.Tensor:
        flat = self.records[:, column.start : column.start + column.nbytes]
        dtype = torch_dtype(column.dtype)
        if not column.nbytes:
            return flat.new_empty((len(flat), *column.shape), dtype=dtype)
        return flat.view(dtype).view(len(flat), *column.shape)

    def index(self, rows: np.ndarray) -> torch.Tensor:
        return moved(torch.from_numpy(np.maximum(rows, 0, dtype=np.int64).ravel()), self.device)

    def gather(self, column: Column, rows: np.ndarray, index: torch.Tensor) -> torch.Tensor:
        """A fixed-size field of these rows, on the device. `index` is `self.index(rows)`."""
        if column.is_inline:
            values = signed(self.typed[column]).index_select(0, index)
        elif column.nbytes and rows.size:
            size = column.nbytes // column.parts
            offsets = self.refs[np.maximum(rows, 0).ravel(), column.references, 0]
            offsets = np.minimum(offsets, len(self.blobs) - size)  # padding, or a torn reference
            values = self.blobs.unfold(0, size, 1)[self.index(offsets)].view(-1)
            if column.run:
                values = values.view(rows.size, column.parts, -1, column.run).transpose(1, 2)
                values = values.contiguous().view(-1)
        else:
            shape = (*rows.shape, *column.shape)
            return torch.empty(shape, dtype=torch_dtype(column.dtype), device=self.device)
        if rows.size and rows.min() < 0:
            padding = self.index(np.flatnonzero(rows < 0))
            values.view(rows.size, -1).index_fill_(0, padding, 0)
        return values.view(torch_dtype(column.dtype)).view(*rows.shape, *column.shape)

    def column(self, column: Column, rows: np.ndarray) -> np.ndarray:
        return to_array(self.gather(column, rows, self.index(rows)))

    def host_records(self, rows: np.ndarray) -> np.ndarray:
        return self.records.index_select(0, self.index(rows)).cpu().numpy()

    def host_blobs(self, refs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = distinct_blobs(refs)
        if not len(found.sizes):
            return refs, NO_BYTES
        starts, total = end_to_end(found.sizes)
        spans = zip(found.offsets.tolist(), np.diff(starts, append=total).tolist(), strict=True)
        blobs = torch.cat([self.blobs[offset : offset + room] for offset, room in spans])
        return found.moved(refs, starts), blobs.cpu().numpy()

    comparable_blobs = host_blobs

    def settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


class DeviceStorage(DeviceSource, Storage):
    def __init__(self, spec: Spec, layout: Layout, slots: int, memory: Memory) -> None:
        Storage.__init__(self, spec, layout, slots, memory)
        self.device = usable_device(device_of(spec.storage))
        records = self._allocate(slots * layout.row_bytes).view(slots, layout.row_bytes)
        DeviceSource.__init__(self, layout, records, self.refs, self._allocate(0))

    def _allocate(self, nbytes: int) -> torch.Tensor:
        try:
            with torch.inference_mode(False):  # or it could not be written outside that mode
                return torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            raise StorageFull(
                f"The buffer needs {size_text(nbytes)} on {self.device}: {error}"
            ) from None

    def write_records(self, slot: int, records: Any, start: int, stop: int) -> None:
        packed = not isinstance(records, list)
        pairs = (
            [(self.records, records)] if packed else zip(self.typed.values(), records, strict=True)
        )
        for target, values in pairs:
            values = values[start:stop]
            tensor = as_tensor(values) if isinstance(values, np.ndarray) else values
            target[slot : slot + stop - start].copy_(tensor)

    def grow_arena(self, nbytes: int) -> None:
        if nbytes > len(self.blobs):
            grown = self._allocate(max(nbytes, len(self.blobs) * 5 // 4 // 16 * 16))
            grown[: len(self.blobs)] = self.blobs
            self.blobs = grown
            if self.device.type == "cuda":  # or torch would keep each outgrown arena reserved
                torch.cuda.ipc_collect()
                torch.cuda.empty_cache()

    def write_blobs(
        self, source: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, starts: np.ndarray
    ) -> None:
        if len(sizes):
            joined = np.zeros(starts[-1] + sizes[-1] - starts[0], np.uint8)
            copy_blobs(source, offsets, sizes, joined, starts - starts[0])
            self.blobs[starts[0] : starts[0] + len(joined)] = torch.from_numpy(joined)
