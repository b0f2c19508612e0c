"""Filling a ring from a checkpoint, which may have had another spec or number of shards."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from raybuffer.core.checkpoint.manifest import MANIFEST, Manifest
from raybuffer.core.checkpoint.segments import read_chunks
from raybuffer.core.checks import warn
from raybuffer.core.errors import CheckpointError, ConfigError, StorageFull
from raybuffer.core.field import flatten, label
from raybuffer.core.memory.regions import Memory
from raybuffer.core.ring.ids import MAX_ERAS, SHARD_SHIFT, era_of, leap_from, next_era
from raybuffer.core.ring.opening import open_ring
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import CLOSES, OPENS, Chunk
from raybuffer.core.spec import Spec, share
from raybuffer.core.write.router import Router


def spec_for(manifest: Manifest, spec: Spec) -> Spec:
    """The spec, with the checkpoint's schema. One that it declares itself must be the same."""
    if manifest.spec.schema is None:
        return spec
    if spec.schema is None:
        return dataclasses.replace(spec, schema=manifest.spec.schema)
    saved, asked = flatten(manifest.spec.schema), flatten(spec.schema)
    for key in saved | asked:
        if saved.get(key) != asked.get(key):
            raise ConfigError(
                f'field "{label(key)}" is {saved.get(key, "absent")} in {manifest.path}, '
                f"but {asked.get(key, 'absent')} in the spec. "
                f"Without a schema, the saved one is used."
            )
    return spec


def load_ring(
    manifest: Manifest, spec: Spec, memory: Memory, shard: int = 0, shards: int = 1
) -> Ring:
    """One shard's ring. Its streams are left open."""
    spec, file = spec_for(manifest, spec), manifest.path / MANIFEST
    for index, saved in enumerate(manifest.shards):
        next_id = saved.counters.next_id
        is_foreign = next_id >> SHARD_SHIFT != index or era_of(next_id) == MAX_ERAS - 1
        if is_foreign or (saved.rows and manifest.spec.schema is None):
            raise CheckpointError(f"{file} is damaged: shard {index} does not fit the rest of it.")
    if spec.sampler.takes_rows:
        most = spec.capacity * (2 if spec.capacity >= manifest.spec.capacity else 1)
        if manifest.rows > most:
            raise ConfigError(
                f"{manifest.path} holds {manifest.rows:,} rows, and a queue of "
                f"{spec.capacity:,} would have to drop some unread."
            )
    try:
        ring = open_ring(spec, memory, shard, shards)
    except (StorageFull, ConfigError) as error:
        raise CheckpointError(f"{file} cannot be opened at its capacity. {error}") from error
    ring.set_version(max(saved.counters.version for saved in manifest.shards))
    must_regroup = spec.view.chooses_shards and not spec.view.keeps_samples_of(manifest.spec.view)
    if len(manifest.shards) == shards and not (must_regroup and shards > 1):
        _load_shard(manifest, ring)
    else:
        _reshard(manifest, ring)
    _carry_counters(manifest, ring)
    return ring


def _load_shard(manifest: Manifest, ring: Ring) -> None:
    saved = manifest.shards[ring.shard]
    if ring.layout is not None:
        _check_room(manifest, ring, saved.rows)
        rows = saved.rows if ring.spec.sampler.takes_rows else min(saved.rows, ring.capacity)
        # Each row goes back to its old slot, so that prioritized draws go on as they would have.
        ring.state.head = ring.state.tail = max(saved.counters.head - rows, 0) % ring.table.slots
        # An empty ring tells readers that all ids before its next are gone, and these are not.
        ring.state.next_id = ring.shard << SHARD_SHIFT
        for chunk in _chunks_for(ring, manifest, ring.shard, rows):
            ring.append(chunk)
        is_cut_again = manifest.version == 1 and any(c.run for c in ring.layout.outside)
        if is_cut_again and ring.size < rows and ring.spec.max_bytes == manifest.spec.max_bytes:
            warn(
                f"Only the newest {ring.size:,} of {rows:,} rows fit max_bytes, now that a last "
                f"axis of the size `frames` is taken for the stack. Load with a larger max_bytes."
            )
    ring.state.next_id = leap_from(saved.counters.next_id)
    if ring.spec.capacity == manifest.spec.capacity:
        ring.state.written = max(saved.counters.written, ring.size)
    if ring.spec.seed == manifest.spec.seed:
        ring.rng[0] = saved.generator


def _reshard(manifest: Manifest, ring: Ring) -> None:
    """Every shard routes all rows alike, and keeps its own. They get ids of a new era."""
    era = max(era_of(saved.counters.next_id) for saved in manifest.shards)
    ring.state.next_id = next_era(ring.shard, era)
    if ring.layout is None or not manifest.rows:
        return
    router = Router(ring.spec, ring.shards)
    total = manifest.rows
    kept = total if ring.spec.sampler.takes_rows else min(total, ring.spec.capacity)
    before = 0
    for index, saved in enumerate(manifest.shards):
        # Each saved shard gives up the same fraction of its oldest rows.
        newest = (before + saved.rows) * kept // total - before * kept // total
        before += saved.rows
        ring.cut(list(ring.streams.positions()))
        router.homes.clear()
        for chunk in _chunks_for(ring, manifest, index, newest):
            chunk.ids = None
            pieces = router.split(chunk, fill=True) if ring.shards > 1 else [(0, None, chunk)]
            for shard, _, piece in pieces:
                if shard == ring.shard:
                    _check_room(manifest, ring, len(piece))
                    ring.append(piece)


def _check_room(manifest: Manifest, ring: Ring, rows: int) -> None:
    if ring.spec.sampler.takes_rows and ring.size + rows > 2 * ring.capacity:
        raise ConfigError(
            f"Shard {ring.shard} gets more of the rows in {manifest.path} than twice its capacity "
            f"of {ring.capacity:,}, and would have to drop some unread. Raise the capacity."
        )


def _chunks_for(ring: Ring, manifest: Manifest, shard: int, newest: int) -> Iterator[Chunk]:
    """What was saved about samples holds only if the rows still make the same ones."""
    assert ring.layout is not None
    saved, names = manifest.spec, ring.spec.sampler.consumers or ()
    is_same = ring.spec.view.keeps_samples_of(saved.view)
    for chunk in read_chunks(manifest, shard, ring.layout, newest):
        if not is_same:
            chunk.flags = chunk.flags & ~np.uint8(OPENS | CLOSES)
        if (places := chunk.places) is not None and names:
            by_name = dict(zip(saved.sampler.consumers or (), places.T, strict=True))
            owed = np.zeros(len(chunk), np.int32)
            places = np.stack([by_name.get(name, owed) for name in names], axis=1)
        chunk.places = places if is_same and names else None
        if places is not None and chunk.places is None and (places < 0).any():
            warn(
                f"{manifest.path} is opened with another view or without consumers, so rows that a "
                f"consumer had acknowledged will be given again."
            )
        yield chunk


def _carry_counters(manifest: Manifest, ring: Ring) -> None:
    state, spec, saved = ring.state, ring.spec, manifest.spec
    names = ["stored", "sampled", "stale_updates", "rejected_writes", "expired"]
    if (spec.view, spec.limit) == (saved.view, saved.limit):
        names += ["made", "drawn"]
    elif ratio := spec.limit.samples_per_insert:  # the old balance means nothing: start level
        state.drawn = round(ratio * max(state.made - spec.limit.min_size / ring.shards, 0))
    counters = [shard.counters for shard in manifest.shards]

    def own(counts: list[int]) -> int:
        is_same = len(counts) == ring.shards
        return counts[ring.shard] if is_same else share(sum(counts), ring.shard, ring.shards)

    for name in names:
        setattr(state, name, own([getattr(each, name) for each in counters]))
    for consumer in spec.sampler.consumers or ():
        totals = [each.consumed.get(consumer, {}) for each in counters]
        kinds = sorted(set().union(*totals))
        state.consumed[consumer] = {k: own([each.get(k, 0) for each in totals]) for k in kinds}
