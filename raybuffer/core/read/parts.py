"""A selection together with its rows: where they lie, or in a copy that can travel."""

from typing import NamedTuple

import numpy as np

from raybuffer.core.field import Name
from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.layout import Column, Layout, narrowed
from raybuffer.core.views.folding import folded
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
    source: Source, view: View, selection: Selection, fields: tuple[Name, ...] | None = None
) -> tuple[Source, Selection]:
    """A private copy of just the bytes that the samples need, and the selection within it."""
    selection, layout = folded(view, source, selection), narrowed(source.layout, fields)
    real, wanted = selection.rows >= 0, source.layout.select(fields)
    rows = selection.rows[real]
    records, refs = _records(source, layout, rows), source.refs[rows]
    if selection.lasts is not None:
        lasts = selection.lasts[:, 0]
        final = _records(source, layout, lasts)
        for column in view.folded_columns(source.layout)[1]:
            if column.is_inline:
                span = layout.by_key[column.key].in_record
                records[:, span] = final[:, span]
            else:
                refs[:, column.references] = source.refs[lasts, column.references]
    for column in source.layout.outside if fields is not None else ():
        if column not in wanted:
            refs[:, column.references] = 0
    within = np.full(selection.rows.shape, -1, np.int32)
    within[real] = np.arange(len(rows))
    copy = Source(layout, records, *source.host_blobs(refs))
    return copy, selection._replace(rows=within, lasts=None)


def _records(source: Source, layout: Layout, rows: np.ndarray) -> np.ndarray:
    if layout is source.layout:
        return source.host_records(rows)
    records = np.zeros((len(rows), layout.row_bytes), np.uint8)
    for column, values in zip(layout.inline, layout.views(records), strict=True):
        if column.nbytes:
            values[...] = source.column(source.layout.by_key[column.key], rows)
    return records
