"""Small environments whose right answers are known, and ways to read a buffer back."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from raybuffer.core.verbs import resolve

NUMBER = spaces.Box(0, 1e6, (1,), np.float32)


class Counter(gym.Env):
    """Episode e counts up from `start + 100 e`. Even episodes terminate; odd ones are truncated.

    `steps` is what really happened: (obs, action, reward, next_obs, terminated, truncated).
    """

    def __init__(self, length=3, start=0):
        self.observation_space, self.action_space = NUMBER, spaces.Discrete(3)
        self.length, self.start, self.episode, self.steps = length, start, -1, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.count = self.start + 100 * self.episode
        return np.float32([self.count]), {}

    def step(self, action):
        self.count += 1
        ended, odd = self.count % 100 >= self.length, self.episode % 2 == 1
        flags = ended and not odd, ended and odd
        self.steps.append((self.count - 1, int(action), self.count / 2, self.count, *flags))
        return np.float32([self.count]), self.count / 2, *flags, {}


class Lock(gym.Env):
    """Three dials, of which the current one is observed. A wrong action ends the episode.

    Only the last dial pays, so an agent learns `VALUES` only if each sample's action, reward, next
    observation and end flag belong together.
    """

    CODE, GAMMA = (1, 0, 1), 0.7
    DIALS = np.eye(3, dtype=np.float32)
    VALUES = ((0, GAMMA**2), (GAMMA, 0), (0, 1))  # of each action at each dial

    def __init__(self, config=None):
        self.observation_space, self.action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dial = 0
        return self.DIALS[0].copy(), {}

    def step(self, action):
        is_right, is_last = bool(action == self.CODE[self.dial]), self.dial == 2
        self.dial = (self.dial + 1) % 3
        reward = float(is_right and is_last)
        return self.DIALS[self.dial].copy(), reward, is_last or not is_right, False, {}


def assert_learned_the_lock(values_of):
    values = values_of(torch.tensor(Lock.DIALS)).detach()
    np.testing.assert_allclose(values, Lock.VALUES, atol=0.1)


def contents(buffer):
    """Every stored row, oldest first, as a TensorDict."""
    return resolve(buffer.get(resolve(buffer.ids()))).data


def transitions(buffer):
    """Every stored row, in the form of `Counter.steps`."""
    data = contents(buffer)
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    return list(zip(*(data[name].reshape(-1).tolist() for name in names), strict=True))
