"""TensorDicts taken apart into fields, and put together again as they were.

What fields cannot show, such as a group's batch size, is kept in *notes*: fields of no bytes whose
name and shape say it. As part of the schema, they reach every reader and every checkpoint.
"""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict
from tensordict.utils import is_non_tensor

from raybuffer.core import checks
from raybuffer.core.batch import _unchecked
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import MAX_DEPTH, Key, label, nest

NOTES = "_tensordict"
# The kinds of note. A shape is what follows the axes that count rows.
BATCH_SIZE = "batch_size"  # a group has this batch size, rather than its parent's, or is empty
JSON = "json"  # a text field holds non-tensor values of this shape

Shape = tuple[int, ...]
Notes = dict[tuple[str, Key], Shape]  # by kind and entry


def take_apart(data: Any) -> tuple[dict[Key, Any], Notes]:
    """Each tensor, each non-tensor entry as an array of objects, and notes on the groups."""
    entries: dict[Key, Any] = {}
    notes: Notes = {}

    def visit(group: Any, prefix: Key) -> None:
        for name, value in _items(group, prefix):
            key = (*prefix, name)
            if isinstance(value, torch.Tensor):
                entries[key] = value
            elif type(value) is not TensorDict and is_non_tensor(value):
                entries[key] = _objects(value)
            elif len(key) >= MAX_DEPTH:
                raise _refusal(key, f"it nests deeper than the limit of {MAX_DEPTH}")
            else:
                before = len(entries) + len(notes)
                visit(value, key)
                if value.batch_size != group.batch_size or before == len(entries) + len(notes):
                    notes[BATCH_SIZE, key] = tuple(value.batch_size[data.ndim :])

    visit(data, ())
    return entries, notes


def _items(group: Any, key: Key) -> Iterable[tuple[str, Any]]:
    if type(group) is TensorDict:
        return group.items()
    if not isinstance(group, LazyStackedTensorDict):
        # A tensorclass lists only its tensors, and has its other values beside them.
        others = getattr(group, "_non_tensordict", {}).items()
        rest = [
            (k, NonTensorData(v, batch_size=group.batch_size)) for k, v in others if v is not None
        ]
        return [*group.items(), *rest]
    # A lazy stack lists only the entries that all of its members have.
    names = {name: None for member in group.tensordicts for name in member.keys()}  # noqa: SIM118
    items = []
    for name in names:
        try:
            items.append((name, group.get(name, None)))
        except RuntimeError:
            items.append((name, None))
        if items[-1][1] is None:
            raise _refusal(
                (*key, name),
                "the members of its stack do not all have it in one shape. Pad it, put unlike "
                "members in groups of their own, or leave it out with exclude()",
            )
    return items


def _objects(entry: Any) -> np.ndarray:
    values = np.empty(tuple(entry.batch_size), object)
    if not isinstance(entry, NonTensorStack):
        values.fill(entry.data)
        return values
    listed = entry.tolist()
    for _ in range(values.ndim - 1):
        listed = [value for part in listed for value in part]
    for index, value in enumerate(listed):  # one by one, or NumPy would look inside them
        values.reshape(-1)[index] = value
    return values


def as_text(
    key: Key, values: np.ndarray, axes: int, notes: Notes, held: Notes | None
) -> np.ndarray:
    """One string, or bytes, for each row of a non-tensor entry. JSON adds a note to `notes`.

    `held` has the buffer's notes, or is None if this is its first write.
    """
    kinds, shape = set(map(type, values.flat)), values.shape[axes:]
    is_text = not shape and (kinds <= {str, np.str_} or kinds <= {bytes, np.bytes_})
    if is_text and (held is None or (JSON, key) not in held):
        return values
    for value in values.flat:
        if not _is_json(value, 0):
            raise _refusal(
                key,
                f"{checks.shown(value)} cannot be stored exactly. A non-tensor entry may hold "
                f"bytes, one value a step, or else strings, numbers, booleans, None, and lists "
                f"and string-keyed dicts of them. Convert it to one of those or to a tensor, or "
                f"leave it out with exclude()",
            )
    if held is not None and held.get((JSON, key)) != shape:
        raise _refusal(
            key,
            f"it holds {' and '.join(sorted(kind.__name__ for kind in kinds))} in shape {shape}, "
            f"but the buffer's first write or schema gave it another type or shape. Convert it "
            f"to that, or start a buffer with these steps",
        )
    notes[JSON, key] = shape
    texts = np.empty(values.shape[:axes], object)
    for index in np.ndindex(texts.shape):
        texts[index] = json.dumps(values[(*index, ...)].tolist())
    return texts


def _is_json(value: Any, depth: int) -> bool:
    """Whether JSON gives back an equal value of the same types."""
    if type(value) is dict and all(type(name) is str for name in value):
        value = list(value.values())
    if type(value) is list:
        return depth < 64 and all(_is_json(item, depth + 1) for item in value)
    return value is None or type(value) in (str, np.str_, bool, int, float)


def _refusal(key: Key, reason: str) -> SchemaError:
    return SchemaError(f'entry "{label(key)}": {reason}. Nothing was stored.')


def note_field(kind: str, key: Key) -> Key:
    parts = (name.replace("%", "%25").replace(".", "%2E").replace("/", "%2F") for name in key)
    return NOTES, kind, ".".join(parts)


def note_values(notes: Notes, leading: Shape) -> dict[Key, np.ndarray]:
    """The notes as fields of that many rows."""
    return {
        note_field(*note): np.empty((*leading, 0, *shape), np.int8) for note, shape in notes.items()
    }


def notes_in(fields: Mapping[Key, Any], axes: int = 0) -> Notes:
    """The notes among a schema's fields, or among a batch's, whose first `axes` count rows."""
    return {
        _note(key): tuple(field.shape[axes + 1 :])
        for key, field in fields.items()
        if key[0] == NOTES
    }


@lru_cache(maxsize=4096)
def _note(field: Key) -> tuple[str, Key]:
    return field[1], tuple(map(unquote, field[2].split(".")))


def warn_of_other_form(kinds: tuple[str, ...], notes: Notes, held: Notes, remedy: str) -> None:
    """Warns if the buffer's notes of these kinds will give entries another shape than they have."""
    differing = {note for note, _ in notes.items() ^ held.items() if note[0] in kinds}
    if differing:
        names = ", ".join(sorted(f'"{label(key)}"' for _, key in differing))
        checks.warn(
            f"The buffer's schema does not record the shape or batch size that {names} has here, "
            f"so samples will have another. {remedy}"
        )


def put_together(
    entries: dict[Key, Any], notes: Notes, batch_size: torch.Size, device: torch.device
) -> TensorDict:
    """A TensorDict of tensors and of lists, which become non-tensor entries."""
    tree = nest(entries)
    for kind, key in notes:
        if kind == BATCH_SIZE:
            level = tree
            for name in key:
                level = level.setdefault(name, {})

    def build(group: dict[str, Any], prefix: Key, size: torch.Size) -> TensorDict:
        for name, value in group.items():
            if type(value) is dict:
                shape = notes.get((BATCH_SIZE, key := (*prefix, name)))
                group[name] = build(value, key, size if shape is None else batch_size + shape)
            elif type(value) is list:
                shape = notes.get((JSON, (*prefix, name)))
                group[name] = _stacked(value, batch_size, shape, device)
        return _unchecked()(group, size, device)

    return build(tree, (), batch_size)


def _stacked(values: Any, size: Shape, json_shape: Shape | None, device: torch.device) -> Any:
    if 0 in (whole := (*size, *(json_shape or ()))):
        return NonTensorData(None, batch_size=whole, device=device)
    if size:
        return NonTensorStack(*(_stacked(value, size[1:], json_shape, device) for value in values))
    if json_shape is None:
        return NonTensorData(values, batch_size=(), device=device)
    # The padding of a window has no text.
    decoded = json.loads(values) if values else np.full(json_shape, None).tolist()
    return _stacked(decoded, json_shape, None, device)
