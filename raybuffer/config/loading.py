"""A buffer and its placement, read from a YAML file. Importing this loads no Ray.

A section is a dataclass. Its keys, their types and their defaults are the class's own.
"""

import dataclasses
import os
import re
from functools import cache
from typing import Any, get_type_hints

import pydantic

from raybuffer.config.spellings import Text, choose, members, parser, suggest
from raybuffer.config.yaml_tree import Place, Tree, read_tree
from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field
from raybuffer.core.samplers import SAMPLERS, Sampler
from raybuffer.core.spec import Spec, check_room
from raybuffer.core.views import VIEWS, View
from raybuffer.service.options import Checkpoints, Placement

_REGISTERED: dict[Any, list[Any]] = {View: VIEWS, Sampler: SAMPLERS}
_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "string_too_short": "some text",
    "string_type": "text",
    "string_unicode": "text",
    "tuple_type": "a list",
}
# Words in a class's errors that point to a key of another name.
_MEANS = {"field": "schema", "role": "schema", "resource": "resources"}


@dataclasses.dataclass(frozen=True)
class Config:
    """What a config file says: the arguments of `serve`."""

    spec: Spec = dataclasses.field(metadata={"in_configs": False})
    placement: Placement = dataclasses.field(default_factory=Placement)
    name: Text | None = None
    checkpoints: Checkpoints | None = None
    restore: Text | None = None


def load_config(path: str | os.PathLike[str]) -> Config:
    """Reads a config. A mistake raises `ConfigError`, naming the file, the line and the key."""
    tree = read_tree(checks.path("path", path))
    if tree.root is None:
        tree.refuse((), "is empty. A config needs at least a capacity: `capacity: 1_000_000`.")
    top = _arguments(tree, Spec, tree.root, ())
    beside = {key: top.pop(key) for key in _keys(Config) if key in top}
    config = Config(_construct(tree, Spec, top, ()), **beside)
    try:
        check_room(config.spec, config.placement.shards)
    except ConfigError as error:
        tree.refuse(("placement", "shards"), str(error))
    return config


@cache
def _keys(cls: type) -> dict[str, Any]:
    """A section's keys, with their annotations. Config's stand beside Spec's, at the top level."""
    hints = get_type_hints(cls, include_extras=True)
    fields = [f for f in dataclasses.fields(cls) if f.init and f.metadata.get("in_configs", True)]
    keys = {field.name: hints[field.name] for field in fields}
    return keys | _keys(Config) if cls is Spec else keys


def _classes(hint: Any) -> list[Any]:
    allowed = _REGISTERED.get(hint, members(hint))
    return [each for each in allowed if dataclasses.is_dataclass(each)]


def _homes(cls: type, word: str) -> list[str]:
    """The keys of a section below which a word is a key, or the name of a class."""
    return [
        key
        for key, hint in _keys(cls).items()
        if any(word in (each.__name__, *_keys(each)) for each in _classes(hint))
    ]


def _arguments(tree: Tree, cls: type, section: Any, place: Place) -> dict[str, Any]:
    """A section's values in their types. A key that is left empty keeps its default."""
    if not isinstance(section, dict):
        tree.refuse(place, f"must be a mapping of `key: value`, not {checks.shown(section)}.")
    for key in section:
        if key not in _keys(cls):
            tree.refuse((*place, key), f"is not a key here. {_advice(cls, key)}")
    given = {key: value for key, value in section.items() if value is not None}
    for field in dataclasses.fields(cls):
        is_required = field.init and field.default is field.default_factory is dataclasses.MISSING
        if is_required and field.name not in given:
            tree.refuse((*place, field.name), "is required.")
    return {key: _read(tree, _keys(cls)[key], given[key], (*place, key)) for key in given}


def _advice(cls: type, key: str) -> str:
    if key.isdigit():
        return "Inside { }, a comma ends a value: write 10_000 or 0.5."
    if ":" in key:
        return "YAML needs a space after the colon."
    if homes := _homes(cls, key):
        return "It belongs under " + " or ".join(f'"{home}"' for home in homes) + "."
    if key in _keys(Spec):
        return "It belongs at the top level."
    return suggest(key, _keys(cls)) if _keys(cls) else f"{cls.__name__.lower()} takes no options."


def _construct(tree: Tree, cls: type, arguments: dict[str, Any], place: Place) -> Any:
    try:
        return cls(**arguments)
    except ConfigError as error:
        # The key at fault is the first that the message speaks of.
        for word in re.findall(r"\w+", str(error)):
            for key in (word, _MEANS.get(word), *_homes(cls, word)):
                if key in arguments:
                    tree.refuse((*place, key), str(error))
        tree.refuse(place, str(error))


def _build(tree: Tree, cls: type, section: Any, place: Place) -> Any:
    return _construct(tree, cls, _arguments(tree, cls, section, place), place)


def _read(tree: Tree, hint: Any, value: Any, place: Place) -> Any:
    classes = _classes(hint)
    if place == ("schema",):
        return _schema(tree, value, place)
    if place == ("storage",):
        if isinstance(value, str) and ":" in value:
            return value.lower()  # a device with its number, which Spec checks
        return _kind(tree, classes, value, place, words=("cpu", "cuda"))
    if len(classes) > 1:
        return _kind(tree, classes, value, place)
    if classes:
        return _build(tree, classes[0], value, place)
    try:
        return parser(hint, place[-1]).validate_python(value)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    place += tuple(str(key) for key in error["loc"] if isinstance(value, dict) and key in value)
    if error["type"] == "value_error":
        tree.refuse(place, str(error["ctx"]["error"]))
    expected = _EXPECTED.get(error["type"], "something else")
    tree.refuse(place, f"must be {expected}, not {checks.shown(error['input'])}.")


def _kind(
    tree: Tree, classes: list[type], section: Any, place: Place, words: tuple[str, ...] = ()
) -> Any:
    """Reads `{kind: ..., options}`, or a kind alone. Each of `words` stands for itself."""
    named = {cls.__name__.lower(): cls for cls in classes}
    kinds = [*words, *named]
    options = dict(section) if isinstance(section, dict) else {"kind": section}
    if "kind" not in options:
        tree.refuse((*place, "kind"), f"is required. {suggest('', kinds)}")
    try:
        kind = choose(options.pop("kind"), kinds)
    except ValueError as error:
        tree.refuse((*place, "kind") if isinstance(section, dict) else place, str(error))
    if kind in named:
        return _build(tree, named[kind], options, place)
    for key in options:
        tree.refuse((*place, key), f"is not a key here. {kind} takes no options.")
    return kind


def _schema(tree: Tree, section: Any, place: Place) -> dict[str, Any]:
    """A mapping that holds mappings is a group of fields, so no field name is reserved."""
    if not isinstance(section, dict) or not section:
        tree.refuse(place, f"must map names to fields, not {checks.shown(section)}.")
    fields = {}
    for name, entry in section.items():
        here = (*place, name)
        if not isinstance(entry, dict):
            example = "{shape: [3], dtype: float32}"
            tree.refuse(here, f"must be a field such as {example}, not {checks.shown(entry)}.")
        is_group = any(isinstance(value, dict) for value in entry.values())
        fields[name] = _schema(tree, entry, here) if is_group else _build(tree, Field, entry, here)
    return fields
