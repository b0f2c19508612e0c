"""What a replica lacks, as shipments. Each is read from the shard's memory as it is just then.

A ring that the replica has not seen is *swept*: each shipment also takes one more piece of it.
Whatever changes behind the sweep is on the trail, so the copy is whole when the sweep ends. No
snapshot is taken, and nothing piles up meanwhile.
"""

from collections.abc import Iterator

import numpy as np

from raybuffer.core.memory.spans import REGIONS, TABLE, spans_within
from raybuffer.core.memory.storage import HEADER_BYTES, Storage
from raybuffer.service import protocol as p
from raybuffer.service.shard.durable import Durable
from raybuffer.service.shard.kept_files import PIECE_BYTES, pieces_between, pieces_of, region_name

Span = tuple[int, int, int]

# It goes first, since any reader that maps the replica's files must learn that they have changed.
_HEADER = np.array([(TABLE, 0, HEADER_BYTES)], np.int64)
_MOST_PIECES = 256


class Shipments:
    def __init__(self, durable: Durable, holding: p.Holding) -> None:
        self._durable, self._sweep = durable, iter(list[Span]())
        self._journal_place = 0, 0
        durable.on_new_ring = self._start_sweep
        if self._name(TABLE) in holding.files:
            durable.trail.add(holding.trail)
        else:
            self._start_sweep()

    def next(self) -> p.Ship:
        """Call `arrived` before the next. One that has the journal makes the copy whole."""
        spans, swept = self._durable.trail.take(), self._next_pieces()
        patches = []
        if storage := self._storage():
            spans = np.concatenate([_HEADER, spans, np.array(swept, np.int64).reshape(-1, 3)])
            patches = [self._patch(storage, spans, *each) for each in storage.region_sizes.items()]
        if swept:
            return p.Ship(patches, None)
        turn, offset, entries = self._durable.journal.since(*self._journal_place)
        self._journal_place = turn, offset + len(entries)
        return p.Ship(patches, (1 if turn % 2 else 0, offset, np.frombuffer(entries, np.uint8)))

    def arrived(self) -> None:
        self._durable.trail.forget_taken()

    def _start_sweep(self) -> None:
        self._durable.trail.clear()
        storage = self._storage()
        # Unlike a file, a device cannot say which of its bytes were ever written.
        is_blank = storage is None or (storage.device and not self._durable.ring.state.head)
        regions = {} if storage is None or is_blank else storage.region_sizes
        self._sweep = (span for each in regions.items() for span in self._pieces(*each))

    def _pieces(self, region: int, nbytes: int) -> Iterator[Span]:
        file = self._durable.region_file(REGIONS[region])
        pieces = pieces_between(0, nbytes) if file is None else pieces_of(file)
        return ((region, *piece) for piece in pieces)

    def _next_pieces(self) -> list[Span]:
        pieces: list[Span] = []
        room = PIECE_BYTES
        while room > 0 and len(pieces) < _MOST_PIECES and (piece := next(self._sweep, None)):
            pieces.append(piece)
            room -= piece[2]
        return pieces

    def _patch(self, storage: Storage, spans: np.ndarray, region: int, nbytes: int) -> p.Patch:
        """A file's last page may pass the region's end, as may the trail of an earlier ring."""
        offsets, sizes, end = spans_within(spans, region, nbytes)
        data = storage.bytes_at(region, offsets, sizes)
        least = nbytes if region == TABLE else end
        return p.Patch(self._name(region), least, offsets, sizes, data)

    def _storage(self) -> Storage | None:
        ring = self._durable.ring
        return None if ring.layout is None else ring.table.storage

    def _name(self, region: int) -> str:
        return region_name(self._durable.generation, REGIONS[region])
