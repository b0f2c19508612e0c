"""Which nodes have a shard's current copies, and all that replication needs from Ray."""

import asyncio
import logging
from typing import NamedTuple, Protocol

from raybuffer.service.carriers import Carrier

logger = logging.getLogger("raybuffer")


class Roster(NamedTuple):
    """Each of its nodes has every change that was acknowledged. Any new roster is a new epoch."""

    epoch: int = 0
    nodes: tuple[str, ...] = ()

    def followed_by(self, *nodes: str) -> "Roster":
        return Roster(self.epoch + 1, nodes)

    def besides(self, node: str) -> list[str]:
        return [each for each in self.nodes if each != node]


class Arbiter(Protocol):
    """Ray's head, as one process of a shard sees it. A simulation offers the same without Ray.

    Every answer comes from the head, so a node that is cut off gets none.
    """

    node: str  # this process's

    async def roster(self) -> Roster:
        """The latest."""

    async def enter(self, roster: Roster) -> bool:
        """False if another process has entered one for that epoch."""

    async def is_alive(self, node: str) -> bool: ...

    async def spare_node(self) -> str | None:
        """Another living node that has room reserved for the shard."""

    async def has_replica(self, node: str) -> bool:
        """Whether a replica's process runs there, or is about to. None is ever restarted."""

    async def start_replica(self, node: str) -> None:
        """Unless there is one."""

    async def end_replica(self, node: str) -> None:
        """Its keeper goes on holding its files."""

    async def connect(self, node: str) -> Carrier:
        """Waits for the replica there. Raises Closed if there is none."""

    def resign(self) -> None:
        """Ends this process."""


async def enter_or_step_down(arbiter: Arbiter, roster: Roster, shard: int) -> None:
    """A node that Ray has given up for dead may run on, and must then change nothing."""
    if not (await arbiter.is_alive(arbiter.node) and await arbiter.enter(roster)):
        await step_down(arbiter, shard)


async def step_down(arbiter: Arbiter, shard: int) -> None:
    """Never returns. If this is the rightful process after all, Ray starts another."""
    logger.warning("Shard %d ends here: Ray has given its node up, or it has a successor.", shard)
    arbiter.resign()
    await asyncio.get_running_loop().create_future()
