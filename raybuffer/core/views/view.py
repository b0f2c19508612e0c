"""What the rest of the buffer asks of a view. `import raybuffer` loads this, so Numba stays out."""

from typing import Any, ClassVar, Protocol

import numpy as np

from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field, Name, is_single, is_text, label, under
from raybuffer.core.ring.eligibility import Eligibility
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.rows.value_bytes import Readable
from raybuffer.core.views.selection import Selection

Array = np.ndarray
Pairs = tuple[tuple[Column, Column], ...]


class Stored(Readable, Protocol):
    """A ring's rows, by slot."""

    slots: int
    ids: Array
    flags: Array
    born: Array  # when each came, by `State.now`, if the view or the sampler is timed
    device: Any  # None for the host. On any other, `column` has to wait for a copy

    def terminated(self, rows: Array) -> Array: ...

    def touch(self, slots: Array, *names: str) -> None: ...


class Folder(Protocol):
    """Works out one value for each sample from several rows, on the host or on a device."""

    def weighted_sum(self, column: Column, rows: Array, weights: Array) -> Any:
        """Over each sample's rows, in floats."""

    def replaced(self, pairs: Pairs, rows: Array, others: Array, where: Array) -> list[Any]:
        """Each pair's first column of `rows`, but its second of `others` in some samples."""


class View:
    """Says which rows make a sample and when it is whole. The defaults describe a single row."""

    needs_neighbours: ClassVar = False  # whether a row waits for others, which must be in its shard
    follows_streams: ClassVar = False  # whether those are the next rows of its stream
    chooses_shards: ClassVar = False  # whether `shards_of` says where a row must go
    bytes_per_row: ClassVar = 0  # that its eligibility takes
    per_call: ClassVar[tuple[str, ...]] = ()  # the arguments that one call may change
    sums: tuple[Name, ...] = ()  # the fields that it adds up, whose ints are inferred as floats

    @property
    def span(self) -> int:
        """How many steps a sample needs, unless its trajectory ends first."""
        return 1

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A sample's axes in a batch, before each field's own. None is the batch's longest."""
        return ()

    @property
    def steps(self) -> int:
        """How many rows a sample has in a batch, at least."""
        return (self.shape[0] or 1) if self.shape else 1

    @property
    def is_padded(self) -> bool:
        """Whether a batch needs a mask."""
        return False

    @property
    def serves_tails(self) -> bool:
        """Whether a trajectory's last rows become samples when it ends."""
        return False

    @property
    def is_timed(self) -> bool:
        """Whether samples come about as time passes."""
        return False

    @property
    def crosses_episodes(self) -> bool:
        return False

    @property
    def heeds_episodes(self) -> bool:
        """Whether its samples depend on where episodes end."""
        return False

    def check_fields(self, layout: Layout) -> None:
        """Raises ConfigError if it cannot serve these fields."""

    def is_too_short(self, rows: int, has_ended: bool) -> bool:
        """Whether a piece of trajectory that stands alone is likely a mistake."""
        return rows < self.span and not (self.serves_tails and has_ended)

    def why_rows_wait(self) -> str | None:
        """Why rows may be held and yet not be drawable, in words that follow "start no"."""
        return None

    def eligibility(self, stored: Stored, takes_rows: bool) -> Eligibility | None:
        """What will track an empty ring's samples. None makes every row one as it arrives."""
        return None

    def shards_of(self, source: Readable, shards: int) -> Array:
        raise NotImplementedError

    def borders(self, source: Readable) -> Array:
        """For a timed view, the rows that begin a sample, as far as their order shows."""
        raise NotImplementedError

    def keeps_samples_of(self, other: "View") -> bool:
        """Whether rows that were saved under the other view make the same samples under this."""
        return self == other

    def rows_of(self, eligibility: Any, starts: Array) -> Array:
        """The slots of the rows that these samples span, with -1 past a sample's end."""
        return starts[:, None] if (span := self.span) == 1 else eligibility.rows_of(starts, span)

    def arrange(
        self, stored: Stored, eligibility: Any, selection: Selection, rng: Array
    ) -> Selection:
        """For samples of one row: which other rows are folded into it, and how it is labelled."""
        return selection

    def folded_columns(self, layout: Layout) -> tuple[list[Column], list[Column]]:
        """The columns that `fold` works out, and those that are read from a sample's `lasts`."""
        return [], []

    def fold(self, folder: Folder, layout: Layout, selection: Selection) -> list[Any]:
        """The values of the folded columns, from the selection's `others`."""
        return []

    def columns_named(self, argument: str, names: tuple[Name, ...], layout: Layout) -> list[Column]:
        """For `check_fields`."""
        kind = type(self).__name__
        for name in names:
            if not under(name, layout.fields):
                raise ConfigError(
                    f'{kind} {argument} names "{label(name)}", but the fields are '
                    f"{layout.names}. Pass {argument}=(...) to {kind}."
                )
        return layout.select(names)


class Consecutive(View):
    """A view of `span` consecutive steps of one stream."""

    needs_neighbours = follows_streams = True
    bytes_per_row = 9

    def check_fields(self, layout: Layout) -> None:
        for key in layout.unusable_flags:
            raise ConfigError(
                f'field "{label(key)}" marks the end of an episode, '
                f"so it {_flag_requirement(layout.fields[key])}."
            )

    def why_rows_wait(self) -> str | None:
        if (span := self.span) == 1:
            return None
        return f"sample of {span} steps: each stream and episode holds back its last {span - 1}"

    def eligibility(self, stored: Stored, takes_rows: bool) -> Eligibility:
        from raybuffer.core.ring.chains import Chains  # only now: it imports Numba

        tiles = takes_rows and self.steps > 1  # a row that leaves can be in only one sample
        return Chains(stored.slots, self.span, self.serves_tails, self.crosses_episodes, tiles)


def _flag_requirement(field: Field) -> str:
    """What an unusable end flag lacks, and the remedy."""
    remedy = "Rename it, or give its role to another field"
    if is_text(field.dtype):
        return f"needs a bool or a number, not {field.dtype.name}. {remedy}"
    if not is_single(field):
        return f"needs one value a row, not shape {field.shape}. {remedy}"
    if field.mutable:
        return f"cannot be mutable. {remedy}"
    return "must be stored plainly. Leave out its compress, and any next_of that involves it"
