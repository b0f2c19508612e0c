"""A replay buffer for the off-policy algorithms of Stable-Baselines3."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key, flatten, label, nest
from raybuffer.core.rows.converting import cast, field_array, refusal
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import needs_extra, open_buffer
from raybuffer.integrations._steps import StepWriter, leaves

with needs_extra("sb3"):
    from gymnasium import spaces
    from stable_baselines3.common import buffers
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
    from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["ReplayBuffer"]


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class`, for plain and Dict observations.

    The keyword-only arguments go in `replay_buffer_kwargs`. `buffer` is a buffer, the name of a
    served one, or the spec of a new one; by default one of `buffer_size` rows is made, with an
    `NStep` view if `n_steps` is above 1. Rows have the fields that `gymnasium.record` writes.
    A served buffer that is not ready after `timeout` seconds raises `NotReady`.

    A pickle carries the rows, and loads as a buffer in this process even if they were served.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        buffer: rb.Buffer | rb.Handle | rb.Spec | str | None = None,
        n_steps: int | None = None,
        gamma: float = 0.99,
        timeout: float | None = 60,
    ) -> None:
        # Skips the direct base, which would allocate arrays of its own.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._timeout = checks.seconds("timeout", timeout)
        self._fields = _fields(observation_space, action_space, optimize_memory_usage)

        view = rb.Rows() if n_steps in (None, 1) else rb.NStep(n_steps or 0, gamma)
        capacity = max(checks.whole("buffer_size", buffer_size) // n_envs, 1) * n_envs
        seed = int(np.random.randint(2**31))  # so that the algorithm's seed fixes the draws
        self.buffer = open_buffer(buffer, rb.Spec(capacity, nest(self._fields), view, seed=seed))
        spec = self.buffer.spec
        self.buffer_size = max(spec.capacity // n_envs, 1)
        self._view = spec.view
        if isinstance(spec.view, rb.Window):
            raise rb.ConfigError(f"Stable-Baselines3 learns from Rows or NStep, not {spec.view}.")
        if n_steps is not None and spec.view != view:
            raise rb.ConfigError(f"n_steps asks for {view}, but the buffer's view is {spec.view}.")
        _check_schema(spec, self._fields)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Writes one step of each environment."""
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        given = leaves(step | {"terminated": done, "truncated": timed_out})
        rows = {key: self._conform(key, given.get(key)) for key in self._fields}
        ended = rows[("terminated",)] | rows[("truncated",)]
        rows[("terminated",)] = ended & ~rows[("truncated",)]
        self._steps.add(rows, ended)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A batch in the shapes and dtypes of Stable-Baselines3's own, normalised through `env`."""
        self.flush()
        batch = resolve(self.buffer.sample(batch_size, device="cpu", timeout=self._timeout))
        dones = batch["terminated"].bool()
        if not self.handle_timeout_termination:
            dones = dones | batch["truncated"].bool()
        actions = batch["action"].reshape(-1, self.action_dim)
        is_dict = isinstance(self.obs_shape, dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            self._observations(batch["obs"], env),
            (actions.float() if actions.is_floating_point() else actions).to(self.device),
            self._observations(batch["next_obs"], env),
            self._column(dones),
            self._column(self._rewards(batch["reward"], env)),
            self._column(batch.discounts) if isinstance(self._view, rb.NStep) else None,
        )

    def size(self) -> int:
        """The rows held, whoever wrote them, over `n_envs`: Stable-Baselines3 counts that way."""
        self.flush()
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        """Drops every row, other writers' too."""
        super().reset()
        self._steps.writer.cut()
        self.flush()
        resolve(self.buffer.clear())

    def flush(self) -> None:
        """Returns when every step so far can be read through `buffer`."""
        self._steps.writer.flush()

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """With `optimize_memory_usage`, `learn()` ends the last trajectory by assigning to this."""
        return _CutOnAssignment(self._steps.writer)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        state = {name: value for name, value in vars(self).items() if name != "_steps"}
        if not isinstance(self.buffer, rb.Buffer):
            with tempfile.TemporaryDirectory() as directory:
                resolve(self.buffer.save(Path(directory, "rows")))
                state["buffer"] = rb.Buffer.load(Path(directory, "rows"), limit=rb.Limit())
        return state

    @cached_property
    def _steps(self) -> StepWriter:
        return StepWriter(self.buffer, self.n_envs, self._timeout)

    def _conform(self, key: Key, value: Any) -> np.ndarray:
        field, array = self._fields[key], field_array(key, value)
        shape: Any = (self.n_envs, *field.shape)
        if array.size != math.prod(shape):
            raise refusal(key, f"a step has shape {array.shape}, but the spaces give {shape}")
        return cast(key, array, field.dtype).reshape(shape)

    def _observations(self, stored: Any, env: VecNormalize | None) -> Any:
        shapes: Any = self.obs_shape
        if not isinstance(shapes, dict):
            return self._tensor(self._normalize_obs(stored.reshape(-1, *shapes).numpy(), env))
        arrays = {name: stored[name].reshape(-1, *shape).numpy() for name, shape in shapes.items()}
        normalised: Any = self._normalize_obs(arrays, env)
        return {name: self._tensor(array) for name, array in normalised.items()}

    def _rewards(self, rewards: torch.Tensor, env: VecNormalize | None) -> torch.Tensor:
        if env is None:
            return rewards
        # VecNormalize's clip is meant for one reward, so a sum of n gets the room of n.
        view = self._view
        room = sum(view.gamma**k for k in range(view.n)) if isinstance(view, rb.NStep) else 1
        return torch.from_numpy(self._normalize_reward(rewards.numpy() / room, env)) * room

    def _tensor(self, array: Any) -> torch.Tensor:
        return self.to_torch(array, copy=False)

    def _column(self, values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1, 1).to(self.device, torch.float32)


@dataclasses.dataclass
class _CutOnAssignment:
    writer: rb.Writer

    def __setitem__(self, position: int, done: bool) -> None:
        self.writer.cut()


def _fields(obs: spaces.Space, action: spaces.Space, share_obs: bool) -> dict[Key, rb.Field]:
    outcome = {"reward": 0.0, "next_obs": obs, "terminated": False, "truncated": False}
    fields = flatten(rb.schema_of({"obs": obs, "action": action, **outcome}))
    for key in fields:
        if share_obs and key[0] == "next_obs":
            fields[key] = dataclasses.replace(fields[key], next_of=("obs", *key[1:]))
    return fields


def _check_schema(spec: rb.Spec, ours: dict[Key, rb.Field]) -> None:
    """Refuses a buffer of other fields now, rather than when learning starts."""
    theirs = flatten(spec.schema) if spec.schema else ours
    for key in sorted(ours.keys() | theirs.keys()):
        shapes = [f"shape {each[key].shape}" if key in each else "none" for each in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise rb.ConfigError(
                f'field "{label(key)}": the algorithm has {shapes[0]}, but the buffer {shapes[1]}.'
            )
