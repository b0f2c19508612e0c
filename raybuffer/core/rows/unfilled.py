"""Mutable fields that a write left out."""

import numpy as np

from raybuffer.core.errors import Missing
from raybuffer.core.field import label
from raybuffer.core.native import kernel
from raybuffer.core.rows.chunk import UNFILLED, Chunk, Packed, compact
from raybuffer.core.rows.layout import Column, Layout

_MOST_UNUSED = 8  # up to one byte in so many is cheaper to send than to leave out


def mark_unfilled(chunk: Chunk, left_out: np.ndarray, travels: bool) -> None:
    """`left_out` is bool[mutable fields], or that for each row. Their values were only zeros."""
    records, refs, blobs = chunk.rows
    parts = chunk.layout.mutable_parts
    unused = _mark(refs, parts, left_out.reshape(-1, len(parts)))
    if travels and unused > len(blobs) // _MOST_UNUSED and isinstance(blobs, np.ndarray):
        chunk.rows = Packed(records, *compact(refs, blobs))


@kernel
def _mark(refs: np.ndarray, parts: np.ndarray, left_out: np.ndarray) -> int:
    """Gives the bytes that no longer have a use."""
    unused = 0
    for row in range(len(refs)):
        for field, part in enumerate(parts):
            if left_out[row % len(left_out), field]:
                unused += refs[row, part, 1]
                refs[row, part, 0], refs[row, part, 1] = UNFILLED, 0
    return unused


def check_filled(layout: Layout, marks: np.ndarray, ids: np.ndarray, wanted: list[Column]) -> None:
    """`marks` is bool[rows, mutable fields]: whether each is unfilled."""
    for column, rows in zip(layout.mutable, marks.T, strict=True):
        if column in wanted and rows.any():
            raise Missing(
                f'field "{label(column.key)}" is unfilled in {np.count_nonzero(rows):,} of these '
                f"{len(rows):,} rows, such as id {ids[rows][0]}. Write it with update(), "
                f"or name the other fields in fields=."
            )
