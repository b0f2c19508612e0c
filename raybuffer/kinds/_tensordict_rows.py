"""What `TensorDictBuffer` writes for a TensorDict, and the TensorDict that it gives for a batch."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from raybuffer.core.batch import Batch
from raybuffer.core.field import Key, Name, field_names, flatten, nest, under
from raybuffer.core.rows.layout import Layout
from raybuffer.core.verbs import Verbs
from raybuffer.kinds import _tensordicts
from raybuffer.kinds._tensordicts import BATCH_SIZE, NOTES, Notes, note_field, notes_in


def as_fields(data: Any, buffer: Verbs) -> Any:
    """A TensorDict's entries and notes. Anything else is left for the buffer to read or refuse."""
    if (plain := _as_plain(data)) and not _has_notes(buffer):
        return plain
    if not isinstance(data, TensorDictBase):
        return data
    entries, notes = _tensordicts.take_apart(data)
    if not _fits(entries, notes, buffer._layout):
        buffer._current_spec()  # any copy may have set or reset the fields
    held = None if buffer._layout is None else notes_in(buffer._layout.fields)
    for key, value in entries.items():
        if type(value) is np.ndarray:
            entries[key] = _tensordicts.as_text(key, value, data.ndim, notes, held).tolist()
    if held is not None:
        remedy = "The first write decides it, so call reset() to start again from this one."
        _tensordicts.warn_of_other_form((BATCH_SIZE,), notes, held, remedy)
    recorded = notes if held is None else held
    return nest(entries | _tensordicts.note_values(recorded, tuple(data.batch_size)))


def _has_notes(buffer: Verbs) -> bool:
    return NOTES in (buffer.spec.schema or ())


def _as_plain(data: Any) -> dict[str, Any] | None:
    """Quickly, the dict of a TensorDict that has only tensors and needs no note. Else None."""
    if type(data) is not TensorDict:
        return None
    plain: dict[str, Any] = dict(data.items())
    for name, value in plain.items():
        if type(value) is not torch.Tensor:
            plain[name] = group = _as_plain(value)
            if not group or value.batch_size != data.batch_size:
                return None
    return plain


def _fits(entries: dict[Key, Any], notes: Notes, layout: Layout | None) -> bool:
    """Whether a TensorDict has the layout's fields and groups."""
    if layout is None:
        return False
    groups = {note: s for note, s in notes_in(layout.fields).items() if note[0] == BATCH_SIZE}
    return groups == notes and entries.keys() == {key for key in layout.fields if key[0] != NOTES}


def with_notes(fields: Any, buffer: Verbs) -> tuple[Name, ...]:
    """These names, and the notes on their entries and on the groups that those lie in."""
    names = field_names("fields", fields)
    if not _has_notes(buffer):
        return names
    schema = buffer._current_spec().schema  # any copy may have reset the fields
    held = {} if schema is None else flatten(schema)
    notes = notes_in(held)
    empty = [key for _, key in notes if not under(key, held)]  # groups that have only a note
    chosen = [key for name in names for key in under(name, [*held, *empty])]
    kept = [(kind, key) for kind, key in notes if under(key, chosen)]
    stored = [name for name in names if under(name, held) or not under(name, empty)]
    return (*stored, *(note_field(*note) for note in kept))


def as_tensordict(batch: Batch, index: torch.Tensor | None = None) -> TensorDict:
    """`index`, which must be on the batch's device, hides a stored entry of that name."""
    fields = batch._fields
    for key, value in fields.items():
        if type(value) is list or key[0] in (NOTES, "index"):
            break
    else:
        if index is not None:
            fields[("index",)] = index  # at far less cost than `TensorDict.set`
        return batch.data
    entries = {key: value for key, value in fields.items() if key[0] != NOTES}
    data = _tensordicts.put_together(entries, notes_in(fields, 1), batch._shape, batch._device)
    return data if index is None else data.set("index", index)
