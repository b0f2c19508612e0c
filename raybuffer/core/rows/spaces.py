"""The fields that hold a Gymnasium space's values."""

from typing import Any

import numpy as np

from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field, Key, is_text, label
from raybuffer.core.rows.converting import is_group


def is_space(value: Any) -> bool:
    return hasattr(value, "sample") and hasattr(value, "contains")


def space_fields(key: Key, space: Any, in_sequence: bool = False) -> Any:
    """A Field, or a dict of them. A Sequence gives its element's, with a first size that varies."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if is_group(space) or "Tuple" in kinds:
        parts = space.items() if is_group(space) else ((str(i), s) for i, s in enumerate(space))
        return {name: space_fields((*key, str(name)), part, in_sequence) for name, part in parts}
    if "Sequence" in kinds and not in_sequence:
        return space_fields(key, space.feature_space, True)
    if space.dtype is not None and is_text(np.dtype(space.dtype)) and not in_sequence:
        return Field((), space.dtype)
    if space.shape is None or space.dtype is None:
        raise ConfigError(
            f'field "{label(key)}": a {type(space).__name__} space is not supported'
            f"{' in a Sequence' if in_sequence else ''}. Use Box, Discrete, MultiDiscrete, "
            f"MultiBinary, Text, Dict, Tuple, or a Sequence of numbers."
        )
    return Field((None, *space.shape) if in_sequence else space.shape, space.dtype)
