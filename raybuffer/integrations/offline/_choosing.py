"""Which of a dataset's arrays fill which fields."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from raybuffer.core.field import ROLES, Key, label
from raybuffer.core.rows.flag_names import meaning_of, meaning_within
from raybuffer.integrations.offline._layouts import NAMES, YIELDING, is_surely_flag
from raybuffer.integrations.offline._source import BadDataset, key_of, listed, to_map, to_skip
from raybuffer.integrations.offline._tables import Dataset, Table

FLAGS = (*ROLES, "starts", "continues")
MARKS = (*FLAGS, "episode")  # these say where episodes end, and are not stored as they are
_FIELDS = ("obs", "action", "reward", "next_obs")


@dataclass(frozen=True)
class Options:
    """The caller's wishes, with every name as "a/b"."""

    names: Mapping[str, str]
    skip: tuple[str, ...]
    extras: tuple[str, ...]
    max_episode_steps: int | None


@dataclass
class Choice:
    fields: dict[Key, Key] = field(default_factory=dict)  # the array that fills each
    marks: dict[str, list[Key]] = field(default_factory=dict)  # the arrays that give each
    wants_next_obs: bool = True
    lacks_rewards: bool = False
    skipped: list[Key] = field(default_factory=list)  # other than at the caller's wish
    doubtful: list[Key] = field(default_factory=list)  # skipped, though named like end flags
    misfits: list[Key] = field(default_factory=list)  # those of them without a value a step

    def under(self, name: str) -> list[Key]:
        return [key for key in self.fields if key[0] == name]


def choose(dataset: Dataset, options: Options, first: Table) -> Choice:
    return _Chooser(dataset, options, first).choose()


class _Chooser:
    def __init__(self, dataset: Dataset, options: Options, first: Table) -> None:
        self._first = first
        self._layout, self._options, self._choice = dataset.layout, options, Choice()
        self._all = [*dataset.keys, *dataset.others]
        self._holds = f"It holds: {listed(dict.fromkeys(key[:1] for key in dataset.keys))}"
        self._unwanted = {key for name in options.skip for key in self._under(name, self._all)}
        # A name in `skip` means an array if there is one, and else a field.
        self._left_out = [name for name in options.skip if not self._under(name, self._all)]
        arrays = [array for name in self._left_out for array in self._usual(name)]
        self._unwanted |= {key for array in arrays for key in self._under(array, dataset.keys)}
        self._keys = [key for key in dataset.keys if key not in self._unwanted]
        self._free = dict.fromkeys(self._keys)

    def choose(self) -> Choice:
        choice, options, layout = self._choice, self._options, self._layout
        for name, array in options.names.items():
            if not self._under(array, self._keys):
                raise BadDataset(f'names gives "{array}" for {name}, which it lacks. {self._holds}')
            self._take(name, array)
        given = {self._parts(name)[0] for name in options.names}
        for name in _FIELDS:
            if name not in given:
                self._take_by_name(name)
        numbers = [(name,) for name in NAMES["episode"] if (name,) in self._free]
        if "episode" not in given and numbers and self._is_per_step(numbers[0]):
            self._take("episode", label(numbers[0]))
        self._take_flags(given)
        if layout.order and (layout.order,) in self._free and "episode" in choice.marks:
            choice.marks["order"] = [(layout.order,)]
        if layout.obs_except is not None and not choice.under("obs"):
            for key in [k for k in self._free if not re.fullmatch(layout.obs_except, label(k))]:
                if not any(self._under(name, [key]) for name in options.extras):
                    self._fill(("obs", *key), key)
        for name in options.extras:
            if not self._under(name, self._keys):
                raise BadDataset(f'extras names "{name}", which it lacks. {self._holds}')
        self._take_extras((*options.extras, *layout.kept))
        self._leave_out()
        for name in ("obs", "action"):
            if not choice.under(name) and not self._is_waived(name):
                raise BadDataset(
                    f"it has none of {', '.join(self._usual(name))}. {self._holds}. Name the "
                    f"array with {to_map(name)}, or go without with {to_skip(name)}"
                )
        if not choice.fields:
            raise BadDataset("skip leaves it no field")
        choice.wants_next_obs = bool(choice.under("obs")) and "next_obs" not in options.skip
        choice.lacks_rewards = not (choice.under("reward") or self._is_waived("reward"))
        choice.doubtful = [key for key in self._free if _looks_like_flag(key)]
        others = set(self._all) - set(self._keys) - self._unwanted
        choice.skipped += [key for key in self._all if key in self._free or key in others]
        return choice

    def _is_waived(self, name: str) -> bool:
        """Whether the caller has skipped a field, or the array that would have filled it."""
        arrays = (self._under(array, list(self._unwanted)) for array in self._usual(name))
        return name in self._options.skip or any(arrays)

    def _parts(self, name: str) -> Key:
        return key_of(name.replace(".", "/") if self._layout.nests_at_dots else name)

    def _under(self, name: str, keys: list[Key]) -> list[Key]:
        prefix = self._parts(name)
        return [key for key in keys if self._parts(label(key))[: len(prefix)] == prefix]

    def _usual(self, name: str) -> tuple[str, ...]:
        return self._layout.names.get(name, NAMES.get(name, ()))

    def _take(self, name: str, array: str) -> None:
        """An array, or a group of them, fills a field or gives a mark."""
        depth = len(self._parts(array))
        for key in self._under(array, self._keys):
            below = self._parts(label(key))[depth:]
            if below and name in ("reward", *MARKS):
                raise BadDataset(
                    f'"{array}" must be an array, not a group. Name one with '
                    f"{to_map(name, label(key))}"
                )
            if name in MARKS:
                self._choice.marks.setdefault(name, []).append(key)
                self._free.pop(key, None)
            elif not re.fullmatch(self._layout.unkept or "", label(key)):
                self._fill((*key_of(name), *below), key)

    def _fill(self, field: Key, key: Key) -> None:
        for other, source in self._choice.fields.items():
            if other[: len(field)] == field[: len(other)]:
                raise BadDataset(
                    f'both "{label(source)}" and "{label(key)}" would be the field '
                    f'"{label(field)}". Give one another name with {to_map("FIELD", label(key))}'
                )
        self._choice.fields[field] = key
        self._free.pop(key, None)

    def _take_by_name(self, name: str) -> None:
        found = self._present(self._usual(name))
        if name == "next_obs":
            mapped = {k: v for k, v in self._options.names.items() if key_of(k)[0] == "obs"}
            if mapped and len(self._present(tuple(f"next_{v}" for v in mapped.values()))) == len(
                mapped
            ):
                for part, array in mapped.items():
                    self._take(f"next_{part}", f"next_{array}")
                return
            # Those of the usual names follow other observations than the caller chose.
            if mapped and self._present(self._usual("obs")):
                return
        found = [array for array in found if array not in YIELDING] or found
        if len(found) > 1:
            raise BadDataset(
                f'both "{found[0]}" and "{found[1]}" could be the {name} field. Choose with '
                f"{to_map(name, found[0])}"
            )
        if found:
            self._take(name, found[0])

    def _present(self, names: tuple[str, ...]) -> list[str]:
        unkept = self._layout.unkept or ""
        free = [key for key in self._free if not re.fullmatch(unkept, label(key))]
        return [name for name in names if self._under(name, free)]

    def _take_flags(self, given: set[str]) -> None:
        for key in list(self._free):
            name = key[0]
            meaning = meaning_of(name)
            if meaning is None or key not in self._free:
                continue
            if meaning in given:
                self._choice.skipped.append(key)
                del self._free[key]
                continue
            is_flag = is_surely_flag(name) or name in self._usual(meaning)
            if not is_flag:
                continue
            # Arrays such as "episode_ends" often list offsets, and are then no flags.
            fits = meaning in ("terminated", "truncated") or self._is_per_step(key)
            if fits and not self._is_setting(key):
                self._take(meaning, name)
            elif len(key) == 1:
                self._choice.misfits.append(key)

    def _is_setting(self, key: Key) -> bool:
        """Whether it is a lone value that no flag has, as in `timeout=1000`."""
        column = self._first.column(key)
        return isinstance(column, np.ndarray) and not column.shape and column.item() not in (0, 1)

    def _is_per_step(self, key: Key) -> bool:
        column = self._first.column(key)
        if len(key) > 1 or column is None or column.shape[1:] not in ((), (1,)):
            return False
        if not column.shape:
            return self._layout.table_is_episode
        fields = [self._first.column(array) for array in self._choice.fields.values()]
        return not fields or column.shape[:1] in [
            each.shape[:1] for each in fields if each is not None
        ]

    def _take_extras(self, names: tuple[str, ...]) -> None:
        for key in (key for name in names for key in self._under(name, self._keys)):
            own = self._parts(label(key))
            is_stored = key in self._choice.fields.values() or label(own) in ROLES
            if not is_stored:
                self._fill(own, key)

    def _leave_out(self) -> None:
        """`skip` may name fields as well as arrays. A part of `obs` takes its successor along."""
        fields = self._choice.fields
        for name in self._left_out:
            named = self._under(name, list(fields))
            if not (named or name in _FIELDS):
                raise BadDataset(f'skip names "{name}", which it lacks. {self._holds}')
            for key in named:
                del fields[key]
        if self._options.skip:
            for key in self._choice.under("next_obs"):
                if ("obs", *key[1:]) not in fields:
                    del fields[key]


def _looks_like_flag(key: Key) -> bool:
    return any(meaning_of(name) or meaning_within(name) for name in key)
