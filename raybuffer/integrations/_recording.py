"""From what an environment returns to rows, for every kind of environment that `record` takes."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

import raybuffer as rb
from raybuffer.core.field import flatten, nest
from raybuffer.core.rows.converting import cast, field_array
from raybuffer.integrations._space_values import reader
from raybuffer.integrations._steps import Arrays

Spaces = tuple[gym.Space, gym.Space]  # of the observations and the actions
Outcome = tuple[Any, Any, Any]  # reward, terminated, truncated


class ResetNeeded(rb.Error, gym.error.ResetNeeded):
    """A step with no observation to start from."""

    def __init__(self, *_: Any) -> None:
        super().__init__(
            "Call reset() on the recording wrapper before step(), and after it has refused "
            "an observation."
        )


def step_schema(spaces: Spaces) -> dict[str, Any]:
    obs, action = spaces
    outcome = {"reward": 0.0, "next_obs": obs, "terminated": False, "truncated": False}
    return rb.schema_of({"obs": obs, "action": action, **outcome})


class RowMaker:
    """Makes the rows of an environment, of `envs` of them at once, or of one agent.

    `obs` is the observation that the next row starts at, and is empty while there is none.
    """

    def __init__(self, spaces: Spaces, schema: Any, envs: int | None = None) -> None:
        obs, action = spaces
        self._shape = () if envs is None else (envs,)
        # A reward has no space, so only the buffer's schema can ask for more than float32.
        reward, flag = flatten(schema).get(("reward",), rb.Field((), "float32")), np.dtype(bool)
        self._dtypes = {"reward": reward.dtype, "terminated": flag, "truncated": flag}
        self._read_obs = reader(obs, ("next_obs",), envs)
        self._read_first_obs = reader(obs, ("obs",), envs)
        self.read_action = reader(action, ("action",), envs)
        self.obs: Arrays = {}

    def restart(self, obs: Any) -> Arrays:
        """Begins at an observation that no step led to, and returns the one before."""
        before, self.obs = self.obs, {}
        self.obs = self._read_first_obs(obs)
        return before

    def advance(self, obs: Any) -> Arrays:
        """Moves on to a new observation, and returns the step's `obs` and `next_obs`."""
        before, self.obs = self.obs, {}  # if it is refused, no row may start at the old one
        after = self._read_obs(obs)
        self.obs = {("obs", *key[1:]): array for key, array in after.items()}
        return before | after

    def stay(self) -> Arrays:
        """As `advance`, to the observation that it is at."""
        return self.obs | {("next_obs", *key[1:]): array for key, array in self.obs.items()}

    def row(self, arrays: Arrays, outcome: Outcome) -> dict[str, Any]:
        for (name, dtype), value in zip(self._dtypes.items(), outcome, strict=True):
            array = cast((name,), field_array((name,), value), dtype)
            is_column = array.shape == (*self._shape, 1)
            arrays[(name,)] = array.reshape(self._shape) if is_column else array
        return nest(arrays)
