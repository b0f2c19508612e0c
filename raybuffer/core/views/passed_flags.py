"""Warning of fields that look like end flags, but that a view would pass over.

They are not taken as flags, since that would change what a working program draws.
"""

import math
import re
from typing import TYPE_CHECKING

from raybuffer.core.checks import warn
from raybuffer.core.field import ROLES, Field, Key, is_single, is_text, label
from raybuffer.core.rows.flag_names import is_loose, meaning_of, meaning_within
from raybuffer.core.rows.layout import Layout, layout_of

if TYPE_CHECKING:
    from raybuffer.core.spec import Spec

_EVERY_END = [{"done"}, {"terminated", "truncated"}]
# For each meaning, the sets of roles that already say all that such a field can.
_COVERED_BY = {
    "terminated": [{"terminated"}, {"done", "truncated"}],
    "truncated": [{"truncated"}, {"done", "terminated"}],
    "done": _EVERY_END,
    "starts": _EVERY_END,
    "continues": [{"terminated"}, {"done"}],
}
_MOST_NAMED = 4
# What a number is, if its name has a flag's and one of these, as "terminal_reward" has.
_QUANTITY = re.compile("rew|return|obs|state|value|cost|penalty|bonus|prob|count|step|loss", re.I)


def warn_of_passed_flags(spec: "Spec") -> None:
    if spec.schema is None or not spec.view.heeds_episodes:
        return
    layout = layout_of(spec.schema)
    passed = _passed_flags(layout)
    if not passed:
        return
    names = ", ".join(f'"{label(key)}"' for key in list(passed)[:_MOST_NAMED])
    names += ", ..." * (len(passed) > _MOST_NAMED)
    remedies = dict.fromkeys(_remedy(layout, key, passed) for key in list(passed)[:_MOST_NAMED])
    warn(
        f"{type(spec.view).__name__} does not take {names} as the end of an episode, so samples "
        f"may run into the next one. {' '.join(remedies)} Rename a field that is no end flag."
    )


def _passed_flags(layout: Layout) -> dict[Key, str]:
    """The meaning of each."""
    taken = {column.key for column in layout.roles.values()}
    meanings = {key: _meaning(key, field) for key, field in layout.fields.items()}
    return {
        key: meaning
        for key, meaning in meanings.items()
        if meaning and key not in taken
        if not any(roles <= layout.roles.keys() for roles in _COVERED_BY[meaning])
    }


def _meaning(key: Key, field: Field) -> str | None:
    is_image = math.prod(size or 1 for size in field.shape) > 256 and len(field.shape) > 1
    if is_text(field.dtype) or (is_image and field.dtype.kind != "b"):
        return None
    for name in reversed(label(key).replace(".", "/").split("/")):
        meaning = meaning_of(name)
        if meaning and (is_single(field) or not is_loose(name)):
            return meaning
    may_be_flag = field.dtype.kind == "b" or (is_single(field) and not _QUANTITY.search(label(key)))
    return meaning_within(label(key)) if may_be_flag else None


def _remedy(layout: Layout, key: Key, passed: dict[Key, str]) -> str:
    meaning, field = passed[key], layout.fields[key]
    if meaning in ROLES and is_single(field) and list(passed.values()).count(meaning) == 1:
        return (
            f'Declare "{label(key)}" in the schema as '
            f'Field({field.shape}, "{field.dtype.name}", role="{meaning}").'
        )
    role = {"starts": "done", "continues": "terminated"}.get(meaning, meaning)
    return (
        f"Give each row one flag that is true on an episode's last step, "
        f'and declare it as Field((), "bool", role="{role}").'
    )
