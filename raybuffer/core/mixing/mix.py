"""Several buffers that are read as one."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.buffer import Buffer
from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.mixing.likeness import check_alike
from raybuffer.core.mixing.mixer import Mixer
from raybuffer.core.mixing.owners import Owners
from raybuffer.core.mixing.reading import MixedBatches
from raybuffer.core.mixing.shares import checked_shares, counts_of
from raybuffer.core.read.batches import Batches
from raybuffer.core.read.requests import MAX_BATCH
from raybuffer.core.rows.converting import to_ids, to_priorities, to_row_ids
from raybuffer.core.spec import device_of
from raybuffer.core.verbs import Verbs, resolve


def mix(buffers: Sequence[Verbs], shares: Sequence[float]) -> "Mix":
    """Reads Buffers or handles with the same fields as one. `shares` need not add up to 1."""
    return Mix(buffers, shares)


class Mix:
    """A batch's ids are its buffers' own, and `batch.sources` has each sample's index in `buffers`.

    The updates need `sources` only for part of a batch whose buffers have ids in common.
    """

    def __init__(self, buffers: Sequence[Verbs], shares: Sequence[float]) -> None:
        if not isinstance(buffers, list | tuple) or not buffers:
            raise ConfigError(
                f"buffers must be a list of Buffers or handles, not {checks.shown(buffers)}."
            )
        for index, buffer in enumerate(buffers):
            if not isinstance(buffer, Verbs):
                raise ConfigError(
                    f"buffers[{index}] must be a Buffer or a handle, not {checks.shown(buffer)}."
                )
            if buffer._spec.sampler.consumers:
                raise ConfigError(
                    f"buffers[{index}] is a queue with consumers, whose batches a mix could not "
                    f"acknowledge. Read it by itself."
                )
        self.buffers, self.shares = tuple(buffers), checked_shares(shares, len(buffers))
        check_alike([buffer.spec for buffer in buffers])
        self._owners = Owners(self.buffers)

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        device: Any = None,
        timeout: float | None = None,
        fields: Any = None,
        newest: int | None = None,
    ) -> Batches:
        """As a buffer's. Each source has its share of a batch, to the nearest sample.

        A sample's probability and weight are those that its own buffer would give it, in a batch of
        just that buffer's samples. If one source is not ready, nothing is taken from any.
        """
        first = self.buffers[0]
        n = checks.whole("n", n, 1, MAX_BATCH // first._spec.view.span)
        counts = counts_of(self.shares, n)
        mixer = Mixer(self.buffers, counts, first._fields(fields), self._owners)
        readers = [
            buffer.batches(
                len(places),
                prefetch=prefetch,
                device=device if device_of(buffer._spec.storage) else None,
                timeout=timeout,
                fields=fields,
                newest=newest,
            )
            for _, buffer, places in mixer.feeds
        ]
        for index, (share, count) in enumerate(zip(self.shares, counts, strict=True)):
            if share and not count:
                checks.warn(f"The share of buffers[{index}] rounds to no sample in a batch of {n}.")
        newest = None if newest is None else int(newest)
        return MixedBatches(mixer, readers, newest, first._device(device))

    def update_priorities(self, ids: Any, priorities: Any, *, sources: Any = None) -> None:
        """Each goes to its id's buffer. Those for a buffer without priorities are left out."""
        ids = to_ids(ids)
        priorities = to_priorities(priorities, ids.shape)
        takers = [i for i in self._owners.distinct if self.buffers[i]._spec.sampler.uses_priorities]
        owners = self._owners.of(ids, sources, takers[0] if takers else 0)
        for owner in takers:
            own = (owners == owner).nonzero()[0]
            self.buffers[owner]._update(ids.take(own), priorities.take(own))
        if not takers:
            self.buffers[0]._takes_priorities()  # which warns

    def update(self, ids: Any, values: Any, *, sources: Any = None) -> Any:
        """As a buffer's. Bad input changes no buffer.

        With a handle among the buffers it waits for their acknowledgements, and gives a ref.
        """
        ids = to_row_ids(ids)
        layouts = {owner: self.buffers[owner]._layout for owner in self._owners.distinct}
        first = next((owner for owner, each in layouts.items() if each and each.mutable), 0)
        owners = self._owners.of(ids, sources, first)
        rows = {owner: np.flatnonzero(owners == owner) for owner in self._owners.distinct}
        rows = {owner: own for owner, own in rows.items() if len(own)} or {first: rows[first]}
        chunks = {}
        for owner in rows:
            try:
                chunks[owner] = self.buffers[owner]._revision(ids, values)
            except SchemaError as error:
                raise SchemaError(f"In buffers[{owner}] of the mix, {error}") from None
        results = [self.buffers[owner]._revise(chunks[owner].take(rows[owner])) for owner in rows]
        changed = sum(map(resolve, results))
        is_local = all(isinstance(buffer, Buffer) for buffer in self.buffers)
        return changed if is_local else sys.modules["ray"].put(changed)

    def __repr__(self) -> str:
        return f"mix({list(self.buffers)}, {list(self.shares)})"
