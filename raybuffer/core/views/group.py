"""Rows that share a value, such as the rollouts of one prompt."""

import zlib
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Name, holds_nothing, label, name_of, under
from raybuffer.core.ring.eligibility import MAX_SPAN, Eligibility
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.rows.value_bytes import Readable, value_bytes
from raybuffer.core.views.view import Array, Stored, View


@dataclass(frozen=True)
class Group(View):
    """A sample is `size` rows with one value of the field `by`, from any writers, in any order.

    Further rows with that value start another group. `wait` seconds after its first row, a group
    that is still short is given as it is, filled with zeros.
    """

    size: int
    by: Name
    wait: float | None = None

    needs_neighbours = chooses_shards = True
    bytes_per_row = 13

    def __post_init__(self) -> None:
        checks.normalize(
            self,
            size=checks.whole("size", self.size, 1, MAX_SPAN),
            by=name_of("by", self.by),
            wait=checks.seconds("wait", self.wait),
        )

    @property
    def span(self) -> int:
        return self.size

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def is_timed(self) -> bool:
        return self.wait is not None

    is_padded = serves_tails = is_timed

    def check_fields(self, layout: Layout) -> None:
        found, where = under(self.by, layout.fields), f'Group by names "{label(self.by)}"'
        if len(found) != 1:
            raise ConfigError(f"{where}, which must be one of the fields: {layout.names}.")
        column = layout.by_key[found[0]]
        if column.mutable:
            raise ConfigError(f"{where}, which is mutable. A row cannot change its group.")
        is_plain = column.is_inline or (len(column.axes) == 1 and not column.compressed)
        if not is_plain or holds_nothing(layout.fields[column.key]):
            raise ConfigError(
                f"{where}, which must hold a value plainly: without compress, frames or next_of, "
                f"and with at most one size that varies."
            )

    def is_too_short(self, rows: int, has_ended: bool) -> bool:
        return False

    def eligibility(self, stored: Stored, takes_rows: bool) -> Eligibility:
        from raybuffer.core.ring.groups import Groups  # only now: it imports Numba

        return Groups(stored, self._column(stored.layout), self.size, self.wait, takes_rows)

    def shards_of(self, source: Readable, shards: int) -> Array:
        """Checkpoints depend on this hash: a restored group must be where its next rows go."""
        values = self._values(source)
        return np.fromiter(map(zlib.crc32, values), np.int64, len(values)) % shards

    def borders(self, source: Readable) -> Array:
        runs = groupby(range(len(source.refs)), self._values(source).__getitem__)
        return np.array([row for _, run in runs for row in list(run)[:: self.size]])

    def keeps_samples_of(self, other: View) -> bool:
        if not isinstance(other, Group) or (other.is_timed and not self.is_timed):
            return False
        return (self.size, label(self.by)) == (other.size, label(other.by))

    def _values(self, source: Readable) -> list[bytes]:
        return value_bytes(source, self._column(source.layout), np.arange(len(source.refs)))

    def _column(self, layout: Layout) -> Column:
        return layout.select((self.by,))[0]
