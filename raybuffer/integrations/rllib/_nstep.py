"""RLlib's `n_step` as a view, and a batch of that view as the columns that its losses read."""

from __future__ import annotations

from typing import Any

import numpy as np
import tree

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key
from raybuffer.core.ring.eligibility import MAX_SPAN
from raybuffer.core.spec import View
from raybuffer.integrations.rllib._values import to_arrays

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def choices(n_step: Any) -> range:
    """The values that n may take. As in RLlib's own buffers, a range leaves out its end."""
    if not isinstance(n_step, tuple | list):
        n = checks.whole("n_step", 1 if n_step is None else n_step, 1, MAX_SPAN)
        return range(n, n + 1)
    ends = [checks.whole("n_step", end, 1, MAX_SPAN) for end in n_step[:3]]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise rb.ConfigError(
            f"A range for n_step must be (low, high) with low < high, not {checks.shown(n_step)}."
        )
    return range(*ends)


def view_for(steps: range, gamma: float) -> View:
    """The cheapest view that gives these transitions."""
    if len(steps) > 1:
        return rb.Window(steps[-1], pad=True)
    return rb.Rows() if steps[0] == 1 else rb.NStep(steps[0], gamma)


def serves(view: View, steps: range, gamma: float) -> bool:
    if isinstance(view, rb.Window):
        return view.pad and not view.cross_episodes and view.length >= steps[-1]
    if isinstance(view, rb.NStep) and len(steps) == 1:
        return view == rb.NStep(steps[0], view.gamma if steps[0] == 1 else gamma)
    return view == view_for(steps, gamma)


def view_to_ask(spec: rb.Spec, steps: range, gamma: float) -> View:
    """The view that draws these transitions from a buffer of that spec."""
    if serves(spec.view, steps, gamma):
        return spec.view
    if spec.sampler.serves_other_views and isinstance(spec.view, rb.NStep) and len(steps) == 1:
        return rb.NStep(steps[0], gamma)
    n_step = steps[0] if len(steps) == 1 else (steps.start, steps.stop)
    raise rb.ConfigError(
        f"n_step={n_step} with gamma={gamma} needs a buffer with view={view_for(steps, gamma)}, "
        f"but this one has {spec.view}."
    )


def to_columns(
    batch: rb.Batch,
    view: View,
    steps: range,
    gamma: float,
    rng: np.random.Generator,
    dicts: set[Key],
) -> dict[str, Any]:
    rows = {name: to_arrays(batch[name], (name.removeprefix("next_"),), dicts) for name in FIELDS}
    if isinstance(view, rb.Window):
        wanted = rng.integers(steps.start, steps.stop, len(batch))
        taken = np.minimum(wanted, to_arrays(batch.mask).sum(axis=1))
        rows = _fold(rows, taken, gamma)
    elif isinstance(view, rb.NStep):
        taken = batch._steps
    else:
        taken = np.ones(len(batch))
    return {
        "obs": rows["obs"],
        "actions": rows["action"],
        "rewards": rows["reward"].astype(np.float32).reshape(len(batch)),
        "new_obs": rows["next_obs"],
        "terminateds": rows["terminated"].astype(bool).reshape(len(batch)),
        "truncateds": rows["truncated"].astype(bool).reshape(len(batch)),
        "weights": to_arrays(batch.weights),
        "n_step": taken.astype(np.int64),
    }


def _fold(windows: dict[str, Any], taken: np.ndarray, gamma: float) -> dict[str, Any]:
    """Each window's first `taken` steps as one transition."""
    each = np.arange(len(taken))
    rewards = windows["reward"].reshape(len(taken), -1)
    ahead = np.arange(rewards.shape[1])

    def at(step: Any, *names: str) -> dict[str, Any]:
        return tree.map_structure(lambda a: a[each, step], {name: windows[name] for name in names})

    return {
        **at(0, "obs", "action"),
        "reward": np.where(ahead < taken[:, None], rewards, 0) @ gamma**ahead,
        **at(taken - 1, "next_obs", "terminated", "truncated"),
    }
