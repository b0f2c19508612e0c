"""Records what a Gymnasium environment does, as rows of a buffer."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import numpy as np

import raybuffer as rb
from raybuffer.core.checks import shown
from raybuffer.core.field import flatten, is_text, nest
from raybuffer.core.rows.converting import cast, field_array, refusal, to_array
from raybuffer.integrations._common import needs_extra, open_buffer
from raybuffer.integrations._steps import Arrays, differs, leaves

with needs_extra("gymnasium"):
    import gymnasium as gym
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

    from raybuffer.integrations._space_values import reader

__all__ = ["Recorder", "VectorRecorder", "record", "schema_for"]

_DEFAULT_CAPACITY = 1_000_000


def record(
    env: gym.Env | VectorEnv,
    buffer: rb.Buffer | rb.Handle | rb.Spec | str | None = None,
    *,
    autoreset_mode: AutoresetMode | str | None = None,
    timeout: float | None = None,
) -> Any:
    """Wraps a single or vector environment, so that each step it really takes becomes a row.

    `buffer` is a buffer, the name of a served one, or the spec of a new one; None makes one of a
    million rows. The wrapper keeps it as `.buffer`, and its `flush()` and `close()` return when
    every step is stored. `autoreset_mode` is for a vector environment that does not declare its
    own. `timeout` is the writer's.
    """
    default = rb.Spec(_DEFAULT_CAPACITY, schema_for(env))
    if isinstance(env, VectorEnv):
        _refuse_shared_text(env)
        mode = _autoreset_mode(env, autoreset_mode)
        return VectorRecorder(env, open_buffer(buffer, default), mode, timeout)
    if autoreset_mode is not None:
        raise rb.ConfigError("autoreset_mode is for vector environments, but env is a single one.")
    return Recorder(env, open_buffer(buffer, default), timeout)


def schema_for(env: gym.Env | VectorEnv) -> dict[str, Any]:
    """The schema of the rows that `record` writes for this environment."""
    obs, action = _spaces(env)
    outcome = {"reward": 0.0, "next_obs": obs, "terminated": False, "truncated": False}
    return rb.schema_of({"obs": obs, "action": action, **outcome})


class _Recording:
    """What the two wrappers share: the writer, and the observation that the next row starts at."""

    buffer: rb.Buffer | rb.Handle

    def _start(self, env: Any, buffer: Any, streams: int | None, timeout: float | None) -> None:
        self.buffer = buffer
        self._shape = () if streams is None else (streams,)
        schema, (obs, action) = schema_for(env), _spaces(env)
        if any(None in field.shape for field in flatten(schema).values()):
            buffer._declare(schema)  # a first write would fix the sizes that it happened to have
        # A reward has no space, so only the buffer can ask for more than float32.
        reward = flatten(buffer.spec.schema or schema).get(("reward",), schema["reward"])
        flag = np.dtype(bool)
        self._dtypes = {"reward": reward.dtype, "terminated": flag, "truncated": flag}
        self._read_obs = reader(obs, ("next_obs",), streams)
        self._read_first_obs = reader(obs, ("obs",), streams)
        self._read_action = reader(action, ("action",), streams)
        self._obs: Arrays = {}
        self._writer = buffer.writer(streams=streams, timeout=timeout)

    def flush(self) -> None:
        """Returns when every step so far is stored."""
        self._writer.flush()

    def _restart(self, obs: Any) -> Arrays:
        """Begins at the observation of a reset, and returns the one before."""
        before, self._obs = self._obs, {}
        self._obs = self._read_first_obs(obs)
        return before

    def _require_reset(self) -> None:
        if not self._obs:
            raise _ResetNeeded(
                "Call reset() on the recording wrapper before step(), and after it has refused "
                "an observation."
            )

    def _advance(self, obs: Any) -> Arrays:
        """Moves on to a new observation, and returns the step's `obs` and `next_obs`."""
        before, self._obs = self._obs, {}  # if it is refused, no row may start at the old one
        after = self._read_obs(obs)
        self._obs = {("obs", *key[1:]): array for key, array in after.items()}
        return before | after

    def _write(self, arrays: Arrays, outcome: tuple[Any, Any, Any], **options: Any) -> None:
        try:
            for (name, dtype), value in zip(self._dtypes.items(), outcome, strict=True):
                array = cast((name,), field_array((name,), value), dtype)
                is_column = array.shape == (*self._shape, 1)
                arrays[(name,)] = array.reshape(self._shape) if is_column else array
            self._writer.add(nest(arrays), **options)
        except rb.Error:
            with suppress(rb.Error):
                self._writer.cut()  # the environment moved on, and no sample may span the gap
            raise


class Recorder(_Recording, gym.Wrapper):
    """A single environment that writes its steps to `buffer`. `record` makes one."""

    def __init__(self, env: gym.Env, buffer: rb.Buffer | rb.Handle, timeout: float | None) -> None:
        super().__init__(env)
        self._start(env, buffer, None, timeout)
        self._ended = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self._restart(obs)
        self._ended = False
        self._writer.cut()
        return obs, info

    def step(self, action: Any) -> Any:
        self._require_reset()
        taken = self._read_action(action)
        obs, reward, terminated, truncated, _ = result = self.env.step(action)
        seen = self._advance(obs)
        was_over, self._ended = self._ended, bool(terminated or truncated)
        if not was_over:  # or else this step was the reset of an Autoreset wrapper
            self._write(seen | taken, (reward, terminated, truncated))
        return result

    def close(self) -> None:
        try:
            self._writer.close()
        finally:
            self.env.close()


class VectorRecorder(_Recording, gym.vector.VectorWrapper):
    """A vector environment that writes one stream for each of its parts. `record` makes one."""

    def __init__(
        self,
        env: VectorEnv,
        buffer: rb.Buffer | rb.Handle,
        mode: AutoresetMode,
        timeout: float | None,
    ) -> None:
        super().__init__(env)
        self._start(env, buffer, env.num_envs, timeout)
        self._mode = mode
        self._read_final_obs = reader(env.single_observation_space, ("next_obs",), None)
        self._over = np.zeros(env.num_envs, bool)  # ended, and not yet reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        asked = (options or {}).get("reset_mask")  # now, because the environment pops it
        obs, info = self.env.reset(seed=seed, options=options)
        before = self._restart(obs)
        restarted = np.ones(self.num_envs, bool) if asked is None else to_array(asked).astype(bool)
        base = self.unwrapped
        if not isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            for key, array in before.items():  # native environments may ignore the mask
                restarted |= differs(array[None], self._obs[key][None])[0]
        # Without shared memory, AsyncVectorEnv still autoresets after a manual reset.
        if not isinstance(base, AsyncVectorEnv) or base.shared_memory:
            self._over &= ~restarted
        self._writer.cut(restarted if before else None)  # after a refusal, each stream has a gap
        return obs, info

    def step(self, actions: Any) -> Any:
        self._require_reset()
        taken = self._read_action(actions)
        obs, reward, terminated, truncated, info = result = self.env.step(actions)
        ended = np.logical_or(to_array(terminated), to_array(truncated)).reshape(self.num_envs)
        happened = ~self._over
        if self._mode is AutoresetMode.NEXT_STEP:
            self._over = ended
        seen = self._advance(obs)
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            standing, self._obs = self._obs, {}  # as in `_advance`
            seen, self._obs = self._with_final_observations(seen, ended, info), standing
        if happened.any():
            self._write(seen | taken, (reward, terminated, truncated), mask=happened)
        return result

    def close(self, **kwargs: Any) -> None:
        try:
            self._writer.close()
        finally:
            self.env.close(**kwargs)

    def _with_final_observations(self, seen: Arrays, ended: np.ndarray, info: Any) -> Arrays:
        seen = seen | {key: array.copy() for key, array in seen.items() if key[0] == "next_obs"}
        for index in np.flatnonzero(ended):
            try:
                final = info[index]["final_obs"] if type(info) is list else info["final_obs"][index]
            except KeyError:
                raise rb.ConfigError(
                    'Under SAME_STEP autoreset an episode must end with info["final_obs"], but '
                    "this one did not. Is autoreset_mode right?"
                ) from None
            for key, value in self._read_final_obs(final).items():
                if seen[key].dtype != object and value.size != seen[key][index].size:
                    raise refusal(key, f'info["final_obs"] has another shape, {value.shape}')
                seen[key][index] = value
        return seen


class _ResetNeeded(rb.Error, gym.error.ResetNeeded):
    """A step with no observation to start from."""


def _spaces(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    """The spaces of one environment's observations and actions."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    if isinstance(env, gym.Env):
        return env.observation_space, env.action_space
    raise rb.ConfigError(f"env must be a Gymnasium Env or VectorEnv, not {shown(env)}.")


def _refuse_shared_text(env: VectorEnv) -> None:
    """Gymnasium reads text out of shared memory once, before there is any."""
    base = env.unwrapped
    if not isinstance(base, AsyncVectorEnv) or not base.shared_memory:
        return
    is_stale = any(isinstance(value, str) for value in leaves(base.observations).values())
    if is_stale and any(is_text(field.dtype) for field in flatten(schema_for(env)).values()):
        raise rb.ConfigError(
            "With shared memory, AsyncVectorEnv returns the same wrong text at every step. "
            "Make it with shared_memory=False."
        )


def _autoreset_mode(env: VectorEnv, given: AutoresetMode | str | None) -> AutoresetMode:
    # The attribute comes first, because vector environments of one class share their metadata.
    mode = given or getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode is None:
        warnings.warn(
            f"{env} declares no autoreset mode, so Gymnasium's default of NEXT_STEP is assumed. "
            f"Pass autoreset_mode to record().",
            stacklevel=3,
        )
        return AutoresetMode.NEXT_STEP
    try:
        return AutoresetMode(mode)
    except ValueError:
        modes = ", ".join(repr(each.value) for each in AutoresetMode)
        raise rb.ConfigError(f"autoreset_mode must be one of {modes}, not {shown(mode)}.") from None
