"""The arrays of an HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raybuffer.core.field import Key
from raybuffer.integrations._common import needs_extra


@contextmanager
def hdf5_columns(path: Path) -> Iterator[dict[Key, Any]]:
    with needs_extra("offline"):
        import h5py

    columns = {}

    def collect(name: str, item: Any) -> None:
        # Storage that names other files would let a dataset read whatever its author chose.
        if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
            columns[tuple(name.split("/"))] = item

    with h5py.File(path, "r") as file:
        file.visititems(collect)
        yield columns
