"""Where a service runs and how it is checkpointed. Importing this loads no Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.ring.ids import MAX_SHARDS

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
MAX_REPLICAS = 2


@dataclass(frozen=True)
class Placement:
    """How many shards there are, and what each reserves. `group` is a placement group to use.

    With `replicas=2`, each shard's rows are on two nodes, and it reserves as much on both.
    """

    shards: int = 1
    cpus: float = 0
    gpus: float = 0
    strategy: Annotated[str, STRATEGIES] = "SPREAD"
    resources: Mapping[str, float] | None = None
    group: Any = field(default=None, metadata={"in_configs": False})
    replicas: int = 1

    def __post_init__(self) -> None:
        checks.normalize(
            self,
            shards=checks.whole("shards", self.shards, 1, MAX_SHARDS),
            cpus=checks.real("cpus", self.cpus),
            gpus=checks.real("gpus", self.gpus),
            strategy=checks.one_of("strategy", self.strategy, STRATEGIES),
            replicas=checks.whole("replicas", self.replicas),
        )
        if self.replicas > MAX_REPLICAS:
            raise ConfigError(
                f"replicas is {checks.shown(self.replicas)}, but at most {MAX_REPLICAS} are "
                f"supported: the shard, and one copy on another node."
            )
        if self.replicas > 1 and self.strategy == "STRICT_PACK":
            raise ConfigError(
                'replicas=2 needs two nodes, but strategy="STRICT_PACK" allows only one. '
                "Use another strategy, or replicas=1."
            )
        if self.gpus > 1 and not float(self.gpus).is_integer():
            raise ConfigError(f"gpus above 1 must be a whole number, not {self.gpus}.")
        if self.group is not None and not hasattr(self.group, "bundle_specs"):
            raise ConfigError(f"group must be a placement group, not {checks.shown(self.group)}.")
        if self.resources is None:
            return
        named = isinstance(self.resources, Mapping) and all(
            isinstance(name, str) for name in self.resources
        )
        if not named or {"CPU", "GPU", "memory", "bundle"} & set(self.resources):
            raise ConfigError(
                f"resources must map custom resources to amounts (CPUs and GPUs go in cpus and "
                f"gpus), not {checks.shown(self.resources)}."
            )
        amounts = {k: checks.positive(f"resource {k!r}", v) for k, v in self.resources.items()}
        checks.normalize(self, resources=amounts)

    @property
    def least_nodes(self) -> int:
        """The fewest nodes that it can be placed on. A caller's group has no use for `strategy`."""
        is_apart = self.strategy == "STRICT_SPREAD" and self.group is None
        return self.replicas * (self.shards if is_apart else 1)

    def __hash__(self) -> int:
        return hash((self.shards, self.cpus, self.gpus, self.strategy, self.replicas))


@dataclass(frozen=True)
class Checkpoints:
    """Writes a checkpoint into `directory` every so often, and keeps the newest `keep`."""

    directory: Any
    every_seconds: float = 300
    keep: int = 2

    def __post_init__(self) -> None:
        checks.normalize(
            self,
            directory=checks.path("directory", self.directory),
            every_seconds=checks.positive("every_seconds", self.every_seconds),
            keep=checks.whole("keep", self.keep),
        )
