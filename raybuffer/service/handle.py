"""The handle on a served buffer."""

import secrets
import threading
from typing import Any

import numpy as np
import ray
import torch
from ray import cloudpickle
from typing_extensions import Self

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.read.batches import Batches
from raybuffer.core.read.requests import Delivery, Fetch
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.rows.layout import Layout, layout_of
from raybuffer.core.spec import Spec, View, check_room
from raybuffer.core.tensors import parse_device, usable_device
from raybuffer.core.verbs import Verbs
from raybuffer.core.write.writer import Writer
from raybuffer.service.channel import result_of
from raybuffer.service.cluster.teardown import tear_down
from raybuffer.service.link import Link
from raybuffer.service.options import Placement
from raybuffer.service.reader import Reader
from raybuffer.service.recipe import Recipe
from raybuffer.service.sender import RemoteSink, Sender
from raybuffer.service.shard.writing import Terms
from raybuffer.service.shortcut import Shortcut, allows_shortcut
from raybuffer.service.wire import Arriving, Caller, Draw, Ticket, open_batch, reply, seal


class Handle(Verbs):
    """A buffer on Ray actors. It pickles cheaply, and threads may share it.

    A read sees this handle's earlier stores and its flushed writers. Each copy is a client of its
    own, with its own order of calls and its own names for streams.
    """

    def __init__(
        self, recipe: Recipe, actors: list[Any], spec: Spec, is_owner: bool = False
    ) -> None:
        self._recipe, self._is_owner, self._shards = recipe, is_owner, len(actors)
        self._link = Link(actors)
        self._stream_salt = secrets.token_bytes(16)
        self._sender: Sender | None = None
        self._lock = threading.Lock()
        self._shortcut: Shortcut | None = None
        self._use(spec)

    @property
    def name(self) -> str | None:
        return self._recipe.name

    @property
    def placement(self) -> Placement:
        return self._recipe.placement

    def stats(self) -> Any:
        return self._lead().stats.remote(self._link.caller())

    def save(self, path: Any) -> Any:
        return self._link.actors[0].save.remote(self._link.caller(), checks.absolute("path", path))

    def clear(self) -> Any:
        return self._change_all("clear")

    def shutdown(self) -> None:
        """Fails every waiting call, and frees the actors, their memory and the placement group."""
        if not self._link.is_closed:
            self._link.is_closed, self._shortcut = True, None
            if ray.is_initialized():
                tear_down(self._recipe, self._link.actors, self._recipe.own_group)
            for reader in list(self._link.readers):
                reader.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        """Only the handle that `serve` returned shuts the buffer down."""
        if self._is_owner:
            self.shutdown()

    def __len__(self) -> int:
        return result_of(self.stats()).size

    def __reduce__(self) -> Any:
        state = {"_seeds_shuffles": self._seeds_shuffles}
        return Handle, (self._recipe, self._link.actors, self._spec), state

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        return f"Handle({name}capacity {self._spec.capacity:,}, {self._shards} shards)"

    def _use(self, spec: Spec) -> None:
        self._spec, self._layout = spec, None if spec.schema is None else layout_of(spec.schema)
        if not allows_shortcut(spec, self._shards):
            self._shortcut = None
        elif self._shortcut is None:
            self._shortcut = Shortcut(self._link.actors[0], self._recipe.token)

    def _lead(self) -> Any:
        return self._link.actors[self._link.lead()]

    def _current_spec(self) -> Spec:
        lead = self._link.lead(0)
        after = self._link.channel.after().get(lead)
        self._use(result_of(self._link.actors[lead].describe.remote(after)))
        return self._spec

    def _agree(self, layout: Layout) -> None:
        self._use(result_of(self._link.actors[0].declare.remote(layout.text)))

    def _written(self) -> int:
        return result_of(self._lead().written.remote(self._link.caller()))

    def _reset(self, spec: Spec) -> Any:
        check_room(spec, self._shards)
        if spec.storage != self._spec.storage:
            raise ConfigError("A served buffer keeps the storage that it started with.")
        return self._start_over(spec, "reset", spec)

    def _restore(self, path: Any, spec: Spec | None = None) -> Any:
        from raybuffer.core.checkpoint.manifest import read_manifest

        manifest = read_manifest(checks.absolute("path", path))
        check_room(spec or manifest.spec, self._shards)
        ref = self._start_over(self._spec, "restore", str(manifest.path), spec)
        self._current_spec()
        return ref

    def _start_over(self, spec: Spec, name: str, *arguments: Any) -> Any:
        """It blocks, or a write could reach a shard that has started over ahead of the others."""
        ref = self._change_all(name, *arguments)
        ray.wait([ref])
        self._use(spec)
        self._sender = self._epoch_seeds = None
        return ref

    def _change_all(self, name: str, *arguments: Any) -> Any:
        self._link.caller()  # earlier updates go first
        refs = [self._link.channel.change(i, name, *arguments) for i in range(self._shards)]
        return refs[0] if len(refs) == 1 else self._lead().wait_for.remote(refs)

    def _fit(self, rows: Any, axes: int, check: Any) -> Any:
        self._link.check()
        try:
            return super()._fit(rows, axes, check)
        except SchemaError:
            self._count_refusal()
            raise

    def _count_refusal(self) -> None:
        self._link.count(rejected=1)

    def _write(self, chunk: Chunk, timeout: float | None, want_ids: bool) -> Any:
        link = self._link
        link.flush()  # a row's default priority depends on earlier updates
        link.wait_for_room(timeout)
        with self._lock:
            sender = self._sender = self._sender or Sender(link, link.channel, self._spec, 1)
        pieces = sender.send(chunk, Terms("tensor" if want_ids else "nothing", timeout))
        sender.warn_of_empty_shards()
        return pieces[0][0] if len(pieces) == 1 else self._lead().join.remote(pieces, want_ids)

    def _update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._link.check()
        if len(ids):
            self._link.update(ids, priorities)

    def _draw(self, n: int, view: View, timeout: float | None, delivery: Delivery) -> Any:
        self._link.check()
        shortcut = None if delivery.slots or self._link.channel.after() else self._shortcut
        if shortcut and (share := shortcut.draw(n)):
            self._link.count(sampled=share.selection.ids)
            batch = Arriving(open_batch, view, [share], _for_wire(delivery), 0)
            return ray.put(reply(batch, [share]))
        request = Draw(n, None if view is self._spec.view else view, timeout, slots=delivery.slots)
        caller, lead = self._link.caller(), self._link.lead()
        return self._read(lead, "sample", caller, request, _for_wire(delivery))

    def _read(self, lead: int, method: str, caller: Caller, request: Draw, more: Any) -> Any:
        call, is_queue = (
            getattr(self._link.actors[lead], method),
            self._spec.sampler.takes_rows,
        )
        if self._spec.limit.samples_per_insert is None and not is_queue:
            return call.remote(seal(caller, request, more))

        def numbered(ticket: Ticket) -> Any:
            return call.remote(seal(caller, request._replace(ticket=ticket), more))

        return self._link.reads.send(lead, numbered, takes_rows=is_queue)

    def _fetch(self, request: Fetch, delivery: Delivery) -> Any:
        return self._lead().fetch.remote(self._link.caller(), request, _for_wire(delivery))

    def _ids(self, drawable: bool) -> Any:
        return self._lead().ids.remote(self._link.caller(), drawable)

    def _batches(
        self, n: int, prefetch: int | None, device: str | None, timeout: float | None
    ) -> Batches:
        self._link.check()
        return Reader(self, n, prefetch, device, timeout)

    def _writer(self, streams: int | None, timeout: float | None) -> Writer:
        self._link.check()
        writer = Writer(self, streams, self._shards)
        writer._sink = RemoteSink(self._link, self._spec, writer, timeout)
        return writer

    def _device(self, device: Any) -> str | None:
        """The ref may be meant for another process, so a GPU anywhere in the cluster will do."""
        if device is None:
            return None
        found = parse_device(device)
        if found.type == "cuda" and not torch.cuda.is_available() and not _cluster_has_gpus():
            usable_device(found)
        return str(found)


def _for_wire(delivery: Delivery) -> Delivery:
    """A shard only passes `finish` on, and must not import what it needs."""
    if delivery.finish is None:
        return delivery
    return delivery._replace(finish=cloudpickle.dumps(delivery.finish))


def _cluster_has_gpus() -> bool:
    return ray.cluster_resources().get("GPU", 0) > 0
