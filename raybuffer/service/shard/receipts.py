"""The results of each client's latest changes, so that a repeated call is not applied again."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A client that is silent for this long is forgotten. A repeat comes within seconds of a restart.
FORGET_SECONDS = 600


class Ticket(NamedTuple):
    """Names a change."""

    client: int
    first: int  # the number of its call's first request
    number: int


@dataclass
class Account:
    first: int = 0  # of the client's latest call
    receipts: dict[int, bytes] = field(default_factory=dict)
    heard: float = field(default_factory=lambda: time.monotonic())


class Receipts:
    def __init__(self) -> None:
        self.accounts: dict[int, Account] = {}

    def account(self, client: int, first: int) -> Account:
        """A newer call shows that the client has the results of the earlier ones."""
        account = self.accounts.get(client)
        if account is None or first > account.first:
            account = self.accounts[client] = Account(first)
        account.heard = time.monotonic()
        return account

    def keep(self, ticket: Ticket, receipt: bytes) -> None:
        self.account(ticket.client, ticket.first).receipts[ticket.number] = receipt

    def summary(self) -> dict[int, Any]:
        return {client: (each.first, each.receipts) for client, each in self.accounts.items()}

    def restore(self, summary: dict[int, Any]) -> None:
        self.accounts = {client: Account(*each) for client, each in summary.items()}

    def forget_silent(self, connected: Any) -> None:
        since = time.monotonic() - FORGET_SECONDS
        accounts = self.accounts.items()
        self.accounts = {k: v for k, v in accounts if v.heard > since or k in connected}
