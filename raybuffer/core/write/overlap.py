"""Warning of a `frames` declaration that saves nothing, from the first rows that are written."""

import numpy as np

from raybuffer.core.checks import warn
from raybuffer.core.field import label
from raybuffer.core.rows.chunk import CUT, ENDED, Chunk
from raybuffer.core.rows.converting import to_array
from raybuffer.core.rows.layout import Column

_STEPS_TO_JUDGE = 8
_MOST_ROWS = 256  # that are looked at, if their frames never change

_Stacks = dict[Column, list[bytes]]


class OverlapCheck:
    """Follows one stream of each chunk, until it knows whether a row's stack continues the last."""

    def __init__(self) -> None:
        self._rows_left = _MOST_ROWS
        self._newest: dict[int, tuple[_Stacks, int]] = {}  # a stream's last row, and its flags
        self._overlaps: dict[Column, list[bool]] = {}

    def look_at(self, chunk: Chunk) -> None:
        if self._rows_left <= 0 or not chunk.layout.stacks or not len(chunk):
            return
        key, others = chunk.keys.item(chunk.lanes[0]), set(chunk.keys.tolist())
        before, flags = self._newest.get(key, ({}, 0))
        self._newest = {k: row for k, row in self._newest.items() if k not in others}
        for row in np.flatnonzero(chunk.lanes == chunk.lanes[0])[: self._rows_left].tolist():
            stacks = {column: _frames(chunk, row, column) for column in chunk.layout.stacks}
            for column, frames in stacks.items():
                if not flags & ENDED and before.get(column, frames) != frames:
                    is_shared = not flags & CUT and frames[:-1] == before[column][1:]
                    self._overlaps.setdefault(column, []).append(is_shared)
            before, flags = stacks, chunk.flags.item(row)
            self._rows_left -= 1
            if all(len(self._overlaps.get(c, ())) >= _STEPS_TO_JUDGE for c in stacks):
                self._rows_left = 0
            if self._rows_left <= 0:
                return self._judge()
        self._newest[key] = before, flags

    def _judge(self) -> None:
        self._newest = {}
        for column, overlaps in self._overlaps.items():
            if len(overlaps) >= _STEPS_TO_JUDGE and not any(overlaps):
                warn(
                    f'field "{label(column.key)}": frames={column.parts} saves no memory, so the '
                    f"buffer will outgrow its footprint. Each row must hold the frames of the row "
                    f"before, less the first, along the {'last' if column.run else 'first'} axis. "
                    f"Write the steps in order, with writer() or stream=; give the stack a first "
                    f"or last axis of size {column.parts}; or drop frames=."
                )


def _frames(chunk: Chunk, row: int, column: Column) -> list[bytes]:
    refs, blobs = chunk.rows.refs[row, column.references], chunk.rows.blobs
    if not isinstance(blobs, np.ndarray):
        return [frame.tobytes() for frame in to_array(blobs.take(refs[:, 0], refs.item(0, 1)))]
    spans = refs.tolist()
    return [blobs[offset : offset + size].tobytes() for offset, size in spans]
