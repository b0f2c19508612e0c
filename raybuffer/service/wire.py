"""What travels between clients and shards.

A reply is plain arrays on the way, and becomes a Batch or a tensor while it is unpickled. That is
how a handle gives real ObjectRefs of torch values from shards that never import torch.
"""

import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.field import dtype_named
from raybuffer.core.memory.storage import Source
from raybuffer.core.read.requests import Delivery
from raybuffer.core.read.selection import Part, Selection
from raybuffer.core.rows.chunk import Chunk, Packed
from raybuffer.core.rows.layout import layout_from
from raybuffer.core.spec import View

_SMALL_BYTES = 1 << 17


class Ticket(NamedTuple):
    """Numbers a client's calls to one shard, which Ray may reorder and repeat."""

    client: int
    number: int
    floor: int  # the client has the outcome of every call before this one


class Caller(NamedTuple):
    """Who is calling, and which of their writes a read must see."""

    handle: int
    born: float  # it is told of losses after this time
    after: dict[int, Ticket]  # for each shard that has writes under way, the next ticket
    is_relayed: bool = False  # by a shard that may no longer wait for the answer


class Draw(NamedTuple):
    n: int
    view: View | None = None  # None is the spec's
    timeout: float | None = None
    ticket: Ticket | None = None  # for a read that spends credit or takes rows
    slots: bool = False
    batches: int = 1  # at most
    mapped: dict[int, Any] | None = None  # the memory that the reader maps, as each shard's token
    spares: int = 0
    loan: tuple[int, int] | None = None  # the reader, and the samples that it has not yet used


class Share(NamedTuple):
    """One shard's samples for some batches."""

    shard: int
    layout: str
    selection: Selection
    packed: Packed | None  # None if the reader copies the rows itself
    token: Any = None
    arena_bytes: int = 0
    spares: Selection | None = None  # to replace samples that are evicted before they are copied
    bounds: np.ndarray | None = None  # where each batch starts; None if all are whole batches
    places: np.ndarray | None = None

    def source(self) -> Source:
        assert self.packed is not None
        return Source(layout_from(self.layout), *self.packed)


class Arriving:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def seal(*arguments: Any) -> bytes:
    """A hot call's arguments as bytes, which Ray need not pickle. Its pickler is slow to start."""
    return pickle.dumps(arguments, 5)


def reply(value: Any, shares: list[Share]) -> Any:
    """Likewise for a small reply. A large one is left to Ray, which spares it a copy."""
    nbytes = sum(a.nbytes for share in shares for a in share.packed or share.selection[:2])
    return Arriving(pickle.loads, pickle.dumps(value, 5)) if nbytes < _SMALL_BYTES else value


def open_batch(view: View, shares: list[Share], delivery: Delivery, evicted: int) -> Any:
    from raybuffer.core.read.assembling import deliver

    if delivery.finish is not None:
        delivery = delivery._replace(finish=pickle.loads(delivery.finish))
    parts = [Part(share.source(), share.selection, share.places) for share in shares]
    return deliver(view, parts, delivery, evicted)


def open_ids(ids: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(ids.copy())  # Ray's own copy is shared with every other reader


# Handles in this process, so that the reply to a write can bring one news of a loss.
LISTENERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def open_receipt(form: str, first: int, rows: int, news: tuple[int, str] | None) -> Any:
    """The result of a write: its ids as a "tensor", their "first", or "nothing"."""
    if news is not None and (listener := LISTENERS.get(news[0])) is not None:
        listener.hear(news[1])
    if form == "tensor":
        return open_ids(np.arange(first, first + rows))
    return first if form == "first" else None


def send_chunk(chunk: Chunk) -> tuple[Any, ...]:
    rows = chunk.records(), chunk.rows.refs, chunk.rows.blobs
    labels = chunk.flags, chunk.keys, chunk.lanes, chunk.priorities, chunk.cuts
    return chunk.layout.text, rows, labels


def receive_chunk(message: tuple[Any, ...]) -> Chunk:
    text, (records, refs, blobs), labels = message
    # Small arrays are copied so that kernels meet one type, and do not compile twice.
    copies: list[Any] = [None if array is None else array.copy() for array in labels]
    return Chunk(layout_from(text), Packed(records, refs.copy(), blobs), *copies)


def freeze(value: Any) -> Any:
    """Nested tuples of arrays, as plain values for the journal."""
    if isinstance(value, np.ndarray):
        return [value.dtype.name, value.shape, value.tobytes()]
    return tuple(map(freeze, value)) if isinstance(value, tuple) else value


def thaw(value: Any) -> Any:
    if isinstance(value, list):
        return np.frombuffer(value[2], dtype_named(value[0])).reshape(value[1])
    return tuple(map(thaw, value)) if isinstance(value, tuple) else value


def thaw_share(frozen: Any) -> Share:
    shard, layout, selection, packed, *_ = thaw(frozen)
    return Share(shard, layout, Selection(*selection), Packed(*packed))
