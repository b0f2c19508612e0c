"""Packing values into a chunk that stays on a GPU.

The host keeps the books, so it must learn the end flags, whether each conversion kept its values,
and which parts repeat others. All that is worked out on the GPU first, and comes in one copy.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from raybuffer.core.memory.device_blobs import DeviceBlobs
from raybuffer.core.memory.table import predecessors
from raybuffer.core.native import kernel
from raybuffer.core.rows.chunk import NO_BYTES, Chunk, Packed, Repeats, aligned, end_to_end, no_refs
from raybuffer.core.rows.converting import cast, to_array
from raybuffer.core.rows.encoding import end_flags, place_parts
from raybuffer.core.rows.gpu_values import converted
from raybuffer.core.rows.layout import ALIGNMENT, Column, Layout
from raybuffer.core.tensors import moved
from raybuffer.core.transfers import Download, as_bytes, uploaded

Array = np.ndarray


class Held(NamedTuple):
    """The parts of the row that each stream wrote last."""

    positions: Array
    refs: Array  # zeros for a stream that has none
    blobs: DeviceBlobs


def encode_on_gpu(
    layout: Layout, values: list[Any], keys: Array, lanes: Array, device: torch.device, held: Any
) -> Chunk:
    """As `encode`, for one row or more. `held` is a `Held`, or None if no part can repeat one."""
    given = dict(zip(layout.columns, values, strict=True))
    tensors, doubts = _on_device(given, device)
    rows = Packed([tensors[column] for column in layout.inline], no_refs(len(lanes)), NO_BYTES)
    if layout.outside:
        rows = Packed(rows.records, *_parts(layout, given, tensors, len(lanes), device))
    twins = _Twins(layout, rows, lanes, len(keys), held) if layout.shares_parts else None

    marks = [column for column in layout.roles.values() if type(given[column]) is not Array]
    asked = [tensors[column] for column in marks] + [fits for _, _, fits in doubts]
    asked += twins.verdicts if twins else []
    answers = iter(Download(asked).arrays() if asked else ())
    given.update(zip(marks, answers, strict=False))
    for (column, tensor, _), fits in zip(doubts, answers, strict=False):
        if not fits:
            cast(column.key, to_array(tensor), column.dtype)  # which says what does not fit
    chunk = Chunk(layout, rows, end_flags(layout, given, len(lanes)), keys, lanes)
    if twins:
        repeats = twins.share(list(answers))
        chunk.repeats = Repeats(held.positions if held else np.full(len(keys), -1), repeats)
    return chunk


def _on_device(
    given: dict[Column, Any], device: torch.device
) -> tuple[dict[Column, torch.Tensor], list[tuple[Column, torch.Tensor, torch.Tensor]]]:
    """Each field as one tensor of its dtype, and the conversions that may have changed a value."""
    tensors, arrays, doubts = {}, {}, []
    for column, value in given.items():
        value = _end_to_end(column, value) if column.axes else value
        if type(value) is Array:
            arrays[column] = value
            continue
        tensors[column], fits = converted(moved(value, device), column.dtype)
        if fits is not None:
            doubts.append((column, value, fits))
    if arrays:
        tensors.update(zip(arrays, uploaded(list(arrays.values()), device), strict=True))
    return tensors, doubts


def _end_to_end(column: Column, values: list[Any]) -> Any:
    """A varying field's values in one piece. They stay on their GPU if they are all alike."""
    values = [each for each in values if math.prod(each.shape)] or values
    kinds = {None if type(each) is Array else (each.dtype, each.device) for each in values}
    if len(kinds) == 1 and None not in kinds:
        return torch.cat(values if column.axes == (0,) else [each.flatten() for each in values])
    return np.concatenate([cast(column.key, to_array(v), column.dtype).ravel() for v in values])


def _parts(
    layout: Layout, given: dict[Column, Any], tensors: dict[Column, Any], rows: int, device: Any
) -> tuple[Array, DeviceBlobs]:
    refs, total = place_parts(layout, given, rows, ALIGNMENT)
    blobs = torch.zeros(total, dtype=torch.uint8, device=device)
    for column in layout.outside:
        start, sizes = refs.item(0, column.start, 0), refs[:, column.start, 1]
        if not sizes.any():
            continue
        flat = as_bytes(tensors[column])
        if column.axes:
            # The last value is read to the end of its room, which must so be there.
            spare = flat.new_zeros(aligned(len(flat)) + ALIGNMENT - len(flat))
            spaced = DeviceBlobs(torch.cat([flat, spare])).joined(np.cumsum(sizes) - sizes, sizes)
            blobs[start : start + end_to_end(sizes)[1]] = spaced
            continue
        size = column.nbytes // column.parts
        target = blobs[start : start + rows * column.parts * aligned(size)]
        target = target.view(rows, column.parts, -1)[..., :size]
        if column.run:
            flat = flat.view(rows, -1, column.parts, column.run).transpose(1, 2)
        target.copy_(flat.reshape(target.shape))
    return refs, DeviceBlobs(blobs)


class _Twins:
    """Compares each part with those that it may repeat, which `Layout.twins` names."""

    def __init__(self, layout: Layout, rows: Packed, lanes: Array, streams: int, held: Any) -> None:
        self._refs, self._lanes, self._streams = rows.refs, lanes, streams
        self._part, self._earlier, self._own = part, earlier, own = layout.twins.T
        no_flags, no_rows = np.zeros(len(lanes), np.uint8), np.full(streams, -1)
        self._before = before = predecessors(lanes, no_flags, no_rows, 0, 0)
        offsets, sizes = rows.refs[:, part, 0], rows.refs[:, part, 1]
        has_before = (before >= 0)[:, None] & (earlier >= 0)
        others = [
            (np.broadcast_to(own >= 0, sizes.shape), rows.refs[:, own, 0], rows.blobs),
            (has_before, rows.refs[before[:, None], earlier, 0], rows.blobs),
        ]
        if held is not None:
            theirs = held.refs[lanes[:, None], earlier]
            is_first = (before < 0)[:, None] & (earlier >= 0) & (theirs[..., 1] > 0)
            others.append((is_first, theirs[..., 0], held.blobs))
        self._asked: list[tuple[int, Array]] = []
        self.verdicts: list[torch.Tensor] = []
        for kind, (applies, their_offsets, blobs) in enumerate(others):
            for size in set(sizes[0].tolist()) - {0}:
                if (where := applies & (sizes[0] == size)).any():
                    mine = rows.blobs.take(offsets[where], size)
                    self.verdicts.append((mine == blobs.take(their_offsets[where], size)).all(1))
                    self._asked.append((kind, where))

    def share(self, verdicts: list[Array]) -> Array:
        """Points each part that repeats another at its bytes, and gives `Repeats.parts`."""
        same = np.zeros((3, len(self._lanes), len(self._part)), bool)
        for (kind, where), verdict in zip(self._asked, verdicts, strict=True):
            same[kind][where] = verdict
        _point(self._refs, self._part, self._earlier, self._own, self._before, same[1], same[0])
        repeats = np.zeros((self._streams, len(self._part)), bool)
        repeats[self._lanes[self._before < 0]] = same[2][self._before < 0]
        return repeats


@kernel
def _point(
    refs: Array,
    parts: Array,
    earlier: Array,
    own: Array,
    before: Array,
    as_earlier: Array,
    as_own: Array,
) -> None:
    for row in range(len(refs)):
        for twin, part in enumerate(parts):
            if as_earlier[row, twin]:
                refs[row, part, 0] = refs[before[row], earlier[twin], 0]
            elif as_own[row, twin]:
                refs[row, part, 0] = refs[row, own[twin], 0]
