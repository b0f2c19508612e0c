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
from raybuffer.core.infer import schema_of
from raybuffer.core.spec import Disk, Limit, NStep, Prioritized, Queue, Rows, Spec, Uniform, Window
from raybuffer.core.stats import Stats
from raybuffer.service.options import Checkpoints, Placement

if TYPE_CHECKING:
    from raybuffer.core.batch import Batch
    from raybuffer.core.buffer import Buffer
    from raybuffer.core.footprint import footprint
    from raybuffer.core.writer import Writer
    from raybuffer.service.config import Config, load_config
    from raybuffer.service.handle import Handle
    from raybuffer.service.launch import connect, serve

# Loaded on first use, so that a shard never imports torch and a Buffer never imports Ray.
_LAZY = {
    "Batch": "core.batch",
    "Buffer": "core.buffer",
    "Config": "service.config",
    "Handle": "service.handle",
    "Writer": "core.writer",
    "connect": "service.launch",
    "footprint": "core.footprint",
    "load_config": "service.config",
    "serve": "service.launch",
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
    "Error",
    "Field",
    "Handle",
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
