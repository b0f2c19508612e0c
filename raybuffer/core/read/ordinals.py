"""Rows by their place in a plain ring, which is how the kinds name them."""

import numpy as np

from raybuffer.core.errors import EmptySlot
from raybuffer.core.ring.ring import Ring


def ordinals_of(ring: Ring, slots: np.ndarray) -> np.ndarray:
    """Where these rows would lie in a plain ring that began again at each clear."""
    behind = ring.state.head - ring.table.positions_of(slots)
    return (ring.state.written - behind) % ring.capacity


def at_ordinals(ring: Ring, ordinals: np.ndarray | None) -> np.ndarray:
    """The inverse of `ordinals_of`. None gives every row, in their order."""
    if ordinals is None:
        slots = ring.held()
        return slots[np.argsort(ordinals_of(ring, slots))] if len(slots) else slots
    behind = (ring.state.written - 1 - ordinals) % ring.capacity + 1
    empty = (ordinals < 0) | (ordinals >= ring.capacity) | (behind > ring.size)
    if empty.any():
        raise EmptySlot(
            f"Slot {ordinals[empty][0]} holds no row: "
            f"{ring.size:,} of the {ring.capacity:,} slots are filled."
        )
    if not len(ordinals):
        return ordinals.astype(np.int32)
    return ((ring.state.head - behind) % ring.table.slots).astype(np.int32)
