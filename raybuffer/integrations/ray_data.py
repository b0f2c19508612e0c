"""Rows to and from Ray Data, and so to and from Parquet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import ray
import torch

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key, Name, flatten, is_bfloat16, is_text, label
from raybuffer.core.rows.converting import refusal, to_array
from raybuffer.core.rows.tables import Unusable, column_values
from raybuffer.core.verbs import Verbs, resolve
from raybuffer.integrations._common import needs_extra, open_buffer
from raybuffer.integrations._rehearsal import Rehearsal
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
    out, with a warning. Priorities and streams are not exported, and bfloat16 becomes float32.
    """
    if not ray.is_initialized():
        raise rb.ConfigError("Ray Data needs a running Ray: call ray.init() or rb.serve() first.")
    buffer = open_buffer(buffer)
    ids, count = resolve(buffer.ids()), _FIRST_BLOCK_ROWS
    blocks: list[Any] = []
    evicted = 0
    while len(ids):
        try:
            batch = resolve(buffer.get(ids[:count], fields, device="cpu"))
        except KeyError:
            held = ids[torch.isin(ids, resolve(buffer.ids()))]
            if len(held) == len(ids):
                raise  # it was a field that is missing, not a row
            ids, evicted = held, evicted + len(ids) - len(held)
            continue
        table = _table(batch, flatten(buffer.spec.schema))
        blocks.append(ray.put(table))
        ids, count = ids[count:], max(_BLOCK_BYTES * len(batch) // max(table.nbytes, 1), 1)
    if evicted:
        checks.warn(f"{evicted:,} rows were evicted before they were copied, and are left out.")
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

    A dataset that goes into a buffer of the caller's is read through first, so that a value which
    is missing or does not fit changes nothing.
    """
    checks.instance("dataset", dataset, ray.data.Dataset)
    count = dataset.count()
    target = open_buffer(buffer, rb.Spec(max(count, 1)))
    require_room(target, count, "The dataset")
    if isinstance(buffer, str | Verbs):
        rehearsal = Rehearsal(target.spec)
        for rows, _ in _blocks(dataset, trajectory, target.spec):
            rehearsal.store(rows)
    steps = StepWriter(target, 1, timeout)
    with steps.writer:
        for rows, labels in _blocks(dataset, trajectory, target.spec):
            steps.extend({key: array[:, None] for key, array in rows.items()}, labels)
    return target


def _blocks(
    dataset: ray.data.Dataset, trajectory: str | None, spec: rb.Spec
) -> Iterator[tuple[Arrays, np.ndarray | None]]:
    """Each block's fields, and its rows' trajectories as `[rows, 1]`."""
    tables: Any = _in_order(dataset).iter_batches(batch_size=None, batch_format="pyarrow")
    for table in tables:
        if not table.num_rows:
            continue
        labels = None
        if trajectory is not None:
            if trajectory not in table.column_names:
                raise rb.ConfigError(
                    f"trajectory is {trajectory!r}, but the columns are {table.column_names}."
                )
            labels = _values((trajectory,), table[trajectory].combine_chunks())[:, None]
            table = table.drop_columns(trajectory)
        rows = _arrays(table)
        if labels is None and not observation_pairs(rows) and spec.view != rb.Rows():
            raise rb.ConfigError(
                f"{spec.view} needs to know which rows follow each other. Give the "
                f"dataset obs and next_obs columns, or name a trajectory column."
            )
        yield rows, labels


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
        if any("/" in name for name in key):
            raise rb.SchemaError(
                f'field "{label(key)}": a "/" in a column\'s name means nesting. Leave it out with '
                f"fields=, or use export_dataset."
            )
        if field.dtype.kind == "c":
            raise rb.SchemaError(f'field "{label(key)}": Arrow has no complex numbers.')
        if field.pad:
            values = _unpadded(values, batch.lengths[label(key)], field)
        if is_text(field.dtype):
            columns[label(key)] = _texts(key, field, values)
        elif None in field.shape:
            arrays = [_numpy(row) for row in values]
            columns[label(key)] = ArrowVariableShapedTensorArray.from_numpy(arrays)
        else:
            array = _numpy(values)
            columns[label(key)] = ArrowTensorArray.from_numpy(array) if field.shape else array
    return pa.table(columns)


def _texts(key: Key, field: rb.Field, values: list[Any]) -> pa.Array:
    try:
        return pa.array(values, pa.large_string() if field.dtype.kind == "U" else pa.large_binary())
    except UnicodeEncodeError:
        raise rb.SchemaError(
            f'field "{label(key)}": Arrow\'s strings cannot hold its lone surrogates. Leave it out '
            f"with fields=, or use export_dataset."
        ) from None


def _numpy(tensor: torch.Tensor) -> np.ndarray:
    array = to_array(tensor)
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array


def _unpadded(values: Any, lengths: torch.Tensor, field: rb.Field) -> Iterator[torch.Tensor]:
    for row, sizes in zip(values, lengths.reshape(len(values), -1).tolist(), strict=True):
        yield row[tuple(slice(sizes.pop(0) if size is None else size) for size in field.shape)]


def _arrays(table: pa.Table) -> Arrays:
    arrays: Arrays = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        for key, values in _leaves(tuple(name.split("/")), column.combine_chunks()):
            if any(other[: len(key)] == key[: len(other)] for other in arrays):
                raise refusal(key, "another column gives the same field. Use rename_columns first")
            arrays[key] = values
    return arrays


def _leaves(key: Key, column: pa.Array) -> Iterator[tuple[Key, np.ndarray]]:
    if not (pa.types.is_struct(column.type) and column.type.num_fields):
        yield key, _values(key, column)
        return
    for part, values in zip(column.type, column.flatten(), strict=True):
        yield from _leaves((*key, part.name), values)


def _values(key: Key, column: pa.Array) -> np.ndarray:
    if getattr(column.type, "extension_name", None) == "ray.data.arrow_pickled_object":
        raise refusal(key, "the column holds Python objects. Use drop_columns first")
    try:
        values = column_values(column)
    except Unusable as error:
        raise refusal(key, str(error)) from None
    # An older Ray's type does not tell that it is a tensor's.
    return column.to_numpy() if isinstance(column, ArrowVariableShapedTensorArray) else values
