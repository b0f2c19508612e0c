"""From RLlib's observations and actions to fields, and back to the dicts and tuples they were."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from gymnasium import spaces

from raybuffer.core.field import Key
from raybuffer.core.rows.converting import refusal
from raybuffer.integrations._steps import leaves


def stacked(key: Key, steps: list[Any]) -> Any:
    """Steps as one value with a leading axis. RLlib's own `batch` would broadcast and trim them."""
    first = steps[0]
    if isinstance(first, Mapping | tuple):
        if any(_names(step) != _names(first) for step in steps):
            raise refusal(
                key,
                "its parts differ from step to step, as a Sequence's do. Give it a fixed form in "
                "the environment or in an env-to-module connector",
            )
        if isinstance(first, tuple):
            parts = enumerate(zip(*steps, strict=True))
            return tuple(stacked((*key, str(index)), list(part)) for index, part in parts)
        return {name: stacked((*key, str(name)), [step[name] for step in steps]) for name in first}
    if isinstance(first, str | bytes) or len(set(map(np.shape, steps))) > 1:
        return np.fromiter(steps, object, len(steps))
    return np.array(steps)


def _names(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.keys()
    return len(value) if isinstance(value, tuple) else None


def refuse_torn(key: Key, space: Any, value: Any) -> None:
    """An EnvRunner takes its environments' strings or sequences for the parts of one Tuple."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        for name in space.spaces.keys() & value.keys():
            refuse_torn((*key, name), space[name], value[name])
    elif isinstance(space, spaces.Tuple) and isinstance(value, tuple):
        for index, pair in enumerate(zip(space, value, strict=False)):
            refuse_torn((*key, str(index)), *pair)
    elif isinstance(value, tuple) and space is not None and not _has_shape_or_parts(space):
        raise refusal(
            key,
            f"RLlib's EnvRunners keep only one letter or element of a {type(space).__name__} "
            f"space's value. Wrap the environment so that it gives a Box, such as padded tokens",
        )


def _has_shape_or_parts(space: Any) -> bool:
    return space.shape is not None or isinstance(space, spaces.Dict | spaces.Tuple)


def some_steps(key: Key, value: Any, steps: slice) -> dict[Key, Any]:
    return {leaf: array[steps] for leaf, array in leaves(value, key).items()}


def dict_keys(key: Key, value: Any) -> set[Key]:
    """Where a value or a space has dicts. One with keys "0" and "1" is stored as a tuple is."""
    parts = getattr(value, "spaces", value)
    if isinstance(parts, Mapping):
        return {key}.union(*(dict_keys((*key, name), part) for name, part in parts.items()))
    if isinstance(parts, tuple):
        return set().union(*(dict_keys((*key, str(i)), part) for i, part in enumerate(parts)))
    return set()


def to_arrays(field: Any, key: Key = (), dicts: Set[Key] = frozenset()) -> Any:
    """A field of a batch as NumPy arrays. Text, and values that vary in size, are their objects."""
    if isinstance(field, list):
        if field and isinstance(field[0], list):  # windows
            return np.stack([to_arrays(window) for window in field])
        values = (each if isinstance(each, str | bytes) else to_arrays(each) for each in field)
        return np.fromiter(values, object, len(field))
    if not hasattr(field, "items"):
        return field.numpy(force=True)
    parts = {name: to_arrays(part, (*key, name), dicts) for name, part in field.items()}
    numbers = [str(index) for index in range(len(parts))]
    is_tuple = set(parts) == set(numbers) and key not in dicts
    return tuple(parts[number] for number in numbers) if is_tuple else parts
