"""A replay buffer for RLlib's DQN and SAC, on the new API stack."""

from raybuffer.integrations._common import needs_extra

with needs_extra("rllib"):
    import ray.rllib  # noqa: F401

from raybuffer.integrations.rllib._buffer import EpisodeReplayBuffer
from raybuffer.integrations.rllib._config import use_raybuffer

__all__ = ["EpisodeReplayBuffer", "use_raybuffer"]
