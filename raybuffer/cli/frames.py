"""Which fields are images, and one frame of each that can be shown."""

import numpy as np

from raybuffer.core.describing.values import filled, value_at
from raybuffer.core.field import Key, stack_axis
from raybuffer.core.memory.storage import Source
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.rows.layout import Column

Array = np.ndarray

_LEAST_SIDE = 7
_MOST_STRETCH = 6  # of one side over the other


def frames_of(rows: list[Chunk]) -> dict[Key, list[Array]]:
    """By field, a frame from each chunk's first row: [height, width], or with three colours."""
    found: dict[Key, list[Array]] = {}
    for chunk in rows:
        source = Source(chunk.layout, *chunk.rows)
        for column in filter(_may_be_image, chunk.layout.columns):
            if len(filled(source, column, np.zeros(1, np.int32))):
                stacked = chunk.layout.fields[column.key].frames or column.parts
                if (frame := _frame(value_at(source, column, 0), stacked)) is not None:
                    found.setdefault(column.key, []).append(frame)
    return found


def _may_be_image(column: Column) -> bool:
    """A matrix of which one side varies is a sequence."""
    is_sequence = len(column.shape) == 2 and len(column.axes) == 1
    return len(column.shape) > 1 and column.dtype.kind != "c" and not is_sequence


def _frame(value: Array, stacked: int) -> Array | None:
    if stacked > 1:
        value = np.split(value, stacked, stack_axis(value.shape, stacked) or 0)[-1]
    value = value.squeeze()
    if value.ndim < 2 or not value.size:
        return None
    # The sides are the two neighbouring axes that are longest, and the later of two such pairs.
    at = max(range(value.ndim - 1), key=lambda axis: (min(value.shape[axis : axis + 2]), axis))
    short, long = sorted(value.shape[at : at + 2])
    if short < _LEAST_SIDE or long > short * _MOST_STRETCH:
        return None
    value = np.moveaxis(value, (at, at + 1), (0, 1))
    while value.ndim > 3:  # of a stack, the newest
        value = value.take(-1, 3 if value.shape[2] == 3 != value.shape[3] else 2)
    return (value if value.ndim == 2 else _channels(value)).astype(np.float64)


def _channels(image: Array) -> Array:
    """The newest colour frame among an image's channels, or else the last channel."""
    channels, last = image.shape[2], image[..., -1]
    if channels == 4 and last.min() == last.max() == image.max():  # opaque, so it is alpha
        return image[..., :3]
    return image[..., -3:] if channels % 3 == 0 else last


def scaled(frames: list[Array]) -> list[Array]:
    """From 0 to 1, all by the same scale, in three colours. A NaN is magenta."""
    finite = np.concatenate([frame[np.isfinite(frame)] for frame in frames])
    low, high = finite.min(initial=0) / 2, finite.max(initial=0) / 2  # halves cannot overflow
    images = []
    for frame in frames:
        image = np.clip((np.atleast_3d(frame) / 2 - low) / (high - low or 1), 0, 1) * np.ones(3)
        image[np.isnan(image).any(axis=2)] = 1, 0, 1
        images.append(image)
    return images
