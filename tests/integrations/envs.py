"""An environment whose every step can be recognised, and ways to read a buffer back."""

import gymnasium as gym
import numpy as np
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


def contents(buffer):
    """Every stored row, oldest first, as a TensorDict."""
    return resolve(buffer.get(resolve(buffer.ids()))).data


def transitions(buffer):
    """Every stored row, in the form of `Counter.steps`."""
    data = contents(buffer)
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    return list(zip(*(data[name].reshape(-1).tolist() for name in names), strict=True))
