"""Where each field of a row lies.

A plain field lies inline, in the row's fixed-size record. Any other is cut into parts, which lie
in an arena, and the row holds references to them. Rows can so share a part, such as a frame,
and a mutable field gets a new value without a change to the record.
"""

import dataclasses
import json
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from raybuffer.core.errors import ConfigError, Missing
from raybuffer.core.field import (
    ROLES,
    VERSION,
    Field,
    Key,
    Name,
    Schema,
    flatten,
    holds_version,
    is_single,
    is_text,
    label,
    name_of,
    nest,
    stack_axis,
    under,
)

ALIGNMENT = 16  # of parts in an arena: enough for every dtype


@dataclass(frozen=True, eq=False)
class Column:
    """One field's place. Inline, `start` is a byte of the record; else a reference of the row."""

    key: Key
    shape: Any
    dtype: np.dtype
    pad: str | None
    compressed: bool
    start: int
    parts: int
    axes: tuple[int, ...]  # those whose size varies; each size is a reference after the parts
    nbytes: int  # of one value, where the size is fixed
    is_inline: bool
    text: type | None  # `str` or `bytes`, for values that are stored as their bytes
    run: int  # if the parts are interleaved, as on the last axis, the bytes of one part at a time
    mutable: bool

    @property
    def pixels(self) -> int:
        """How many runs one of its interleaved parts has."""
        return self.nbytes // (self.parts * self.run)

    @property
    def in_record(self) -> slice:
        return slice(self.start, self.start + self.nbytes)

    @property
    def references(self) -> slice:
        return slice(self.start, self.start + self.parts + len(self.axes))


class Layout:
    """A schema, worked out into columns."""

    def __init__(self, schema: Schema) -> None:
        self.fields = flatten(schema)
        self.follows = _pair_next_fields(self.fields)
        self.row_bytes = self.references = 0
        placed = {}
        # Widest first, so that every inline field is aligned without gaps.
        for key in sorted(self.fields, key=lambda key: (-self.fields[key].dtype.itemsize, key)):
            placed[key] = self._place(key)
        self.by_key = {key: placed[key] for key in self.fields}
        self.columns = list(self.by_key.values())
        self.inline = [column for column in self.columns if column.is_inline]
        self.outside = [column for column in self.columns if not column.is_inline]
        self.mutable = [column for column in self.columns if column.mutable]
        self.mutable_parts = np.array([column.start for column in self.mutable], np.int64)
        every = np.arange(self.references)
        self.mutable_references = np.concatenate(
            [every[:0], *(every[column.references] for column in self.mutable)]
        )
        widest = max((column.dtype.itemsize for column in self.inline), default=1)
        self.row_bytes = max(-(-self.row_bytes // widest) * widest, widest)
        self.is_flat = all(len(key) == 1 for key in self.fields)
        self.groups = {key[:depth] for key in self.fields for depth in range(1, len(key))}
        self.roles, self.unusable_flags = self._find_roles()
        self.version = self._find_version()
        self.stacks = [c for c in self.outside if c.parts > 1 and c.key not in self.follows]
        self.shares_parts = bool(self.follows or self.stacks)

    def _place(self, key: Key) -> Column:
        field = self.fields[key]
        pair = next(((a, b) for a, b in self.follows.items() if key in (a, b)), (key, key))
        twins = [self.fields[each] for each in pair]
        frames = twins[0].frames or twins[1].frames or 1
        compressed = any(twin.compress for twin in twins)
        shape: Any = field.shape
        dtype, text, run = field.dtype, None, 0
        if is_text(dtype):
            shape, dtype, text = (None,), np.dtype(np.uint8), str if dtype.kind == "U" else bytes
        axes = tuple(axis for axis, size in enumerate(shape) if size is None)
        nbytes = math.prod(size or 0 for size in shape) * dtype.itemsize
        if frames > 1 and nbytes and stack_axis(shape, frames) == -1:
            run = shape[-1] // frames * dtype.itemsize
        inline = not (axes or compressed or frames > 1 or pair[0] != pair[1] or field.mutable)
        if inline:
            start, self.row_bytes = self.row_bytes, self.row_bytes + nbytes
        else:
            start, self.references = self.references, self.references + frames + len(axes)
        place = start, 0 if inline else frames, axes, nbytes, inline, text, run
        return Column(key, shape, dtype, field.pad, compressed, *place, field.mutable)

    def _find_roles(self) -> tuple[dict[str, Column], list[Key]]:
        roles, unusable = {}, []
        for role in ROLES:
            keys = [key for key, field in self.fields.items() if field.role == role]
            if len(keys) > 1:
                raise ConfigError(f"{' and '.join(map(label, keys))} both have role={role!r}.")
            if not keys and (role,) in self.fields and self.fields[(role,)].role is None:
                keys = [(role,)]
            for key in keys:
                if is_single(self.fields[key]) and self.by_key[key].is_inline:
                    roles[role] = self.by_key[key]
                else:
                    unusable.append(key)
        return roles, unusable

    def _find_version(self) -> Column | None:
        keys = [key for key, field in self.fields.items() if field.role == VERSION]
        if len(keys) > 1:
            raise ConfigError(f"{' and '.join(map(label, keys))} both have role={VERSION!r}.")
        key = keys[0] if keys else (VERSION,)
        is_usable = key in self.fields and holds_version(self.fields[key])
        return self.by_key[key] if is_usable else None

    @property
    def schema(self) -> dict[str, Any]:
        return nest(self.fields)

    @property
    def names(self) -> str:
        return ", ".join(map(label, self.fields))

    @property
    def least_bytes(self) -> int:
        """What one row takes if it shares all it can, and what is compressed or varies is tiny."""
        own = [c for c in self.outside if not c.compressed and c.key not in self.follows]
        return self.row_bytes + sum(column.nbytes // column.parts for column in own)

    @cached_property
    def text(self) -> str:
        """The layout's name on the wire, from which `layout_from` rebuilds it."""
        return json.dumps(fields_to_json(self.fields))

    @cached_property
    def twins(self) -> np.ndarray:
        """Rows of (a part, the part of the row before, the part of its own row) that may be equal.

        -1 stands for none. A part comes after any that it may repeat.
        """
        followers = {leader: follower for follower, leader in self.follows.items()}
        twins = []
        for column in sorted(self.outside, key=lambda column: column.key in self.follows):
            for index in range(column.parts):
                part, is_newest = column.start + index, index == column.parts - 1
                if column.key in self.follows:
                    shifted = self.by_key[self.follows[column.key]].start + index + 1
                    twins.append((part, -1, -1 if is_newest else shifted))
                    continue
                earlier = -1 if is_newest else part + 1
                if column.key in followers:
                    earlier = self.by_key[followers[column.key]].start + index
                twins.append((part, earlier, part - 1 if index else -1))  # a reset repeats a frame
        return np.array(twins, np.int64).reshape(-1, 3)

    def select(self, names: tuple[Name, ...] | None) -> list[Column]:
        """The columns that these names mean, in the schema's order. None means all."""
        if names is None:
            return self.columns
        keys: set[Key] = set()
        for name in names:
            if not (found := under(name, self.fields)):
                raise Missing(f'There is no field "{label(name)}"; the fields are {self.names}.')
            keys.update(found)
        return [column for column in self.columns if column.key in keys]

    def views(self, records: np.ndarray) -> list[np.ndarray]:
        """Each inline field of these records as a typed array, sharing their memory."""
        return [inline_view(records, column) for column in self.inline]


def inline_view(records: np.ndarray, column: Column) -> np.ndarray:
    flat = records[:, column.in_record].view(column.dtype)
    return flat.reshape(len(records), *column.shape)


def gather_table(columns: list[Column], starts: list[int]) -> np.ndarray:
    """For `gather_inline` or `gather_parts`, given where each column starts in the output."""
    table = [
        (c.start, c.nbytes, at)
        if c.is_inline
        else (c.start, c.parts, c.nbytes // c.parts, at, c.compressed)
        for c, at in zip(columns, starts, strict=True)
    ]
    return np.array(table, np.int64)


def fields_to_json(fields: dict[Key, Field]) -> list[dict[str, Any]]:
    return [
        {"key": key}
        | {name: value for name, value in dataclasses.asdict(field).items() if _is_given(value)}
        | {"dtype": field.dtype.name}
        for key, field in fields.items()
    ]


def _is_given(option: Any) -> bool:
    return option is not None and option is not False


def schema_from_json(entries: list[dict[str, Any]]) -> dict[str, Any]:
    fields = {}
    for entry in entries:
        arguments = dict(entry)
        key = name_of("key", list(arguments.pop("key")))
        fields[tuple(key)] = Field(**arguments)
    return nest(fields)


@lru_cache(maxsize=64)
def layout_from(text: str) -> Layout:
    return Layout(schema_from_json(json.loads(text)))


def layout_of(schema: Schema) -> Layout:
    """The one Layout that this process uses for a schema."""
    return layout_from(json.dumps(fields_to_json(flatten(schema))))


@lru_cache(maxsize=64)
def narrowed(layout: Layout, names: tuple[Name, ...] | None) -> Layout:
    """The layout in which only these fields take room in a record. The references are the same."""
    unwanted = set(layout.inline) - set(layout.select(names))
    if not any(column.nbytes for column in unwanted):
        return layout
    return layout_of(nest(layout.fields | {c.key: Field((0,), c.dtype) for c in unwanted}))


@lru_cache(maxsize=64)
def references_of(part: Layout, whole: Layout) -> np.ndarray:
    """For a layout of some of another's fields, where each of its references is in that."""
    places = np.empty(part.references, np.int64)
    for column in part.outside:
        own = whole.by_key[column.key].references
        places[column.references] = range(own.start, own.stop)
    return places


def _pair_next_fields(fields: dict[Key, Field]) -> dict[Key, Key]:
    follows: dict[Key, Key] = {}
    for key, field in fields.items():
        if field.next_of is None:
            continue
        where = f'field "{label(key)}" is next_of "{label(field.next_of)}"'
        found = under(field.next_of, fields)
        if len(found) != 1 or found[0] == key:
            raise ConfigError(f"{where}, which must be one other field of the schema.")
        leader = fields[found[0]]
        if leader.next_of is not None or found[0] in follows.values():
            raise ConfigError(f"{where}, which is already paired with another field.")
        if leader.mutable:
            raise ConfigError(f"{where}, which is mutable. Leave out next_of.")
        if (leader.shape, leader.dtype) != (field.shape, field.dtype):
            raise ConfigError(
                f"{where}, but {field.dtype}{list(field.shape)} "
                f"differs from {leader.dtype}{list(leader.shape)}."
            )
        if leader.frames and field.frames and leader.frames != field.frames:
            raise ConfigError(f"{where}, but their frames differ.")
        follows[key] = found[0]
    return follows
