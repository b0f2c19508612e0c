"""All that a client needs from Ray. A simulation offers the same without it."""

from collections.abc import Callable
from typing import Any, Protocol

from raybuffer.service.carriers import Carrier
from raybuffer.service.shared_memory import Whereabouts


class Link(Protocol):
    service: str  # its token
    shards: int

    def check(self) -> None:
        """Raises Closed if this process can no longer use the cluster."""

    def is_up(self, shard: int) -> bool:
        """False while the shard is known to be restarting. It makes no call."""

    async def connect(self, shard: int) -> Carrier:
        """Waits for the shard's process. Raises Closed if there will never be one."""

    async def leads_to(self, shard: int, carrier: Carrier) -> bool:
        """False if that goes to a process that Ray has replaced, which may run on in silence."""

    async def whereabouts(self, shard: int, gpu: str | None) -> Whereabouts | str | None: ...

    def run(self, shard: int, job: bytes, on_failure: Callable[[Any], None] | None) -> Any:
        """Has a shard lead a pickled `Job`, again after a crash if need be. Gives a ref.

        If the ref fails, as by `ray.cancel`, some thread gives `on_failure` the error.
        """

    def put(self, value: Any) -> Any:
        """Gives a ref."""

    def silence(self, ref: Any) -> None:
        """Keeps Ray from reporting the ref's error if the ref is dropped unread."""

    def ready(self, refs: list[Any], seconds: float = 0) -> list[Any]:
        """Those of the refs that have their value or their error. It waits that long for all."""

    def safe(self, refs: list[Any]) -> list[Any]:
        """Those that are ready and, if shards have replicas, would outlive their shard's node."""
