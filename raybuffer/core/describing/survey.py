"""One shard's figures, gathered a piece at a time from its ring or from a checkpoint's chunks."""

import bisect
import math
from collections.abc import Generator, Iterator

import numpy as np

from raybuffer.core.describing.episodes import EpisodeFinder, return_shape, reward_column
from raybuffer.core.describing.moments import Moments
from raybuffer.core.describing.quantiles import Histogram
from raybuffer.core.describing.values import elements, expanded_sizes, filled, fixed_shape
from raybuffer.core.memory.storage import Source
from raybuffer.core.ring.ring import Ring
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.rows.layout import Layout, layout_of
from raybuffer.core.spec import Spec

Array = np.ndarray
Survey = dict[str, Array]

PIECE_BYTES = 2 << 20
PIECE_ROWS = 16_384


def survey(ring: Ring) -> Generator[None, None, Survey]:
    """Covers the rows held now, less any that leave first. The ring may change at each yield."""
    if not ring.size:
        return {}
    surveyor, table = Surveyor(ring.spec), ring.table
    start, stop = 0, ring.state.next_id
    while len(slots := _next_piece(ring, start, stop)):
        start = table.ids.item(slots[-1]) + 1
        # A stream's rows leave oldest first, so an episode that has its first row has no gap.
        surveyor.episodes.keep(ring.locate(surveyor.episodes.first_ids) >= 0)
        if len(slots := slots[ring.locate(table.ids[slots]) >= 0]):  # a queue has holes
            priorities = table.priorities[slots] if ring.spec.sampler.uses_priorities else None
            yield from surveyor.add(table.export(slots, ring.flags_of(slots), priorities))
        yield
    return surveyor.result()


def _next_piece(ring: Ring, start: int, stop: int) -> Array:
    """The slots of the oldest rows with ids from `start` up to `stop`."""
    table, positions = ring.table, range(ring.state.tail, ring.state.head)
    first = bisect.bisect_left(positions, start, key=lambda p: table.ids.item(p % table.slots))
    piece = positions[first : first + _most_rows(table.storage.layout)]
    slots = table.slots_of(piece.start, piece.stop)
    slots = slots[table.ids[slots] < stop]
    return slots[: _fitting(table.storage.layout, table.storage.refs[slots])]


def _most_rows(layout: Layout) -> int:
    fixed = layout.row_bytes + sum(column.nbytes for column in layout.outside)
    return min(PIECE_ROWS, PIECE_BYTES // fixed + 1)


def _fitting(layout: Layout, refs: Array) -> int:
    """How many of these rows make a piece."""
    return int(np.searchsorted(np.cumsum(expanded_sizes(layout, refs)), PIECE_BYTES)) + 1


class Surveyor:
    """Takes one shard's rows, oldest first."""

    def __init__(self, spec: Spec) -> None:
        assert spec.schema is not None
        self._layout = layout = layout_of(spec.schema)
        self._reward = reward_column(spec, layout)
        self._rows, self._unfilled = 0, np.zeros(len(layout.columns), np.int64)
        self._moments: dict[int, Moments] = {}
        self._priorities: Histogram | None = None
        self.episodes = EpisodeFinder(return_shape(layout, self._reward))

    def add(self, chunk: Chunk) -> Iterator[None]:
        """Yields after each field of each piece of the chunk."""
        source, start = Source(self._layout, *chunk.rows), 0
        self._rows += len(chunk)
        if self._layout.roles:
            self.episodes.add(chunk, self._rewards(source))
        if chunk.priorities is not None:
            new = Histogram.of(chunk.priorities)
            self._priorities = new if self._priorities is None else self._priorities.joined(new)
        while len(refs := source.refs[start : start + _most_rows(self._layout)]):
            stop = start + min(_fitting(self._layout, refs), len(refs))
            for index in range(len(self._layout.columns)):
                self._measure(source, index, np.arange(start, stop, dtype=np.int32))
                yield
            start = stop

    def result(self) -> Survey:
        found = {"rows": np.array([self._rows]), "unfilled": self._unfilled} | self.episodes.found()
        for name, figures in (*self._moments.items(), ("priorities", self._priorities)):
            if figures is not None:
                found |= {f"{name}.{key}": array for key, array in figures._asdict().items()}
        return found

    def _measure(self, source: Source, index: int, piece: Array) -> None:
        column = self._layout.columns[index]
        rows = filled(source, column, piece)
        self._unfilled[index] += len(piece) - len(rows)
        if column.text or not len(rows) or not math.prod(fixed_shape(column)):
            return
        if len(values := elements(source, column, rows)):
            new, old = Moments.of(values), self._moments.get(index)
            self._moments[index] = new if old is None else old.joined(new)

    def _rewards(self, source: Source) -> Array:
        """Zero where a reward is unfilled."""
        column, count = self._reward, len(source.refs)
        if column is None:
            return np.empty((count, 0))
        rewards = np.zeros((count, *column.shape))
        rows = filled(source, column, np.arange(count, dtype=np.int32))
        rewards[rows] = source.column(column, rows)
        return rewards
