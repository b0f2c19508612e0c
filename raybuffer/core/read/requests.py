"""What a read asks for. These are small, since they travel with every call."""

from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.errors import Missing
from raybuffer.core.field import Name
from raybuffer.core.read.ordinals import at_ordinals, ordinals_of
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.unfilled import check_filled
from raybuffer.core.spec import Rows, View
from raybuffer.core.views.selection import Selection

MAX_BATCH = 2**28  # rows in one batch, counting every step of a window


class Delivery(NamedTuple):
    """The form in which the caller wants a batch."""

    beta: float | None = None
    device: str | None = None
    fields: tuple[Name, ...] | None = None
    finish: Any = None  # turns the Batch into the result
    slots: bool = False
    consumer: str | None = None
    # The process that asked, and what "cuda" meant to its thread. Another may open the batch.
    caller: tuple[str, str] | None = None


class Fetch(NamedTuple):
    """Rows by id, or by slot."""

    keys: np.ndarray | None  # None is every row
    by_slot: bool = False
    as_samples: bool = False  # expand them by the spec's view, and leave out those that are gone


def fetch(
    ring: Ring, request: Fetch, fields: tuple[Name, ...] | None
) -> tuple[Selection | None, np.ndarray, int]:
    """The samples, if there are any; which keys they answer; and how many keys were evicted."""
    if request.by_slot:
        slots = at_ordinals(ring, request.keys)
    else:
        slots = (
            ring.held() if request.keys is None else ring.locate(request.keys, request.as_samples)
        )
    found = slots >= 0
    if not request.as_samples and not found.all():
        assert request.keys is not None
        raise Missing(
            f"No row has id {request.keys[~found][0]}: it was evicted or never stored "
            f"({np.count_nonzero(~found):,} of the {len(found):,} ids are missing)."
        )
    # A row may also be held, yet start no sample.
    evicted = 0 if request.keys is None else ring.count_lost(request.keys[~found])
    if ring.layout is None:
        return None, found, evicted
    selection = ring.select(slots[found], 1.0, fetched_view(ring.spec.view, request), ring.rng)
    if ring.layout.mutable and not request.as_samples:
        marks = ring.table.storage.unfilled(slots)
        check_filled(ring.layout, marks, selection.ids, ring.layout.select(fields))
    return selection, found, evicted


def fetched_view(view: View, request: Fetch) -> View:
    return view if request.as_samples else Rows()


def with_slots(ring: Ring, selection: Selection) -> Selection:
    return selection.labelled(_slots=ordinals_of(ring, selection.rows[:, 0]))
