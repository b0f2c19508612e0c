"""LZ4 blocks, as fields with `compress="lz4"` store their parts."""

import ctypes
from typing import Any

import lz4.block
from lz4.block import _block

from raybuffer.core.errors import CheckpointError


def compress(raw: Any) -> bytes:
    """Level 2 costs a writer 30 us more an Atari frame, and every read of it a fifth less."""
    return lz4.block.compress(raw, mode="high_compression", compression=2, store_size=False)


def expand(blob: Any, size: int) -> bytes:
    try:
        part = lz4.block.decompress(blob, size)
    except lz4.block.LZ4BlockError:
        raise damaged() from None
    if len(part) != size:
        raise damaged()
    return part


def damaged() -> CheckpointError:
    return CheckpointError("A compressed field was already damaged when it was checkpointed.")


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
def _expand_through_python(source: int, target: int, stored: int, size: int) -> int:
    try:
        ctypes.memmove(target, expand(ctypes.string_at(source, stored), size), size)
    except CheckpointError:
        return -1
    return size


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# For kernels to call. A build of the lz4 package may hide the C function, and is then only slower.
EXPANDER = address_of(
    getattr(ctypes.CDLL(_block.__file__), "LZ4_decompress_safe", _expand_through_python)
)
