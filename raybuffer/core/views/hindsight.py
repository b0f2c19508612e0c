"""Rows whose goals are replaced by what their episode went on to achieve."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Key, Name, field_names, label, name_of
from raybuffer.core.ring.eligibility import Eligibility
from raybuffer.core.rows.layout import Column, Layout
from raybuffer.core.views.selection import Selection
from raybuffer.core.views.view import Array, Consecutive, Folder, Pairs, Stored

STRATEGIES = ("future", "final", "episode")


@dataclass(frozen=True)
class Hindsight(Consecutive):
    """A sample is a row of an episode that has ended or been cut.

    With the chance `share`, its `goals` are replaced by the field `achieved` of a row of the same
    episode: this or a later one ("future"), the last ("final") or any still held ("episode").
    `batch.relabelled` marks those samples, whose rewards the caller must work out again.
    """

    achieved: Name
    goals: tuple[Name, ...]
    share: float = 0.8
    strategy: Annotated[str, STRATEGIES] = "future"

    serves_tails = heeds_episodes = True
    bytes_per_row = 25

    def __post_init__(self) -> None:
        checks.normalize(
            self,
            achieved=name_of("achieved", self.achieved),
            goals=field_names("goals", self.goals),
            share=checks.real("share", self.share, 0, 1),
            strategy=checks.one_of("strategy", self.strategy, STRATEGIES),
        )
        if not self.goals:
            raise ConfigError("goals must name at least one field.")

    def check_fields(self, layout: Layout) -> None:
        super().check_fields(layout)
        achieved = self.columns_named("achieved", (self.achieved,), layout)
        self.columns_named("goals", self.goals, layout)
        for column in achieved:
            if column.axes:
                raise ConfigError(f'field "{label(column.key)}" needs a fixed size to be a goal.')
            if column.mutable and self.strategy == "episode":
                raise ConfigError(
                    f'field "{label(column.key)}" is mutable, so an earlier row may lack it. '
                    f'Use the strategy "future" or "final".'
                )
        for name in self.goals:
            forms = [_forms(layout, each) for each in (name, self.achieved)]
            if forms[0] != forms[1]:
                goal, source = (", ".join(each.values()) for each in forms)
                raise ConfigError(
                    f'goal "{label(name)}" is {goal}, but achieved, "{label(self.achieved)}", '
                    f"is {source}. They need the same shape and dtype."
                )

    def is_too_short(self, rows: int, has_ended: bool) -> bool:
        return rows == 1 and not has_ended

    def why_rows_wait(self) -> str:
        return "sample yet, since their episodes have not ended or been cut"

    def eligibility(self, stored: Stored, takes_rows: bool) -> Eligibility:
        from raybuffer.core.ring.trajectories import Trajectories  # only now: it imports Numba

        may_lack = any(column.mutable for column in stored.layout.select((self.achieved,)))
        return Trajectories(stored.slots, takes_rows, reads_on=may_lack)

    def arrange(
        self, stored: Stored, eligibility: Any, selection: Selection, rng: Array
    ) -> Selection:
        ids, rows, probabilities = selection[:3]
        looks_back, is_last = self.strategy == "episode", self.strategy == "final"
        others, relabelled = eligibility.draw_others(rows, rng, self.share, looks_back, is_last)
        labels = {"relabelled": relabelled}
        if looks_back:
            labels["_oldest"] = np.minimum(ids, stored.ids[others[:, 0]])
        return Selection(ids, rows, probabilities, None, others, (), labels)

    def folded_columns(self, layout: Layout) -> tuple[list[Column], list[Column]]:
        return [goal for goal, _ in self._pairs(layout)], []

    def fold(self, folder: Folder, layout: Layout, selection: Selection) -> list[Any]:
        assert selection.others is not None
        where = selection.labels["relabelled"]
        return folder.replaced(self._pairs(layout), selection.rows, selection.others, where)

    @lru_cache(maxsize=64)  # noqa: B019
    def _pairs(self, layout: Layout) -> Pairs:
        """Each of the goals' columns, and the column of `achieved` that replaces it."""
        achieved = _parts(layout, self.achieved)
        goals = (each for name in self.goals for each in _parts(layout, name).items())
        return tuple({column: achieved[part] for part, column in goals}.items())


def _parts(layout: Layout, name: Name) -> dict[Key, Column]:
    """A field, or each field of a group by its key within that."""
    columns = layout.select((name,))
    key = columns[0].key
    depth = next(depth for depth in range(len(key) + 1) if label(key[:depth]) == label(name))
    return {column.key[depth:]: column for column in columns}


def _forms(layout: Layout, name: Name) -> dict[Key, str]:
    fields = {part: layout.fields[column.key] for part, column in _parts(layout, name).items()}
    return {
        part: f"{label(part)} {field.dtype.name}{list(field.shape)}".strip()
        for part, field in fields.items()
    }
