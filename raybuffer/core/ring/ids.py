"""The bits of a row's id: shard, then era, then a count.

A shard starts a new era when it has lost rows, or was filled from other shards' rows. So a count
that a restore rewinds never gives an old id to a new row.

Ids begin at a random point, and leap ahead by a random amount in each copy of a buffer. So the ids
of other buffers, and small numbers that are mistaken for ids, name no row.
"""

import secrets

import numpy as np

COUNT_BITS = 42
ERA_BITS = 11
SHARD_SHIFT = COUNT_BITS + ERA_BITS
MAX_SHARDS = 1 << (63 - SHARD_SHIFT)
MAX_ERAS = 1 << ERA_BITS
_HALF_ERA = 1 << (COUNT_BITS - 1)
_FIRST_ERAS = 256
_LAST_LEAP = (1536 << COUNT_BITS) + _HALF_ERA  # the eras beyond are kept for losses


def first_id(shard: int) -> int:
    return next_era(shard, _FIRST_ERAS + secrets.randbits(8))


def next_era(shard: int, era: int) -> int:
    """An id beyond all that the shard can have given in that era."""
    if era + 1 >= MAX_ERAS:
        raise OverflowError("A buffer's ids allow for no more losses and reshardings.")
    return shard << SHARD_SHIFT | (era + 1) << COUNT_BITS | secrets.randbits(COUNT_BITS - 1)


def leap_from(next_id: int) -> int:
    """Where a copy of a buffer goes on. Leaps shrink with the room left, so it never runs out."""
    room = max(_LAST_LEAP - next_id % (1 << SHARD_SHIFT), 0)
    landing = next_id + (room * secrets.randbits(40) >> 53)
    return landing + (landing & _HALF_ERA)  # an era's second half is left for its rows


def era_of(row_id: int) -> int:
    return row_id >> COUNT_BITS & (MAX_ERAS - 1)


def shards_of(ids: np.ndarray, shards: int) -> np.ndarray:
    """The shard to ask about each id. One that names no shard goes to a shard that lacks it."""
    return np.clip(ids >> SHARD_SHIFT, 0, shards - 1)
