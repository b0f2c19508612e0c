"""Bringing the rows of earlier formats up to today's."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from raybuffer.core.checkpoint.manifest import Manifest
from raybuffer.core.field import nest
from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.chunk import CUT, Chunk, Packed, aligned, compact, mark_firsts
from raybuffer.core.rows.encoding import encode
from raybuffer.core.rows.layout import Column, layout_of

_PIECE_BYTES = 1 << 24


def migrated(chunks: Iterator[Chunk], saved: Manifest, shard: int, rows: int) -> Iterator[Chunk]:
    """`chunks` have the newest `rows` of a saved shard."""
    # Over several shards, rows that need no neighbours were cut from them, episode or not.
    if saved.version < 3 and (len(saved.shards) == 1 or saved.spec.view.needs_neighbours):
        chunks = _with_firsts(chunks, has_all=saved.shards[shard].counters.stored <= rows)
    if saved.version < 2:
        chunks = (piece for chunk in chunks for piece in _with_last_axes(chunk))
    return chunks


def _with_firsts(chunks: Iterator[Chunk], has_all: bool) -> Iterator[Chunk]:
    """Format 2 did not mark an episode's first row. A stream's oldest is one if none has gone."""
    newest: dict[int, int] = {}
    for chunk in chunks:
        keys, chunk.flags = chunk.keys.tolist(), chunk.flags.copy()
        last_flags = np.array([newest.get(key, CUT * has_all) for key in keys], np.uint8)
        mark_firsts(chunk.flags, chunk.lanes, last_flags)
        newest.update(zip(keys, last_flags.tolist(), strict=True))
        yield chunk


def _with_last_axes(chunk: Chunk) -> Iterator[Chunk]:
    """Format 1 cut every stack along its first axis, even one that is stacked on its last."""
    columns = [column for column in chunk.layout.outside if column.run]
    if not columns:
        yield chunk
        return
    rows = max(_PIECE_BYTES // sum(column.nbytes for column in columns), 1)
    for start in range(0, len(chunk), rows):
        yield _cut_again(chunk.take(slice(start, start + rows)), columns)


def _cut_again(chunk: Chunk, columns: list[Column]) -> Chunk:
    records, refs, blobs = chunk.rows
    alone = layout_of(nest({column.key: chunk.layout.fields[column.key] for column in columns}))
    source, rows = Source(chunk.layout, *chunk.rows), np.arange(len(chunk))
    values = [source.column(dataclasses.replace(column, run=0), rows) for column in columns]
    new = encode(alone, values, chunk.keys, chunk.lanes, None).rows
    start, refs = aligned(len(blobs)), refs.copy()
    for column, twin in zip(columns, alone.columns, strict=True):
        refs[:, column.references] = new.refs[:, twin.references] + np.array([start, 0])
    blobs = np.concatenate([np.pad(blobs, (0, start - len(blobs))), new.blobs])
    return dataclasses.replace(chunk, rows=Packed(records, *compact(refs, blobs)))
