"""How an exported file holds a buffer's rows. docs/datasets.md describes it."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from raybuffer.core.field import Field, Key, flatten, is_bfloat16, is_text
from raybuffer.core.rows.text import decoded, encoded
from raybuffer.core.spec import Spec, spec_from_json, spec_to_json
from raybuffer.integrations.offline._source import BadDataset, Column, Container, key_of

VERSION = 1
DESCRIPTION, STREAM, CUT, FIRST, PRIORITY = (
    f"raybuffer/{name}" for name in ("description", "stream", "cut", "first", "priority")
)


def description(spec: Spec) -> str:
    return json.dumps({"version": VERSION, "spec": spec_to_json(spec)})


def described_spec(container: Container) -> Spec | None:
    """The spec of the buffer that a file was exported from, if it was."""
    found: Any = container.column(key_of(DESCRIPTION))
    if found is None:
        return None
    entries = json.loads(found.item())
    if entries["version"] != VERSION:
        raise BadDataset(
            f"it has format version {entries['version']}, and this raybuffer reads {VERSION}. "
            f"Upgrade raybuffer to open it"
        )
    try:
        return spec_from_json(entries["spec"])
    except ValueError as error:
        raise BadDataset(f"its description is damaged ({error})") from None


def name_of(key: Key) -> str:
    """A field's name in the file: "obs/arm", with %XX for what a path could not hold."""
    parts = [
        "".join(c if c.isprintable() and c not in "%/\\" else _escaped(c) for c in part)
        for part in key
    ]
    parts = [part if part.strip(".") else "%" + _escaped(part) for part in parts]
    return "/".join(parts) if parts[0] != "raybuffer" else "%72" + "/".join(parts)[1:]


def arrays_of(key: Key, field: Field, values: Any, is_parquet: bool) -> dict[str, Any]:
    """The arrays that hold a field: `values` is an array, or a list if its size varies."""
    name = name_of(key)
    if not (is_text(field.dtype) or None in field.shape):
        return {name: _plain(values, is_parquet)} if math.prod(values.shape[1:]) else {}
    if is_parquet:
        from raybuffer.integrations.offline._parquet import arrow_column
    if is_text(field.dtype):
        if is_parquet:
            return {name: arrow_column(values, field.dtype)}
        values = [encoded(key, _text_type(field), value) for value in values]
    nothing = _plain(np.empty(0, _element(field)), is_parquet).reshape(-1)
    rows = [_plain(value, is_parquet).reshape(-1) for value in values]
    shapes = np.array([value.shape for value in values], np.int64)
    return {
        f"{name}/values": (
            arrow_column(rows, nothing.dtype) if is_parquet else np.concatenate([nothing, *rows])
        ),
        f"{name}/shapes": shapes.reshape(len(values), len(field.shape) or 1),
    }


class Reader:
    """One pass over an exported file. Each call goes on where the last one stopped."""

    def __init__(self, container: Container, is_parquet: bool) -> None:
        self._container, self._is_parquet = container, is_parquet
        self._columns: dict[str, Column] = {}
        self._read: dict[str, int] = {}
        self.rows = self._column(STREAM).shape[0]

    def take(self, name: str, count: int) -> np.ndarray:
        start = self._read.get(name, 0)
        values = self._column(name)[start : start + count]
        if len(values) != count:
            raise BadDataset(f'"{name}" is shorter than its other arrays')
        self._read[name] = start + count
        return values

    def values(self, key: Key, field: Field, count: int) -> Any:
        """The inverse of `arrays_of`."""
        name = name_of(key)
        if is_text(field.dtype):
            if self._is_parquet:
                return self.take(name, count).tolist()
            return decoded(_text_type(field), list(self._varying(name, field, count)))
        if None in field.shape:
            return list(self._varying(name, field, count))
        if 0 in field.shape:
            return np.empty((count, *field.shape), field.dtype)
        return _restored(self.take(name, count), field.dtype)

    def check_finished(self) -> None:
        for name, column in self._columns.items():
            if self._read.get(name, 0) != column.shape[0]:
                raise BadDataset(f'"{name}" is longer than its other arrays')

    def _varying(self, name: str, field: Field, count: int) -> Iterator[np.ndarray]:
        shapes, dtype = self.take(f"{name}/shapes", count), _element(field)
        if self._is_parquet:
            rows: Any = self.take(f"{name}/values", count)
            if dtype.kind == "c":
                rows = [row.reshape(-1, 2) for row in rows]
        else:
            ends = np.cumsum(shapes.prod(axis=1))
            rows = np.split(self.take(f"{name}/values", int(ends[-1])), ends[:-1])
        for row, shape in zip(rows, shapes.tolist(), strict=True):
            yield _restored(row, dtype).reshape(shape)

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            if (column := self._container.column(key_of(name))) is None or not column.shape:
                raise BadDataset(f'it was exported by raybuffer, but lacks "{name}"')
            self._columns[name] = column
        return self._columns[name]


def fields_of(spec: Spec) -> dict[Key, Field]:
    return {} if spec.schema is None else flatten(spec.schema)


def _escaped(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogatepass"))


def _text_type(field: Field) -> type:
    return str if field.dtype.kind == "U" else bytes


def _element(field: Field) -> np.dtype:
    return np.dtype(np.uint8) if is_text(field.dtype) else field.dtype


def _plain(array: np.ndarray, is_parquet: bool) -> np.ndarray:
    """The same values in a dtype that the format has."""
    if is_bfloat16(array.dtype):
        return array.astype(np.float32)
    if array.dtype.kind == "c" and is_parquet:
        return np.stack([array.real, array.imag], axis=-1)
    return array


def _restored(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "c" and array.dtype.kind == "f":
        return np.ascontiguousarray(array).view(dtype)[..., 0]
    return array.astype(dtype) if is_bfloat16(dtype) else array
