"""What takes a call to a shard and brings its reply: a socket, a Ray call, or memory."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from raybuffer.service.protocol import Call, Reply

Answer = Callable[[Call], Awaitable[Reply]]


class Carrier(Protocol):
    is_open: bool

    async def exchange(self, call: Call) -> Reply:
        """Raises Unreachable if the reply will never come."""

    def close(self) -> None: ...


class InMemory:
    """To a shard in this process."""

    is_open = True

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    async def exchange(self, call: Call) -> Reply:
        return await self._answer(call)

    def close(self) -> None:
        pass
