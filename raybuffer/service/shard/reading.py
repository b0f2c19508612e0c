"""A shard's part in reads. Any shard can lead one: it admits it, splits it and joins the shares."""

import contextlib
import itertools
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from raybuffer.core.errors import ConfigError, NotReady
from raybuffer.core.memory.machine import room_for_rows, size_text
from raybuffer.core.native import generator
from raybuffer.core.read.requests import Delivery, Fetch, fetch, fetched_view, with_slots
from raybuffer.core.read.selection import Selection, concatenate, detach
from raybuffer.core.ring.ids import shards_of
from raybuffer.core.ring.limit import (
    Census,
    batches_allowed,
    lacking,
    total,
    why_read_waits,
)
from raybuffer.core.spec import View, view_for_call
from raybuffer.service.mapping import token_of
from raybuffer.service.wait import Wait
from raybuffer.service.wire import Caller, Draw, Share, Ticket, freeze, thaw_share

if TYPE_CHECKING:
    from raybuffer.service.shard.actor import Shard

BLOCK_BYTES = 8 << 20  # of rows in one reply, unless one batch is larger


class Reading:
    def __init__(self, shard: "Shard") -> None:
        self._shard, self._peers = shard, shard.peers
        self._wants: dict[Wait, int] = {}
        self._most_bytes = room_for_rows().nbytes // 4
        self._unmet = 0
        # Spares have their own generator, so that they leave the seeded order of batches alone.
        self._spare_rng = generator(None)

    def forget_unmet(self) -> None:
        self._unmet = 0
        self._publish_wants()

    # Leading

    async def draw(self, caller: Caller, request: Draw) -> list[Share]:
        """Waits until the read is admitted, and gives the shares of at least one batch."""
        peers, wait, ticket = self._peers, Wait(request.timeout), request.ticket
        try:
            while True:
                spec = self._shard.ring.spec
                view = view_for_call(spec, request.view)
                needs_turn = ticket is not None and peers.count > 1
                async with peers.turn(ticket and ticket[:2]) if needs_turn else _NO_TURN:
                    answers = await self._census(caller, request)
                    censuses = peers.heard({index: a[0] for index, a in answers.items()})
                    taken = [answers[i][1] if i in answers else 0 for i in range(peers.count)]
                    counts = self._admit(request, view, censuses, taken)
                    if counts is not None and (
                        shares := await self._collect(request, censuses, counts)
                    ):
                        self._unmet = 0
                        return shares
                if counts is None:
                    if any(taken):  # a repeat, which has taken rows and so must not give up
                        wait.lift_timeout()
                    await self._wait(request, view, total(censuses), wait)
        except NotReady:  # its reader may be polling, and writers must still make way for it
            self._unmet = self._wants.get(wait, 0)
            raise
        finally:
            self._wants.pop(wait, None)
            self._publish_wants()

    async def _census(self, caller: Caller, request: Draw) -> dict[int, tuple[Census, int]]:
        call = "census", caller, request.view, request.ticket
        if self._shard.ring.spec.sampler.takes_rows and self._shard.may_get_repeats:
            # Even a shard that is down may hold rows that it took for this very call.
            return dict(enumerate(await self._peers.every(*call)))
        return await self._peers.all(*call)

    def _admit(
        self, request: Draw, view: View, censuses: list[Census], taken: list[int]
    ) -> np.ndarray | None:
        """How many samples of each batch each shard draws, or None if the read must wait."""
        ring, n, whole = self._shard.ring, request.n, total(censuses)
        spec, sizes = ring.spec, np.array([census.asked for census in censuses])
        most = self._most_batches(request, view)
        if spec.sampler.takes_rows:
            if any(taken):
                batches, rest = divmod(sum(taken), n)
                if rest == 0:
                    return np.array([taken] * batches) // batches
                if whole.asked < n - rest:
                    return None
                return (taken + _splitter(whole).multivariate_hypergeometric(sizes, n - rest))[None]
            most = most if len(censuses) == 1 else 1
        batches = batches_allowed(spec, whole, n, most)
        if (charged := self._charged(request.ticket)) and not lacking(spec, whole, n):
            batches = charged
        if not batches:
            return None
        if len(censuses) == 1:
            return np.full((batches, 1), n)
        if spec.sampler.is_distinct:
            return _splitter(whole).multivariate_hypergeometric(sizes, n, size=batches)
        return _splitter(whole).multinomial(n, _fractions(censuses), size=batches)

    def _most_batches(self, request: Draw, view: View) -> int:
        layout = self._shard.ring.layout
        if request.batches == 1 or layout is None:
            return 1
        steps = request.n * view.steps
        if len(request.mapped or ()) == self._peers.count:
            return max(min(request.batches, BLOCK_BYTES // (16 * steps)), 1)
        row_bytes = max(
            self._shard.ring.nbytes // max(self._shard.ring.size, 1), layout.least_bytes
        )
        return max(min(request.batches, BLOCK_BYTES // (row_bytes * steps)), 1)

    def _charged(self, ticket: Ticket | None) -> int:
        """The batches that this very call was already charged for, before a crash."""
        receipt = ticket and self._shard.inbox.client(ticket).receipts.get(ticket.number)
        return receipt if isinstance(receipt, int) else 0

    async def _collect(
        self, request: Draw, censuses: list[Census], counts: np.ndarray
    ) -> list[Share] | None:
        """None if a shard no longer has what it was counted to have."""
        shard, peers, batches = self._shard, self._peers, len(counts)
        if peers.count == 1:
            shares = self.shares(request, counts[:, 0], 1.0)
        else:
            fractions = _fractions(censuses).tolist()
            asked = np.flatnonzero(counts.any(axis=0)).tolist()
            calls = {index: (request, counts[:, index], fractions[index]) for index in asked}
            if shard.ring.spec.sampler.takes_rows:  # one that is down may have taken rows
                shares = list(itertools.chain(*await peers.gather("shares", calls)))
            else:
                shares = list(itertools.chain(*(await peers.each("shares", calls)).values()))
        if sum(len(share.selection.ids) for share in shares) != batches * request.n:
            return None
        if not shard.ring.spec.sampler.takes_rows:
            if not self._charged(request.ticket):
                shard.ring.state.sampled += batches * request.n
                shard.ring.state.drawn += batches * request.n
            shard.commit(request.ticket, batches)
            if request.loan is not None:
                shard.leases.lend(request.loan[0], request.loan[1] + batches * request.n)
        elif peers.count > 1:
            counts = np.array([[len(share.selection.ids) for share in shares]])
            return _interleave(shares, counts, total(censuses))
        if len(shares) == 1:
            return shares
        return _interleave(shares, counts[:, [share.shard for share in shares]], total(censuses))

    async def _wait(self, request: Draw, view: View, seen: Census, wait: Wait) -> None:
        spec, n, peers = self._shard.ring.spec, request.n, self._peers
        short = lacking(spec, seen, n)
        self._wants[wait] = seen.drawable + short if short else 0
        self._publish_wants()

        def may_be_ready(now: Census) -> bool:
            if self._shard.ring.spec is not spec:
                return True
            if view == spec.view:
                return batches_allowed(spec, now._replace(asked=now.drawable), n, 1) > 0
            return (now.size, now.made, now.drawn) != (seen.size, seen.made, seen.drawn)

        def why(now: Census) -> str:
            asked = now.drawable if view == spec.view else seen.asked
            return why_read_waits(spec, view, now._replace(asked=asked), n)

        began = time.monotonic()
        try:
            await peers.until(may_be_ready, seen, wait, why)
        finally:
            self._shard.meter.read_wait_seconds += time.monotonic() - began

    def _publish_wants(self) -> None:
        wanted = max([self._unmet, *self._wants.values()])
        if wanted != self._shard.ring.wanted:
            self._shard.ring.wanted = wanted
            self._peers.notify()

    async def fetch(
        self, caller: Caller, request: Fetch, delivery: Delivery
    ) -> tuple[list[Share], int]:
        """The shares of a batch of given rows, and how many of those are gone."""
        peers, keys = self._peers, request.keys
        if peers.count == 1:
            share, _, evicted = await self._shard.found(caller, request, delivery)
            return [share] if share else [], evicted
        if keys is None:
            answers = await peers.every("found", caller, request, delivery)
            ends = np.cumsum([0, *(len(found) for _, found, _ in answers)])
            asked = [np.arange(start, stop) for start, stop in itertools.pairwise(ends)]
        else:
            owners = shards_of(keys, peers.count)
            holders = np.unique(owners).tolist() or [self._shard.index]
            asked = [np.flatnonzero(owners == index) for index in holders]
            calls = [(caller, request._replace(keys=keys[at]), delivery) for at in asked]
            answers = await peers.gather("found", dict(zip(holders, calls, strict=True)))
        answered = [at[found] for at, (_, found, _) in zip(asked, answers, strict=True)]
        order = np.sort(np.concatenate(answered))
        shares = [
            share._replace(places=np.searchsorted(order, at).astype(np.int32))
            for at, (share, _, _) in zip(answered, answers, strict=True)
            if share is not None
        ]
        return shares, sum(evicted for _, _, evicted in answers)

    # Answering

    def taken(self, ticket: Ticket | None) -> list[Any]:
        """What this shard's queue has already given to a call, if the call is a repeat."""
        receipt = ticket and self._shard.inbox.client(ticket).receipts.get(ticket.number)
        return receipt if isinstance(receipt, list) else []

    def shares(self, request: Draw, counts: np.ndarray, fraction: float) -> list[Share]:
        """This shard's samples for each batch. `fraction` is its chance of giving any one."""
        shard, ring = self._shard, self._shard.ring
        view, spec, samples = request.view or ring.spec.view, ring.spec, int(counts.sum())
        self._check_size(int(counts.max()), view)
        if spec.sampler.takes_rows:
            return self._take(request, samples)
        drawable, distinct = ring.drawable(view), spec.sampler.is_distinct
        if drawable < (counts.max() if distinct else 1):
            return []

        def scaled(selection: Selection) -> Selection:
            if fraction == 1:
                return selection
            return selection._replace(probabilities=selection.probabilities * fraction)

        sizes = [size for size in counts.tolist() if size] if distinct else [samples]
        selection = scaled(concatenate([ring.draw(size, view) for size in sizes]))
        shard.meter.drew(selection.ids)
        if self._peers.count > 1:
            shard.commit()
        token = token_of(ring)
        if request.mapped is None or request.mapped.get(ring.shard) != token:
            return [self._packed(view, selection, request.slots)._replace(token=token)]
        spares = None
        if wanted := min(int(request.spares * fraction), drawable if distinct else request.spares):
            spares = scaled(ring.draw(wanted, view, self._spare_rng))
        storage = ring.table.storage
        storage.settle()
        return [
            Share(
                ring.shard, storage.layout.text, selection, None, token, len(storage.blobs), spares
            )
        ]

    def _take(self, request: Draw, samples: int) -> list[Share]:
        """The rows go into the journal with the commit, so that a repeat gets the same ones."""
        shard, ring, earlier = self._shard, self._shard.ring, self.taken(request.ticket)
        shares = [thaw_share(frozen) for _, frozen in earlier]
        more = min(samples - sum(size for size, _ in earlier), ring.drawable())
        if more > 0:
            selection = ring.draw(more, ring.spec.view)
            shard.meter.drew(selection.ids)
            shares.append(self._packed(ring.spec.view, selection, request.slots))
            ring.state.sampled += more
            shard.commit(request.ticket, [*earlier, (more, freeze(shares[-1]))])
        return shares

    def found(self, request: Fetch, delivery: Delivery) -> tuple[Share | None, np.ndarray, int]:
        ring = self._shard.ring
        selection, found, evicted = fetch(ring, request)
        if selection is None:
            return None, found, evicted
        wanted = (
            None if delivery.fields is None else ring.table.storage.layout.select(delivery.fields)
        )
        view = fetched_view(ring.spec.view, request)
        self._check_size(len(selection.ids), view)
        return self._packed(view, selection, delivery.slots, wanted), found, evicted

    def _check_size(self, samples: int, view: View) -> None:
        """Running out of memory would kill the shard, and Ray would then repeat the call."""
        ring, rows = self._shard.ring, samples * view.steps
        if (nbytes := rows * ring.nbytes // max(ring.size, 1)) > self._most_bytes:
            raise ConfigError(
                f"This read needs {size_text(nbytes)} from one shard, over the limit of "
                f"{size_text(self._most_bytes)}, a quarter of its node's memory. Use epochs()."
            )

    def _packed(self, view: View, selection: Selection, slots: bool, wanted: Any = None) -> Share:
        ring = self._shard.ring
        if slots:
            selection = with_slots(ring, selection)
        packed, selection = detach(ring.table.storage, view, selection, wanted)
        return Share(ring.shard, ring.table.storage.layout.text, selection, packed)


_NO_TURN = contextlib.nullcontext()


def _fractions(censuses: list[Census]) -> np.ndarray:
    """Each shard's chance of giving a sample: by its priorities, or by its count if all are 0."""
    masses = np.array([census.mass for census in censuses])
    if not masses.any():
        masses = np.array([census.asked for census in censuses], float)
    return masses / max(masses.sum(), np.finfo(float).tiny)


def _interleave(shares: list[Share], counts: np.ndarray, whole: Census) -> list[Share]:
    """Shuffles the shares into each batch. The order within a share is kept."""
    owners = np.repeat(np.tile(np.arange(len(shares)), len(counts)), counts.ravel())
    owners = _splitter(whole, 1).permuted(owners.reshape(len(counts), -1), axis=1)
    bounds = np.vstack([np.zeros(len(shares), int), counts.cumsum(axis=0)])
    return [
        share._replace(
            bounds=bounds[:, i].copy(), places=np.nonzero(owners == i)[1].astype(np.int32)
        )
        for i, share in enumerate(shares)
    ]


def _splitter(whole: Census, purpose: int = 0) -> np.random.Generator:
    """Seeded by the shards' own generators, so a seeded draw is the same whichever shard leads."""
    return np.random.default_rng([whole.generator, whole.size, purpose])
