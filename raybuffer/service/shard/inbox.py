"""Putting each client's calls back in order, and remembering which have been applied.

Ray reorders calls to an async actor. After a crash it repeats those in flight, shuffled. A gap
in the numbers is then a call that is yet to come, or one that ended and left no receipt: only the
client knows which, so a client whose calls are stuck says which are still under way.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from raybuffer.service.wire import Ticket

# A client that is silent for this long is forgotten. A repeat comes within seconds of a restart.
FORGET_SECONDS = 600
REMIND_SECONDS = 1
_SILENCE_SECONDS = 4 * REMIND_SECONDS


@dataclass
class Client:
    floor: int = 0
    arrived: int = 0  # every call before this one is applied, failed, or waiting at a limit
    waived: int = 0  # reads no longer wait for the calls before this one
    receipts: dict[int, Any] = field(default_factory=dict)  # the results of applied calls
    heard: float = field(default_factory=time.monotonic)
    reminded: float = 0.0
    waiters: dict[int, list[asyncio.Future[None]]] = field(default_factory=dict)
    held: dict[int, asyncio.Future[None]] = field(default_factory=dict)  # writes at a limit
    running: dict[int, asyncio.Future[None]] = field(default_factory=dict)

    def arrive(self, number: int) -> None:
        """Lets the calls after this one go ahead."""
        self.arrived = max(self.arrived, number + 1)
        while self.arrived in self.receipts:
            self.arrived += 1
        for waited in sorted(n for n in self.waiters if n <= self.arrived):
            for waiter in self.waiters.pop(waited):
                if not waiter.done():
                    waiter.set_result(None)

    async def reach(self, number: int) -> None:
        """Waits until every earlier call has arrived."""
        if self.arrived < number:
            waiter = asyncio.get_running_loop().create_future()
            self.waiters.setdefault(number, []).append(waiter)
            await waiter

    async def reach_if_coming(self, number: int) -> None:
        """As `reach`, but gives up on calls that the client no longer speaks of."""
        began, arrived = time.monotonic(), self.arrived
        while max(self.arrived, self.waived) < number:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.reach(number), REMIND_SECONDS)
            if self.arrived > arrived:
                began, arrived = time.monotonic(), self.arrived
            elif time.monotonic() - max(began, self.reminded) > _SILENCE_SECONDS:
                self.waived = number

    def remind(self, number: int, under_way: list[int]) -> None:
        """Of the calls before `number`, only these can still come."""
        self.reminded = time.monotonic()
        for ended in set(range(self.arrived, number)) - set(under_way):
            self.receipts.setdefault(ended, None)
        self.arrive(self.arrived - 1)


class Inbox:
    def __init__(self) -> None:
        self.clients: dict[int, Client] = {}

    def client(self, ticket: Ticket) -> Client:
        client = self.clients.get(ticket.client) or self.clients.setdefault(ticket.client, Client())
        client.heard = time.monotonic()
        if ticket.floor > client.floor:
            client.floor = ticket.floor
            client.receipts = {n: r for n, r in client.receipts.items() if n >= ticket.floor}
            client.arrive(ticket.floor - 1)
        return client

    def summary(self) -> dict[int, Any]:
        return {key: (client.floor, client.receipts) for key, client in self.clients.items()}

    def replay(self, ticket: Ticket, receipt: Any) -> None:
        client = self.client(ticket)
        client.receipts[ticket.number] = receipt
        client.arrive(client.floor - 1)

    def restore(self, summary: dict[int, Any]) -> None:
        for key, (floor, receipts) in summary.items():
            self.clients[key] = Client(floor, receipts=receipts)
            self.clients[key].arrive(floor - 1)

    def forget_idle(self) -> None:
        now = time.monotonic()
        for key, client in list(self.clients.items()):
            if client.held:
                client.heard = now
            elif now - client.heard > FORGET_SECONDS:
                for waiters in self.clients.pop(key).waiters.values():
                    for waiter in waiters:  # the calls before these died with their client
                        waiter.cancel()
