"""The ring that a spec's sampler asks for."""

from raybuffer.core.errors import ConfigError
from raybuffer.core.memory.regions import Memory
from raybuffer.core.memory.table import State
from raybuffer.core.ring.ring import Ring
from raybuffer.core.samplers.consumed import ConsumedRing
from raybuffer.core.samplers.prioritized import PrioritizedRing
from raybuffer.core.samplers.queue import QueueRing
from raybuffer.core.samplers.uniform import UniformRing
from raybuffer.core.spec import Prioritized, Queue, Spec, Uniform

_RINGS = {Uniform: UniformRing, Prioritized: PrioritizedRing, Queue: QueueRing}


def consumed(ring: Ring, consumer: str) -> ConsumedRing:
    """The same ring, for a call that was checked against a spec with this consumer."""
    if not isinstance(ring, ConsumedRing) or consumer not in (ring.spec.sampler.consumers or ()):
        raise ConfigError(f"The buffer was reset, and no longer has the consumer {consumer!r}.")
    return ring


def open_ring(
    spec: Spec, memory: Memory, shard: int = 0, shards: int = 1, state: State | None = None
) -> Ring:
    kind = next(_RINGS[each] for each in type(spec.sampler).__mro__ if each in _RINGS)
    return (ConsumedRing if spec.sampler.consumers else kind)(spec, memory, shard, shards, state)
