"""Rows to and from Ray Data, and so to and from Parquet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import ray
import torch

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key, Name, flatten, is_bfloat16, label
from raybuffer.core.rows.converting import refusal, to_array
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import needs_extra, open_buffer
from raybuffer.integrations._steps import Arrays, StepWriter, observation_pairs, require_room

with needs_extra("data"):
    import pyarrow as pa
    import ray.data
    from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

__all__ = ["from_dataset", "to_dataset"]

_BLOCK_BYTES = 2**25
_FIRST_BLOCK_ROWS = 64  # enough to learn how large a row is


def to_dataset(
    buffer: rb.Buffer | rb.Handle | str, fields: Sequence[Name] | None = None
) -> ray.data.Dataset:
    """The rows held now, in the order of `ids()`, with a column such as "obs/arm" for each field.

    They are copied to the object store a block at a time. Rows that are evicted meanwhile are left
    out. Priorities and streams are not exported, and bfloat16 becomes float32.
    """
    if not ray.is_initialized():
        raise rb.ConfigError("Ray Data needs a running Ray: call ray.init() or rb.serve() first.")
    buffer = open_buffer(buffer)
    ids, count = resolve(buffer.ids()), _FIRST_BLOCK_ROWS
    blocks: list[Any] = []
    while len(ids):
        try:
            batch = resolve(buffer.get(ids[:count], fields, device="cpu"))
        except KeyError:
            held = ids[torch.isin(ids, resolve(buffer.ids()))]
            if len(held) == len(ids):
                raise  # it was a field that is missing, not a row
            ids = held
            continue
        table = _table(batch, flatten(buffer.spec.schema))
        blocks.append(ray.put(table))
        ids, count = ids[count:], max(_BLOCK_BYTES * len(batch) // max(table.nbytes, 1), 1)
    return _in_order(ray.data.from_arrow_refs(blocks) if blocks else ray.data.from_items([]))


def from_dataset(
    dataset: ray.data.Dataset,
    buffer: rb.Buffer | rb.Handle | rb.Spec | str | None = None,
    *,
    trajectory: str | None = None,
    timeout: float | None = None,
) -> rb.Buffer | rb.Handle:
    """Streams a dataset into a buffer, and returns that buffer. None makes one that just fits.

    Each column is a field; a struct column, or a name such as "obs/arm", nests. Rows are taken in
    order, and a trajectory is cut wherever `obs` is not the last row's `next_obs`, or the column
    named by `trajectory` changes. That column is not stored. `timeout` is the writer's.
    """
    checks.instance("dataset", dataset, ray.data.Dataset)
    count = dataset.count()
    target = open_buffer(buffer, rb.Spec(max(count, 1)))
    require_room(target, count, "The dataset")
    steps = StepWriter(target, 1, timeout)
    tables: Any = _in_order(dataset).iter_batches(batch_size=None, batch_format="pyarrow")
    with steps.writer:
        for table in tables:
            if not table.num_rows:
                continue
            labels = None
            if trajectory is not None:
                if trajectory not in table.column_names:
                    raise rb.ConfigError(
                        f"trajectory is {trajectory!r}, but the columns are {table.column_names}."
                    )
                labels = table[trajectory].to_numpy()[:, None]
                table = table.drop_columns(trajectory)
            rows = {key: array[:, None] for key, array in _arrays(table).items()}
            if labels is None and not observation_pairs(rows) and target.spec.view != rb.Rows():
                raise rb.ConfigError(
                    f"{target.spec.view} needs to know which rows follow each other. Give the "
                    f"dataset obs and next_obs columns, or name a trajectory column."
                )
            steps.extend(rows, labels)
    return target


def _in_order(dataset: ray.data.Dataset) -> ray.data.Dataset:
    """A copy whose blocks come in order, as by default they need not."""
    dataset = ray.data.Dataset.copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    return dataset


def _table(batch: rb.Batch, fields: dict[Key, rb.Field]) -> pa.Table:
    columns: dict[str, Any] = {}
    for key, field in fields.items():
        if key not in batch:
            continue
        values = batch[key]
        if field.dtype.kind == "c":
            raise rb.SchemaError(f'field "{label(key)}": Arrow has no complex numbers.')
        if field.pad:
            values = _unpadded(values, batch.lengths[label(key)], field)
        if None in field.shape:
            arrays = [_numpy(row) for row in values]
            columns[label(key)] = ArrowVariableShapedTensorArray.from_numpy(arrays)
        else:
            array = _numpy(values)
            columns[label(key)] = ArrowTensorArray.from_numpy(array) if field.shape else array
    return pa.table(columns)


def _numpy(tensor: torch.Tensor) -> np.ndarray:
    array = to_array(tensor)
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array


def _unpadded(values: Any, lengths: torch.Tensor, field: rb.Field) -> Iterator[torch.Tensor]:
    for row, sizes in zip(values, lengths.reshape(len(values), -1).tolist(), strict=True):
        yield row[tuple(slice(sizes.pop(0) if size is None else size) for size in field.shape)]


def _arrays(table: pa.Table) -> Arrays:
    arrays: Arrays = {}
    for name in table.column_names:
        arrays |= _leaves(tuple(name.split("/")), table[name].combine_chunks())
    return arrays


def _leaves(key: Key, column: pa.Array) -> Arrays:
    if not pa.types.is_struct(column.type):
        return {key: _values(key, column)}
    parts = zip(column.type, column.flatten(), strict=True)
    return {k: a for part, values in parts for k, a in _leaves((*key, part.name), values).items()}


def _values(key: Key, column: pa.Array) -> np.ndarray:
    """A column as one array, or as an array of arrays if their sizes differ."""
    if column.null_count:
        raise refusal(key, "the column has missing values")
    if isinstance(column, pa.FixedShapeTensorArray):
        return column.to_numpy_ndarray()
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        flat, sizes = _values(key, column.flatten()), column.value_lengths().to_numpy()
        if len(set(sizes)) == 1 and flat.dtype != object:
            return flat.reshape(len(column), sizes[0], *flat.shape[1:])
        return np.fromiter(np.split(flat, np.cumsum(sizes)[:-1]), object)
    if not isinstance(column, ArrowTensorArray | ArrowVariableShapedTensorArray):
        kind = column.type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
            raise refusal(key, f"the column holds {kind}, not numbers. Use drop_columns first")
    return column.to_numpy(zero_copy_only=False)
