"""Checks of plain arguments. Each returns the value in its normal form."""

import math
import numbers
import os
import reprlib
import sys
import warnings
from typing import Any

import numpy as np

from raybuffer.core.errors import ConfigError

LARGEST = 2**63 - 1


def shown(value: Any) -> str:
    """A repr that stays short whatever it is given."""
    return reprlib.repr(value)


def warn(text: str) -> None:
    """A warning that names the user's own line."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("raybuffer."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)


def whole(name: str, value: Any, least: int = 1, most: int = LARGEST) -> int:
    """An integer within bounds. A float that is whole, such as 1e6, counts."""
    if type(value) is not int:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not math.isfinite(value) or value != int(value):
            raise ConfigError(f"{name} must be a whole number, not {shown(value)}.")
        value = int(value)
    if value < least:
        raise ConfigError(f"{name} must be at least {least:,}, not {shown(value)}.")
    if value > most:
        raise ConfigError(f"{name} must be at most {most:,}, not {shown(value)}.")
    return value


def real(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    """A finite number within bounds."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_finite = (
        is_number and -LARGEST < value < LARGEST
        if isinstance(value, int)
        else is_number and math.isfinite(value)
    )
    if not is_finite or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ConfigError(f"{name} must be a finite number {bounds}, not {shown(value)}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if real(name, value) == 0:
        raise ConfigError(f"{name} must be above 0.")
    return float(value)


def seconds(name: str, value: Any) -> float | None:
    """A timeout, where None and infinity both mean no limit."""
    return None if value is None or value == math.inf else real(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, not {shown(value)}.")
    return bool(value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ConfigError(f"{name} must be one of {listed}, not {shown(value)}.")
    return value


def instance(name: str, value: Any, *classes: type) -> Any:
    if not isinstance(value, classes):
        listed = " or ".join(f"{each.__name__}(...)" for each in classes)
        raise ConfigError(f"{name} must be {listed}, not {shown(value)}.")
    return value


def path(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"{name} must be a path, not {shown(value)}.")
    return text


def absolute(name: str, value: Any) -> str:
    """A path that means the same in a process with another working directory."""
    return os.path.abspath(os.path.expanduser(path(name, value)))


def normalize(frozen: object, **values: Any) -> None:
    """Gives a frozen dataclass the normal forms of its arguments."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
