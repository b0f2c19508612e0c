"""Keeping a handle's writes behind its earlier reads, whose Ray calls are slower than a socket."""

from typing import Any

from raybuffer.service.client.client import Client


class EarlierReads:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._refs: dict[Any, float] = {}  # each with how long a write waits for it

    def add(self, ref: Any, seconds: float) -> Any:
        self._refs[ref] = seconds
        self._client.linger(self._forget_ready)
        return ref

    def let_pass(self, least: float = 0) -> None:
        """Waits, only once for each, for the reads that are worth more than `least` seconds."""
        link = self._client.link
        if refs := {ref: seconds for ref, seconds in self._refs.copy().items() if seconds > least}:
            if pending := refs.keys() - link.ready(list(refs)):
                link.ready(list(pending), max(refs[ref] for ref in pending))
            for ref in refs:
                self._refs.pop(ref, None)

    def _forget_ready(self) -> None:
        """A ref that is held keeps its value in Ray's memory."""
        if self._client.ended is not None:
            self._refs.clear()
        for ref in self._client.link.ready(list(self._refs)) if self._refs else ():
            self._refs.pop(ref, None)
        if self._refs:
            self._client.linger(self._forget_ready)
