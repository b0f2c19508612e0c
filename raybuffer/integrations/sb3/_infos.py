"""A step's `info` as bytes. Rows may come from anyone's checkpoint, so reading runs no code."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

import raybuffer as rb
from raybuffer.core.field import Key, label
from raybuffer.core.rows.converting import refusal

INFO: Key = ("info",)

# Those that a pickle spells out without naming a class.
_PLAIN = {type(None), bool, int, float, str, bytes, tuple, list, set, frozenset, dict}


def packed(info: Mapping[Any, Any]) -> bytes:
    file = io.BytesIO()
    try:
        _Packer(file, protocol=4).dump(info)
    except _NotPlain as error:
        raise refusal(
            INFO,
            f"it holds a value of type {error}, but copy_info_dict keeps only numbers, text, "
            f"NumPy arrays of those, and dicts, lists, tuples and sets. Convert or remove it in "
            f"a wrapper",
        ) from None
    return file.getvalue()


def unpacked(data: bytes) -> dict[Any, Any]:
    try:
        return _Unpacker(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, EOFError, TypeError, ValueError) as error:
        raise rb.SchemaError(
            f'field "{label(INFO)}" has a value that HerReplayBuffer did not write ({error}). '
            f"With copy_info_dict, every writer must be one."
        ) from None


class _NotPlain(Exception):
    pass


class _Packer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """Plain values that stand for one that is not."""
        if type(value) in _PLAIN:
            return None
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            return value.dtype.str, value.shape, value.tobytes(), isinstance(value, np.generic)
        raise _NotPlain(type(value).__name__)


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}")

    def persistent_load(self, plain: Any) -> Any:
        if isinstance(plain, dict):
            return plain
        dtype, shape, data, is_scalar = plain
        array = np.frombuffer(data, dtype).reshape(shape)
        return array[()] if is_scalar else array.copy()
