"""A shard's answers to reads that take nothing from it."""

import time

import numpy as np

from raybuffer.core.errors import ConfigError
from raybuffer.core.memory.machine import room_for_rows, size_text
from raybuffer.core.read.parts import detach
from raybuffer.core.read.requests import Fetch, fetch, fetched_view, with_slots
from raybuffer.core.ring.opening import consumed
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.converting import to_ids
from raybuffer.core.spec import View, view_for_call
from raybuffer.core.views.folding import folded
from raybuffer.core.views.selection import Selection, concatenate
from raybuffer.service.protocol import (
    Arrivals,
    Draw,
    Drawn,
    Fields,
    Find,
    Found,
    Lease,
    Peek,
    Samples,
)
from raybuffer.service.shared_memory import token_of


def draw(ring: Ring, request: Draw, spare_rng: np.ndarray) -> Drawn:
    """Spares have their own generator, so that they leave the seeded order of batches alone."""
    spec, sizes = ring.spec, [size for size in request.sizes if size]
    view = spec.view
    if request.view is not None:
        view = view_for_call(spec, type(view)(**request.view))
    newest, is_distinct = request.newest or None, spec.sampler.is_distinct
    census = ring.census(view, newest)
    if request.fields is not None and ring.layout is not None:
        ring.layout.select(request.fields)  # so that a wrong name takes nothing from a queue
    token = None if ring.layout is None else token_of(ring)
    if sizes and spec.sampler.takes_rows:
        raise ConfigError("The buffer was reset under this read, and is now a queue.")
    # A lone shard knows that the read cannot go ahead, and leaves its seeded order alone.
    least = max(spec.limit.min_size if ring.shards == 1 else 1, 1)
    if not sizes or census.asked < least or (is_distinct and census.among < max(sizes)):
        return Drawn(census, None, token)
    check_size(ring, view, sum(sizes) + request.spares, is_mapped=request.mapped == token)
    spares = min(request.spares, census.among) if is_distinct else request.spares
    if spec.seed is None and not is_distinct:
        sizes, spares = [sum(sizes) + spares], 0
    selections = [ring.draw(size, view, ring.rng, newest) for size in sizes]
    selections += [ring.draw(spares, view, spare_rng, newest)] if spares else []
    selection, storage = concatenate(selections), ring.table.storage
    if request.mapped != token:
        selection = with_slots(ring, selection) if request.slots else selection
        return Drawn(census, copied(ring, view, selection, request.fields), token)
    # A device folds where the rows are, and mutable values must be read with the rest of their row.
    if storage.device is None and not storage.layout.mutable:
        selection = folded(view, storage, selection)
    storage.settle()
    return Drawn(census, Samples.of(storage, selection, is_mapped=True), token, len(storage.blobs))


def find(ring: Ring, request: Find) -> Found:
    keys = None if request.keys is None else to_ids(request.keys)
    asked = Fetch(keys, request.by_slot, request.as_samples)
    selection, answered, evicted = fetch(ring, asked, request.fields)
    if selection is None:
        return Found(None, answered, evicted)
    view = fetched_view(ring.spec.view, asked)
    check_size(ring, view, len(selection.ids))
    return Found(copied(ring, view, selection, request.fields), answered, evicted)


def peek(ring: Ring, request: Peek) -> Arrivals:
    born = consumed(ring, request.consumer).arrivals(request.consumer, request.samples)
    return Arrivals(born + (time.time() - ring.state.now()))


def leased(ring: Ring, lease: Lease, client: int, ids: np.ndarray) -> Samples | None:
    queue = consumed(ring, lease.consumer)
    if queue.layout is None:
        return None
    selection = queue.still_lent(lease.consumer, (client, lease.holder), ids)
    return copied(ring, ring.spec.view, selection, lease.fields) if len(selection.ids) else None


def copied(ring: Ring, view: View, selection: Selection, fields: Fields = None) -> Samples:
    return Samples.of(*detach(ring.table.storage, view, selection, fields))


def check_size(ring: Ring, view: View, samples: int, is_mapped: bool = False) -> None:
    """Running out of memory would kill the shard, and the client would then repeat the call."""
    row_bytes = 16 if is_mapped else ring.nbytes // max(ring.size, 1)
    nbytes, most = samples * ring.steps(view) * row_bytes, room_for_rows().nbytes // 4
    if nbytes > most:
        raise ConfigError(
            f"This read needs {size_text(nbytes)} from one shard, over the limit of "
            f"{size_text(most)}, a quarter of its node's memory. Use epochs()."
        )
