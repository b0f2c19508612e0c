"""Setting up an algorithm that accepts only RLlib's own buffer types, as SAC does."""

from typing import Any, TypeVar

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.utils import force_list

from raybuffer.core import checks
from raybuffer.integrations.rllib._buffer import EpisodeReplayBuffer

Config = TypeVar("Config", DQNConfig, SACConfig)

# A type that passes SAC's check, and a request not to make it.
_NO_BUFFER = {"type": "EpisodeReplayBuffer", "no_local_replay_buffer": True}


def use_raybuffer(config: Config, **options: Any) -> Config:
    """Has a SAC or DQN config use `EpisodeReplayBuffer(**options)`, and returns the config.

    Without `buffer`, the config's capacity, alpha and beta carry over. Call this after any
    `config.callbacks(on_algorithm_init=...)`, which would replace the callback that it adds.
    """
    checks.instance("config", config, DQNConfig, SACConfig)
    before = config.replay_buffer_config
    names = () if options.get("buffer") is not None else ("capacity", "alpha", "beta")
    kept = {name: before[name] for name in names if name in before}
    config.replay_buffer_config = kept | options | _NO_BUFFER
    callbacks: Any = force_list(config.callbacks_on_algorithm_init)
    others: list[Any] = [callback for callback in callbacks if callback is not _install]
    return config.callbacks(on_algorithm_init=[_install, *others])


def _install(*, algorithm: Any, **_: Any) -> None:
    config = algorithm.config.replay_buffer_config
    options = {name: value for name, value in config.items() if name not in _NO_BUFFER}
    algorithm.local_replay_buffer = EpisodeReplayBuffer(algorithm=algorithm, **options)
