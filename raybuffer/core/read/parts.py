"""A selection together with its rows: where they lie, or in a copy that can travel."""

from typing import NamedTuple

import numpy as np

from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.chunk import Packed
from raybuffer.core.rows.layout import Column
from raybuffer.core.views.selection import Selection
from raybuffer.core.views.view import View


class Part(NamedTuple):
    """The samples that one shard gives a batch."""

    source: Source
    selection: Selection
    places: np.ndarray | None = None  # int32: where its samples go in the batch; None is in order

    def rows_of(self, column: Column, lasts: list[Column]) -> np.ndarray:
        """The rows to read a field from, given the columns that come from a sample's last."""
        selection = self.selection
        return (
            selection.lasts if selection.lasts is not None and column in lasts else selection.rows
        )


def detach(
    source: Source, view: View, selection: Selection, wanted: list[Column] | None = None
) -> tuple[Packed, Selection]:
    """A private copy of just the bytes that the samples need, and the selection within it."""
    selection = view.summed(source, selection)
    real = selection.rows >= 0
    rows = selection.rows[real]
    records, refs = source.host_records(rows), source.refs[rows]
    if selection.lasts is not None:
        lasts = selection.lasts[:, 0]
        final = source.host_records(lasts)
        for column in view.folded_columns(source.layout)[1]:
            if column.is_inline:
                span = slice(column.start, column.start + column.nbytes)
                records[:, span] = final[:, span]
            else:
                refs[:, column.references] = source.refs[lasts, column.references]
    for column in source.layout.outside:
        if wanted is not None and column not in wanted:
            refs[:, column.references] = 0
    within = np.full(selection.rows.shape, -1, np.int32)
    within[real] = np.arange(len(rows))
    return Packed(records, *source.host_blobs(refs)), selection._replace(rows=within, lasts=None)
