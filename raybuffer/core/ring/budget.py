"""How many slots a ring has, and how many bytes its rows count for."""

import math

import numpy as np

from raybuffer.core.errors import SchemaError
from raybuffer.core.field import flatten
from raybuffer.core.memory.mutables import undo_bytes
from raybuffer.core.ring.gate import gate_bytes
from raybuffer.core.rows.chunk import aligned
from raybuffer.core.rows.layout import Layout
from raybuffer.core.spec import Spec
from raybuffer.core.views.view import Consecutive


def is_gated(spec: Spec) -> bool:
    """Whether a row may be unfilled, or expire."""
    fields = () if spec.schema is None else flatten(spec.schema).values()
    return spec.limit.max_lag is not None or any(field.mutable for field in fields)


def slots_for(spec: Spec, capacity: int) -> int:
    """A queue has spare slots, for a write that overshoots and for holes behind rows that wait."""
    if not spec.sampler.takes_rows:
        return capacity
    return capacity * (4 if spec.view.needs_neighbours or is_gated(spec) else 2)


def bookkeeping_bytes(spec: Spec, layout: Layout) -> int:
    """What a row takes beyond its fields."""
    parts = 16 * layout.references + 8 if layout.outside else 0
    labels = 17  # its id, stream and flags
    changes = undo_bytes(layout) + gate_bytes(layout, spec.limit.max_lag is not None)
    view = spec.view.bytes_per_row or (Consecutive.bytes_per_row if changes else 0)
    return labels + parts + changes + view + spec.sampler.bytes_per_row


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
