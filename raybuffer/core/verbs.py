"""The verbs that a Buffer and a Handle share: their contracts and their arguments' checks."""

import sys
from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Name, field_names
from raybuffer.core.read.batches import Batches
from raybuffer.core.read.epochs import Epochs
from raybuffer.core.read.requests import MAX_BATCH, Delivery, Fetch
from raybuffer.core.read.scanning import Scanned
from raybuffer.core.ring.limit import check_batch_size, check_newest
from raybuffer.core.rows.chunk import Chunk, only_cuts
from raybuffer.core.rows.converting import is_tensor, to_ids, to_mask, to_priorities
from raybuffer.core.spec import MAX_VERSION, Spec, View, view_for_call
from raybuffer.core.write.storing import Storing
from raybuffer.core.write.writer import MAX_STREAMS, Writer


def resolve(result: Any) -> Any:
    """The value of what a Buffer or a Handle returned."""
    ray = sys.modules.get("ray")
    return ray.get(result) if ray is not None and isinstance(result, ray.ObjectRef) else result


class Verbs(Storing):
    """On a Buffer the verbs give values. On a Handle, those marked *ref* give a `ray.ObjectRef`."""

    _version: int | None = None  # the latest that was set through this object
    _epoch_seeds: np.random.Generator | None = None
    _seeds_shuffles = True  # whether a copy's shuffles start from the spec's seed too

    @property
    def spec(self) -> Spec:
        """The description, with the schema once there is one."""
        return self._spec if self._layout is not None else self._current_spec()

    def store(
        self, rows: Any, priorities: Any = None, *, stream: Any = None, timeout: float | None = None
    ) -> Any:
        """*ref*: Stores rows, whole or not at all, and gives their ids.

        `rows` is a dict or a TensorDict whose fields share one leading axis. They are one finished
        piece of trajectory, unless `stream` (a string or an integer) names one to continue.
        """
        timeout = checks.seconds("timeout", timeout)
        return self._store(rows, priorities, stream, timeout, want_ids=True)

    def cut(self, stream: Any) -> Any:
        """*ref*: Ends a stream that `store(stream=)` began, without marking it terminated."""
        keys = self._stream_key(stream)
        if self._layout is None:  # so this object has stored nothing
            return self._at_once(None)
        self._midway.discard(keys.item())
        self._latest_stores.pop(keys.item(), None)
        return self._write(only_cuts(self._layout, keys), None, want_ids=False)

    def sample(
        self,
        n: int,
        *,
        beta: float | None = None,
        view: View | None = None,
        device: Any = None,
        timeout: float | None = None,
        fields: Any = None,
        newest: int | None = None,
        consumer: str | None = None,
    ) -> Any:
        """*ref*: A Batch of n samples. A handle waits for them, and a Buffer raises NotReady.

        Only `fields` are copied. With `newest`, it draws among that many of the newest samples.
        A queue with consumers lends its oldest ready samples to `consumer`, until `ack`.
        """
        return self._sample(
            n,
            beta=beta,
            view=view,
            device=device,
            timeout=timeout,
            fields=fields,
            newest=newest,
            consumer=consumer,
        )

    def ack(self, batch: Batch, keep: Any = None) -> Any:
        """*ref*: The batch's consumer is done with it. Gives how many samples awaited that.

        `keep` has a bool for each sample. Those that are false leave at once, and reach no later
        consumer. An `ack` that is repeated or late does no harm.
        """
        if not isinstance(batch, Batch) or batch.consumer is None:
            raise ConfigError(
                f"ack() takes a Batch that was read with consumer=, not {checks.shown(batch)}."
            )
        self._spec.sampler.fields_for(batch.consumer, None)
        n = len(batch)
        kept = np.ones(n, bool) if keep is None else to_mask(keep, n, "keep", "sample")
        return self._acknowledge(batch.consumer, batch._ids.copy(), kept)

    def get(self, ids: Any, fields: Any = None, *, device: Any = None) -> Any:
        """*ref*: A Batch of these rows as stored, in this order. An evicted id raises KeyError."""
        return self._fetch(Fetch(to_ids(ids)), self._delivery(fields, device, None))

    def ids(self) -> Any:
        """*ref*: The ids of the rows held, oldest first within each shard."""
        return self._ids(drawable=False)

    def update(self, ids: Any, values: Any) -> Any:
        """*ref*: Writes mutable fields, whole or not at all, and gives how many rows it changed.

        `ids` is [B] or [B, T], and so are the leading axes of `values`. Evicted ids and -1 are
        skipped, and for a repeated id the last value wins.
        """
        return self._revise(self._revision(ids, values))

    def set_version(self, version: int) -> Any:
        """*ref*: Under `max_lag`, samples with a row older than `version - max_lag` expire.

        The version never goes back: a lower one changes nothing.
        """
        if is_tensor(version) or isinstance(version, np.ndarray):
            version = version.tolist()  # type: ignore[attr-defined]
        version = checks.whole("version", version, -MAX_VERSION, MAX_VERSION)
        if self._spec.limit.max_lag is None:
            checks.warn("set_version() expires nothing without Limit(max_lag=...).")
        self._version = version if self._version is None else max(version, self._version)
        return self._set_version(self._version)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Takes effect before the next draw. Evicted ids are ignored, and counted."""
        ids = to_ids(ids)
        priorities = to_priorities(priorities, ids.shape)
        if self._takes_priorities():
            self._update(ids, priorities)

    def epochs(
        self,
        batch_size: int,
        n_epochs: int = 1,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        ids: Any = None,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        device: Any = None,
        fields: Any = None,
    ) -> Epochs:
        """*refs*: Batches over the samples that are drawable now, or over `ids`.

        A row that is evicted meanwhile is left out and counted in `batch.evicted`. Ranks that share
        `ids` and `seed` get disjoint samples and equally many batches.
        """
        world_size = checks.whole("world_size", world_size)
        rank = checks.whole("rank", rank, 0, world_size - 1)
        seed = None if seed is None else checks.whole("seed", seed, 0, 2**64 - 1)
        if not checks.flag("shuffle", shuffle):
            seed = None
        elif seed is None:
            if world_size > 1:
                raise ConfigError("Ranks that shuffle need the same seed, or their rows overlap.")
            first = self._spec.seed if self._seeds_shuffles else None
            self._epoch_seeds = self._epoch_seeds or np.random.default_rng(first)
            seed = int(self._epoch_seeds.integers(2**63))
        order = seed, checks.flag("drop_last", drop_last), rank, world_size
        return self._epochs(
            batch_size, n_epochs, device=device, fields=fields, ids=ids, order=order
        )

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        device: Any = None,
        timeout: float | None = None,
        fields: Any = None,
        newest: int | None = None,
        consumer: str | None = None,
    ) -> Batches:
        """An endless iterator of ready batches: the fast way to read.

        At most `prefetch` batches are drawn ahead. By default that follows the reader's pace.
        Closing it ends the leases of whatever it gave a `consumer`.
        """
        n = self._batch_size(n, self._spec.view)
        prefetch = None if prefetch is None else checks.whole("prefetch", prefetch, 0)
        timeout = checks.seconds("timeout", timeout)
        fields = self._spec.sampler.fields_for(consumer, self._fields(fields))
        delivery = Delivery(None, self._device(device), fields, consumer=consumer)
        return self._batches(n, self._newest(n, newest), prefetch, timeout, delivery)

    def writer(self, streams: int | None = None, timeout: float | None = None) -> Writer:
        """A Writer for one environment, or for `streams` of them. `timeout` bounds each wait."""
        streams = None if streams is None else checks.whole("streams", streams, 1, MAX_STREAMS)
        return self._writer(streams, checks.seconds("timeout", timeout))

    @abstractmethod
    def stats(self) -> Any:
        """*ref*: The buffer's `Stats`."""

    @abstractmethod
    def describe(self) -> Any:
        """*ref*: A `Description` of the rows held: their fields, episodes and priorities."""

    @abstractmethod
    def save(self, path: Any) -> Any:
        """*ref*: Writes a checkpoint atomically. It replaces only an older one."""

    @abstractmethod
    def clear(self) -> Any:
        """*ref*: Drops every row. Ids are not reused."""

    def __len__(self) -> int:
        return resolve(self.stats()).size

    def __bool__(self) -> bool:
        return True  # or `if replay:` would block, and be false while it is empty

    # What the kinds and the integrations build on. `finish` turns a Batch into the result.

    def _append(self, rows: Any, *, stream: Any = None) -> Any:
        """As `store`, but the result is None."""
        return self._store(rows, None, stream, None, want_ids=False)

    def _sample(
        self,
        n: int,
        *,
        beta: float | None = None,
        view: View | None = None,
        device: Any = None,
        timeout: float | None = None,
        finish: Any = None,
        slots: bool = False,
        fields: Any = None,
        newest: int | None = None,
        consumer: str | None = None,
    ) -> Any:
        view = view_for_call(self._spec, view)
        beta = self._beta() if beta is None else checks.real("beta", beta)
        fields = self._spec.sampler.fields_for(consumer, self._fields(fields))
        delivery = Delivery(beta, self._device(device), fields, finish, slots, consumer)
        n, timeout = self._batch_size(n, view), checks.seconds("timeout", timeout)
        return self._draw(n, view, self._newest(n, newest), timeout, delivery)

    def _get_slots(
        self, slots: Any, fields: Any = None, *, device: Any = None, finish: Any = None
    ) -> Any:
        """Rows by their place in a plain ring. None gives all: in `ids()` order, if sharded."""
        if slots is not None and self._shards > 1:
            raise ConfigError("Slots mean nothing across shards. Use ids() and get().")
        request = Fetch(None if slots is None else to_ids(slots, True), self._shards == 1)
        return self._fetch(request, self._delivery(fields, device, finish))

    def _epochs(
        self,
        batch_size: int,
        n_epochs: int = 1,
        *,
        device: Any = None,
        finish: Any = None,
        fields: Any = None,
        ids: Any = None,
        order: tuple[int | None, bool, int, int] = (None, False, 0, 1),
    ) -> Epochs:
        batch_size = checks.whole("batch_size", batch_size)
        n_epochs = checks.whole("n_epochs", n_epochs, 0)
        read = partial(self._fetch_samples, self._delivery(fields, device, finish))
        chosen = resolve(self._ids(drawable=True)) if ids is None else ids
        return Epochs(read, to_ids(chosen), batch_size, n_epochs, *order)

    @abstractmethod
    def _written(self) -> int:
        """The rows written since the last clear."""

    @abstractmethod
    def _reset(self, spec: Spec) -> Any:
        """Starts again with another spec, on the same storage. Only the ids carry on."""

    @abstractmethod
    def _restore(self, path: Any) -> Any:
        """Takes a checkpoint's rows, spec and counters in place of its own."""

    # What a Buffer and a Handle each do in their own way.

    @abstractmethod
    def _update(self, ids: np.ndarray, priorities: np.ndarray) -> None: ...

    @abstractmethod
    def _revise(self, chunk: Chunk) -> Any: ...

    @abstractmethod
    def _acknowledge(self, consumer: str, ids: np.ndarray, keep: np.ndarray) -> Any: ...

    @abstractmethod
    def _set_version(self, version: int) -> Any: ...

    @abstractmethod
    def _draw(
        self, n: int, view: View, newest: int | None, timeout: float | None, delivery: Delivery
    ) -> Any: ...

    @abstractmethod
    def _fetch(self, request: Fetch, delivery: Delivery) -> Any: ...

    @abstractmethod
    def _scan(self, shard: int, start: int, stop: int | None, nbytes: int) -> Scanned:
        """One shard's oldest rows in a range of ids, as `scan` gives them. It blocks."""

    @abstractmethod
    def _ids(self, drawable: bool) -> Any: ...

    @abstractmethod
    def _batches(
        self,
        n: int,
        newest: int | None,
        prefetch: int | None,
        timeout: float | None,
        delivery: Delivery,
    ) -> Batches: ...

    @abstractmethod
    def _writer(self, streams: int | None, timeout: float | None) -> Writer: ...

    @abstractmethod
    def _device(self, device: Any) -> str | None: ...

    # Checks

    def _beta(self) -> float:
        return self._spec.sampler.beta

    def _batch_size(self, n: Any, view: View) -> int:
        n = checks.whole("n", n, 1, MAX_BATCH // view.span)
        check_batch_size(self._spec, view, n)
        return n

    def _delivery(self, fields: Any, device: Any, finish: Any) -> Delivery:
        return Delivery(None, self._device(device), self._fields(fields), finish)

    def _fields(self, fields: Any) -> tuple[Name, ...] | None:
        return None if fields is None else field_names("fields", fields)

    def _newest(self, n: int, newest: Any) -> int | None:
        if newest is None:
            return None
        check_newest(self._spec, n, newest := checks.whole("newest", newest))
        return min(newest, self._spec.capacity)

    def _fetch_samples(self, delivery: Delivery, ids: np.ndarray) -> Any:
        return self._fetch(Fetch(ids, as_samples=True), delivery)
