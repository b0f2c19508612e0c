"""Reading an array out of a pickle without unpickling it: nothing that it names is ever run."""

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "SHORT_BINUNICODE", "BINUNICODE"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


@dataclass
class _Call:
    """A call that the pickle asks for, and the state that it would give the result."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def outline(pickled: bytes) -> Any:
    """The numbers, strings, tuples and calls that a pickle spells out. Else raises ValueError."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        name = opcode.name
        if name in _LITERALS or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("MEMOIZE", "BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "BINGET":
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "TUPLE" or name in _TUPLES:
            start = marks.pop() if name == "TUPLE" else len(stack) - _TUPLES[name]
            stack[start:] = [tuple(stack[start:])]
        elif name == "GLOBAL":
            stack.append(str(argument).split()[-1])
        elif name == "STACK_GLOBAL":
            del stack[-2]  # the module, which differs between versions of NumPy
        elif name == "REDUCE":
            stack[-2:] = [_Call(*stack[-2:])]
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError("it is no array of numbers")
    return stack[-1]


def array_in(pickled: bytes) -> np.ndarray:
    """Raises ValueError unless the pickle is of one NumPy array of numbers."""
    match outline(pickled):
        case _Call("_frombuffer", (data, kind, shape, "C" | "F" as order)):
            pass
        case _Call("_reconstruct", ("ndarray", _, _), (_, shape, kind, is_fortran, data)):
            order = "F" if is_fortran else "C"
        case _:
            raise ValueError("it is no array of numbers")
    match kind:
        case _Call("dtype", (str(code), *_), (_, str(ends), *_)) if code[:1] in tuple("biufc"):
            array = np.frombuffer(data, ends + code).reshape(shape, order=order)
            return array.astype(code, copy=False)
    raise ValueError("it is no array of numbers")
