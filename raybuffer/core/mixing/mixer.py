"""Making mixed batches of one size from what each source gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.batch import Batch
from raybuffer.core.field import Name
from raybuffer.core.mixing.joining import Piece, joined
from raybuffer.core.mixing.likeness import check_alike
from raybuffer.core.mixing.owners import Owners
from raybuffer.core.mixing.shares import spread
from raybuffer.core.native import kernel
from raybuffer.core.read.assembling import assembler
from raybuffer.core.read.parts import Part
from raybuffer.core.read.slicing import sliced
from raybuffer.core.samplers.prioritized import importance_weights
from raybuffer.core.verbs import Verbs

Array = np.ndarray


class Feed(NamedTuple):
    """A source's part in each batch."""

    source: int
    buffer: Any
    places: Array  # int32, rising


class Mixer:
    def __init__(
        self,
        buffers: Sequence[Verbs],
        counts: Sequence[int],
        fields: tuple[Name, ...] | None,
        owners: Owners,
    ) -> None:
        self._buffers, self._fields, self._owners = buffers, fields, owners
        self._sources, self._n = spread(counts), sum(counts)
        self._owner_at = owners.of_source[self._sources]
        self.feeds = [
            Feed(source, buffer, np.flatnonzero(self._sources == source).astype(np.int32))
            for source, buffer in enumerate(buffers)
            if counts[source]
        ]
        self._weighed = [feed for feed in self.feeds if feed.buffer._spec.sampler.uses_priorities]
        self._checked: list[Any] = []  # the layouts
        self._is_even = False  # whether the sources have one layout and one view

    def mix(
        self,
        drawn: Sequence[tuple[Feed, Part]],
        copied: Sequence[tuple[Feed, Batch, int]],
        count: int,
    ) -> list[Batch]:
        """`count` batches. A source's samples are still `drawn`, or `copied` from a given start."""
        self._check()
        if self._is_even and not copied and len({part.source.device for _, part in drawn}) == 1:
            whole = self._at_once(drawn)
        else:
            pieces = [Piece(self._alone(feed, part), 0, feed.places) for feed, part in drawn]
            pieces += [Piece(batch, start, self._places(f, count)) for f, batch, start in copied]
            whole = joined(pieces, self.feeds[0].buffer._layout.fields)
        row_ids = None if whole._row_ids is None else whole._row_ids.numpy()
        self._owners.note(whole._ids, row_ids, self._owner_at)
        sources = self._sources.copy() if count == 1 else np.tile(self._sources, count)
        whole.sources = whole._placed(sources)
        batches = [whole] if count == 1 else sliced(whole, count)
        if self._weighed:
            weights = np.ones((count, self._n), np.float32)
            for _, buffer, places in self._weighed:
                _weigh(np.asarray(whole._probabilities), places, buffer._beta(), weights)
            for index, batch in enumerate(batches):
                batch.weights = batch._placed(weights[index])
        return batches

    def _check(self) -> None:
        """A source may have had no schema when the mix was made."""
        if self._checked != [feed.buffer._layout for feed in self.feeds]:
            check_alike([buffer.spec for buffer in self._buffers])
            specs = [feed.buffer._spec for feed in self.feeds]
            self._checked = [feed.buffer._layout for feed in self.feeds]
            self._is_even = len(set(self._checked)) == len({spec.view for spec in specs}) == 1

    def _at_once(self, drawn: Sequence[tuple[Feed, Part]]) -> Batch:
        """Rows of one layout on one device are copied straight to their places."""
        parts = [part for _, part in drawn]
        layout, view = self._checked[0], self.feeds[0].buffer._spec.view
        batch = assembler(layout, view, self._n, self._fields)(parts, 0.0)
        if isinstance(batch._probabilities, float):  # then it is the first source's
            chances = np.empty(len(self._buffers))
            for feed, part in drawn:
                chances[feed.source] = part.selection.probabilities
            batch._probabilities = chances.take(self._sources)
        return batch

    def _alone(self, feed: Feed, part: Part) -> Batch:
        make = assembler(part.source.layout, feed.buffer._spec.view, len(feed.places), self._fields)
        return make((Part(part.source, part.selection),), 0.0)

    def _places(self, feed: Feed, count: int) -> Array:
        if count == 1:
            return feed.places
        starts = np.arange(0, count * self._n, self._n, dtype=np.int32)
        return (starts[:, None] + feed.places).reshape(-1)


@kernel
def _weigh(probabilities: Array, places: Array, beta: float, weights: Array) -> None:
    """One source's weights in each batch, as if its samples were a batch by themselves."""
    own, (count, n) = np.empty(len(places)), weights.shape
    for batch in range(count):
        for index in range(len(places)):
            own[index] = probabilities[batch * n + places[index]]
        for index, weight in enumerate(importance_weights(own, beta)):
            weights[batch, places[index]] = weight
