"""Faults to put back into the product, to show that the simulation would catch them."""

import asyncio
import itertools
from unittest import mock

import numpy as np

from raybuffer.core.write.router import Router
from raybuffer.core.write.writer import Writer
from raybuffer.service import host
from raybuffer.service.client import admission, planner, reader, sink
from raybuffer.service.client.client import Client
from raybuffer.service.client.drawing import Drawing
from raybuffer.service.client.remote import Remote
from raybuffer.service.protocol import Ping, Stored
from raybuffer.service.shard.changes import Changes
from raybuffer.service.shard.receipts import Receipts
from raybuffer.service.shard.shard import Shard
from raybuffer.service.shared_memory import Mapping


def _instead_of(owner, name):
    """Makes a patch of a function, which is given the original as its first argument."""

    def patch_of(faulty):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *rest: faulty(original, *rest))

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


@_instead_of(planner, "batches_allowed")
def no_limit_on_readers(allowed, spec, census, n, most):
    return allowed(spec, census._replace(drawn=0), n, most)


@_instead_of(Shard, "do_chores")
def an_open_connection_counts_for_nothing(do_chores, shard, _):
    return do_chores(shard, ())


@_instead_of(Changes, "_append")
def a_cut_writer_is_not_told(append, *arguments):
    return Stored(append(*arguments).first_id)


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
