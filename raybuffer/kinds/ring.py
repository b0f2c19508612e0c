"""Discriminator replay for AMP and ASE, with the interface of ProtoMotions' buffer."""

from collections.abc import Mapping
from typing import Any

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import MAX_DEPTH
from raybuffer.core.rows.checking import many_values
from raybuffer.core.rows.converting import is_group
from raybuffer.core.rows.inferring import infer_schema
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.spec import Spec
from raybuffer.kinds._kind import Device, Kind, Storage


class RingBuffer(Kind):
    """Batches of rows in, uniform samples out. The first `store` decides the fields."""

    def __init__(
        self, buffer_size: int, device: Device, *, seed: int | None = None, storage: Storage = None
    ) -> None:
        self._capacity = checks.whole("buffer_size", buffer_size)
        storage = self._storage_beside(device, storage)
        self._open(Spec(self._capacity, storage=storage, seed=seed), device)

    def store(self, data_dict: Mapping[str, Any]) -> Any:
        """Appends a batch of rows, overwriting the oldest."""
        if (count := self._count_rows(data_dict)) > self._capacity:
            raise SchemaError(
                f"{count:,} rows are more than the buffer_size of {self._capacity:,}. "
                f"Nothing was stored."
            )
        return self._append(data_dict)

    def sample(self, n: int) -> Any:
        """A dict of `n` rows, uniform with replacement."""
        return self._draw(n, Batch._tensors)

    def reset(self) -> Any:
        """Drops every row, and keeps the fields."""
        return self._given(self._settled().clear())

    def get_buffer_size(self) -> int:
        return self._capacity

    def _count_rows(self, rows: Any) -> int:
        """The first field's length, or 0 for input that the buffer will refuse in better words."""
        first = rows
        for _ in range(MAX_DEPTH):
            if shape := getattr(first, "shape", None):
                return shape[0]
            if not is_group(first):
                break
            first = next(iter(first.values()), ())
        if isinstance(first, tuple) and first:  # of rows, or of parts: only the schema says which
            layout = layout_of(self.buffer.spec.schema or infer_schema(rows, 1))
            return many_values(layout, rows, 1)[0][0]
        return len(first) if isinstance(first, list) else 0
