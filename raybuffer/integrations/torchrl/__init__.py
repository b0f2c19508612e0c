"""A replay buffer that TorchRL's collectors can fill and its losses can read."""

from raybuffer.integrations._common import needs_extra

with needs_extra("torchrl"):
    import torchrl  # noqa: F401  (it finds a buffer's methods by name, so nothing is derived)

from raybuffer.integrations.torchrl._buffer import ReplayBuffer
from raybuffer.integrations.torchrl._writing import schema_for

__all__ = ["ReplayBuffer", "schema_for"]
