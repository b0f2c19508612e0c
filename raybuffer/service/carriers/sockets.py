"""Frames on TCP. Each end first proves that Ray gave it the shard's `Door`."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import secrets
import socket
from collections import Counter, deque
from typing import Any, NamedTuple

from raybuffer.core.errors import ConfigError, PlacementError
from raybuffer.service.carriers import Answer, frames
from raybuffer.service.protocol import Call, Reply, Unreachable

logger = logging.getLogger("raybuffer")

GREETING_SECONDS = 3
STALL_SECONDS = 5  # that a client may be silent before its secret, or within a frame
_SECRET_BYTES = 32
_SLICE_BYTES = 2 << 20  # asyncio copies whatever part of a write the system does not take at once
_MOST_CALLS = 64  # under way on one connection
# A peer whose machine has gone is noticed in about 13 s, so its samples are lent again within 15.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 13_000}


class Door(NamedTuple):
    """Where one process of a shard listens."""

    host: str
    port: int
    secret: bytes  # which a client gives
    countersign: bytes  # which the shard answers, since a stranger may have taken over its port
    most_bytes: int  # of the arrays in one call


class _End(asyncio.BufferedProtocol):
    """One end of a connection."""

    def __init__(self, expected: bytes, parser: frames.Parser) -> None:
        self._expected, self._parser = expected, parser
        self._greeting = bytearray(len(expected))
        self._greeting_space = memoryview(self._greeting)
        self._outgoing: deque[Any] = deque()
        self._is_full = False
        self._transport: Any = None
        self._socket: Any = None
        self.is_open = False

    def connection_made(self, transport: Any) -> None:
        self._transport, self.is_open = transport, True
        self._socket = transport.get_extra_info("socket")
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket).keys():
            self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._greeting_space or self._parser.space

    def buffer_updated(self, nbytes: int) -> None:
        if self._greeting_space:
            self._greeting_space = self._greeting_space[nbytes:]
            if self._greeting_space:
                return
            if secrets.compare_digest(self._greeting, self._expected):
                self._greeted()
            else:
                self._refuse("it did not give the secret")
            return
        try:
            ended = self._parser.filled(nbytes)
        except frames.BadFrame as error:
            self._refuse(f"it sent a bad frame: {error}")
            return
        for serial, message in ended:
            if self.is_open:
                self._received(serial, message)

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._send([])

    def close(self) -> None:
        self.is_open = False
        self._transport.abort()

    def _send(self, pieces: list[Any]) -> None:
        self._outgoing.extend(pieces)
        while self._outgoing and not self._is_full and not self._transport.is_closing():
            piece = self._outgoing.popleft()
            if len(piece) > _SLICE_BYTES:
                self._outgoing.appendleft(memoryview(piece)[_SLICE_BYTES:])
            self._transport.write(piece[:_SLICE_BYTES])

    def _refuse(self, reason: str) -> None:
        peer = self._transport.get_extra_info("peername") or ("an unknown address", 0)
        logger.warning("Closed the connection with %s:%d, since %s.", *peer[:2], reason)
        self.close()

    def _greeted(self) -> None:
        raise NotImplementedError

    def _received(self, serial: int, message: Any) -> None:
        raise NotImplementedError


class SocketCarrier(_End):
    """The client's end."""

    def __init__(self, door: Door) -> None:
        super().__init__(door.countersign, frames.Parser(Reply, 2**62))
        self.door = door
        self._serials = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}  # serial 0 is the countersign
        self._wake_bytes = 1

    @classmethod
    async def open(cls, door: Door) -> "SocketCarrier":
        carrier, loop = cls(door), asyncio.get_running_loop()

        async def greet() -> None:
            await loop.create_connection(lambda: carrier, door.host, door.port)
            await carrier._send_for_reply(0, [door.secret])

        try:
            await asyncio.wait_for(greet(), GREETING_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            if carrier.is_open:
                carrier.close()
            raise Unreachable(str(error) or "no answer") from None
        return carrier

    async def exchange(self, call: Call) -> Reply:
        serial = next(self._serials) % (2**32 - 1) + 1
        pieces = frames.encode(call, serial)
        frames.check_prefix(pieces[0], self.door.most_bytes)  # or it would be sent again and again
        return await self._send_for_reply(serial, pieces)

    def buffer_updated(self, nbytes: int) -> None:
        """Waking for each packet of a large reply would cost more than copying the reply."""
        super().buffer_updated(nbytes)
        if self.is_open and (self._parser.missing or self._wake_bytes > 1):
            room = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
            self._wake_bytes = min(self._parser.missing, room // 4) or 1
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, self._wake_bytes)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(Unreachable("the connection was closed"))

    async def _send_for_reply(self, serial: int, pieces: list[Any]) -> Any:
        if not self.is_open:
            raise Unreachable("the connection was closed")
        reply = self._replies[serial] = asyncio.get_running_loop().create_future()
        try:
            self._send(pieces)
            return await reply
        finally:
            del self._replies[serial]

    def _greeted(self) -> None:
        self._received(0, None)

    def _received(self, serial: int, message: Any) -> None:
        if (reply := self._replies.get(serial)) is not None and not reply.done():
            reply.set_result(message)


class Listener:
    """Takes a shard's connections."""

    door: Door

    def __init__(self, answer: Answer, most_bytes: int) -> None:
        self.answer, self._most_bytes = answer, most_bytes
        self.connected: Counter[int] = Counter()  # the clients that have a connection open

    async def open(self, host: str) -> None:
        loop, ports = asyncio.get_running_loop(), _ports()
        for port in ports:
            with contextlib.suppress(OSError):
                self.server = await loop.create_server(
                    lambda: _Visitor(self), host, port, backlog=4096
                )
                secret, countersign = (secrets.token_bytes(_SECRET_BYTES) for _ in range(2))
                port = self.server.sockets[0].getsockname()[1]
                self.door = Door(host, port, secret, countersign, self._most_bytes)
                return
        among = f" from {ports[0]} to {ports[-1]}" if ports[0] else ""
        raise PlacementError(f"the shard can listen on no port{among} at {host}")


class _Visitor(_End):
    """The shard's end."""

    def __init__(self, listener: Listener) -> None:
        super().__init__(listener.door.secret, frames.Parser(Call, listener.door.most_bytes))
        self._listener = listener
        self._client: int | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._silent_seconds = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch_for_stalls()

    def buffer_updated(self, nbytes: int) -> None:
        if not self._greeting_space:
            self._silent_seconds = 0
        super().buffer_updated(nbytes)

    def connection_lost(self, error: Exception | None) -> None:
        if self.is_open and self._parser.is_within_frame:
            self._refuse("it ended within a frame")
        self.is_open = False
        if self._client is not None:
            self._listener.connected -= Counter([self._client])

    def _watch_for_stalls(self) -> None:
        """Counts its own turns rather than time, in case it is the shard that stood still."""
        if not self.is_open:
            return
        if self._silent_seconds < STALL_SECONDS:
            self._silent_seconds += bool(self._greeting_space or self._parser.is_within_frame)
            asyncio.get_running_loop().call_later(1, self._watch_for_stalls)
        else:
            where = "before giving the secret" if self._greeting_space else "within a frame"
            self._refuse(f"it stalled {where}")

    def _greeted(self) -> None:
        self._silent_seconds = 0
        self._send([self._listener.door.countersign])

    def _received(self, serial: int, message: Call) -> None:
        if len(self._calls) + len(self._outgoing) // 64 >= _MOST_CALLS:
            self._refuse("it sent call after call without reading the replies")
            return
        if self._client is None:
            self._client = message.client
            self._listener.connected[message.client] += 1
        task = asyncio.ensure_future(self._reply(serial, message))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    async def _reply(self, serial: int, call: Call) -> None:
        try:
            self._send(frames.encode(await self._listener.answer(call), serial))
        except Exception as error:  # the client then repeats its call
            self._refuse(f"its call could not be answered: {error!r}")


def _ports() -> range:
    """Those that a firewall may have been opened for, or else any that the system chooses."""
    if (text := os.environ.get("RAYBUFFER_PORTS")) is None:
        return range(1)
    match = re.fullmatch(r"\s*(\d{1,5})\s*-\s*(\d{1,5})\s*", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) < 2**16:
        raise ConfigError(f"RAYBUFFER_PORTS must be a range such as 21000-21099, not {text!r}.")
    return range(int(match[1]), int(match[2]) + 1)
