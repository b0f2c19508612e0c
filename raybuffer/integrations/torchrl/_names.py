"""Which of TorchRL's entries a field holds. Fields have the names that `record` gives them."""

from collections.abc import Collection
from functools import lru_cache

from raybuffer.core.field import ROLES, Key, under
from raybuffer.core.views import NStep, View
from raybuffer.kinds._tensordicts import NOTES

REWARD = ("next", "reward")
FLAG_FIELDS = [(role,) for role in ROLES]
NEXT_FLAGS = [("next", role) for role in ROLES]

_OBSERVATION = ("observation",)
_ROOT = "_root"  # holds the entries whose own name would make them end flags
_TAKEN = ("obs", "next_obs", "reward")


@lru_cache(maxsize=64)
def entries_of(fields: tuple[Key, ...]) -> dict[Key, Key]:
    """The entry that each field holds. Notes and the three end flags hold none."""
    held = [field for field in fields if field[0] != NOTES and field not in FLAG_FIELDS]
    entries = {field: _entry(field) for field in held}
    # Another writer's observation may have a part that is named like another field.
    taken = [entry for field, entry in entries.items() if field[0] not in ("obs", "next_obs")]
    taken += [
        (*side, role) for role in ROLES if ("obs", role) in fields for side in ((), ("next",))
    ]
    for field, entry in entries.items():
        clashes = (entry[: len(other)] == other[: len(entry)] for other in taken)
        if field[0] in ("obs", "next_obs") and any(clashes):
            entries[field] = field
    return entries


def _entry(field: Key) -> Key:
    group, rest = field[0], field[1:]
    if group == "obs":
        return rest or _OBSERVATION
    if group == "next_obs":
        return ("next", *(rest or _OBSERVATION))
    if group == "reward" and (not rest or "reward" in rest):
        return ("next", *(rest or field))
    return rest if group == _ROOT and rest else field


def fields_for(
    entries: Collection[Key], extras: Collection[Key], rewards: Collection[Key], view: View
) -> dict[Key, Key]:
    """The field for each entry of a first write. An observation is what also comes under "next".

    `extras` are the entries that are no tensors, and the end flags that need a field of their own.
    `rewards` are those that an n-step view should sum.
    """
    summed = _summed(entries, rewards, view)
    if REWARD in rewards:
        summed.setdefault(REWARD, ("reward",))
    after = [key for key in entries if key[0] == "next" and key[1:] and key not in summed]
    # NStep takes all of `next_obs` from the last step, so there the extras must be in it too.
    observed = after if isinstance(view, NStep) else [key for key in after if key not in extras]
    is_plain = observed == [("next", *_OBSERVATION)] and not any(k[0] in _TAKEN for k in entries)
    fields: dict[Key, Key] = {}
    for key in sorted(entries, key=lambda key: (key[0] == "next", key in summed)):
        if key in summed:
            fields[key] = summed[key]
        elif key in observed:
            fields[key] = ("next_obs",) if is_plain else ("next_obs", *key[1:])
        elif key[0] in (*ROLES, _ROOT, NOTES):
            fields[key] = (_ROOT, *key)
        elif ("next", *key) in observed or key[0] in _TAKEN:
            fields[key] = ("obs",) if is_plain else ("obs", *key)
        else:
            fields[key] = key
    return fields


def _summed(entries: Collection[Key], rewards: Collection[Key], view: View) -> dict[Key, Key]:
    """Puts entries where the view's `sums` find them: under their own key, or under "reward"."""

    def is_summed(field: Key) -> bool:
        return any(under(name, [field]) for name in view.sums)

    fields = {key: key for key in entries if key[0] == "next" and is_summed(key)}
    moved = {
        key: ("reward", *key[1:])
        for key in rewards
        if key not in fields and not is_summed(("next_obs", *key[1:]))
    }
    moved = {key: field for key, field in moved.items() if is_summed(field)}
    return fields if list(moved) == [REWARD] else fields | moved
