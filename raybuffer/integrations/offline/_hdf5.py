"""The arrays of an HDF5 file, read and written a piece at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from raybuffer.core.field import Key, label
from raybuffer.integrations.offline._source import Column, key_of, objects, unreadable

_CHUNK_BYTES = 2**16
_CACHE_BYTES = 2**20


@contextmanager
def read_hdf5(path: Path) -> Iterator["_File"]:
    with h5py.File(path, "r") as file:
        # HDF5 counts its cache of groups by their size on disk, a small part of that in memory.
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = _CACHE_BYTES
        file.id.set_mdc_config(cache)
        yield _File(file)


@contextmanager
def write_hdf5(path: Path, notes: dict[str, str]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that lengthens arrays."""

    def append(arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            row = array.shape[1:]
            if name not in file:
                chunk = max(_CHUNK_BYTES // (math.prod(row) * array.itemsize), 1), *row
                file.create_dataset(
                    name, (0, *row), array.dtype, maxshape=(None, *row), chunks=chunk
                )
            dataset = file[name]
            before = len(dataset)
            dataset.resize(before + len(array), axis=0)
            dataset[before:] = array

    with h5py.File(path, "w") as file:
        file.update(notes)
        yield append


class _File:
    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def scan(self, visit: Callable[[Key], Any]) -> None:
        def each(name: bytes, info: Any) -> None:
            if info.type == h5py.h5o.TYPE_DATASET:
                visit(key_of(name.decode()))

        h5py.h5o.visit(self._file.id, each, info=True)

    def column(self, key: Key) -> Column | None:
        # A link or a storage that names other files would read whatever its author chose.
        links = self._file.id.links
        for depth in range(1, len(key) + 1):
            name = label(key[:depth]).encode()
            if not links.exists(name) or links.get_info(name).type != h5py.h5l.TYPE_HARD:
                return None
        found = h5py.h5o.open(self._file.id, name)
        if not isinstance(found, h5py.h5d.DatasetID):
            return None
        storage = found.get_create_plist()
        if storage.get_external_count() or storage.get_layout() == h5py.h5d.VIRTUAL:
            raise unreadable(key, "is stored in other files, which are never opened")
        column = _Dataset(h5py.Dataset(found, readonly=True))
        return column if column.shape else column[...]


class _Dataset:
    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self.shape = dataset, dataset.shape

    def __getitem__(self, rows: Any) -> np.ndarray:
        return decoded(np.asarray(self._dataset[rows], self._dataset.dtype))


def decoded(array: np.ndarray) -> np.ndarray:
    """h5py gives every string as bytes. Those that the file calls UTF-8 are text."""
    strings = h5py.check_string_dtype(array.dtype)
    if strings is None:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if strings.encoding != "utf-8":
        return array.astype(object)
    return objects(each.decode() for each in array.flat).reshape(array.shape)
