"""Finding out whether a buffer would take all of a dataset, before any of it is stored."""

from typing import Any

import numpy as np

from raybuffer.core.field import Key, Schema, nest
from raybuffer.core.rows.checking import many_values
from raybuffer.core.rows.inferring import infer_schema
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.spec import Spec


class Rehearsal:
    def __init__(self, spec: Spec, schema: Schema | None = None) -> None:
        """`schema` is the one that a buffer without any will be given."""
        self._schema, self._sums = spec.schema or schema, spec.view.sums

    def store(self, fields: dict[Key, Any]) -> None:
        """Raises what the buffer would raise for these rows, after the earlier ones."""
        rows = nest({key: _listed(values) for key, values in fields.items()})
        self._schema = self._schema or infer_schema(rows, 1, self._sums)
        many_values(layout_of(self._schema), rows, 1)


def _listed(values: Any) -> Any:
    return values.tolist() if isinstance(values, np.ndarray) and values.dtype == object else values
