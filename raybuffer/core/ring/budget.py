"""How many slots a ring has, and how many bytes its rows count for."""

import math

import numpy as np

from raybuffer.core.errors import SchemaError
from raybuffer.core.field import flatten
from raybuffer.core.memory.mutables import undo_bytes
from raybuffer.core.memory.storage import Source
from raybuffer.core.ring.gate import gate_bytes
from raybuffer.core.ring.limit import Load
from raybuffer.core.rows.chunk import Chunk, aligned, distinct_blobs
from raybuffer.core.rows.layout import Layout
from raybuffer.core.spec import Spec, is_timed
from raybuffer.core.views.view import Consecutive


def is_gated(spec: Spec) -> bool:
    """Whether a row may be unfilled, expire, or be leased."""
    fields = () if spec.schema is None else flatten(spec.schema).values()
    has_mutable = any(field.mutable for field in fields)
    return has_mutable or spec.limit.max_lag is not None or spec.sampler.consumers is not None


def slots_for(spec: Spec, capacity: int) -> int:
    """A queue has spare slots, for a write that overshoots and for holes behind rows that wait."""
    if not spec.sampler.takes_rows:
        return capacity
    return capacity * (4 if spec.view.needs_neighbours or is_gated(spec) else 2)


def bookkeeping_bytes(spec: Spec, layout: Layout) -> int:
    """What a row takes beyond its fields."""
    parts = 16 * layout.references + 8 if layout.outside else 0
    labels = 17 + 8 * is_timed(spec)  # its id, stream, flags and time
    changes = undo_bytes(layout) + gate_bytes(layout, spec.limit.max_lag is not None)
    view = spec.view.bytes_per_row or (Consecutive.bytes_per_row if changes else 0)
    return labels + parts + changes + view + spec.sampler.bytes_per_row


def row_costs(spec: Spec, chunk: Chunk, newest_first: bool = False) -> np.ndarray:
    """What each row counts for. A part that rows share counts for the first of them."""
    layout, refs = chunk.layout, chunk.rows.refs
    costs = np.full(len(chunk), layout.row_bytes + bookkeeping_bytes(spec, layout))
    if layout.outside:
        blobs = distinct_blobs(np.ascontiguousarray(refs[::-1]) if newest_first else refs)
        np.add.at(costs, blobs.first // layout.references, aligned(blobs.sizes))
    return costs


def load_of(spec: Spec, chunk: Chunk) -> Load:
    """Its bytes are counted only where they matter."""
    counts_bytes = spec.max_bytes is not None and spec.sampler.takes_rows and len(chunk)
    return Load(len(chunk), int(row_costs(spec, chunk).sum()) if counts_bytes else 0)


def check_write_load(spec: Spec, shards: int, chunk: Chunk) -> None:
    """Refuses a write that a queue, or one of its shards, could never take whole."""
    if not spec.sampler.takes_rows or not len(chunk):
        return
    owners = np.zeros(len(chunk), np.int64)  # it may all go to one shard
    if spec.view.chooses_shards and shards > 1:
        owners = spec.view.shards_of(Source.of(chunk), shards)
        _check_amounts(np.bincount(owners), "rows", "its capacity", spec.capacity, shards)
    if spec.max_bytes is not None:
        nbytes = np.bincount(owners, row_costs(spec, chunk)).astype(np.int64)
        _check_amounts(nbytes, "bytes", "max_bytes", spec.max_bytes, shards)


def _check_amounts(by_shard: np.ndarray, unit: str, bound: str, most: int, shards: int) -> None:
    for amount, limit, taker in (
        (by_shard.sum(), most, "this queue"),
        (by_shard.max(), 2 * (most // shards), "each shard"),
    ):
        if amount > limit:
            raise SchemaError(
                f"{amount:,} {unit} can never fit: under {bound}, {taker} takes at most "
                f"{limit:,} of one write. Nothing was stored."
            )


def row_budget(spec: Spec, layout: Layout, shards: int) -> float:
    """What `max_bytes` leaves for the parts of a row that is alone in its shard."""
    if spec.max_bytes is None:
        return math.inf
    return spec.max_bytes // shards - layout.row_bytes - bookkeeping_bytes(spec, layout)


def check_max_bytes(spec: Spec, shards: int, layout: Layout, refs: np.ndarray) -> None:
    """Refuses rows that have these references if any is too large by itself."""
    if spec.max_bytes is None or not len(refs):
        return
    parts = int(aligned(refs[..., 1]).sum(axis=1).max())
    if (excess := parts - row_budget(spec, layout, shards)) > 0:
        most = spec.max_bytes // shards
        raise SchemaError(
            f"One row takes {most + excess:,} bytes, but max_bytes leaves its shard {most:,}. "
            f"Nothing was stored."
        )
