"""Replay buffers for the off-policy algorithms of Stable-Baselines3."""

from raybuffer.integrations._common import needs_extra

with needs_extra("sb3"):
    import stable_baselines3  # noqa: F401

from raybuffer.integrations.sb3._buffer import ReplayBuffer
from raybuffer.integrations.sb3._her import HerReplayBuffer

__all__ = ["HerReplayBuffer", "ReplayBuffer"]
