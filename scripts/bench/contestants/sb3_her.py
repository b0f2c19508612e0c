"""Stable-Baselines3's `HerReplayBuffer`, in process, with its defaults."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

ENVS = 20  # so that it fills quickly
_NAMES = {"observation": "obs", "achieved_goal": "achieved", "desired_goal": "goal"}


def sampler(workload, episode, reward_of):
    """`episode` has one episode's columns, and the buffer is filled with copies of it."""

    def box(name):
        return gym.spaces.Box(-np.inf, np.inf, *workload.fields[name])

    class Reaching(gym.Env):
        observation_space = gym.spaces.Dict({key: box(name) for key, name in _NAMES.items()})
        action_space = box("action")

        def compute_reward(self, achieved, goal, info):
            return reward_of(achieved, goal)

    spaces, length = (Reaching.observation_space, Reaching.action_space), len(episode["done"])
    rows = max(workload.held, 2 * ENVS * length)
    buffer = HerReplayBuffer(rows, *spaces, DummyVecEnv([Reaching]), "cpu", ENVS)
    for t in range(rows // ENVS):
        step = {name: column[[t % length] * ENVS] for name, column in episode.items()}
        obs = {key: step[name] for key, name in _NAMES.items()}
        next_obs = {key: step[f"next_{name}"] for key, name in _NAMES.items()}
        buffer.add(obs, next_obs, step["action"], step["reward"], step["done"], [{}] * ENVS)
    return lambda: buffer.sample(workload.batch)
