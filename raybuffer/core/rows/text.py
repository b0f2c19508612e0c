"""Text and bytes, which are stored as a field of bytes whose size varies."""

from typing import Any

import numpy as np

from raybuffer.core.checks import shown
from raybuffer.core.errors import CheckpointError
from raybuffer.core.field import Key
from raybuffer.core.rows.converting import refusal
from raybuffer.core.rows.tables import is_missing, missing

# A Python string may hold lone surrogates, as a file's name does that was not UTF-8.
_CODEC = "utf-8", "surrogatepass"


def encoded(key: Key, kind: type, value: Any) -> np.ndarray:
    """The bytes of one value of a field whose `kind` is `str` or `bytes`."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if kind is str and isinstance(value, str):
        return np.frombuffer(value.encode(*_CODEC), np.uint8)
    if kind is bytes and isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(value), np.uint8)
    if is_missing(value):
        raise refusal(key, str(missing()))
    raise refusal(key, f"expected one {kind.__name__} a row, but got {shown(value)}")


def decoded(kind: type, values: list[np.ndarray]) -> list[Any]:
    if kind is bytes:
        return [value.tobytes() for value in values]
    try:
        return [str(value.data, *_CODEC) for value in values]
    except UnicodeDecodeError:
        raise CheckpointError("A text field was already damaged when it was stored.") from None
