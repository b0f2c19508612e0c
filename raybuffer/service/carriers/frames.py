"""Messages as bytes. Nothing that is read here is trusted, and nothing is unpickled.

A frame is a prefix, a header and the arrays' bytes. The prefix has a serial number, which pairs a
reply with its call, and the sizes of the other two. The header is the message as JSON, with each
array as its dtype and shape. The header and each array are padded to 16 bytes.
"""

import struct
from functools import cache
from typing import Any

import msgspec
import numpy as np

from raybuffer.core.field import DTYPES, dtype_named
from raybuffer.core.memory.machine import size_text

MOST_HEADER_BYTES = 16 << 20
PREFIX = struct.Struct("<IIQ")

_ALIGNMENT = 16
_FIRST_READ_BYTES = 1 << 14
_SMALL_BYTES = 1 << 18  # copying this much is cheaper than sending it apart


class BadFrame(ValueError):
    pass


def encode(message: Any, serial: int = 0) -> list[Any]:
    """The frame in pieces. Large arrays are not copied, and must not change until it is sent."""
    arrays: list[np.ndarray] = []

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(value)
        return _name_of(value.dtype), value.shape

    header = msgspec.json.encode(message, enc_hook=set_aside)
    header += b" " * (-len(header) % _ALIGNMENT)
    nbytes = sum(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)
    pieces: list[Any] = []
    small = [PREFIX.pack(serial, len(header), nbytes), header]
    for array in arrays:
        if array.nbytes < _SMALL_BYTES:
            small.append(array.tobytes())
        else:
            pieces += b"".join(small), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            small = []
        small.append(bytes(-array.nbytes % _ALIGNMENT))
    rest = b"".join(small)
    return [*pieces, rest] if rest else pieces


def to_bytes(message: Any) -> bytes:
    return b"".join(encode(message))


def from_bytes(frame: bytes, kind: Any) -> Any:
    _, header_bytes, _ = PREFIX.unpack_from(frame)
    return _decode(np.frombuffer(frame, np.uint8, offset=PREFIX.size).copy(), header_bytes, kind)


class Parser:
    """Reads frames from a stream, whose next bytes are to be put in `space`.

    A small frame takes one read. The rest of a large one goes straight to its own memory.
    """

    def __init__(self, kind: Any, most_bytes: int) -> None:
        self._kind, self._most_bytes = kind, most_bytes
        self._start = self.space = memoryview(bytearray(_FIRST_READ_BYTES))
        self._frame: tuple[int, int, np.ndarray] | None = None  # serial, header's size, and body

    @property
    def is_within_frame(self) -> bool:
        return self._frame is not None or len(self.space) < len(self._start)

    @property
    def missing(self) -> int:
        """The bytes that are sure to come: the rest of a large frame."""
        return 0 if self._frame is None else len(self.space)

    def filled(self, nbytes: int) -> list[tuple[int, Any]]:
        """Gives the serial number and the message of each frame that those bytes ended."""
        self.space = self.space[nbytes:]
        if self._frame is not None:
            return [] if self.space else [self._end_frame()]
        unread = self._start[: len(self._start) - len(self.space)]
        ended: list[tuple[int, Any]] = []
        while len(unread) >= PREFIX.size:
            body = self._begin_frame(unread)
            given = unread[PREFIX.size : PREFIX.size + len(body)]
            body[: len(given)], unread = given, unread[PREFIX.size + len(given) :]
            if len(given) < len(body):
                self.space = body[len(given) :]
                return ended
            ended.append(self._end_frame())
        self._start[: len(unread)], self.space = unread, self._start[len(unread) :]
        return ended

    def _begin_frame(self, prefix: memoryview) -> memoryview:
        check_prefix(prefix, self._most_bytes)
        serial, header_bytes, array_bytes = PREFIX.unpack_from(prefix)
        try:  # its pages take memory only as the bytes arrive
            self._frame = serial, header_bytes, np.empty(header_bytes + array_bytes, np.uint8)
        except MemoryError:
            raise BadFrame(f"there is no memory for {size_text(array_bytes)}") from None
        return self._frame[2].data

    def _end_frame(self) -> tuple[int, Any]:
        assert self._frame is not None
        (serial, header_bytes, body), self._frame, self.space = self._frame, None, self._start
        return serial, _decode(body, header_bytes, self._kind)


def check_prefix(frame: Any, most_array_bytes: int) -> None:
    _, header_bytes, array_bytes = PREFIX.unpack_from(frame)
    for nbytes, most in ((header_bytes, MOST_HEADER_BYTES), (array_bytes, most_array_bytes)):
        if nbytes > most:
            raise BadFrame(f"{size_text(nbytes)} is over the limit of {size_text(most)}")
    if not header_bytes or header_bytes % _ALIGNMENT:
        raise BadFrame(f"a header cannot have {header_bytes:,} bytes")


def _decode(body: np.ndarray, header_bytes: int, kind: Any) -> Any:
    at = header_bytes

    def next_array(_: type, described: Any) -> np.ndarray:
        nonlocal at
        name, shape = described
        if name not in DTYPES or type(shape) is not list or min(shape, default=0) < 0:
            raise ValueError("this is no array")
        array = np.ndarray(shape, dtype_named(name), body, at)  # which checks that it fits
        at += array.nbytes + -array.nbytes % _ALIGNMENT
        return array

    try:
        message = msgspec.json.decode(body.data[:header_bytes], type=kind, dec_hook=next_array)
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise BadFrame(f"{error}"[:200]) from None
    if at != len(body):
        raise BadFrame(
            f"its arrays take {at - header_bytes:,} of {len(body) - header_bytes:,} bytes"
        )
    return message


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # which NumPy works out afresh each time
