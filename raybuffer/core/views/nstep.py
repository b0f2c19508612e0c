"""Rows with n-step returns."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Name, field_names, label
from raybuffer.core.ring.eligibility import MAX_SPAN
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.views.selection import Selection
from raybuffer.core.views.view import Array, Consecutive, Folder, Stored


@dataclass(frozen=True)
class NStep(Consecutive):
    """A sample is a row that looks up to `n` steps ahead, and never past an episode's end or a cut.

    Its `sums` fields are discounted sums. Its `lasts` fields and end flags are the last step's.
    """

    n: int
    gamma: float
    sums: tuple[Name, ...] = ("reward",)
    lasts: tuple[Name, ...] = ("next_obs",)

    per_call = ("n", "gamma")
    serves_tails = heeds_episodes = True

    def __post_init__(self) -> None:
        checks.normalize(
            self,
            n=checks.whole("n", self.n, 1, MAX_SPAN),
            gamma=checks.real("gamma", self.gamma, 0, 1),
            sums=field_names("sums", self.sums),
            lasts=field_names("lasts", self.lasts),
        )
        if both := set(self.sums) & set(self.lasts):
            raise ConfigError(f'field "{label(both.pop())}" cannot be in both sums and lasts.')

    @property
    def span(self) -> int:
        return self.n

    def check_fields(self, layout: Layout) -> None:
        super().check_fields(layout)
        sums = self.columns_named("sums", self.sums, layout)
        lasts = self.columns_named("lasts", self.lasts, layout)
        # A field that sums names by itself is taken out of a group in lasts.
        named = set(map(label, self.sums)) - set(map(label, self.lasts))
        for column in sums:
            is_last = column in lasts and label(column.key) not in named
            is_plain = column.is_inline or (
                column.mutable and not (column.axes or column.compressed)
            )
            if not is_plain or column.dtype.kind == "c" or is_last:
                raise ConfigError(
                    f'NStep cannot sum field "{label(column.key)}": it must be real, of fixed '
                    f"size, not in lasts, and without compress, next_of or frames."
                )

    def arrange(
        self, stored: Stored, eligibility: Any, selection: Selection, rng: Array
    ) -> Selection:
        """Only the summed fields are read for every step."""
        from raybuffer.core.ring.chains import ends_of  # only now: it imports Numba

        ids, rows, probabilities = selection[:3]
        steps, lasts = ends_of(rows)
        discounts = self._powers().astype(np.float32).take(steps)
        discounts[stored.terminated(lasts)] = 0
        labels = {"discounts": discounts, "_steps": steps}
        return Selection(ids, rows[:, :1].copy(), probabilities, lasts[:, None], rows, (), labels)

    def fold(self, folder: Folder, layout: Layout, selection: Selection) -> list[Any]:
        assert selection.others is not None
        weights, columns = self._powers()[:-1], self.folded_columns(layout)[0]
        return [folder.weighted_sum(column, selection.others, weights) for column in columns]

    @lru_cache(maxsize=64)  # noqa: B019
    def _powers(self) -> np.ndarray:
        return self.gamma ** np.arange(self.n + 1)

    @lru_cache(maxsize=64)  # noqa: B019
    def folded_columns(self, layout: Layout) -> tuple[list[Column], list[Column]]:
        sums = layout.select(self.sums)
        lasts = {*layout.select(self.lasts), *layout.roles.values()}
        return sums, [column for column in layout.columns if column in lasts and column not in sums]
