"""The pydantic types that turn a config's text into values. Ranges are for the dataclasses."""

import difflib
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator

from raybuffer.core.checks import shown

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


def one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: choose(value, choices))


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


def _sizes(value: Any) -> Any:
    """A shape may also be one size, or be written as Python prints it."""
    if not isinstance(value, str):
        return value
    parts = [part.strip() for part in value.strip().removeprefix("(").removesuffix(")").split(",")]
    return [None if part in ("None", "null") else part for part in parts if part]


Real = Annotated[float, BeforeValidator(lambda value: float(_number(value)))]
Whole = Annotated[int, BeforeValidator(_whole)]
Size = Annotated[int, BeforeValidator(_size)]
Shape = Annotated[list[Whole | None], BeforeValidator(_sizes)]
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
