"""What `describe()` reports, and how the shards' surveys make it."""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from raybuffer.core.describing.episodes import REWARD_NAMES, reward_column
from raybuffer.core.describing.moments import Moments
from raybuffer.core.describing.quantiles import Histogram
from raybuffer.core.describing.values import fixed_shape
from raybuffer.core.field import Field, Name, label
from raybuffer.core.rows.layout import Column, Layout, layout_of
from raybuffer.core.spec import Spec

Array = np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class FieldDescription:
    """One field's values. The arrays have its shape, less any axes whose size varies.

    They ignore NaNs, and are None for text, or if no row has a value. Complex numbers have no
    `min` or `max`.
    """

    field: Field
    min: Array | None = None
    max: Array | None = None
    mean: Array | None = None
    std: Array | None = None
    count: Array | None = None  # of each element's finite values
    nans: int = 0  # in all elements together
    infinities: int = 0
    unfilled: int = 0  # rows that have no value of a mutable field

    def overall(self) -> dict[str, Any]:
        """`min`, `max`, `mean` and `std` of all elements together, as Python's numbers."""
        if self.mean is None or self.std is None or self.count is None:
            return {}
        ends = {}
        if self.min is not None and self.max is not None:
            ends["min"] = np.fmin.reduce(self.min, axis=None).item()
            ends["max"] = np.fmax.reduce(self.max, axis=None).item()
        with np.errstate(all="ignore"):
            shares, has_values = self.count / self.count.sum(), self.count > 0
            if self.infinities or not has_values.any():
                mean = ends["min"] + ends["max"] if ends else np.nan
                return ends | {"mean": mean, "std": np.nan}
            mean = (shares * self.mean)[has_values].sum()
            variance = (shares * (self.std**2 + abs(self.mean - mean) ** 2))[has_values].sum()
        return ends | {"mean": mean.item(), "std": np.sqrt(variance).item()}

    def __repr__(self) -> str:
        counts = {name: getattr(self, name) for name in ("nans", "infinities", "unfilled")}
        figures = self.overall() | {name: count for name, count in counts.items() if count}
        shown = "".join(f", {name} {number_text(value)}" for name, value in figures.items())
        return f"<{self.field.dtype.name}{list(self.field.shape)}{shown}>"


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """What a buffer holds. What it cannot know is None, and `notices` says why."""

    rows: int
    fields: dict[Name, FieldDescription]
    # An entry for each whole episode, shard by shard, in the order in which they ended.
    lengths: Array | None = None
    returns: Array | None = None
    reward: str | None = None  # the field that `returns` adds up
    partial_episodes: int | None = None  # those whose end is held, but not every row before it
    # By quantile. Beyond 10,000 different priorities, all but 0 and 1 may be off by 0.1%.
    priorities: dict[float, float] | None = None
    notices: tuple[str, ...] = ()

    def named_returns(self) -> dict[str, Array]:
        """The returns of each element of the reward, under a name such as "return[2]"."""
        if (returns := self.returns) is None:
            return {}
        return {
            f"return{list(at) or ''}": returns[(..., *at)] for at in np.ndindex(returns.shape[1:])
        }

    def __repr__(self) -> str:
        lines = [f"Description of {self.rows:,} rows"]
        lines += [f"{name!r}: {field}" for name, field in self.fields.items()]
        for name, values in (("lengths", self.lengths), ("returns", self.returns)):
            if values is not None:
                figures = (f"{k} {number_text(v)}" for k, v in figures_of(values).items())
                lines.append(", ".join([f"{name}: {len(values):,} whole episodes", *figures]))
        if self.priorities is not None:
            low, median, high = (number_text(self.priorities[at]) for at in (0, 0.5, 1))
            lines.append(f"priorities: min {low}, median {median}, max {high}")
        return "\n  ".join([*lines, *self.notices])


def figures_of(values: Array) -> dict[str, Any]:
    """`min`, `max`, `mean` and `std` of some returns or lengths, ignoring NaNs."""
    if not len(values := values[~np.isnan(values)]):
        return {}
    with np.errstate(all="ignore"):
        return {name: getattr(values, name)().item() for name in ("min", "max", "mean", "std")}


def number_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def described(spec: Spec, surveys: list[dict[str, Array]]) -> Description:
    """`surveys` has one for each shard."""
    if spec.schema is None:
        return Description(0, {})
    layout, shards = layout_of(spec.schema), len(surveys)
    surveys = [survey for survey in surveys if survey]
    labels, fields = Counter(map(label, layout.fields)), {}
    for index, column in enumerate(layout.columns):
        # A name with a slash in it may read the same as a nested one.
        is_clear = labels[label(column.key)] == 1 or len(column.key) == 1
        unfilled = sum(survey["unfilled"].item(index) for survey in surveys)
        figures = _figures(column, _merged(Moments, index, surveys))
        fields[label(column.key) if is_clear else column.key] = FieldDescription(
            layout.fields[column.key], unfilled=unfilled, **figures
        )
    if not (rows := sum(survey["rows"].item() for survey in surveys)):
        return Description(0, fields)
    priorities = _merged(Histogram, "priorities", surveys)
    quantiles = None if priorities is None else priorities.quantiles()
    episodes = _episodes(spec, layout, shards, surveys)
    return Description(rows, fields, priorities=quantiles, **episodes)


def _merged(kind: Any, name: int | str, surveys: list[dict[str, Array]]) -> Any:
    keys = [f"{name}.{key}" for key in kind._fields]
    found = [kind(*(survey[key] for key in keys)) for survey in surveys if keys[0] in survey]
    return reduce(kind.joined, found) if found else None


def _figures(column: Column, moments: Moments | None) -> dict[str, Any]:
    if moments is None:
        return {}
    (mean, variance), count = moments.mean_and_variance(), moments.finite.astype(np.int64)
    if column.dtype.kind == "c":
        arrays = {"mean": mean.view(np.complex128), "count": count.reshape(-1, 2).min(axis=1)}
        variance = variance.reshape(-1, 2).sum(axis=1)
    else:
        dtype = bool if column.dtype.kind == "b" else moments.least.dtype
        arrays = {"min": moments.least.astype(dtype), "max": moments.most.astype(dtype)}
        arrays |= {"mean": mean, "count": count}
    arrays["std"] = np.sqrt(variance)
    odd = {"nans": moments.nans.item(), "infinities": moments.infinities.item()}
    return {name: array.reshape(fixed_shape(column)) for name, array in arrays.items()} | odd


def _episodes(
    spec: Spec, layout: Layout, shards: int, surveys: list[dict[str, Array]]
) -> dict[str, Any]:
    if not layout.roles:
        why = (
            "Episodes are not known, since no field marks their ends. Name that field "
            '"terminated", "truncated" or "done", or give it that role.'
        )
        return {"notices": (why,)}
    if shards > 1 and not spec.view.follows_streams:
        why = (
            f"Episodes are not known, since {spec.view} scatters their rows over {shards} shards. "
            f"Use one shard, or a view that keeps an episode in one, such as NStep(1, gamma)."
        )
        return {"notices": (why,)}
    lengths, returns, partial = (
        np.concatenate([survey[name] for survey in surveys])
        for name in ("lengths", "returns", "partial")
    )
    found = {"lengths": lengths, "partial_episodes": int(partial.sum())}
    notices = []
    if (reward := reward_column(spec, layout)) is None:
        names = " or ".join(f'"{name}"' for name in REWARD_NAMES)
        notices.append(f"Returns are not known, since no field of real numbers is named {names}.")
    else:
        found |= {"returns": returns, "reward": label(reward.key)}
    if partial.sum() > len(lengths):
        notices.append(
            "Most episodes are left out. Their first rows are gone, or their rows were once "
            "scattered over shards."
        )
    return found | {"notices": tuple(notices)}
