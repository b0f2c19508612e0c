"""What the tests of RLlib's adapter share."""

import numpy as np
from ray.rllib.connectors.connector_v2 import ConnectorV2

TYPE = "raybuffer.integrations.rllib.EpisodeReplayBuffer"


def extra(episodes, name):
    return np.array([episode.get_extra_model_outputs(name, 0) for episode in episodes])


def small(config, env, **training):
    """Each `train()` takes 30 steps, and learns from the tenth."""
    return (
        config.environment(env)
        .training(
            train_batch_size_per_learner=16, num_steps_sampled_before_learning_starts=10, **training
        )
        .rl_module(model_config={"fcnet_hiddens": [8], "head_fcnet_hiddens": [8]})
        .reporting(min_sample_timesteps_per_iteration=30, min_time_s_per_iteration=0)
        .debugging(seed=0, log_sys_usage=False)
    )


def spy(owner, name):
    """A list that gains the arguments of each call of a method."""
    calls, method = [], getattr(owner, name)
    setattr(owner, name, lambda *a, **k: (calls.append((a, k)), method(*a, **k))[1])
    return calls


class Idle(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch
