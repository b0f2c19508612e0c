"""How a config's text spells a value of each type. Ranges are for the dataclasses to check."""

import difflib
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, StringConstraints, TypeAdapter

from raybuffer.core.checks import shown

Text = Annotated[str, StringConstraints(min_length=1)]

_NUMBER = r"[+-]?(?:\d[\d_]{0,40}(?:\.[\d_]{0,40})?|\.\d{1,40})(?:[eE][+-]?\d{1,3})?"
_UNITS = {"B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("iB", 1024), ("i", 1024))
}


def _folded(word: str) -> str:
    return re.sub(r"[\s_-]", "", word[:100]).lower()


def suggest(word: str, choices: Collection[str]) -> str:
    """A sentence that gives the nearest valid spelling, or all of them if none is near."""
    folded = {_folded(choice): choice for choice in choices}
    near = difflib.get_close_matches(_folded(word), folded, 1)
    return f'Did you mean "{folded[near[0]]}"?' if near else f"Use one of: {', '.join(choices)}."


def choose(value: Any, choices: Collection[str]) -> str:
    """The choice that a word means, whatever its case, hyphens and underscores."""
    word = value if isinstance(value, str) else ""
    for choice in choices:
        if _folded(choice) == _folded(word):
            return choice
    raise ValueError(f"{shown(value)} is not known. {suggest(word, choices)}")


def _number(value: Any) -> Decimal:
    if not isinstance(value, str) or not re.fullmatch(_NUMBER, value.strip()):
        raise ValueError(f"must be a number such as 0.5, 1_000_000 or 1e6, not {shown(value)}.")
    return Decimal(value)


def _whole(value: Any) -> int:
    number = _number(value)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip()):
        grouped = value.strip().replace(".", "_")
        raise ValueError(f"{value} is ambiguous. Write {grouped} or {int(number)}.")
    if number != int(number):
        raise ValueError(f"must be a whole number, not {value}.")
    if abs(number) > 2**64:
        raise ValueError(f"{value} is too large.")
    return int(number)


def _size(value: Any) -> int:
    match = re.fullmatch(rf"({_NUMBER})\s*([a-zA-Z]*)", str(value).strip())
    if not match:
        raise ValueError(f"must be a size such as 4GiB, 500MB or 1e9, not {shown(value)}.")
    number, unit = match.groups()
    return int(Decimal(number) * _UNITS[choose(unit, _UNITS)]) if unit else _whole(number)


def _numbers(value: Any) -> Any:
    """A list of numbers may also be one number, or be written as Python prints a tuple."""
    if not isinstance(value, str):
        return value
    parts = [part.strip() for part in value.strip().removeprefix("(").removesuffix(")").split(",")]
    return [None if part in ("None", "null") else part for part in parts if part]


def _words(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def members(hint: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, apart from None."""
    allowed = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return tuple(each for each in allowed if each is not type(None))


def _spelled(hint: Any, key: str) -> Any:
    """The annotation, with a validator that reads text on each type in it.

    `Annotated[str, words]` lists the choices as `Literal` does, but lets typed callers pass a str.
    """
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal or (origin is Annotated and isinstance(parts[1], tuple)):
        choices = parts if origin is Literal else parts[1]
        return Annotated[str, BeforeValidator(lambda value: choose(value, choices))]
    if hint is int:
        return Annotated[int, BeforeValidator(_size if key.endswith("_bytes") else _whole)]
    if hint is float:
        return Annotated[float, BeforeValidator(lambda value: float(_number(value)))]
    if origin in (None, Annotated):
        return Text if hint is Any else hint
    inner = tuple(_spelled(part, key) for part in parts)
    if origin in (Union, UnionType):
        return Union[inner]  # noqa: UP007
    if issubclass(origin, Mapping):
        return origin[inner]
    listed = _numbers if {int, float} & set(members(parts[0])) else _words
    return Annotated[origin[inner], BeforeValidator(listed)]


@cache
def parser(hint: Any, key: str) -> TypeAdapter[Any]:
    return TypeAdapter(_spelled(hint, key))
