"""Faults to put back into the product, to show that the simulation would catch them."""

import asyncio
import itertools
from unittest import mock

import numpy as np

from raybuffer.core.ring import groups
from raybuffer.core.ring.gate import Gate
from raybuffer.core.ring.ring import Ring
from raybuffer.core.ring.trajectories import Trajectories
from raybuffer.core.rows.chunk import FIRST
from raybuffer.core.samplers import ledger
from raybuffer.core.samplers.consumed import ConsumedRing
from raybuffer.core.samplers.stages import Stages
from raybuffer.core.views.episodes import Episodes
from raybuffer.core.write.router import Router
from raybuffer.core.write.writer import Writer
from raybuffer.service import host
from raybuffer.service.client import admission, planner, reader, sink
from raybuffer.service.client.client import Client
from raybuffer.service.client.drawing import Drawing
from raybuffer.service.client.remote import Remote
from raybuffer.service.client.sender import Sender
from raybuffer.service.protocol import Ping, Stored
from raybuffer.service.shard.changes import Changes
from raybuffer.service.shard.leases import Leases
from raybuffer.service.shard.receipts import Receipts
from raybuffer.service.shard.shard import Shard
from raybuffer.service.shared_memory import Mapping


def _instead_of(owner, name):
    """Makes a patch of a function, which is given the original as its first argument."""

    def patch_of(faulty):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *rest, **more: faulty(original, *rest, **more))

    return patch_of


no_renewal_of_leases = mock.patch.object(Client, "_renew_leases", lambda _: None)
no_receipts = mock.patch.object(Receipts, "keep", lambda *_: None)
no_reopening = mock.patch.object(host, "_REOPEN_SECONDS", 1e6)
no_timeout_on_silence_in_sample = mock.patch.object(Client, "answered", lambda _, task, __: task)
no_timeout_on_silence_in_batches = mock.patch.object(reader, "SILENCE_SECONDS", 1e6)
no_cut_at_a_gap = mock.patch.object(admission, "_gap", lambda _: Ping())
no_refunds = mock.patch.object(planner.Planner, "refund", lambda *_: None)
no_limit_on_writers = mock.patch.object(sink, "rows_allowed", lambda *_: 1000)
no_check_for_overwritten_rows = mock.patch.object(Mapping, "floor", lambda _: 0)
no_check_for_updated_rows = mock.patch.object(Mapping, "is_revised", lambda *_: False)
no_expiry_of_leftovers = mock.patch.object(planner.Planner, "_drop_stale", lambda *_: None)


@_instead_of(planner, "batches_allowed")
def no_limit_on_readers(allowed, spec, census, n, most):
    return allowed(spec, census._replace(drawn=0), n, most)


@_instead_of(Shard, "do_chores")
def an_open_connection_counts_for_nothing(do_chores, shard, _):
    return do_chores(shard, ())


@_instead_of(Changes, "_append")
def a_cut_writer_is_not_told(append, *arguments):
    return Stored(append(*arguments).first_id)


@_instead_of(Changes, "_append")
def a_gap_uses_up_the_news_of_a_cut(append, changes, change, client):
    for key in () if change.cuts is None else change.cuts.tolist():
        changes._durable.lapsed.pop(key, None)
    return append(changes, change, client)


@_instead_of(reader.Reader, "__anext__")
async def a_batch_is_dropped_before_it_is_delivered(next_batch, batches):
    try:
        return await next_batch(batches)
    except asyncio.CancelledError:
        batches._errand = None
        raise


@_instead_of(Writer, "_hand_over")
def a_hand_over_is_not_repeated(hand_over, writer):
    try:
        hand_over(writer)
    finally:
        writer._leaving = None


@_instead_of(Remote, "_change")
def a_call_is_counted_after_it_is_sent(change, handle, *arguments):
    promises, sent = handle._client.promises, getattr(handle, "sent", 1)
    keys, promises.keys = promises.keys, itertools.repeat((handle._client.id, -sent))
    try:
        ref = change(handle, *arguments)
    finally:
        promises.keys = keys
    handle.sent = sent + 1
    return ref


@_instead_of(Drawing, "generator")
def the_splits_seed_repeats(_, drawing, read, whole):
    return np.random.default_rng(whole.generator)


@_instead_of(Router, "split")
def no_cap_on_catching_up(split, router, chunk, up):
    order, router._order = router._order, router._order[up[router._order]]
    pieces = split(router, chunk)
    router._order = order
    return pieces


@_instead_of(reader.Reader, "_peek")
def a_reader_keeps_outdated_blocks(peek, batches):
    if batches._block is not None:
        batches._block.version = batches._sender.version
    return peek(batches)


@_instead_of(planner.Planner, "undo")
def outdated_blocks_are_thrown_away(undo, own, read, block):
    if block.version == own._sender.version:
        undo(own, read, block)


@_instead_of(Sender, "flush")
def changes_leave_newest_first(flush, sender):
    sender._new.reverse()
    flush(sender)


@_instead_of(Sender, "_revise")
def an_update_does_not_wait_for_a_shard_that_is_down(revise, sender, shard, chunk):
    is_down = sender._client.connections[shard].failing_since
    return revise(sender, shard, chunk.take(slice(0)) if is_down else chunk)


@_instead_of(Ring, "update")
def the_first_of_a_repeated_id_wins(update, ring, chunk, **options):
    return update(ring, chunk.take(np.arange(len(chunk))[::-1]), **options)


@_instead_of(Gate, "append")
def no_wait_for_unfilled_rows(append, gate, slots, *rest):
    append(gate, slots, *rest)
    gate._is_unfilled[slots] = False


@_instead_of(Episodes, "eligibility")
def any_row_may_begin_an_episode(eligibility, view, stored, takes_rows):
    class Marked:
        slots, flags = stored.slots, property(lambda _: stored.flags | FIRST)

    return eligibility(view, Marked(), takes_rows)


@_instead_of(Trajectories, "draw_others")
def a_goal_comes_from_the_next_slot(draw_others, trajectories, starts, *rest):
    """As if no two streams were interleaved."""
    found, chosen = draw_others(trajectories, starts, *rest)
    return np.where(found == starts, found, (starts + 1) % len(trajectories.status)), chosen


# Groups and consumers

a_dead_reader_keeps_its_samples = mock.patch.object(Leases, "dead_borrowers", lambda *_: [])


@_instead_of(groups, "value_bytes")
def any_consecutive_rows_make_a_group(value_bytes, rows, column, slots):
    return value_bytes(rows, column, np.zeros_like(slots))


@_instead_of(Stages, "__init__")
def no_wait_for_scores(begin, stages, table, needs):
    begin(stages, table, np.zeros_like(needs))


@_instead_of(ConsumedRing, "_end_leases")
def a_sample_is_lost_with_its_lease(_, ring, entries):
    ring._drop(np.unique(entries // ring._ledger.width).astype(np.int32))


@_instead_of(ledger.Ledger, "undo")
def a_killed_shard_forgets_its_leases(undo, entries):
    undo(entries)
    places = entries._places
    places[places % ledger.STATES == ledger.LENT] += ledger.RETURNED - ledger.LENT
