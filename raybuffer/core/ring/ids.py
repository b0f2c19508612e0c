"""The bits of a row's id: shard, then era, then a count.

A shard starts a new era when it has lost rows, or was filled from other shards' rows. So a count
that a restore rewinds never gives an old id to a new row.
"""

import numpy as np

COUNT_BITS = 42
ERA_BITS = 11
SHARD_SHIFT = COUNT_BITS + ERA_BITS
MAX_SHARDS = 1 << (63 - SHARD_SHIFT)
MAX_ERAS = 1 << ERA_BITS


def first_id(shard: int, era: int) -> int:
    if era >= MAX_ERAS:
        raise OverflowError(f"A buffer's ids allow for {MAX_ERAS:,} losses and reshardings.")
    return shard << SHARD_SHIFT | era << COUNT_BITS


def era_of(row_id: int) -> int:
    return row_id >> COUNT_BITS & (MAX_ERAS - 1)


def shards_of(ids: np.ndarray, shards: int) -> np.ndarray:
    """The shard to ask about each id. One that names no shard goes to a shard that lacks it."""
    return np.clip(ids >> SHARD_SHIFT, 0, shards - 1)
