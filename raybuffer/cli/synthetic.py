"""Made-up steps that fit a schema, for `raybuffer bench`."""

from typing import Any

import numpy as np

from raybuffer.core.field import Field, Key, Schema, nest
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.views import Group

VARYING_SIZE = 16  # the largest size that an axis marked None gets

# For a config without a schema: a MuJoCo-sized step.
DEFAULT_SCHEMA = {
    "obs": Field((17,), "float32"),
    "action": Field((6,), "float32"),
    "reward": Field((), "float32"),
    "next_obs": Field((17,), "float32"),
    "terminated": Field((), "bool"),
    "truncated": Field((), "bool"),
}


def loop_of_steps(
    schema: Schema, steps: int, seed: int, ends: bool = False, group: Group | None = None
) -> dict[str, Any]:
    """Random steps whose last leads into the first: written over and over, one endless episode.

    With `ends`, the last has its end flags set. Stacked frames and next observations overlap as
    real ones do, so they take as little room. A `group`'s rows come one after another.
    """
    layout, random = layout_of(schema), np.random.default_rng(seed)
    flags = {column.key for column in layout.roles.values()}
    values: dict[Key, Any] = {}

    def noise(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return random.integers(0, 2 if dtype.kind == "b" else 128, shape, np.uint8).astype(dtype)

    for column in layout.columns:
        shape, dtype = column.shape, column.dtype
        if column.key in flags:
            values[column.key] = np.zeros((steps, *shape), dtype)
            values[column.key][-1] = ends
        elif column.axes:
            sizes = random.integers(1, VARYING_SIZE + 1, steps)
            shapes = [tuple(size if n is None else n for n in shape) for size in sizes]
            values[column.key] = arrays = [noise(each, dtype) for each in shapes]
            if column.text:  # the noise is ASCII
                texts = [array.tobytes() for array in arrays]
                values[column.key] = texts if column.text is bytes else [t.decode() for t in texts]
        elif column.parts > 1:
            axis, sizes = len(shape) if column.run else 1, np.array([steps, *shape])
            sizes[axis] //= column.parts
            frames = noise(tuple(sizes), dtype)
            stack = [np.roll(frames, -shift, 0) for shift in range(column.parts)]
            values[column.key] = np.concatenate(stack, axis)
        else:
            values[column.key] = noise((steps, *shape), dtype)
    for follower, leader in layout.follows.items():
        values[follower] = np.roll(values[leader], -1, 0)
    if group is not None:
        key = layout.select((group.by,))[0].key
        firsts = [values[key][step - step % group.size] for step in range(steps)]
        values[key] = firsts if isinstance(values[key], list) else np.stack(firsts)
    return nest(values)
