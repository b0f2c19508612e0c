"""Cutting one large batch into equal ones, which share no byte."""

from typing import Any

import numpy as np
import torch

from raybuffer.core.batch import Batch
from raybuffer.core.field import is_bfloat16
from raybuffer.core.rows.layout import Column
from raybuffer.core.views.view import View


def can_slice(view: View, columns: list[Column]) -> bool:
    """What varies is padded to its batch's longest, and NumPy has no bfloat16."""
    is_even = bool(columns) and None not in view.shape
    return is_even and not any(column.axes or is_bfloat16(column.dtype) for column in columns)


def sliced(whole: Batch, count: int) -> list[Batch]:
    def pieces(array: np.ndarray) -> np.ndarray:
        return array.reshape(count, len(array) // count, *array.shape[1:])

    def tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
        """Not views of one tensor, since saving or pickling a view takes all of its storage."""
        return list(map(torch.from_numpy, pieces(tensor.numpy())))

    shape, chances = torch.Size((len(whole) // count, *whole._shape[1:])), whole._probabilities
    columns = zip(*map(tensors, whole._fields.values()), strict=True)
    each_chances = [chances] * count if isinstance(chances, float) else pieces(chances)
    batches = [
        Batch(dict(zip(whole._fields, fields, strict=True)), shape, ids, own, whole._beta)
        for fields, ids, own in zip(columns, pieces(whole._ids), each_chances, strict=True)
    ]
    for name, companion in whole._companions().items():
        cut: Any = pieces if name[0] == "_" else tensors
        for batch, piece in zip(batches, cut(companion), strict=True):
            setattr(batch, name, piece)
    return batches
