"""Mutable fields that a write left out."""

import numpy as np

from raybuffer.core.errors import Missing
from raybuffer.core.field import label
from raybuffer.core.rows.chunk import UNFILLED, Chunk, Packed, compact
from raybuffer.core.rows.layout import Column, Layout


def mark_unfilled(chunk: Chunk, left_out: np.ndarray, travels: bool) -> None:
    """`left_out` is bool[mutable fields], or that for each row. Their values were only zeros."""
    if not left_out.any():
        return
    records, refs, blobs = chunk.rows
    marks = np.broadcast_to(left_out, (len(chunk), len(chunk.layout.mutable)))
    for column, rows in zip(chunk.layout.mutable, marks.T, strict=True):
        refs[rows, column.start] = UNFILLED, 0
    if travels and isinstance(blobs, np.ndarray):
        chunk.rows = Packed(records, *compact(refs, blobs))


def check_filled(layout: Layout, marks: np.ndarray, ids: np.ndarray, wanted: list[Column]) -> None:
    """`marks` is bool[rows, mutable fields]: whether each is unfilled."""
    for column, rows in zip(layout.mutable, marks.T, strict=True):
        if column in wanted and rows.any():
            raise Missing(
                f'field "{label(column.key)}" is unfilled in {np.count_nonzero(rows):,} of these '
                f"{len(rows):,} rows, such as id {ids[rows][0]}. Write it with update(), "
                f"or name the other fields in fields=."
            )
