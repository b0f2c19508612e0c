"""TorchRL's six end flags, and the buffer's two. Where the two imply a flag, it is not stored."""

from typing import Any

import numpy as np

from raybuffer.core.field import ROLES, Key
from raybuffer.integrations._steps import Arrays

# More kinds of note.
ABSENT = "absent"  # the steps did not have this flag
SCALAR = "scalar"  # this flag or reward did not have TorchRL's usual last axis of 1


def implied_flags(fields: dict[Key, Any], axes: int) -> dict[Key, Any]:
    """The entries that a buffer's end flags stand for, from arrays or tensors."""
    flags: dict[Key, Any] = {
        ("next", role): unsqueezed(fields[(role,)], axes) for role in ROLES if (role,) in fields
    }
    if ("terminated",) in fields and ("truncated",) in fields:
        ended = (flags["next", "terminated"] != 0) | (flags["next", "truncated"] != 0)
        flags.setdefault(("next", "done"), ended)
        flags |= {(role,): ended ^ ended for role in ROLES}  # no step begins at an episode's end
    return flags


def unsqueezed(values: Any, axes: int) -> Any:
    return values[..., None] if values.ndim == axes else values


def squeezed(array: np.ndarray) -> np.ndarray:
    return array[..., 0] if array.shape[2:] == (1,) else array


def end_flags(entries: Arrays, follows_streams: bool) -> Arrays:
    """`terminated` and `truncated` for `[n_envs, T, ...]` entries, if they have any end flag.

    A view of several steps needs one value a step. There an episode is over when any flag says so,
    as that is when TorchRL resets, and has terminated if every agent has. The flags of agent groups
    count only where "next" has none of its own.
    """
    groups: dict[Key, dict[str, np.ndarray]] = {}
    for key, array in entries.items():
        if key[-1] in ROLES and key[0] == "next" and array.dtype != object:
            groups.setdefault(key[1:-1], {})[key[-1]] = squeezed(array).astype(bool, copy=False)
    if () in groups:
        groups = {(): groups[()]}
    elif not follows_streams or not groups:
        return {}
    shapes = {flag.shape for flags in groups.values() for flag in flags.values()}
    if len(groups) == len(shapes) == 1 and (len(shapes.pop()) == 2 or not follows_streams):
        terminated, ended = _meanings(*groups.values())
    else:
        meanings = [_meanings(_for_each_agent(flags)) for flags in groups.values()]
        ended = np.any([over.any(axis=2) for _, over in meanings], axis=0)
        terminated = np.all([dead.all(axis=2) for dead, _ in meanings], axis=0) & ended
    truncated = ended & ~terminated
    if (
        written := groups.get((), {}).get("truncated")
    ) is not None and written.shape == ended.shape:
        truncated |= written  # a step may be both
    return {("terminated",): terminated, ("truncated",): truncated}


def _meanings(flags: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where it has terminated, and where it has ended in any way."""
    never = np.zeros_like(next(iter(flags.values())))
    done, truncated = flags.get("done", never), flags.get("truncated", never)
    terminated = flags["terminated"] if "terminated" in flags else done & ~truncated
    return terminated, terminated | truncated | done


def _for_each_agent(flags: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The flags as `[n_envs, T, agents]`. Those of unlike shapes count as one agent's."""
    flat = {
        name: flag.reshape(*flag.shape[:2], int(np.prod(flag.shape[2:])))
        for name, flag in flags.items()
    }
    if len({flag.shape for flag in flat.values()}) == 1:
        return flat
    return {
        name: (np.all if name == "terminated" else np.any)(flag, axis=2, keepdims=True)
        for name, flag in flat.items()
    }
