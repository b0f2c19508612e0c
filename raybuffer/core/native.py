"""What the compiled kernels are built from: raw copies, a prefetch, a fence and a generator."""

import hashlib
import inspect
import logging
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_BYTES = ir.IntType(8).as_pointer()
_INT = ir.IntType(32)
_STEP = np.uint64(0x9E3779B97F4A7C15)  # of the generator's state


def kernel(function: Function) -> Function:
    """Compiles on first use and caches the result on disk. Kernels check no bounds."""
    if _can_cache():
        # Numba names its cache after the function, and watches only the function's own file.
        function.__qualname__ += f"_{_imports_digest(function.__module__)}"
    return cast(Function, numba.njit(cache=_can_cache(), nogil=True, error_model="numpy")(function))


def also_for_kernels(function: Function) -> Function:
    """It stays plain Python, and is compiled into each kernel that calls it."""
    vars(function)["py_func"] = function  # as a kernel has, for `_imports_digest`
    return register_jitable(function)


@cache
def _imports_digest(module: str) -> str:
    """Of what other files compile into a module's kernels: intrinsics, kernels and numbers."""
    parts = [inspect.getsource(sys.modules[__name__])]
    for name, value in vars(sys.modules[module]).items():
        if isinstance(value, int | float):
            parts.append(f"{name}={value}")
        elif callable(value) and hasattr(value, "py_func"):
            called = value.py_func  # whose name stands for what it imports in its turn
            parts += [called.__qualname__, inspect.getsource(sys.modules[called.__module__])]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:8]


@cache
def _can_cache() -> bool:
    try:
        numba.njit(cache=True)(kernel)  # it looks for a directory at once, and compiles nothing yet
    except RuntimeError:
        logging.getLogger("raybuffer").warning(
            "Each process will take some seconds to compile raybuffer's loops, since there is no "
            "directory in which to cache them. Set NUMBA_CACHE_DIR to one that can be written."
        )
        return False
    return True


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = [builder.inttoptr(value, _BYTES) for value in values[:2]]
        cgutils.raw_memcpy(builder, pointers[0], pointers[1], values[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(values[0], _BYTES), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64), generate


@intrinsic
def _fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def _call_expander(_: Any, function: Any, source: Any, target: Any, stored: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_INT, [_BYTES, _BYTES, _INT, _INT])
        pointers = [builder.inttoptr(value, _BYTES) for value in values[1:3]]
        sizes = [builder.trunc(value, _INT) for value in values[3:]]
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), pointers + sizes)

    return types.int32(*[types.int64] * 5), generate


# Numba supplies an intrinsic's first argument, which a type checker cannot know.
memcpy: Any = _memcpy
prefetch: Any = _prefetch
fence: Any = _fence
call_expander: Any = _call_expander


@kernel
def address(array: np.ndarray) -> Any:
    return np.int64(array.ctypes.data)


@kernel
def barrier() -> None:
    """No load or store moves across it, as other processes see them."""
    fence()


@kernel
def publish(words: np.ndarray, index: int, value: int) -> None:
    """Stores a word that other processes see before anything written after it."""
    words[index] = value
    fence()


@kernel
def observe(words: np.ndarray, index: int) -> int:
    """Loads a word only after everything read before it."""
    fence()
    return words[index]


def generator(seed: int | None, *stream: int) -> np.ndarray:
    """The state of a SplitMix64 generator: one word, so it is trivial to save."""
    return np.random.SeedSequence(seed, spawn_key=stream).generate_state(1, np.uint64)


@kernel
def _number(word: Any) -> Any:
    bits = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@kernel
def uniform(state: np.ndarray) -> Any:
    """The generator's next number in [0, 1)."""
    state[0] += _STEP
    return _number(state[0])


@kernel
def below(state: np.ndarray, bound: int) -> int:
    return min(int(uniform(state) * bound), bound - 1)


@kernel
def fill_below(state: np.ndarray, bound: int, out: np.ndarray) -> None:
    """As `below` for each entry. No number depends on the one before, so the loop vectorises."""
    first = state[0] + _STEP
    for index in range(len(out)):
        out[index] = min(np.int32(_number(first + np.uint64(index) * _STEP) * bound), bound - 1)
    state[0] += np.uint64(len(out)) * _STEP
