"""Rows with n-step returns."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Name, field_names, label, under
from raybuffer.core.ring.eligibility import MAX_SPAN
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.views.selection import Selection
from raybuffer.core.views.view import Companions, Consecutive, Stored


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
        for argument, names in (("sums", self.sums), ("lasts", self.lasts)):
            for name in names:
                if not under(name, layout.fields):
                    raise ConfigError(
                        f'NStep {argument} names "{label(name)}", but the fields are '
                        f"{layout.names}. Pass {argument}=(...) to NStep."
                    )
        # A field that sums names by itself is taken out of a group in lasts.
        lasts, named = layout.select(self.lasts), set(map(label, self.sums))
        named -= set(map(label, self.lasts))
        for column in layout.select(self.sums):
            is_last = column in lasts and label(column.key) not in named
            if not column.is_inline or column.dtype.kind == "c" or is_last:
                raise ConfigError(
                    f'NStep cannot sum field "{label(column.key)}": it must be real, of fixed '
                    f"size, not in lasts, and without compress, next_of or frames."
                )

    def fold(self, stored: Stored, selection: Selection) -> Selection:
        """Only the summed fields are read for every step. On a device, the reader sums them."""
        from raybuffer.core.ring.chains import ends_of  # only now: it imports Numba

        steps, lasts = ends_of(selection.rows)
        discounts = self._powers().astype(np.float32).take(steps)
        discounts[stored.terminated(lasts)] = 0
        selection = selection._replace(
            rows=selection.rows[:, :1].copy(),
            lasts=lasts[:, None],
            discounts=discounts,
            steps=steps,
            spans=selection.rows,
        )
        return self.summed(stored, selection) if stored.device is None else selection

    def step_weights(self) -> np.ndarray:
        return self._powers()[:-1]

    @lru_cache(maxsize=64)  # noqa: B019
    def _powers(self) -> np.ndarray:
        return self.gamma ** np.arange(self.n + 1)

    @lru_cache(maxsize=64)  # noqa: B019
    def folded_columns(self, layout: Layout) -> tuple[list[Column], list[Column]]:
        sums = layout.select(self.sums)
        lasts = {*layout.select(self.lasts), *layout.roles.values()}
        return sums, [column for column in layout.columns if column in lasts and column not in sums]

    def companions(self) -> Companions:
        return {"discounts": lambda selection: selection.discounts}
