"""Telling each handle, once, that a shard has lost rows."""

import asyncio
import secrets
import time
from collections import deque
from typing import Any

from raybuffer.core.errors import DataLost
from raybuffer.service.client.connection import Connection
from raybuffer.service.protocol import Claim, Ping


class News:
    """One handle's. A shard that leads a read may be the one to tell it, so whoever sees a loss in
    a reply claims the news from the shard that had the loss, which gives it only once."""

    def __init__(self, handle: int | None = None, born: float | None = None) -> None:
        self.handle = secrets.randbits(63) if handle is None else handle
        self.born = time.time() if born is None else born  # earlier losses are no news
        self._claimed: dict[int, float] = {}  # the time of each shard's last loss
        self.untold: deque[str] = deque()

    def tell(self) -> None:
        if self.untold:
            raise DataLost(" ".join([self.untold.popleft() for _ in range(len(self.untold))]))

    def is_new(self, connection: Connection) -> bool:
        return connection.reply.lost_at > self._claimed.get(connection.index, self.born)

    def claim(self, *connections: Connection) -> None:
        for connection in filter(self.is_new, connections):
            self._claimed[connection.index] = connection.reply.lost_at
            connection.ask(Claim(self.handle)).add_done_callback(self._keep)

    async def catch_up(self, connections: list[Connection]) -> None:
        """Raises the losses that the latest replies showed."""
        for connection in filter(self.is_new, connections):
            self.claim(connection)
            await connection.ask(Ping(), is_patient=False)
        self.tell()

    def _keep(self, claim: asyncio.Future[Any]) -> None:
        if isinstance(claim.result(), str):
            self.untold.append(claim.result())
