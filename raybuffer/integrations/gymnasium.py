"""Records what a Gymnasium or PettingZoo environment does, as rows of a buffer."""

from __future__ import annotations

import sys
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

import raybuffer as rb
from raybuffer.core.checks import shown
from raybuffer.core.field import flatten, is_text
from raybuffer.core.rows.converting import refusal, to_array
from raybuffer.integrations._common import needs_extra, open_buffer
from raybuffer.integrations._steps import Arrays, differs, leaves

with needs_extra("gymnasium"):
    import gymnasium as gym
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

    from raybuffer.integrations._recording import (
        Outcome,
        ResetNeeded,
        RowMaker,
        Spaces,
        step_schema,
    )
    from raybuffer.integrations._space_values import reader

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv

__all__ = ["Recorder", "VectorRecorder", "record", "schema_for"]

_DEFAULT_CAPACITY = 1_000_000


def record(
    env: gym.Env | VectorEnv | ParallelEnv,
    buffer: Any = None,
    *,
    autoreset_mode: AutoresetMode | str | None = None,
    timeout: float | None = None,
) -> Any:
    """Wraps a single or vector environment, so that each step it really takes becomes a row.

    `buffer` is a buffer, the name of a served one, or the spec of a new one; None makes one of a
    million rows. The wrapper keeps it as `.buffer`, and its `flush()` and `close()` return when
    every step is stored. `autoreset_mode` is for a vector environment that does not declare its
    own. `timeout` is the writer's.

    In a PettingZoo parallel environment each agent's step is a row, with the field `agent`. There
    `buffer` may also be a dict or a function that gives each agent's buffer, or None to leave
    that agent out.
    """
    if isinstance(env, VectorEnv):
        default = rb.Spec(_DEFAULT_CAPACITY, schema_for(env))
        _refuse_shared_text(env)
        mode = _autoreset_mode(env, autoreset_mode)
        return VectorRecorder(env, open_buffer(buffer, default), mode, timeout)
    if autoreset_mode is not None:
        raise rb.ConfigError("autoreset_mode is for vector environments, but env is a single one.")
    if _has_agents(env):
        from raybuffer.integrations._pettingzoo import ParallelRecorder

        return ParallelRecorder(env, buffer, rb.Spec(_DEFAULT_CAPACITY), timeout)
    default = rb.Spec(_DEFAULT_CAPACITY, schema_for(env))
    return Recorder(env, open_buffer(buffer, default), timeout)


def schema_for(env: gym.Env | VectorEnv | ParallelEnv, agent: Any = None) -> dict[str, Any]:
    """The schema of the rows that `record` writes for this environment, or for one agent."""
    if _has_agents(env):
        from raybuffer.integrations._pettingzoo import agents_schema

        return agents_schema(env, agent)
    if agent is not None:
        raise rb.ConfigError("agent is for PettingZoo environments, but env is not one.")
    return step_schema(_spaces(env))


class _Recording:
    """What the wrappers of a single and a vector environment share."""

    buffer: rb.Buffer | rb.Handle

    def _start(self, env: Any, buffer: Any, streams: int | None, timeout: float | None) -> None:
        self.buffer, schema = buffer, schema_for(env)
        if any(None in field.shape for field in flatten(schema).values()):
            buffer._declare(schema)  # a first write would fix the sizes that it happened to have
        self._rows = RowMaker(_spaces(env), buffer.spec.schema or schema, streams)
        self._writer = buffer.writer(streams=streams, timeout=timeout)

    def flush(self) -> None:
        """Returns when every step so far is stored."""
        self._writer.flush()

    def _take(self, action: Any) -> Arrays:
        if not self._rows.obs:
            raise ResetNeeded
        return self._rows.read_action(action)

    def _write(self, arrays: Arrays, outcome: Outcome, **options: Any) -> None:
        try:
            self._writer.add(self._rows.row(arrays, outcome), **options)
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
        self._rows.restart(obs)
        self._ended = False
        self._writer.cut()
        return obs, info

    def step(self, action: Any) -> Any:
        taken = self._take(action)
        obs, reward, terminated, truncated, _ = result = self.env.step(action)
        seen = self._rows.advance(obs)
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
        before = self._rows.restart(obs)
        restarted = np.ones(self.num_envs, bool) if asked is None else to_array(asked).astype(bool)
        base = self.unwrapped
        if not isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            for key, array in before.items():  # native environments may ignore the mask
                restarted |= differs(array[None], self._rows.obs[key][None])[0]
        # Without shared memory, AsyncVectorEnv still autoresets after a manual reset.
        if not isinstance(base, AsyncVectorEnv) or base.shared_memory:
            self._over &= ~restarted
        self._writer.cut(restarted if before else None)  # after a refusal, each stream has a gap
        return obs, info

    def step(self, actions: Any) -> Any:
        taken = self._take(actions)
        obs, reward, terminated, truncated, info = result = self.env.step(actions)
        ended = np.logical_or(to_array(terminated), to_array(truncated)).reshape(self.num_envs)
        happened = ~self._over
        if self._mode is AutoresetMode.NEXT_STEP:
            self._over = ended
        seen = self._rows.advance(obs)
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            standing, self._rows.obs = self._rows.obs, {}  # as in `advance`
            seen, self._rows.obs = self._with_final_observations(seen, ended, info), standing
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


def _has_agents(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # whoever has such an environment has imported it
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv)


def _spaces(env: Any) -> Spaces:
    """The spaces of one environment's observations and actions."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    if isinstance(env, gym.Env):
        return env.observation_space, env.action_space
    raise rb.ConfigError(
        f"env must be a Gymnasium Env or VectorEnv, or a PettingZoo ParallelEnv, not {shown(env)}."
    )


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
