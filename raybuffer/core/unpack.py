"""Reading the fields that a kernel cannot copy: compressed ones, and those of varying size."""

import math

import lz4.block
import numpy as np
import torch

from raybuffer.core.layout import Column
from raybuffer.core.storage import Source
from raybuffer.core.tensors import torch_dtype


def expand_into(
    out: np.ndarray,
    source: Source,
    rows: np.ndarray,
    places: np.ndarray,
    fields: list[tuple[int, int, int, int]],
) -> None:
    """As `gather_parts`, for compressed parts. A part that a sample repeats is expanded once."""
    blobs, target, steps = source.blobs.data, out.data, rows.shape[1]
    refs = source.refs[rows]
    refs[rows < 0] = 0
    samples = places.tolist() if len(places) else range(len(rows))
    for place, sample in zip(samples, refs.tolist(), strict=True):
        expanded: dict[int, bytes] = {}
        for step, row in enumerate(sample):
            for first, parts, size, start in fields:
                at = start + (place * steps + step) * parts * size
                for offset, stored in row[first : first + parts]:
                    if not stored:
                        part = bytes(size)
                    elif (known := expanded.get(offset)) is not None:
                        part = known
                    else:
                        part = lz4.block.decompress(blobs[offset : offset + stored], size)
                        expanded[offset] = part
                    target[at : at + size] = part
                    at += size


def varying_values(source: Source, column: Column, rows: np.ndarray) -> list[torch.Tensor]:
    """One tensor for each of the rows, flattened. A row of padding gives an empty one."""
    refs = source.refs[rows.ravel(), column.references]
    refs[rows.ravel() < 0] = 0
    dtype, values = torch_dtype(column.dtype), []
    for (offset, stored), *sizes in refs.tolist():
        shape = list(column.shape)
        for axis, (size, _) in zip(column.axes, sizes, strict=True):
            shape[axis] = size
        if not stored:
            values.append(torch.empty(shape, dtype=dtype, device=source.device))
            continue
        blob = source.blobs[offset : offset + stored]
        if column.compressed:
            nbytes = math.prod(shape) * column.dtype.itemsize
            blob = np.frombuffer(lz4.block.decompress(blob, nbytes), np.uint8)
        raw = torch.from_numpy(blob.copy()) if source.device is None else blob.clone()
        values.append(raw.view(dtype).view(shape))
    return values


def padded(
    column: Column, values: list[torch.Tensor], leading: torch.Size, device: torch.device
) -> tuple[torch.Tensor, np.ndarray]:
    """The values stacked, and their true sizes along the varying axes."""
    sizes = np.array([value.shape for value in values], np.int64).reshape(-1, len(column.shape))
    shape = [
        int(sizes[:, a].max(initial=0)) if n is None else n for a, n in enumerate(column.shape)
    ]
    stacked = torch.zeros((len(values), *shape), dtype=torch_dtype(column.dtype), device=device)
    # NumPy slices several times faster than torch does.
    on_host = device.type == "cpu" and stacked.dtype is not torch.bfloat16
    for row, value in zip(stacked.numpy() if on_host else stacked, values, strict=True):
        filled = [slice(size) for size in value.shape]
        row[tuple(filled)] = value.numpy() if on_host else value
        for axis in column.axes if column.pad == "edge" and value.numel() else ():
            size = value.shape[axis]
            before, after = filled[:axis], filled[axis + 1 :]
            row[(*before, slice(size, None), *after)] = row[
                (*before, slice(size - 1, size), *after)
            ]
            filled[axis] = slice(None)
    axes = (len(column.axes),) if len(column.axes) > 1 else ()
    lengths = np.ascontiguousarray(sizes[:, column.axes]).reshape((*leading, *axes))
    return stacked.view(*leading, *shape), lengths
