"""Making mixed batches of one size from what each source gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raybuffer.core.batch import Batch
from raybuffer.core.field import Name
from raybuffer.core.mixing.gathering import Gatherer, can_gather
from raybuffer.core.mixing.joining import Piece, joined
from raybuffer.core.mixing.likeness import check_alike
from raybuffer.core.mixing.owners import Owners
from raybuffer.core.mixing.shares import spread
from raybuffer.core.native import kernel
from raybuffer.core.read.assembling import assembler
from raybuffer.core.read.parts import Part
from raybuffer.core.read.slicing import sliced
from raybuffer.core.rows.layout import Layout
from raybuffer.core.samplers.prioritized import importance_weights
from raybuffer.core.verbs import Verbs

Array = np.ndarray

_MOST_PLANS = 256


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
        self._views = tuple(feed.buffer._spec.view for feed in self.feeds)
        self._plans: dict[tuple[Any, ...], tuple[Gatherer | None, list[Array]]] = {}

    def copy(self, drawn: Sequence[Sequence[Part]], count: int) -> Batch:
        """`count` batches as one, from each feed's parts."""
        steps = self._views[0].steps
        if None in self._views[0].shape:
            steps = max(part.selection.longest for parts in drawn for part in parts)
        layouts = [parts[0].source.layout for parts in drawn]
        key = count, steps, *layouts
        gather, places = self._plans.get(key) or self._plan(count, steps, *layouts)
        if gather and all(parts[0].source.device is None for parts in drawn):
            return gather(drawn, places)
        pieces = [
            Piece(assembler(layout, view, len(own), self._fields)(parts, 0.0), own)
            for layout, view, parts, own in zip(layouts, self._views, drawn, places, strict=True)
        ]
        return joined(pieces, layouts[0].fields)

    def cut(self, whole: Batch, count: int) -> list[Batch]:
        """The batches in what `copy` gave, with their sources and weights."""
        self._owners.note(whole._ids, whole._row_ids, self._owner_at)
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

    def _plan(
        self, count: int, steps: int, *layouts: Layout
    ) -> tuple[Gatherer | None, list[Array]]:
        """What copies such batches, if they can be copied at once, and each feed's places."""
        check_alike([buffer.spec for buffer in self._buffers])  # one may have had no schema before
        forms, n = list(zip(layouts, self._views, strict=True)), count * self._n
        shape = (n, steps) if self._views[0].shape else (n,)
        gather = Gatherer(forms, shape, self._fields) if can_gather(forms, self._fields) else None
        starts = np.arange(0, n, self._n, dtype=np.int32)[:, None]
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = gather, [(starts + feed.places).reshape(-1) for feed in self.feeds]
        self._plans[(count, steps, *layouts)] = plan
        return plan


@kernel
def _weigh(probabilities: Array, places: Array, beta: float, weights: Array) -> None:
    """One source's weights in each batch, as if its samples were a batch by themselves."""
    own, (count, n) = np.empty(len(places)), weights.shape
    for batch in range(count):
        for index in range(len(places)):
            own[index] = probabilities[batch * n + places[index]]
        for index, weight in enumerate(importance_weights(own, beta)):
            weights[batch, places[index]] = weight
