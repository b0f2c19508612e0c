"""Fields, and schemas made of them."""

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Annotated, Any

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError

Key = tuple[str, ...]
Name = str | Key
Schema = Mapping[str, Any]

MAX_FIELDS = 4096
MAX_DEPTH = 16
MAX_AXES = 16
MAX_FRAMES = 1024
MAX_FIELD_BYTES = 2**31 - 2**24  # what one lz4 block holds
ROLES = ("terminated", "truncated", "done")
VERSION = "version"  # the one role that is no end flag
PADS = ("edge", "zero")
COMPRESSIONS = ("lz4",)

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_OTHERS = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
DTYPES = (*_INTEGERS, *_OTHERS, "bfloat16")
TEXTS = ("str", "bytes")
_TEXT_KINDS = {"U": "str", "T": "str", "S": "bytes"}  # NumPy's, of any width
_DTYPE_ALIASES = {"float": "float32", "int": "int64"}


@cache
def dtype_named(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # only now: it takes a second, which every shard's restart would wait for

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def dtype_of(dtype: Any) -> np.dtype:
    """The NumPy dtype for a name, a Python type, or a NumPy or torch dtype."""
    if type(dtype).__module__ == "torch" or isinstance(dtype, str):
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, np.dtype | type):
        name = _TEXT_KINDS.get(np.dtype(dtype).kind, np.dtype(dtype).name)
    else:
        name = ""
    name = _DTYPE_ALIASES.get(name, name)
    if dtype is float:
        name = "float32"
    if name not in (names := DTYPES + TEXTS):
        raise ConfigError(f"dtype must be one of {', '.join(names)}, not {checks.shown(dtype)}.")
    return dtype_named(name)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_text(dtype: np.dtype) -> bool:
    """Whether a field holds a string, or bytes."""
    return dtype.kind in _TEXT_KINDS


@dataclass(frozen=True)
class Field:
    """One array in every row, or with the dtype "str" or "bytes", one of those.

    `None` in `shape` marks a size that varies from row to row. Such a field is read as a list, or
    stacked if `pad` is "edge" or "zero". `role` makes the field the "terminated", "truncated" or
    "done" flag, or the "version" of the policy that made the row. `compress`, `next_of` and
    `frames` save memory and never change what is read. `update` can write a `mutable` field, and a
    write may leave it out.
    """

    shape: tuple[int | None, ...]
    dtype: Annotated[Any, (*DTYPES, *TEXTS, *_DTYPE_ALIASES)]
    _: KW_ONLY
    role: Annotated[str, (*ROLES, VERSION)] | None = None
    pad: Annotated[str, PADS] | None = None
    compress: Annotated[str, COMPRESSIONS] | None = None
    next_of: Name | None = None
    frames: int | None = None
    mutable: bool = False

    def __post_init__(self) -> None:
        shape: Any = (self.shape,) if isinstance(self.shape, numbers.Integral) else self.shape
        if not isinstance(shape, tuple | list) or len(shape) > MAX_AXES:
            raise ConfigError(
                f"shape must be a tuple of at most {MAX_AXES} sizes, not {checks.shown(shape)}."
            )
        checks.normalize(
            self,
            shape=tuple(n if n is None else checks.whole("a size in shape", n, 0) for n in shape),
            dtype=dtype_of(self.dtype),
            role=checks.one_of("role", self.role, (None, *ROLES, VERSION)),
            pad=checks.one_of("pad", self.pad, (None, *PADS)),
            compress=checks.one_of("compress", self.compress, (None, *COMPRESSIONS)),
            next_of=None if self.next_of is None else name_of("next_of", self.next_of),
            mutable=checks.flag("mutable", self.mutable),
        )
        options = self.role, self.pad, self.next_of, self.frames
        if is_text(self.dtype) and (self.shape or any(options)):
            raise ConfigError(
                f"A {self.dtype.name} field holds one value a row, of any length. "
                f"It has shape (), and of the options takes only compress and mutable."
            )
        varies = None in self.shape
        if math.prod(n or 1 for n in self.shape) * self.dtype.itemsize > MAX_FIELD_BYTES:
            raise ConfigError(f"shape {self.shape} is over the limit of {MAX_FIELD_BYTES:,} bytes.")
        if self.pad and not varies:
            raise ConfigError(f"pad needs a size that varies (None), but shape is {self.shape}.")
        if varies and (self.next_of or self.frames is not None):
            raise ConfigError(f"next_of and frames need a fixed shape, not {self.shape}.")
        if self.role and not is_single(self):
            raise ConfigError(f"role={self.role!r} needs one value a row, not shape {self.shape}.")
        if self.role == VERSION and not holds_version(self):
            raise ConfigError(
                f'role="version" needs an integer dtype other than uint64, and no other option, '
                f"but the field is {self}."
            )
        if self.mutable and (self.role or self.next_of or self.frames is not None):
            raise ConfigError(
                "A mutable field takes no role, next_of or frames: other rows depend on those."
            )
        if self.frames is not None:
            checks.normalize(self, frames=checks.whole("frames", self.frames, 1, MAX_FRAMES))
            if stack_axis(self.shape, self.frames or 1) is None:
                raise ConfigError(
                    f"frames={self.frames} stacks along the first axis or an image's last, "
                    f"but shape {self.shape} does not divide that way."
                )


def stack_axis(shape: tuple[Any, ...], frames: int) -> int | None:
    """0 or -1: the axis of that size, else an image's last if it has the channels, else 0."""
    if not shape:
        return None
    if frames in (shape[0], shape[-1]):
        return 0 if shape[0] == frames else -1
    has_channels_last = len(shape) == 3 and 2 * shape[2] < min(shape[:2])
    if has_channels_last and shape[2] % frames == 0:
        return -1
    return None if shape[0] % frames else 0


def holds_nothing(field: Field) -> bool:
    """Such a field only marks a buffer, by its name or its shape, so a write may leave it out."""
    return 0 in field.shape and None not in field.shape


def is_single(field: Field) -> bool:
    return all(size == 1 for size in field.shape)


def holds_version(field: Field) -> bool:
    is_integer = field.dtype.kind in "iu" and field.dtype != np.uint64
    is_plain = not (field.compress or field.next_of or field.frames or field.mutable)
    return is_integer and is_single(field) and is_plain


def name_of(argument: str, value: Any) -> Name:
    """A reference to a field: a name such as "obs/arm", or its parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, tuple | list) and value and all(isinstance(v, str) for v in value):
        return tuple(value)
    raise ConfigError(f"{argument} must name a field, not {checks.shown(value)}.")


def field_names(argument: str, names: Any) -> tuple[Name, ...]:
    """References to fields, given as one name or several."""
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, tuple | list | set | frozenset):
        raise ConfigError(f"{argument} must be field names, not {checks.shown(names)}.")
    return tuple(name_of(argument, name) for name in names)


def label(key: Name) -> str:
    return key if isinstance(key, str) else "/".join(key)


def under(name: Name, keys: Collection[Key]) -> list[Key]:
    """The fields that a name means: itself, or all that nest below it."""
    readings = [(name,), tuple(name.split("/"))] if isinstance(name, str) else [name]
    for prefix in readings:
        if found := [key for key in keys if key[: len(prefix)] == prefix]:
            return found
    return [key for key in keys if label(key) == name]


def flatten(schema: Any, prefix: Key = ()) -> dict[Key, Field]:
    """A schema's fields by key, in order."""
    where = f'schema entry "{label(prefix)}"' if prefix else "schema"
    if not isinstance(schema, Mapping) or not schema:
        expected = "a Field or a dict" if prefix else "a dict"
        raise ConfigError(f"{where} must be {expected} of Fields, not {checks.shown(schema)}.")
    if len(prefix) >= MAX_DEPTH:
        raise ConfigError(f"{where} nests deeper than the limit of {MAX_DEPTH}.")
    fields: dict[Key, Field] = {}
    for name, entry in schema.items():
        if not isinstance(name, str):
            raise ConfigError(f"{where} has a name that is not a string: {checks.shown(name)}.")
        key = (*prefix, name)
        fields |= {key: entry} if isinstance(entry, Field) else flatten(entry, key)
        if len(fields) > MAX_FIELDS:
            raise ConfigError(f"schema has more than the limit of {MAX_FIELDS:,} fields.")
    return fields


def nest(flat: Mapping[Key, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, for values of any kind."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        level = nested
        for name in key[:-1]:
            level = level.setdefault(name, {})
        level[key[-1]] = value
    return nested
