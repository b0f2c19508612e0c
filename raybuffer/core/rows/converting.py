"""Turning what users pass into NumPy arrays, without changing a value by surprise."""

import numbers
import sys
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from raybuffer.core.checks import shown, warn
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import DTYPES, Key, dtype_named, is_bfloat16, is_float, label
from raybuffer.core.rows.tables import Unusable, column_values, is_missing, is_non_tensor, missing

_DEEPEST = 32
_PLAIN = (list, tuple, float, int, str, bytes, np.generic)
_largest = np.maximum.reduce
_INT64 = np.dtype(np.int64)
_INFINITY = int(np.float64(np.inf).view(np.uint64))


def refusal(key: Key, reason: str) -> SchemaError:
    return SchemaError(f'field "{label(key)}": {reason}. Nothing was stored.')


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # a shard must not import it
    return torch is not None and isinstance(value, torch.Tensor)


def stays_on_gpu(value: Any, dtype: np.dtype) -> bool:
    """Whether it is a CUDA tensor that can be made that dtype where it is."""
    if type(value) is np.ndarray or not (is_tensor(value) and value.is_cuda):
        return False
    return _converts(value.dtype, value.layout, dtype) and not (value.is_conj() or value.is_neg())


@lru_cache
def _converts(given: Any, layout: Any, dtype: np.dtype) -> bool:
    name = str(given).removeprefix("torch.")
    is_real = name in DTYPES and not given.is_complex and dtype.kind != "c"
    return str(layout) == "torch.strided" and (is_real or name == dtype.name)


def is_group(value: Any) -> bool:
    """Whether a value holds named fields, as a dict or a TensorDict does."""
    if isinstance(value, dict):
        return True
    is_like = isinstance(value, Mapping) or (
        hasattr(value, "batch_size") and hasattr(value, "items")
    )
    return is_like and not is_non_tensor(value)


def to_array(value: Any) -> np.ndarray:
    """An array of numbers, which may share the value's memory. Raises ValueError if it is none."""
    if type(value) is np.ndarray and value.dtype.kind != "O":
        array = value
    else:
        try:
            array = np.asarray(_for_numpy(value, 0))
            if array.dtype.kind == "O" and any(map(np.ndim, array.flat)):
                raise ValueError("ragged")  # which NumPy 1.23 only warns of
        except Unusable:
            raise
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(
                "the values do not form one array. If their size varies from row to row, "
                "declare that with None in the Field's shape"
            ) from error
    if array.dtype.kind not in "biufc" and not is_bfloat16(array.dtype):
        if array.dtype.kind == "O" and any(map(is_missing, array.flat)):
            raise missing()
        items = np.array(_for_numpy(value, 0), object).flat  # as given, not made alike
        odd = (item for item in items if not isinstance(item, numbers.Number))
        found = array.dtype if array.dtype.kind in "mMV" else shown(next(odd, value))
        raise ValueError(f"expected numbers, but got {found}")
    return array


def _for_numpy(value: Any, depth: int) -> Any:
    """Without the tensors and columns that NumPy would refuse or misread."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        if value.dtype is torch.bfloat16:
            return value.detach().view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
        return value.numpy(force=True)
    if not isinstance(value, _PLAIN) and type(value) is not np.ndarray:
        value = column_values(value)
    if type(value) is np.ndarray and value.dtype.kind == "O":
        value = value.tolist()
    if depth > _DEEPEST:
        raise Unusable(f"its lists nest deeper than the limit of {_DEEPEST}")
    if is_missing(value):
        raise missing()
    if not isinstance(value, list | tuple) or all(map(np.isscalar, _telling(value))):
        return value
    items = [_for_numpy(item, depth + 1) for item in value]
    if len(set(map(_outline, items))) > 1:
        raise ValueError("ragged")  # before NumPy 1.23 can warn of it
    return items


def _telling(values: Any) -> Any:
    """The entries that show what all are. A tuple's may each be of another kind."""
    return values if isinstance(values, tuple) else values[:1]


def _outline(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *_outline(value[0])) if value else (0,)
    return np.shape(value)


def unwrapped(key: Key, value: Any) -> Any:
    """A field's values, taken out of another library's column if they are in one."""
    if isinstance(value, _PLAIN) or type(value) is np.ndarray:
        return value
    try:
        return column_values(value)
    except Unusable as error:
        raise refusal(key, str(error)) from None


def field_array(key: Key, value: Any) -> np.ndarray:
    try:
        return to_array(value)
    except ValueError as error:
        raise refusal(key, str(error)) from None


def cast(key: Key, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may change width unless they overflow; anything else must keep its value."""
    if array.dtype == dtype:
        return array
    source = array.astype(np.float32) if is_bfloat16(array.dtype) else array
    with np.errstate(all="ignore"):
        if is_float(source.dtype) and is_float(dtype):
            result = source.astype(dtype)
            kept = np.isfinite(result)  # before 1.24, NumPy reports no overflow in a cast
            if not kept.all():
                kept |= ~np.isfinite(source)
        else:
            result, kept = _cast_exactly(source, dtype)
    if not kept.all():
        value = source[~kept].flat[0]
        raise refusal(key, f"the {array.dtype} value {value} does not fit the buffer's {dtype}")
    return result


def _cast_exactly(source: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # such as a dropped imaginary part
        result = source.astype(dtype)
        wide = result.astype(np.float32) if is_bfloat16(dtype) else result
        if source.dtype.kind in "fc" and dtype.kind == "c":
            return result, np.isfinite(result) | ~np.isfinite(source)
        # The comparison alone would round large integers, and the round trip alone would wrap.
        return result, (wide == source) & (wide.astype(source.dtype) == source)


def to_ids(ids: Any, are_slots: bool = False) -> np.ndarray:
    """A private, flat int64 copy of some ids, or of some places in a ring."""
    array = _argument("ids", ids)
    if array.size and array.dtype is not _INT64:
        advice = "Keep them int64 all the way, as batch.ids gives them."
        if array.dtype.kind not in "iu":
            advice = "" if are_slots else f" A float rounds an id. {advice}"
            raise SchemaError(f"ids must be integers, not {array.dtype}.{advice}")
        if array.itemsize < 8 and not are_slots:
            warn(f"These ids are {array.dtype}, which cuts an id so that it names no row. {advice}")
    if array.ndim > 1:
        raise SchemaError(f"ids must have one axis, not shape {array.shape}.")
    return array.astype(np.int64).reshape(-1)


def to_row_ids(ids: Any) -> np.ndarray:
    """As `to_ids`, but [samples, steps] keeps its shape."""
    array = _argument("ids", ids)
    if array.ndim > 2:
        raise SchemaError(f"ids must have one axis or two, not shape {array.shape}.")
    return to_ids(array.reshape(-1)).reshape(array.shape)


def to_priorities(priorities: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A private, flat float64 copy of one priority for each row."""
    array = _argument("priorities", priorities)
    fits = array.shape in (shape, (*shape, 1)) or (shape == (1,) and array.ndim == 0)
    if not fits or array.dtype.kind == "c":
        raise SchemaError(
            f"priorities must be real and have shape {shape}, one for each row, "
            f"not {array.dtype} of shape {array.shape}. Nothing was changed."
        )
    array = array.astype(np.float64).reshape(-1)
    # As integers, the bits of every negative, infinite or NaN double exceed those of the others.
    if array.size and _largest(array.view(np.uint64)) >= _INFINITY and not _are_priorities(array):
        bad = next(value for value in array if not _are_priorities(value))
        raise SchemaError(
            f"priorities must be finite and not negative, but one is {bad}. Nothing was changed."
        )
    return array


def _are_priorities(values: Any) -> bool:
    return bool(np.all((values >= 0) & (values < np.inf)))


def to_mask(mask: Any, count: int, name: str = "mask", each: str = "stream") -> np.ndarray:
    array = _argument(name, mask)
    if array.shape != (count,) or (array.dtype != bool and not np.isin(array, (0, 1)).all()):
        raise SchemaError(f"{name} must be {count} booleans, one a {each}, not {shown(mask)}.")
    return array.astype(bool)


def _argument(name: str, value: Any) -> np.ndarray:
    try:
        return to_array(value)
    except Unusable as error:
        raise SchemaError(f"{name}: {error}. Nothing was changed.") from None
    except ValueError:
        raise SchemaError(f"{name} must be an array of numbers, not {shown(value)}.") from None
