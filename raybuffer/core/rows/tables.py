"""Other libraries' tables and columns, as arrays. A missing value is never made into a number.

None of these libraries is imported here: a value can only be theirs if the caller has done so.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from raybuffer.core.checks import shown, warn


class Unusable(ValueError):
    """Says why some values cannot be stored, in words that may follow a field's name."""


def missing() -> Unusable:
    return Unusable("a value is missing. Fill it in, or leave its row out")


def column_values(column: Any) -> Any:
    """The values of a pandas, Arrow or masked column, or of a TensorDict's non-tensor entry.

    Text and lists of unequal length come as objects. Anything else is given back as it is.
    """
    if _is(column, "pandas", "Series", "Index") or _is(
        column, "pandas.api.extensions", "ExtensionArray"
    ):
        return _from_pandas(column)
    if _is(column, "pandas", "DataFrame") and len(column.columns):
        return np.stack([_from_pandas(each) for _, each in column.items()], axis=1)
    if _is(column, "pyarrow", "ChunkedArray"):
        return _from_arrow(column.combine_chunks())
    if _is(column, "pyarrow", "Array"):
        return _from_arrow(column)
    if _is(column, "numpy.ma", "MaskedArray"):
        if np.ma.is_masked(column):
            raise missing()
        return column.data
    return column.tolist() if is_non_tensor(column) else column


def columns_of(table: Any) -> dict[Any, Any] | None:
    """The columns of a pandas or Arrow table, an Arrow struct or a structured array. Else None."""
    if _is(table, "pandas", "DataFrame"):
        return _named(table.columns, (column for _, column in table.items()))
    if _is(table, "pyarrow", "Table", "RecordBatch"):
        return _named(table.schema.names, table.columns)
    if is_struct(table):
        if isinstance(table, np.ndarray | np.void):
            return {name: table[name] for name in table.dtype.names or ()}
        return _named([part.name for part in table.type], table.flatten())  # nulls pass down
    return None


def is_struct(value: Any) -> bool:
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return sys.modules["pyarrow"].types.is_struct(value.type)
    return isinstance(value, np.ndarray | np.void) and value.dtype.names is not None


def is_non_tensor(value: Any) -> bool:
    utilities = sys.modules.get("tensordict.utils")
    is_theirs = utilities is not None and hasattr(value, "batch_size")
    return is_theirs and utilities.is_non_tensor(value)  # type: ignore[union-attr]


def is_missing(value: Any) -> bool:
    return value is None or value is getattr(sys.modules.get("pandas"), "NA", None)


def _is(value: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def _named(names: Iterable[Any], columns: Iterable[Any]) -> dict[Any, Any]:
    named = {}
    for name, column in zip(names, columns, strict=True):
        if name in named:
            raise Unusable(f"two columns are named {shown(name)}")
        named[name] = column
    return named


def _from_pandas(column: Any) -> np.ndarray:
    if hasattr(column.dtype, "pyarrow_dtype"):
        return column_values(sys.modules["pyarrow"].array(column))
    has_gaps = column.isna().any()
    if has_gaps and not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "fc"):
        raise missing()
    values = np.asarray(column)
    if not has_gaps and not (values.dtype == object and any(map(_holds_nan, values))):
        return values
    warn(
        f"The pandas column {shown(getattr(column, 'name', None))} holds NaN, which is also how "
        f"pandas marks a missing float. It is stored as NaN. Fill it in, or pass column.to_numpy() "
        f"if NaN is meant."
    )
    return values


def _holds_nan(cell: Any) -> bool:
    """Arrow's `to_pandas` makes a null inside a list into NaN."""
    return isinstance(cell, np.ndarray) and cell.dtype.kind == "f" and bool(np.isnan(cell).any())


def _from_arrow(array: Any) -> np.ndarray:
    arrow = sys.modules["pyarrow"]
    if isinstance(array, arrow.DictionaryArray):
        array = array.dictionary_decode()
    if array.null_count:
        raise missing()
    if isinstance(array, arrow.ExtensionArray):  # such as a tensor, whose shape is in its type
        values, shape = _from_arrow(array.storage), getattr(array.type, "shape", None)
        if hasattr(array, "to_numpy_ndarray"):
            return array.to_numpy_ndarray() if len(array) else values
        return values if shape is None else array.to_numpy(zero_copy_only=False)
    if type(array) in (arrow.ListArray, arrow.LargeListArray, arrow.FixedSizeListArray):
        return _from_lists(array)
    if isinstance(array, arrow.StructArray):
        for part in array.flatten():
            _from_arrow(part)  # for its nulls
    elif array.type.num_fields:
        raise Unusable(f"its Arrow type is {array.type}. Cast it to a list or a struct")
    return array.to_numpy(zero_copy_only=False)


def _from_lists(array: Any) -> np.ndarray:
    values = _from_arrow(array.flatten())
    if hasattr(array.type, "list_size"):
        return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    sizes = np.diff(array.offsets.to_numpy())
    if (sizes == sizes[:1]).all():
        return values.reshape(len(array), sizes.max(initial=0), *values.shape[1:])
    rows = np.empty(len(array), object)
    for index, row in enumerate(np.split(values, np.cumsum(sizes)[:-1])):
        rows[index] = row
    return rows
