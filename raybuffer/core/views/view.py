"""What the rest of the buffer asks of a view. `import raybuffer` loads this, so Numba stays out."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import numpy as np

from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field, Name, is_float, is_single, is_text, label
from raybuffer.core.ring.eligibility import Eligibility
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.views.selection import Selection

Companions = dict[str, Callable[[Selection], np.ndarray | None]]


class Stored(Protocol):
    """A ring's rows, by slot."""

    layout: Layout
    slots: int
    device: Any  # None for the host. On any other, `column` has to wait for a copy

    def column(self, column: Column, rows: np.ndarray) -> np.ndarray: ...
    def terminated(self, rows: np.ndarray) -> np.ndarray: ...


class View:
    """Says which rows make a sample and when it is whole. The defaults describe a single row."""

    needs_neighbours: ClassVar = False  # whether a row waits for others, which must be in its shard
    bytes_per_row: ClassVar = 0  # that its eligibility takes
    per_call: ClassVar[tuple[str, ...]] = ()  # the arguments that one call may change
    sums: tuple[Name, ...] = ()  # the fields that it adds up, whose ints are inferred as floats

    @property
    def span(self) -> int:
        """How many steps a full sample covers."""
        return 1

    @property
    def shape(self) -> tuple[int, ...]:
        """A sample's axes in a batch, before each field's own."""
        return ()

    @property
    def steps(self) -> int:
        """How many rows a sample has in a batch."""
        return self.shape[0] if self.shape else 1

    @property
    def serves_tails(self) -> bool:
        """Whether a trajectory's last rows become short samples when it ends."""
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

    def eligibility(self, stored: Stored, takes_rows: bool) -> Eligibility | None:
        """What will track an empty ring's samples. None makes every row one as it arrives."""
        return None

    def fold(self, stored: Stored, selection: Selection) -> Selection:
        """Turns every row that the samples span into the rows and values that a batch gets."""
        return selection

    def step_weights(self) -> np.ndarray:
        """What each step counts for in a sum."""
        return np.ones(self.span)

    def summed(self, stored: Any, selection: Selection) -> Selection:
        """Works out `sums` on the host from the `spans`, if that is still to do."""
        if (spans := selection.spans) is None:
            return selection
        sums = []
        for column in self.folded_columns(stored.layout)[0]:
            values = stored.column(column, spans).astype(np.float64)
            values[spans < 0] = 0
            dtype = column.dtype if is_float(column.dtype) else np.float32
            sums.append((np.moveaxis(values, 1, -1) @ self.step_weights()).astype(dtype))
        return selection._replace(sums=tuple(sums), spans=None)

    def folded_columns(self, layout: Layout) -> tuple[list[Column], list[Column]]:
        """The columns that `fold` puts in `sums`, and those that are read from its `lasts`."""
        return [], []

    def companions(self) -> Companions:
        """The attributes that it gives a batch, and how to work each one out."""
        return {}


class Consecutive(View):
    """A view of `span` consecutive steps of one stream."""

    needs_neighbours = True
    bytes_per_row = 9

    def check_fields(self, layout: Layout) -> None:
        for key in layout.unusable_flags:
            raise ConfigError(
                f'field "{label(key)}" marks the end of an episode, '
                f"so it {_flag_requirement(layout.fields[key])}."
            )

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
    return "must be stored plainly. Leave out its compress, and any next_of that involves it"
