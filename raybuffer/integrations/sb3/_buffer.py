"""The methods of Stable-Baselines3's replay buffers, over a buffer or a handle."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key, flatten, label, nest
from raybuffer.core.rows.converting import cast, field_array, refusal, to_array
from raybuffer.core.spec import View
from raybuffer.core.tensors import torch_dtype
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import open_buffer
from raybuffer.integrations._steps import Arrays, StepWriter, leaves
from raybuffer.integrations.sb3 import _settings as settings

_CPU = torch.device("cpu")
_UNSAVED = ("_steps", "_discrete", "_dtypes", "_is_compared")


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class`, for plain and Dict observations.

    The keyword-only arguments go in `replay_buffer_kwargs`. `buffer` is a buffer, the name of a
    served one, or the spec of a new one; by default one of `buffer_size` rows is made, with an
    `NStep` view if `n_steps` is above 1. `gamma` is the model's unless it is given. Rows have the
    fields that `gymnasium.record` writes. A served buffer that is not ready after `timeout`
    seconds raises `NotReady`.

    A pickle carries the rows, and loads as a buffer in this process even if they were served.
    """

    _is_compared = False  # with the settings of the model that samples it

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
        gamma: float | None = None,
        timeout: float | None = 60,
    ) -> None:
        options = optimize_memory_usage, handle_timeout_termination, timeout
        self._describe(buffer_size, observation_space, action_space, device, n_envs, *options)
        n_steps = None if n_steps is None else checks.whole("n_steps", n_steps)
        gamma = None if gamma is None else checks.real("gamma", gamma, 0, 1)
        view = settings.view_for(n_steps, gamma) if buffer is None else rb.Rows()
        self._open(buffer, view, partial(settings.check_view, n_steps, gamma), {})

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Writes one step of each environment. Their number may change, as it can after a load."""
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        rows = self._conform(step | {"terminated": done, "truncated": timed_out}, len(infos))
        if len(infos) != self.n_envs:
            self._regroup(len(infos))
        # Where time limits are not handled, the library looks at `done` alone.
        ended = rows[("terminated",)] | (timed_out & bool(self.handle_timeout_termination))
        rows[("truncated",)] = ended & timed_out
        rows[("terminated",)] = ended & ~timed_out
        self._write(rows, ended, infos)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A batch in the shapes and dtypes of Stable-Baselines3's own, normalised through `env`."""
        return self._samples(self._batch(batch_size), env)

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
        state = {name: value for name, value in vars(self).items() if name not in _UNSAVED}
        if not isinstance(self.buffer, rb.Buffer):
            with tempfile.TemporaryDirectory() as directory:
                resolve(self.buffer.save(Path(directory, "rows")))
                state["buffer"] = rb.Buffer.load(Path(directory, "rows"), limit=rb.Limit())
        return state

    @cached_property
    def _steps(self) -> StepWriter:
        return StepWriter(self.buffer, self.n_envs, self._timeout)

    @cached_property
    def _discrete(self) -> list[Key]:
        """The parts of an observation to which the library gives an axis of size 1."""
        parts = leaves(self.observation_space).items()
        return [path for path, space in parts if isinstance(space, spaces.Discrete)]

    @cached_property
    def _dtypes(self) -> dict[Key, torch.dtype]:
        return {key: torch_dtype(field.dtype) for key, field in self._fields.items()}

    def _describe(
        self,
        buffer_size: int,
        obs_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str,
        n_envs: int,
        optimize_memory_usage: bool,
        handle_timeout_termination: bool,
        timeout: float | None,
    ) -> None:
        """Begins a constructor. It skips the direct bases, which would allocate their arrays."""
        buffer_size = checks.whole("buffer_size", buffer_size)
        buffers.BaseBuffer.__init__(self, buffer_size, obs_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._timeout = checks.seconds("timeout", timeout)
        self._fields = _fields(obs_space, action_space, optimize_memory_usage)

    def _open(
        self, buffer: Any, view: View, check_view: Callable[[View], None], more: dict[Key, rb.Field]
    ) -> None:
        """Ends a constructor. `view` is for a new buffer, and `more` has fields beside a step's."""
        fields, capacity = (
            self._fields | more,
            max(self.buffer_size // self.n_envs, 1) * self.n_envs,
        )
        seed = int(np.random.randint(2**31))  # so that the algorithm's seed fixes the draws
        self.buffer = open_buffer(buffer, rb.Spec(capacity, nest(fields), view, seed=seed))
        spec = self.buffer.spec
        self.buffer_size = max(spec.capacity // self.n_envs, 1)
        self._view = spec.view
        check_view(spec.view)
        settings.check_fields(spec, fields)
        if self.optimize_memory_usage:  # which a schema inferred from the first write would not do
            self.buffer._declare(nest(fields))
        if (model := settings.calling_model()) is not None:
            settings.warn_of_differences(model, spec)
            self._is_compared = True

    def _write(self, rows: Arrays, ended: np.ndarray, infos: list[dict[str, Any]]) -> None:
        self._steps.add(rows, ended)

    def _regroup(self, n_envs: int) -> None:
        """Goes on with another number of environments, whose trajectories start now."""
        steps = StepWriter(self.buffer, n_envs, self._timeout)
        if "_steps" in vars(self):
            self._steps.writer.close()
        self._steps, self.n_envs = steps, n_envs
        self.buffer_size = max(self.buffer.spec.capacity // n_envs, 1)
        held = self.size()
        self.pos, self.full = held % self.buffer_size, held >= self.buffer_size

    def _conform(self, step: dict[str, Any], n_envs: int) -> Arrays:
        given, rows = leaves(step), {}
        for key, field in self._fields.items():
            if key not in given:
                raise refusal(key, "it is missing")
            array, shape = field_array(key, given.pop(key)), (n_envs, *field.shape)
            if array.shape != shape:
                array = _reshaped(key, array, shape)
            rows[key] = cast(key, array, field.dtype)
        for key in given:
            checks.warn(f'"{label(key)}" is not in the observation space, so it is not stored.')
        return rows

    def _batch(self, batch_size: int) -> rb.Batch:
        self.flush()
        if not self._is_compared:  # it was loaded, or made apart from its model
            if (model := settings.calling_model()) is not None:
                settings.warn_of_differences(model, self.buffer.spec)
            self._is_compared = True
        device = None if self.buffer._spec.storage == "cpu" else "cpu"
        options: dict[str, Any] = {"device": device, "timeout": self._timeout}
        return resolve(self.buffer.sample(batch_size, view=self._view_now(), **options))

    def _samples(self, batch: rb.Batch, env: VecNormalize | None) -> Any:
        """Each call of torch costs as much as copying a small field, so it makes few."""
        dones, discounts = self._field(batch, ("terminated",)), batch.discounts
        if not self.handle_timeout_termination:
            dones = dones | self._field(batch, ("truncated",))
            discounts = None if discounts is None else discounts * ~dones
        actions = self._field(batch, ("action",))
        if actions.ndim != 2:
            actions = actions.reshape(-1, self.action_dim)
        if actions.dtype is torch.float64:  # the library narrows that, and no other dtype
            actions = actions.float()
        is_dict = isinstance(self.obs_shape, dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            self._observations(batch, "obs", env),
            self._placed(actions),
            self._observations(batch, "next_obs", env),
            self._column(dones),
            self._column(self._rewards(batch, env)),
            None if discounts is None else self._column(discounts),
        )

    def _view_now(self) -> View:
        """Until n steps have been taken, samples span those that have, as the library's own do."""
        view, taken = self._view, self.buffer_size if self.full else self.pos
        if not isinstance(view, rb.NStep) or not 0 < taken < view.n:
            return view
        if self.buffer.spec.sampler.serves_other_views:
            return dataclasses.replace(view, n=min(max(self.size(), 1), view.n))
        if not resolve(self.buffer.stats()).drawable:
            self._steps.writer.cut()
            self.flush()
        return view

    def _field(self, batch: rb.Batch, key: Key) -> torch.Tensor:
        """A field in the dtype of its space, whatever a given buffer stores."""
        if (stored := batch._fields[key]).dtype is self._dtypes[key]:
            return stored
        return torch.from_numpy(cast(key, to_array(stored), self._fields[key].dtype))

    def _observations(self, batch: rb.Batch, name: str, env: VecNormalize | None) -> Any:
        parts = {key[1:]: self._field(batch, key) for key in self._fields if key[0] == name}
        for path in self._discrete:
            parts[path] = parts[path][:, None]
        if env is not None:
            arrays = {path: part.numpy() for path, part in parts.items()}
            arrays = leaves(self._normalize_obs(arrays[()] if () in arrays else nest(arrays), env))
            parts = {path: torch.from_numpy(array) for path, array in arrays.items()}
        if self.device != _CPU:
            parts = {path: part.to(self.device) for path, part in parts.items()}
        return parts[()] if () in parts else nest(parts)

    def _rewards(self, batch: rb.Batch, env: VecNormalize | None) -> torch.Tensor:
        rewards = self._field(batch, ("reward",))
        if env is None:
            return rewards
        # VecNormalize's clip is meant for one reward, so a sum of k gets the room of k.
        room: Any = 1
        if isinstance(view := self._view, rb.NStep):
            assert batch._steps is not None
            room = np.cumsum(view.gamma ** np.arange(view.n))[batch._steps - 1]
        return torch.from_numpy(self._normalize_reward(rewards.numpy() / room, env) * room)

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.device == _CPU else tensor.to(self.device)

    def _column(self, values: torch.Tensor) -> torch.Tensor:
        return self._placed(torch.from_numpy(values.numpy().astype(np.float32).reshape(-1, 1)))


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


def _reshaped(key: Key, array: np.ndarray, shape: Any) -> np.ndarray:
    """Adds or drops axes of size 1, or unflattens. Any other reshape would shuffle the values."""
    size = math.prod(shape)
    forms = shape, (shape[0], math.prod(shape[1:])), (size,)
    if [n for n in array.shape if n != 1] not in ([n for n in form if n != 1] for form in forms):
        raise refusal(
            key, f"a step has shape {array.shape}, but the spaces and {shape[0]} infos give {shape}"
        )
    return array.reshape(shape)
