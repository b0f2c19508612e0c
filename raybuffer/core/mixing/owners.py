"""Which of a mix's buffers an id belongs to.

A buffer's ids come in a few long runs, far from any other buffer's (see `ring/ids.py`). So it is
enough to remember the *ranges* in which each buffer's ids have been seen. The exception is a buffer
that was loaded from another's checkpoint, where one id names a row in both. Such an id is told by
its place in the batch that it came in.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.errors import SchemaError
from raybuffer.core.native import kernel
from raybuffer.core.verbs import Verbs, resolve

Array = np.ndarray

_NOBODY, _SEVERAL = -1, -2
_NEAR = 1 << 24  # ids that are no further apart are taken to be of one run
_MOST_REMEMBERED = 4096  # batches


class Owners:
    """An owner is a buffer's place in the mix: its first, if it was given twice."""

    def __init__(self, buffers: Sequence[Verbs]) -> None:
        self._buffers = buffers
        # In one process, all the handles on a service have one client.
        holders = [id(getattr(buffer, "_client", buffer)) for buffer in buffers]
        self.of_source = np.array([holders.index(holder) for holder in holders])
        self.distinct: list[int] = np.unique(self.of_source).tolist()
        self._ranges = np.empty((0, 3), np.int64)  # each one's owner, least id and greatest id
        self._may_share_ids = False
        self._batches: dict[int, Array] = {}  # the latest ones' owners, by a hash of their ids

    def note(self, ids: Array, row_ids: Array | None, owners: Array) -> None:
        """Takes note of one or more batches, each of which has these owners."""
        self._cover(ids[:, None] if row_ids is None else row_ids, owners)
        if self._may_share_ids:
            for each in ids.reshape(-1, len(owners)):
                self._batches[hash(each.tobytes())] = owners
            while len(self._batches) > _MOST_REMEMBERED:
                self._batches.pop(next(iter(self._batches)), None)

    def of(self, ids: Array, sources: Any, otherwise: int) -> Array:
        """The owner of each id of `[B]` or `[B, T]`, flat: `otherwise` if no buffer has it."""
        if sources is not None:
            return self._as_told(ids, sources)
        flat, owners = ids.reshape(-1), np.empty(ids.size, np.int64)
        if _look_up(self._ranges, flat, owners):
            return owners
        if ((owners == _NOBODY) & (flat >= 0)).any():  # they did not come from the mix
            for owner in self.distinct:
                held = resolve(self._buffers[owner].ids()).numpy()
                self._cover(held[:, None], np.array([owner]))
            _look_up(self._ranges, flat, owners)
        owners[owners == _NOBODY] = otherwise
        if not (is_shared := owners == _SEVERAL).any():
            return owners
        by_sample = ids.reshape(len(np.atleast_1d(ids)), -1)
        if (known := self._batches.get(hash(by_sample[:, 0].tobytes()))) is None:
            raise SchemaError(
                f"Id {flat[is_shared][0]} names a row in more than one of the buffers, as when one "
                f"was loaded from another's checkpoint. Pass all of a batch's ids in their order, "
                f"or pass sources= with each id's entry of batch.sources. Nothing was changed."
            )
        return np.where(is_shared, known.repeat(by_sample.shape[1]), owners)

    def _as_told(self, ids: Array, sources: Any) -> Array:
        given = sources.tolist() if hasattr(sources, "tolist") else sources
        count = len(self._buffers)
        is_listed = isinstance(given, list | tuple) and (len(given),) == ids.shape[:1]
        if not is_listed or not all(
            type(each) is not bool and each in range(count) for each in given
        ):
            raise SchemaError(
                f"sources must have an index from 0 to {count - 1} for each sample, as "
                f"batch.sources does, not {shown(sources)}. Nothing was changed."
            )
        return self.of_source[np.array(given, int)].repeat(math.prod(ids.shape[1:]))

    def _cover(self, ids: Array, owners: Array) -> None:
        start = 0
        while (start := _widen(self._ranges, ids, owners, start)) < ids.size:
            owner, row_id = owners[start // ids.shape[1] % len(owners)], ids.flat[start]
            others, least, greatest = self._ranges.T
            is_near = (least - _NEAR <= row_id) & (row_id <= greatest + _NEAR)
            self._may_share_ids |= bool((is_near & (others != owner)).any())
            self._ranges = np.vstack([self._ranges, (owner, row_id, row_id)])


@kernel
def _widen(ranges: Array, ids: Array, owners: Array, start: int) -> int:
    """Makes the ranges take in the ids from `start` on. It stops at one that is near none."""
    samples, steps = ids.shape
    place = start // steps % len(owners)
    for sample in range(start // steps, samples):
        for step in range(steps):
            row_id = ids[sample, step]
            is_covered = row_id < 0
            for index in range(len(ranges)):
                owner, least, greatest = ranges[index, 0], ranges[index, 1], ranges[index, 2]
                if owner == owners[place] and least - _NEAR <= row_id <= greatest + _NEAR:
                    if not least <= row_id <= greatest:
                        ranges[index, 1 if row_id < least else 2] = row_id
                    is_covered = True
                    break
            if not is_covered:
                return sample * steps + step
        place = place + 1 if place + 1 < len(owners) else 0
    return samples * steps


@kernel
def _look_up(ranges: Array, ids: Array, owners: Array) -> bool:
    """Gives whether every id has exactly one owner."""
    is_plain = True
    for at in range(len(ids)):
        found = _owner_within(ranges, ids[at], 0)
        if found == _NOBODY and ids[at] >= 0:
            found = _owner_within(ranges, ids[at], _NEAR)
        owners[at] = found
        is_plain &= found >= 0
    return is_plain


@kernel
def _owner_within(ranges: Array, row_id: int, reach: int) -> int:
    found = _NOBODY
    for index in range(len(ranges)):
        if ranges[index, 1] - reach <= row_id <= ranges[index, 2] + reach:
            found = ranges[index, 0] if found == _NOBODY or found == ranges[index, 0] else _SEVERAL
    return found
