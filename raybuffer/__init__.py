"""A replay-buffer service for reinforcement learning, on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raybuffer.core.errors import (
    CheckpointError,
    ConfigError,
    DataLost,
    Error,
    NotReady,
    PlacementError,
    SchemaError,
)
from raybuffer.core.field import Field
from raybuffer.core.rows.inferring import schema_of
from raybuffer.core.spec import Disk, Limit, NStep, Prioritized, Queue, Rows, Spec, Uniform, Window
from raybuffer.core.stats import Stats
from raybuffer.core.views import Episodes, Group, Hindsight
from raybuffer.service.options import Checkpoints, Placement

if TYPE_CHECKING:
    from raybuffer.config.loading import Config, load_config
    from raybuffer.core.batch import Batch
    from raybuffer.core.buffer import Buffer
    from raybuffer.core.footprint import footprint
    from raybuffer.core.mixing.mix import mix
    from raybuffer.core.write.writer import Writer
    from raybuffer.service.cluster.launch import connect, serve
    from raybuffer.service.handle import Handle

# Loaded on first use, so that a shard never imports torch and a Buffer never imports Ray.
_LAZY = {
    "Batch": "core.batch",
    "Buffer": "core.buffer",
    "Config": "config.loading",
    "Handle": "service.handle",
    "Writer": "core.write.writer",
    "connect": "service.cluster.launch",
    "footprint": "core.footprint",
    "load_config": "config.loading",
    "mix": "core.mixing.mix",
    "serve": "service.cluster.launch",
}

__all__ = [
    "Batch",
    "Buffer",
    "CheckpointError",
    "Checkpoints",
    "Config",
    "ConfigError",
    "DataLost",
    "Disk",
    "Episodes",
    "Error",
    "Field",
    "Group",
    "Handle",
    "Hindsight",
    "Limit",
    "NStep",
    "NotReady",
    "Placement",
    "PlacementError",
    "Prioritized",
    "Queue",
    "Rows",
    "SchemaError",
    "Spec",
    "Stats",
    "Uniform",
    "Window",
    "Writer",
    "connect",
    "footprint",
    "load_config",
    "mix",
    "schema_of",
    "serve",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'raybuffer' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"raybuffer.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
