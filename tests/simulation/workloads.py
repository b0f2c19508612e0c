"""The user's programs. Each records what it does in the history, and goes on after Ctrl-C."""

import asyncio
import contextlib
import math
from functools import partial

import numpy as np

import raybuffer as rb
from raybuffer.core.ring.ids import SHARD_SHIFT
from raybuffer.service.client.admission import is_limited
from raybuffer.service.client.client import PATIENCE_SECONDS, SILENCE_SECONDS
from tests.simulation.history import DONE, FAILED, NEVER_STALE, Asking, Write, columns, samples_in
from tests.simulation.interrupts import at_point, ctrl_c
from tests.simulation.network import Cancelled

MOST_ROWS = 6  # in one write
MOST_SAMPLES = 4  # in one batch
MOST_PREFETCH = 3


class Workload:
    """`run` goes on until `is_stopping`. `upsets` is the chance of Ctrl-C in a call, and also
    that of standing still in the middle of one while other threads run."""

    is_reader = False

    def __init__(self, cluster, history, ledger, program, upsets=0.0):
        self.cluster, self.history, self.program, self.upsets = cluster, history, program, upsets
        self.world, self.rng, self.handle = cluster.world, cluster.world.rng, program.handle
        self.spec, self.ledger = cluster.recipe.spec, ledger
        self.is_stopping = False
        self.kept = []  # or it would matter when the garbage collector runs

    def attempt(self, call, *arguments, **options):
        point, luck = int(200 ** self.rng.random()) - 1, self.rng.random()
        if luck >= 2 * self.upsets:
            return call(*arguments, **options)
        stand_still = partial(self.world.sleep, self.rng.choice([0.001, 0.06]))
        with at_point(point, ctrl_c if luck < self.upsets else stand_still):
            return call(*arguments, **options)

    def insist(self, call, *arguments, **options):
        while True:
            with contextlib.suppress(KeyboardInterrupt, rb.NotReady):
                return self.attempt(call, *arguments, **options)

    def rest(self):
        """Calls come in bursts, and at times there is none for longer than a lease."""
        seconds = self.rng.choices([0, 0.01, 0.2, 1, 13, 40], [400, 250, 300, 45, 4, 1])[0]
        self.world.sleep(seconds * self.rng.uniform(0.8, 1.2))

    def stream(self):
        """Some never expire, so that a fresh sample that is lost cannot pass for a stale one."""
        return self.history.stream(self.program, self.rng.choice([0, 0, 1, NEVER_STALE]))

    def steps(self, streams, write):
        """A step of each stream listed: their columns, and their priorities."""
        ends = lambda: self.rng.random() < 0.05  # noqa: E731
        is_filled = self.rng.random() < 0.85
        steps = [self.history.step(stream, write, ends(), ends(), is_filled) for stream in streams]
        priorities = np.array([step.priority for step in steps])
        rows = columns([step.values for step in steps])
        return rows, priorities if self.spec.sampler.uses_priorities else None

    def cut(self, call, streams):
        for stream in streams:
            for step in stream.steps[-1:]:
                step.is_last = True
        self.insist(call)

    def update(self, ids, serials):
        """Gives the update and its ref, unless it was interrupted."""
        update, values = self.history.update(self.program, serials)
        values = _shaped(values, np.shape(ids))
        with contextlib.suppress(KeyboardInterrupt):
            ref = self.attempt(self.handle.update, ids, values)
            update.returned_at = self.world.now
            return [(update, ref)]
        return []

    def next_or_cancel(self, batches):
        patience = self.rng.choice([0.0002, 0.002, 0.1, 10])
        return self.program.run_async(asyncio.wait_for(anext(batches), patience))

    def await_lost_refs(self):
        self.handle._sender.wait_below(1, math.inf, None)


class Writing(Workload):
    def run(self):
        while not self.is_stopping:
            self._use_a_writer(*self.rng.choice([(None, 0), (2, 0), (None, 3)]))

    def _use_a_writer(self, width, keys):
        """With `keys`, each call is for one of that many streams, which come and go."""
        writer = self.insist(self.handle.writer, width, self.rng.choice([None, 0.5]))
        streams = [self.stream() for _ in range(width or keys or 1)]
        names = dict(enumerate(streams)) if keys else {}
        self.kept.append(writer)
        writes = []
        while not self.is_stopping and (luck := self.rng.random()) > 0.02:
            key = self.rng.choice(list(names)) if names else None
            chosen = [names[key]] if names else streams
            if luck < 0.06:
                self.cut(partial(writer.cut, stream=key), chosen)
            elif luck < 0.12:
                with contextlib.suppress(KeyboardInterrupt, rb.NotReady):
                    self.attempt(writer.flush)
                    acknowledge(writes)
            else:
                writes.append(self._write(writer, chosen, width, key, is_add=luck < 0.8))
            if names and luck < 0.045:
                del names[key]
                streams.append(names.setdefault(len(streams), self.stream()))
            self.rest()
        self.cut(writer.close, streams)
        self.insist(writer.flush)  # a close that timed out is not repeated by another
        acknowledge(writes)
        for stream in streams:
            stream.closed_at = self.world.now

    def _write(self, writer, streams, width, key, is_add):
        write, length = Write(), 1 if is_add else self.rng.randint(1, MOST_ROWS // 2)
        rows, priorities = self.steps(streams * length, write)
        shape = (*(() if is_add else (length,)), *((width,) if width else ()))
        rows = _shaped(rows, shape)
        priorities = None if priorities is None else priorities.reshape(shape)[()]
        try:
            self.attempt(writer.add if is_add else writer.extend, rows, priorities, stream=key)
            write.has_returned = True
        except rb.NotReady:
            write.outcome = FAILED
        except KeyboardInterrupt:
            pass
        return write


class Storing(Workload):
    """Several stores are under way at once."""

    def run(self):
        named, waiting = self.stream(), []
        while not self.is_stopping:
            name = self.rng.choice([None, "named"])
            stream, write = named if name else self.stream(), Write()
            rows, priorities = self.steps([stream] * self.rng.randint(1, MOST_ROWS), write)
            stream.steps[-1].is_last = not name
            # Whether a store timed out, and so cut its stream, must be known. So it is not upset.
            timeout = self.rng.choice([None, None, 0.3])
            store = partial(self.handle.store, rows, priorities, stream=name, timeout=timeout)
            with contextlib.suppress(KeyboardInterrupt):
                waiting.append((write, store() if timeout else self.attempt(store)))
                write.has_returned = True
            if self.rng.random() < 0.05:
                self.cut(partial(self.handle.cut, "named"), [named])
            if self.rng.random() < 0.4:
                self._await(waiting)
            self.rest()
        self._await(waiting)
        self.await_lost_refs()

    def _await(self, waiting):
        """A read that is made before they are acknowledged sees them, unless a limit holds them."""
        newest = {} if is_limited(self.spec) else self._newest_ids()
        while waiting:
            write, ref = waiting.pop()
            try:
                write.ids, write.outcome = self.cluster.get(ref).tolist(), DONE
            except rb.NotReady:
                write.outcome = FAILED
                continue
            unseen = [id_ for id_ in write.ids if id_ > newest.get(id_ >> SHARD_SHIFT, id_)]
            assert not unseen, f"A read did not see its handle's store of {write.serials}."

    def _newest_ids(self):
        """By shard. A read goes on without a shard that is down, and so without its stores."""
        ref, connections, down = self.handle.ids(), self.program.client.connections, set()
        while ref.pickled is None:
            since = self.world.now - PATIENCE_SECONDS + 0.1
            down |= {each.index for each in connections if (each.failing_since or math.inf) < since}
            self.world.sleep(0.05)
        newest = {id_ >> SHARD_SHIFT: id_ for id_ in ref.value().tolist()}
        return {shard: id_ for shard, id_ in newest.items() if shard not in down}


class Updating(Workload):
    """Fills the rows that lack values, and rewrites recent ones. Several calls are under way."""

    def run(self):
        while not self.is_stopping:
            waiting = [each for _ in range(self.rng.randint(1, 3)) for each in self._update_some()]
            for update, ref in waiting:
                update.changed = self.cluster.get(ref)
            self.rest()
        self.await_lost_refs()

    def _update_some(self):
        lacking = list(self.ledger.unfilled.items())
        recent = [(each.serial, each.id) for each in self.ledger.landings[-30:]]
        chosen = self.rng.sample(lacking, min(len(lacking), self.rng.choice([0, 2, 30])))
        chosen += self.rng.choices([*recent, (-1, -1)], k=self.rng.randint(1, 8))
        serials, ids = zip(*chosen, strict=True)
        return self.update(np.array(ids), serials)


class Clearing(Workload):
    def run(self):
        while not self.is_stopping:
            self.world.sleep(self.rng.uniform(2, 10))
            self.cluster.get(self.handle.clear())
            self.history.clears += 1


class Reading(Workload):
    """By `sample` and by `batches`. Of several readers, only one updates priorities."""

    is_reader, updates = True, False
    version = -math.inf  # the latest that it has set

    def run(self):
        while not self.is_stopping:
            n, timeout = self.rng.randint(1, MOST_SAMPLES), self.rng.choice([0.05, 1, 3])
            self.rng.choice([self._sample, self._iterate])(n, timeout, self._narrowing(n))
        if self.spec.sampler.takes_rows:  # some rows may be waiting in this process
            self._note(drain(self.cluster, self.handle), self.world.now)
        self.await_lost_refs()
        self.cluster.get(self.handle.stats())  # which sees its updates and refunds

    def _narrowing(self, n):
        asked, names = {}, self.history.names
        if self.rng.random() < 0.25:
            left_out = self.rng.choice([name for name in names if name not in ("serial", "mark")])
            asked["fields"] = [name for name in names if name != left_out]
        if self.rng.random() < 0.25 and not self.spec.sampler.takes_rows:
            asked["newest"] = self.rng.randint(n, 12)
        return asked

    def _sample(self, n, timeout, asked):
        for _ in range(self.rng.randint(1, 6)):
            try:
                began = self.world.now
                ref = self.attempt(self.handle.sample, n, timeout=timeout, **asked)
                if ref.call and self.rng.random() < 0.2:
                    self.world.sleep(self.rng.choice([0, 0.001, 0.1]))
                    ref.call.cancel()
                # It may wait here for credit or for earlier changes, and then at its leader.
                with self._within(2 * (timeout + SILENCE_SECONDS) + 1, ref.leader):
                    batch = self.cluster.get(ref)
                self._use(batch, n, began)
            except KeyboardInterrupt:
                self.history.forfeited += n
            except (rb.NotReady, Cancelled):
                pass
            self.rest()

    def _iterate(self, n, timeout, asked):
        prefetch, began = self.rng.choice([None, None, 0, MOST_PREFETCH]), self.world.now
        batches = self.insist(self.handle.batches, n, prefetch=prefetch, timeout=timeout, **asked)
        self.kept.append(batches)
        read = self.rng.choice([partial(self.attempt, next), self.next_or_cancel])
        for _ in range(self.rng.randint(1, 20)):
            if self.is_stopping:
                break
            with contextlib.suppress(KeyboardInterrupt, rb.NotReady, asyncio.TimeoutError):
                with self._within(timeout + 2 * SILENCE_SECONDS):
                    batch = read(batches)
                self._use(batch, n, began)
            self.rest()
        self.insist(batches.close)
        if prefetch and self.spec.sampler.takes_rows:
            self.history.forfeited += (prefetch + 1) * n

    def _note(self, samples, began):
        is_outage = self.ledger.went_on_without_a_shard(self.program.client, since=began)
        asking = Asking(self.program, began, self.world.now, self.version, is_outage)
        self.history.seen += [(each, asking) for each in samples]

    def _use(self, batch, n, began):
        self._note(samples := samples_in(batch), began)
        assert len(samples) == n, f"A batch of {n} has {len(samples)} samples."
        if self.spec.sampler.is_distinct:
            assert len({each.id for each in samples}) == n, "A batch has a sample twice."
        if self.updates and self.spec.sampler.uses_priorities:
            priority = self.rng.randint(1, 20)
            self.history.priorities |= {each.id: (priority, self.program) for each in samples}
            self.insist(self.handle.update_priorities, batch.ids, [priority] * n)
        if self.history.mutable and self.rng.random() < 0.2:
            ids = (batch.ids if batch.row_ids is None else batch.row_ids).numpy()
            self.update(ids, np.where(ids < 0, -1, batch["serial"].numpy()).ravel().tolist())
        if self.spec.limit.max_lag is not None and self.rng.random() < 0.1:
            self.version = self.history.version = self.history.version + 1
            self.history.versioner = self.program
            self.insist(self.handle.set_version, self.version)

    @contextlib.contextmanager
    def _within(self, seconds, leader=None):
        """A ref can be no quicker than the way to its leader, and back."""
        process, began = self.program.process, self.world.now
        paused, is_slow = process.paused_seconds, self.cluster.network.weather.delay > 0
        try:
            yield
        finally:
            took = self.world.now - began - (process.paused_seconds - paused)
            is_hindered = is_slow or self.program.link.cut_off_until > began
            if leader is None or (leader.has_served_since(began) and not is_hindered):
                assert took < seconds + 0.1, f"A read outlasted its timeout: it took {took:.1f} s."


def drain(cluster, handle):
    """All that a queue has."""
    samples = []
    for n in (MOST_SAMPLES, 1):
        with contextlib.suppress(rb.NotReady):
            while True:
                samples += samples_in(cluster.get(handle.sample(n, timeout=0.1)))
    return samples


def _shaped(columns, shape):
    """With those axes in place of the first."""
    shaped = {name: each.reshape((*shape, *each.shape[1:])) for name, each in columns.items()}
    return {name: x.tolist() if x.dtype == object else x[()] for name, x in shaped.items()}


def acknowledge(writes):
    for write in writes:
        if write.has_returned:
            write.outcome = DONE
