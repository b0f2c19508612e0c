"""Checking the arguments of `update`. They become a chunk of just those fields, with their ids."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from raybuffer.core.errors import SchemaError
from raybuffer.core.field import Key, label, nest
from raybuffer.core.rows.checking import given_fields, many_values
from raybuffer.core.rows.chunk import Chunk
from raybuffer.core.rows.converting import refusal, to_row_ids
from raybuffer.core.rows.groups import has_no_rows
from raybuffer.core.rows.layout import Layout, layout_of

_NO_STREAM = np.zeros(1, np.int64)


def revision(layout: Layout, ids: Any, values: Any, encode: Callable[..., Chunk]) -> Chunk:
    shaped, given = to_row_ids(ids), given_fields(layout, values)
    own = _layout_of(layout, tuple(given))
    if not shaped.size and has_no_rows(given):  # in a form such as [], which shows no shape
        shaped = shaped.reshape(-1)
        given = {c.key: [] if c.axes else np.empty((0, *c.shape), c.dtype) for c in own.columns}
    leading, checked = many_values(own, nest(given), shaped.ndim, keep_tensors=True)
    if leading != shaped.shape:
        raise refusal(own.columns[0].key, f"values for {leading} rows, but ids is {shaped.shape}")
    chunk = encode(own, checked, _NO_STREAM, np.zeros(shaped.size, np.int32))
    chunk.ids = shaped.reshape(-1)
    return chunk


@lru_cache(maxsize=64)
def _layout_of(layout: Layout, keys: tuple[Key, ...]) -> Layout:
    mutable = ", ".join(label(column.key) for column in layout.mutable)
    advice = f"Only {mutable} can" if mutable else "Declare it as Field(..., mutable=True)"
    if not keys:
        raise SchemaError("update() was given no field to write. Nothing was stored.")
    for key in keys:
        if not layout.fields[key].mutable:
            raise refusal(key, f"it is not mutable, so it cannot be updated. {advice}")
    return layout_of(nest({key: layout.fields[key] for key in keys}))
