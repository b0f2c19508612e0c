"""The ring that a spec asks for."""

from raybuffer.core.memory.regions import Memory
from raybuffer.core.memory.table import State
from raybuffer.core.ring.ring import Ring
from raybuffer.core.samplers.queue import QueueRing
from raybuffer.core.spec import Spec


def open_ring(
    spec: Spec, memory: Memory, shard: int = 0, shards: int = 1, state: State | None = None
) -> Ring:
    kind = QueueRing if spec.sampler.takes_rows else Ring
    return kind(spec, memory, shard, shards, state)
