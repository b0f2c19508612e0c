"""What clients and shards say to each other. All of it is plain data, whatever carries it.

A client has one `Call` under way to a shard at a time, and repeats it until it has the `Reply`.
The shard answers the call's requests in order. A *change* is applied once: its result is kept as a
*receipt*, which answers a repeat. A *question* is simply answered again. A *vigil* may take long,
so it travels alone, beside the ordered calls. A shard is in its turn the client of its replica.
"""

import dataclasses
import json
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from typing_extensions import Self

from raybuffer.core import errors
from raybuffer.core.memory.storage import Source
from raybuffer.core.read.scanning import Scanned
from raybuffer.core.ring.census import Census
from raybuffer.core.rows.chunk import Chunk, Packed
from raybuffer.core.rows.layout import layout_from
from raybuffer.core.spec import MAX_VERSION, Spec, spec_from_json, spec_to_json
from raybuffer.core.stats import ConsumerStats, ShardStats
from raybuffer.core.views.selection import Selection

Array = np.ndarray
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Signed = Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Version = Annotated[int, msgspec.Meta(ge=-MAX_VERSION, le=MAX_VERSION)]
Fields = tuple[str | tuple[str, ...], ...] | None  # those that are wanted, or None for all
Token = tuple[int, int]  # names a shard's memory
PromiseKey = tuple[int, int]  # a client, and a number of its choosing

SHUT_DOWN = "The buffer was shut down."
RENEW_SECONDS = 2
LEASE_SECONDS = 10


class Unreachable(Exception):
    """A call got no reply. It may have been applied, and must be repeated."""


class Message(msgspec.Struct, tag=True, array_like=True, eq=False):
    pass


# Results


class Failure(Message):
    kind: str
    text: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        return cls(type(error).__name__, str(error).encode(errors="backslashreplace").decode())

    def error(self) -> errors.Error:
        kind = getattr(errors, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, errors.Error):
            return kind(self.text)
        return errors.Error(f"{self.kind}: {self.text}")


class Stored(Message):
    first_id: int
    was_cut: bool = False  # the client's lease had lapsed, so these rows follow no earlier ones


class Ids(Message):
    ids: Array


class Samples(Message):
    """A `Selection`, and a copy of its rows unless the reader maps them."""

    layout: str
    columns: tuple[Array, Array, Array, Array | None, Array | None]
    folded: tuple[Array, ...]
    labels: dict[str, Array]
    rows: tuple[Array, Array, Array] | None
    places: Array | None = None  # where each goes in its batch; None is in order

    @classmethod
    def of(
        cls, source: Source, chosen: Selection, places: Any = None, is_mapped: bool = False
    ) -> Self:
        chances = np.asarray(chosen.probabilities)
        columns = chosen.ids, chosen.rows, chances, chosen.lasts, chosen.others
        rows = None if is_mapped else (source.records, source.refs, source.blobs)
        return cls(source.layout.text, columns, chosen.folded, chosen.labels, rows, places)

    def source(self) -> Source:
        assert self.rows is not None
        return Source(layout_from(self.layout), *self.rows)

    def selection(self) -> Selection:
        ids, rows, chances, lasts, others = self.columns
        chances = chances if chances.ndim else chances.item()
        return Selection(ids, rows, chances, lasts, others, self.folded, self.labels)


class Drawn(Message):
    census: Census  # from before the draw
    samples: Samples | None = None
    token: Token | None = None
    arena_bytes: int = 0


class Found(Message):
    samples: Samples | None
    answered: Array  # for each key, whether it has a sample
    evicted: int


class Copied(Message):
    """A `Scanned`, whose chunk is without its ids."""

    layout: str | None
    arrays: tuple[tuple[Array, Array, Array], Array, Array, Array, Array | None] | None
    held: int
    start: int
    stop: int

    @classmethod
    def of(cls, scanned: Scanned) -> Self:
        chunk, *counts = scanned
        if chunk is None:
            return cls(None, None, *counts)
        arrays = chunk.rows, chunk.flags, chunk.keys, chunk.lanes, chunk.priorities
        return cls(chunk.layout.text, arrays, *counts)

    def scanned(self) -> Scanned:
        chunk = None
        if self.layout is not None and self.arrays is not None:
            chunk = Chunk(layout_from(self.layout), Packed(*self.arrays[0]), *self.arrays[1:])
        return Scanned(chunk, self.held, self.start, self.stop)


class Dealt(Message):
    """A batch that a client took from a queue, on its way to its ref."""

    parts: list[Samples]


class Figures(Message):
    figures: dict[str, int | float]
    shard: ShardStats
    consumers: dict[str, ConsumerStats]


class Arrivals(Message):
    """When each of some samples began to arrive, in seconds since 1970."""

    times: Array


class Surveyed(Message):
    """One shard's part of a `Description`."""

    spec: str
    arrays: dict[str, Array]


class Written(Message):
    """One shard's part of a checkpoint."""

    spec: str
    entry: dict[str, Any]


class Holding(Message):
    """The files of a replica's copy and their sizes, or none if it has no whole copy."""

    files: dict[str, Count]
    trail: Array  # of a copy that was a shard's own: the spans that it had not shipped


class Patch(Message):
    """Bytes for some spans of a file, end to end. The file needs `nbytes` to hold them."""

    file: str
    nbytes: Count
    offsets: Array
    sizes: Array
    data: Array


Result = (None | int | str | Failure | Stored | Ids | Samples | Holding | Patch) | (
    Drawn | Found | Copied | Figures | Arrivals | Surveyed | Written
)


# Changes


class Change(Message):
    pass


class Declare(Change):
    """Offers a schema, which the shard takes if it has none. Gives its spec."""

    layout: str


class Append(Change):
    """Gives `Stored`, or fails with NotReady and no effect while a limit holds writers back.

    `elsewhere` is the sum of the other shards' counts. Without it a ratio is not checked, and a
    queue does not overshoot.
    """

    layout: str
    rows: tuple[Array, Array, Array]
    flags: Array
    keys: Array
    lanes: Array
    priorities: Array | None
    cuts: Array | None
    elsewhere: Census | None = None

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        labels = chunk.flags, chunk.keys, chunk.lanes, chunk.priorities, chunk.cuts
        return cls(chunk.layout.text, chunk.rows, *labels)

    def chunk(self) -> Chunk:
        labels = self.flags, self.keys, self.lanes, self.priorities, self.cuts
        return Chunk(layout_from(self.layout), Packed(*self.rows), *labels)


class Revise(Change):
    """Writes the mutable fields of `layout` to the rows with these ids. Gives how many it found."""

    layout: str
    rows: tuple[Array, Array, Array]
    ids: Array

    def chunk(self) -> Chunk:
        flags, lanes = np.zeros(self.ids.size, np.uint8), np.zeros(self.ids.size, np.int32)
        labels = flags, np.zeros(1, np.int64), lanes
        return Chunk(layout_from(self.layout), Packed(*self.rows), *labels, ids=self.ids)


class SetVersion(Change):
    version: Version


class Prioritize(Change):
    """Several updates, each from one of `starts`. A later one overrides."""

    ids: Array
    priorities: Array
    starts: Array


class Take(Change):
    """Gives a queue's oldest samples, or as many as it has."""

    samples: Count


class Lease(Change):
    """Lends a consumer's oldest samples, if at least `least` are ready. Gives `Samples`, or None.

    Its receipt has only their ids, so a repeat gets those that the holder still has.
    """

    consumer: str
    holder: Count  # one of the client's iterators or calls
    samples: Count
    least: Count
    fields: Fields
    version: Version | None  # as in `Draw`


class Acknowledge(Change):
    """Gives how many of the samples awaited it."""

    consumer: str
    ids: Array
    keep: Array


class GiveBack(Change):
    """Undoes the lease of samples that no caller has seen."""

    consumer: str
    holder: Count
    ids: Array


class Recall(Change):
    """Ends the leases of an iterator that has closed."""

    holder: Count


class KeepTime(Change):
    """Closes overdue groups, and ends overdue leases. The shard makes this change itself."""

    dead: list[int]  # clients, whose leases end too


class Tally(Change):
    """What a client has done that the shard could not see. Under a ratio, it spends credit."""

    sampled: Signed = 0  # less than 0 for samples that were drawn ahead and never used
    rejected_writes: Count = 0
    read_wait_seconds: Seconds = 0.0
    write_wait_seconds: Seconds = 0.0
    ids: Array | None = None  # some of those sampled, for their age
    loan: tuple[int, Count] | None = None  # a reader, and the samples that it has yet to use
    expired: Count = 0  # after they had left a queue


class Lapse(Change):
    """Clears away what dead clients left. The shard makes this change itself."""

    streams: list[int]
    samples: Count


class Rebalance(Change):
    """Corrects a ratio's balance after a loss. The shard makes this change itself."""

    drawn: Signed


class Claim(Change):
    """Gives the news of the shard's last loss, unless this handle has had it."""

    handle: int


class Clear(Change):
    pass


class Reset(Change):
    spec: str


class Restore(Change):
    path: bytes
    spec: str | None


# Questions


class Ping(Message):
    """Every reply has the shard's counts."""


class GetSpec(Message):
    """Gives the spec's text."""


class Draw(Message):
    """Gives `Drawn`: samples in groups of these sizes, and then the spares."""

    sizes: list[Count]
    spares: Count = 0
    view: dict[str, Any] | None = None  # its arguments, where they are not the spec's
    mapped: Token | None = None  # the memory that the reader maps
    slots: bool = False
    fields: Fields = None
    newest: Count | None = None
    version: Version | None = None  # the reader's, which a shard that lost its rows must hear again


class Peek(Message):
    """Gives `Arrivals`, for so many of a consumer's oldest ready samples."""

    consumer: str
    samples: Count


class Find(Message):
    """Gives `Found`. The arguments are those of a `Fetch`, and the fields that are wanted."""

    keys: Array | None
    by_slot: bool
    as_samples: bool
    fields: Fields


class Scan(Message):
    """Gives `Copied`: the oldest rows in a range of ids, for an export."""

    start: int
    stop: int | None
    nbytes: Annotated[int, msgspec.Meta(ge=0, le=2**26)]


class ListIds(Message):
    drawable: bool


class Report(Message):
    """Gives `Figures`."""


class Renew(Message):
    """All the client's open streams here, and each reader's unused samples.

    Gives 1 if the client also has a queue's samples on lease, and otherwise 0.
    """

    streams: Array
    loans: list[tuple[int, Count]]


class Want(Message):
    """A reader waits for this many drawable samples, so writers must make way. 0 ends that."""

    samples: Count
    consumer: str | None = None


class Enlist(Message):
    """Gives the shard with which a new writer of this many streams should start."""

    streams: Count


class EndTurn(Message):
    holder: int


class Unmapped(Message):
    """A reader could not map the shard's memory, which its stats should show."""

    cause_and_remedy: str


class Fulfil(Message):
    """What the Ray call that waits for this promise is to go on with."""

    key: PromiseKey
    value: Failure | Ids | Dealt | int | None


class Expect(Message):
    """The client has yet to keep these promises, so their Ray calls are to go on waiting."""

    keys: list[PromiseKey]


# Vigils


class Vigil(Message):
    pass


class Watch(Vigil):
    """Ends when the shard's counts are not these, or after some seconds."""

    known: Census


class TakeTurn(Vigil):
    """Ends when no other reader is deciding on a read that takes rows or spends credit."""

    holder: int


class Survey(Vigil):
    """Goes through the rows, while other calls go on. Gives `Surveyed`."""


class Snapshot(Vigil):
    """Writes the shard's rows into a checkpoint's folder. Gives `Written`."""

    folder: bytes
    is_periodic: bool


# For a replica


class Join(Message):
    """A shard's first request. Gives `Holding`."""

    keeps_files: bool  # or else it starts from nothing


class Ship(Message):
    """A patch for each of the ring's regions. Only with the journal do they make a whole copy."""

    patches: list[Patch]
    journal: tuple[Literal[0, 1], Count, Array] | None  # which file, an offset, and the bytes


class Recover(Message):
    """Gives the next `Patch` of a file, of one span, or None at its end."""

    file: str
    start: Count


Request = (
    (Declare | Append | Revise | Prioritize | SetVersion | Take | Tally | Claim)
    | (Lease | Acknowledge | GiveBack | Recall | Clear | Reset | Restore)
    | (Ping | GetSpec | Draw | Peek | Find | Scan | ListIds | Report | Renew | Want | Enlist)
    | (EndTurn | Unmapped | Fulfil | Expect | Watch | TakeTurn | Survey | Snapshot)
    | (Join | Ship | Recover)
)


class Call(Message):
    client: int
    first: Count  # the number of its first request; the client has the results of all before it
    requests: list[Request]


class Reply(Message):
    """If the shard cannot open its rows just now, `obstacle` says why, and nothing was done."""

    results: list[Result]
    census: Census = Census()
    row_bytes: int = 0  # of the rows held, on average
    steps: int = 1  # the rows that a sample may have
    lost_at: float = 0.0  # when the shard last lost rows, in seconds since 1970
    obstacle: str | None = None
    lacks_replica: bool = False


def unwrap(result: Any) -> Any:
    if isinstance(result, Failure):
        raise result.error()
    return result


def needs_cuts(spec: Spec) -> bool:
    """Whether an open stream holds back samples, or takes up room that only a cut gives back."""
    return spec.view.follows_streams and (spec.view.serves_tails or spec.sampler.takes_rows)


def spec_text(spec: Spec) -> str:
    return json.dumps(spec_to_json(spec))


def spec_from(text: str, storage: Any) -> Spec:
    return dataclasses.replace(spec_from_json(json.loads(text)), storage=storage)
