"""TorchRL's steps as rows."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import ROLES, Field, Key, label, nest, under
from raybuffer.core.rows.converting import field_array
from raybuffer.core.rows.inferring import infer_schema
from raybuffer.core.views import Rows, View
from raybuffer.integrations._steps import Arrays
from raybuffer.integrations.torchrl._flags import ABSENT, SCALAR, end_flags, implied_flags, squeezed
from raybuffer.integrations.torchrl._names import (
    FLAG_FIELDS,
    NEXT_FLAGS,
    REWARD,
    entries_of,
    fields_for,
)
from raybuffer.kinds import _tensordicts
from raybuffer.kinds._tensordicts import BATCH_SIZE, Notes

MASK: Key = ("collector", "mask")
STEPS: Key = ("steps_to_next_obs",)

_REMEDY = "To keep it, give the Spec schema=schema_for(steps, view), from the adapter's module."
# What it means that a write lacks one of these.
_NEUTRAL = {MASK: 1, STEPS: 1, ("priority_weight",): 1} | dict.fromkeys(FLAG_FIELDS, 0)


class Steps(NamedTuple):
    """A TensorDict's entries as `[n_envs, T, ...]` arrays."""

    entries: Arrays
    notes: Notes
    shape: tuple[int, int]


def schema_for(steps: TensorDictBase, view: View = Rows()) -> dict[str, Any]:
    """A schema that holds every entry of steps like these, such as a rollout, under that view."""
    if not (count := checked(steps).batch_size.numel()):
        raise rb.SchemaError(f"schema_for() needs a step, but batch_size is {list(steps.shape)}.")
    return infer_schema(nest(_first_rows(steps_in(steps, (1, count)), view, FLAG_FIELDS)), 2)


def checked(data: Any) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise rb.SchemaError(f"Steps must be a TensorDict, not {checks.shown(data)}.")
    return data


def steps_in(data: TensorDictBase, shape: tuple[int, int]) -> Steps:
    """The entries with their batch axes in that shape. Each sample has an "index" of its own."""
    found, notes = _tensordicts.take_apart(data)
    axes, entries = data.ndim, {}
    for key, value in found.items():
        if key[0] != "index":
            array = value if type(value) is np.ndarray else field_array(key, value)
            entries[key] = array.reshape(shape + array.shape[axes:])
    return Steps(entries, {note: s for note, s in notes.items() if note[1][0] != "index"}, shape)


def to_rows(steps: Steps, spec: rb.Spec, fields: dict[Key, Field] | None, priority: Key) -> Arrays:
    """The steps under the buffer's `fields`, or if it has none yet, under those that suit them."""
    if isinstance(spec.view, rb.NStep) and np.any(steps.entries.get(STEPS, 1) != 1):
        checks.warn(
            'These steps have a "steps_to_next_obs" above 1, but NStep takes each as one step. '
            "Remove MultiStep from the collector, or use the view Rows()."
        )
    if fields is None:
        rows = _first_rows(steps, spec.view)
    else:
        used = [MASK, priority] if spec.sampler.uses_priorities else [MASK]
        rows = _later_rows(steps, spec.view, fields, _NEUTRAL | {priority: 0}, used)
    if not rows:
        raise rb.SchemaError("These steps have no entry that the buffer holds. Nothing was stored.")
    return rows


def _first_rows(steps: Steps, view: View, keep: Collection[Key] = ()) -> Arrays:
    rows, flags = {}, end_flags(steps.entries, view.follows_streams)
    entries, notes = _less_implied(steps, flags, keep)
    extras = [key for key, array in entries.items() if array.dtype == object or key in NEXT_FLAGS]
    rewards = [key for key in entries if key not in extras and _is_reward(key, steps)]
    for key, field in fields_for(entries, extras, rewards, view).items():
        rows[field] = _value(key, entries[key], field, None, notes, None)
    return rows | flags | _tensordicts.note_values(notes, steps.shape)


def _later_rows(
    steps: Steps, view: View, fields: dict[Key, Field], neutral: dict[Key, int], used: list[Key]
) -> Arrays:
    """`used` are the entries that have had their effect, whether or not a field holds them."""
    held, places = _tensordicts.notes_in(fields), entries_of(tuple(fields))
    rows = _held_flags(end_flags(steps.entries, view.follows_streams), fields)
    keep = [*places.values(), *(key for kind, key in held if kind == ABSENT)]
    entries, notes = _less_implied(steps, rows, keep)
    for field, key in places.items():
        shape: Any = fields[field].shape
        if key in entries:
            rows[field] = _value(key, entries.pop(key), field, shape, notes, held)
        elif key in neutral and None not in shape:
            rows[field] = np.full(steps.shape + shape, neutral[key], fields[field].dtype)
    rows |= _tensordicts.note_values(held, steps.shape)
    if len(rows) < len(fields):
        lacking = next(field for field in fields if field not in rows)
        raise rb.SchemaError(
            f'The steps lack "{label(places.get(lacking, ("next", *lacking)))}", which the buffer '
            f'holds as the field "{label(lacking)}". Nothing was stored.'
        )
    # False flags at the root say only that each step began inside an episode.
    lost = [k for k, a in entries.items() if k not in used and (k not in FLAG_FIELDS or a.any())]
    if lost:
        names = ", ".join(f'"{label(key)}"' for key in lost)
        checks.warn(
            f"The buffer has no field for {names}, so samples will not have what was written "
            f"there. {_REMEDY} Or leave it out with exclude()."
        )
    if isinstance(view, rb.NStep):
        _warn_of_unsummed(steps, view, places)
    _tensordicts.warn_of_other_form((BATCH_SIZE, SCALAR), notes, held, _REMEDY)
    return rows


def _warn_of_unsummed(steps: Steps, view: rb.NStep, places: dict[Key, Key]) -> None:
    """A schema made for another view has the agents' rewards in `next_obs`."""
    for field, key in places.items():
        is_misplaced = field[0] == "next_obs" and "reward" in field and _is_reward(key, steps)
        if is_misplaced and not any(under(name, [field]) for name in view.sums):
            checks.warn(
                f'NStep gives the last step\'s "{label(key)}", and not the sum, since the buffer '
                f"holds it in next_obs. Give the Spec no schema, or schema_for(steps, view)."
            )


def _held_flags(flags: Arrays, fields: dict[Key, Field]) -> Arrays:
    """A declared schema may have any of the three, with or without a last axis of 1."""
    if flags and ("done",) in fields:
        flags[("done",)] = flags[("terminated",)] | flags[("truncated",)]
    return {
        key: flag[..., None] if fields[key].shape == (1,) and flag.ndim == 2 else flag
        for key, flag in flags.items()
        if key in fields
    }


def _less_implied(steps: Steps, flags: Arrays, keep: Collection[Key]) -> tuple[Arrays, Notes]:
    """The entries that the buffer's end flags do not give back, or that `keep` names."""
    entries, notes = dict(steps.entries), dict(steps.notes)
    for key, implied in implied_flags(flags, 2).items():
        written = entries.get(key)
        if written is None:
            notes[ABSENT, key] = ()
        elif key not in keep and written.dtype == bool and written.tobytes() == implied.tobytes():
            if written.ndim == 2 and implied.shape[2:] == (1,):
                notes[SCALAR, key] = ()
            if written.shape == implied.shape or (SCALAR, key) in notes:
                del entries[key]
    return entries, notes


def _is_reward(key: Key, steps: Steps) -> bool:
    """Beside a reward for the whole step, only an agent group's counts, and not one in an info."""
    if key[0] != "next" or "reward" not in (key[1:2] + key[-1:]):
        return False
    if key == REWARD or REWARD not in steps.entries:
        return True
    has_flags = any((*key[:-1], role) in steps.entries for role in ROLES)
    return has_flags or any(key[: len(group)] == group for _, group in steps.notes)


def _value(
    key: Key, array: np.ndarray, field: Key, shape: Any, notes: Notes, held: Notes | None
) -> np.ndarray:
    """An entry as its field holds it. `shape` is the field's, if the buffer has a schema."""
    if array.dtype == object:
        return _tensordicts.as_text(key, array, 2, notes, held)
    if field != ("reward",):
        return array
    if array.ndim == 2:
        notes[SCALAR, key] = ()
    return array if shape == (1,) else squeezed(array)
