"""A buffer and its placement, read from a YAML file. Importing this loads no Ray."""

import dataclasses
import os
import re
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import pydantic

from raybuffer.config.spellings import Names, Real, Shape, Size, Whole, choose, one_of, suggest
from raybuffer.config.yaml_tree import Place, Tree, read_tree
from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import DTYPES, ROLES, Field
from raybuffer.core.spec import (
    Disk,
    Limit,
    NStep,
    Prioritized,
    Queue,
    Rows,
    Spec,
    Uniform,
    Window,
    check_room,
)
from raybuffer.service.options import STRATEGIES, Checkpoints, Placement


@dataclass(frozen=True)
class Config:
    """What a config file says: the arguments of `serve`."""

    spec: Spec
    placement: Placement = dataclasses.field(default_factory=Placement)
    name: str | None = None
    checkpoints: Checkpoints | None = None
    restore: str | None = None


def load_config(path: str | os.PathLike[str]) -> Config:
    """Reads a config. A mistake raises `ConfigError`, naming the file, the line and the key."""
    tree = read_tree(checks.path("path", path))
    if tree.root is None:
        tree.refuse((), "is empty. A config needs at least a capacity: `capacity: 1_000_000`.")
    top = _arguments(tree, Spec, tree.root, ())
    for key, read in _SECTIONS.items():
        if key in top:
            top[key] = read(tree, top[key], (key,))
    beside = {key: top.pop(key) for key in _BESIDE_SPEC if key in top}
    config = Config(_construct(tree, Spec, top, ()), **beside)
    try:
        check_room(config.spec, config.placement.shards)
    except ConfigError as error:
        tree.refuse(("placement", "shards"), str(error))
    return config


_Text = Annotated[str, pydantic.StringConstraints(min_length=1)]
_BESIDE_SPEC = {"name": _Text, "placement": Any, "checkpoints": Any, "restore": _Text}

# The keys of each section. Which are required, their defaults and their ranges are the class's own.
_KEYS: dict[type, dict[str, Any]] = {
    Spec: {"capacity": Whole, "seed": Whole, "max_bytes": Size}
    | dict.fromkeys(("schema", "view", "sampler", "limit", "storage"), Any)
    | _BESIDE_SPEC,
    Field: {
        "shape": Shape,
        "dtype": Annotated[str, one_of(*DTYPES, "float", "int")],
        "role": Annotated[str, one_of(*ROLES)],
        "pad": Annotated[str, one_of("edge", "zero")],
        "compress": Annotated[str, one_of("lz4")],
        "next_of": str,
        "frames": Whole,
    },
    Rows: {},
    NStep: {"n": Whole, "gamma": Real, "sums": Names, "lasts": Names},
    Window: {"length": Whole, "cross_episodes": bool, "pad": bool},
    Uniform: {"replace": bool},
    Prioritized: {"alpha": Real, "beta": Real, "eps": Real},
    Queue: {},
    Limit: {"min_size": Whole, "samples_per_insert": Real, "slack": Real},
    Disk: {"directory": _Text},
    Placement: {
        "shards": Whole,
        "cpus": Real,
        "gpus": Real,
        "strategy": Annotated[str, one_of(*STRATEGIES)],
        "resources": dict[str, Real],
    },
    Checkpoints: {"directory": _Text, "every_seconds": Real, "keep": Whole},
}

_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "list_type": "a list",
    "string_too_short": "some text",
    "string_type": "text",
    "string_unicode": "text",
}


@cache
def _model(cls: type) -> type[pydantic.BaseModel]:
    required = {
        field.name
        for field in dataclasses.fields(cls)
        if field.default is field.default_factory is dataclasses.MISSING
    }
    # Each key is an alias, since pydantic keeps names such as "schema" for itself.
    fields: dict[str, Any] = {
        f"{key}_": (kind, pydantic.Field(... if key in required else None, alias=key))
        for key, kind in _KEYS[cls].items()
    }
    return pydantic.create_model(cls.__name__, **fields)


def _arguments(tree: Tree, cls: type, section: Any, place: Place) -> dict[str, Any]:
    """A section's values in their types. A key that is left empty keeps its default."""
    if not isinstance(section, dict):
        tree.refuse(place, f"must be a mapping of `key: value`, not {checks.shown(section)}.")
    for key in section:
        if key not in _KEYS[cls]:
            tree.refuse((*place, key), f"is not a key here. {_advice(cls, key)}")
    given = {key: value for key, value in section.items() if value is not None}
    try:
        model = _model(cls).model_validate(given)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        where = (*place, *(part for part in error["loc"] if isinstance(part, str)))
        if error["type"] == "missing":
            tree.refuse(where, "is required.")
        if error["type"] == "value_error":
            tree.refuse(where, str(error["ctx"]["error"]))
        expected = _EXPECTED.get(error["type"], "something else")
        tree.refuse(where, f"must be {expected}, not {checks.shown(error['input'])}.")
    return {key: getattr(model, f"{key}_") for key in given}


def _advice(cls: type, key: str) -> str:
    if key.isdigit():
        return "Inside { }, a comma ends a value: write 10_000 or 0.5."
    if ":" in key:
        return "YAML needs a space after the colon."
    for section, classes in _HOMES.items():
        if cls is Spec and any(key in _KEYS[each] for each in classes):
            return f'It belongs under "{section}".'
    if cls is not Spec and key in _KEYS[Spec]:
        return "It belongs at the top level."
    return suggest(key, _KEYS[cls]) if _KEYS[cls] else f"{cls.__name__.lower()} takes no options."


def _construct(tree: Tree, cls: type, arguments: dict[str, Any], place: Place) -> Any:
    try:
        return cls(**arguments)
    except ConfigError as error:
        # The key at fault is the first that the message speaks of.
        words = re.findall(r"\w+", str(error))
        keys = (word if word in arguments else _MEANS.get(word) for word in words)
        key = next((key for key in keys if key in arguments), None)
        tree.refuse((*place, key) if key else place, str(error))


def _build(tree: Tree, cls: type, section: Any, place: Place) -> Any:
    return _construct(tree, cls, _arguments(tree, cls, section, place), place)


def _kind(tree: Tree, section: Any, place: Place, kinds: list[str]) -> tuple[str, dict[str, Any]]:
    """Splits `{kind: ..., options}`. A bare word is a kind without options."""
    options = dict(section) if isinstance(section, dict) else {"kind": section}
    if "kind" not in options:
        tree.refuse((*place, "kind"), f"is required. {suggest('', kinds)}")
    try:
        return choose(options.pop("kind"), kinds), options
    except ValueError as error:
        tree.refuse((*place, "kind") if isinstance(section, dict) else place, str(error))


def _part(tree: Tree, section: Any, place: Place) -> Any:
    classes = {cls.__name__.lower(): cls for cls in _HOMES[place[0]]}
    kind, options = _kind(tree, section, place, list(classes))
    return _build(tree, classes[kind], options, place)


def _plain(tree: Tree, section: Any, place: Place) -> Any:
    return _build(tree, _HOMES[place[0]][0], section, place)


def _storage(tree: Tree, section: Any, place: Place) -> str | Disk:
    if isinstance(section, str) and ":" in section:
        return section.lower()  # a device with its number, which Spec checks
    kind, options = _kind(tree, section, place, ["cpu", "cuda", "disk"])
    if kind == "disk":
        return _build(tree, Disk, options, place)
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


_HOMES: dict[str, tuple[type, ...]] = {
    "view": (Rows, NStep, Window),
    "sampler": (Uniform, Prioritized, Queue),
    "limit": (Limit,),
    "placement": (Placement,),
    "checkpoints": (Checkpoints,),
}
_SECTIONS = {
    "schema": _schema,
    "view": _part,
    "sampler": _part,
    "limit": _plain,
    "storage": _storage,
    "placement": _plain,
    "checkpoints": _plain,
}
# Words in a class's errors that point to a key of another name.
_MEANS = {
    "NStep": "view",
    "Queue": "sampler",
    "field": "schema",
    "min_size": "limit",
    "resource": "resources",
    "role": "schema",
}
