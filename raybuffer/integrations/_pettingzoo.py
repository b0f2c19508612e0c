"""Records a PettingZoo parallel environment. Each life of an agent is a stream of its own."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper
from pettingzoo.utils.wrappers import BaseParallelWrapper

import raybuffer as rb
from raybuffer.core.checks import seconds, shown, warn
from raybuffer.core.field import Key, flatten, is_text, label
from raybuffer.core.write.writer import Writer
from raybuffer.integrations._common import AGENT, open_buffer
from raybuffer.integrations._recording import Outcome, ResetNeeded, RowMaker, Spaces, step_schema
from raybuffer.integrations._steps import Arrays

_FROM_SPACES = ("obs", "action", "next_obs")


def agents_schema(env: Any, agent: Any = None) -> dict[str, Any]:
    """The schema of one agent's rows, or of every agent's if those are alike."""
    _require_parallel(env)
    known = _possible_agents(env) or list(getattr(env, "agents", ()))
    if agent is not None and _possible_agents(env) and agent not in known:
        raise rb.ConfigError(f"The environment has no agent {shown(agent)}, only {shown(known)}.")
    if agent is None and not known:
        raise rb.ConfigError("The environment has no possible_agents, so call its reset() first.")
    first, *others = known if agent is None else [agent]
    schema = _schema(_spaces(env, first))
    for other in others:
        ours, theirs = flatten(schema), flatten(_schema(_spaces(env, other)))
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                raise _unlike(key, other, theirs, f"agent {shown(first)}", ours)
    return schema


@dataclass
class _Life:
    """An agent, from its first observation until it ends or leaves."""

    rows: RowMaker
    identity: Arrays  # the field that says whose rows they are, if the buffer has it
    writer: Writer
    stream: int

    def write(self, arrays: Arrays, outcome: Outcome) -> None:
        self.writer.add(self.rows.row(arrays | self.identity, outcome), stream=self.stream)

    def cut(self) -> None:
        self.writer.cut(stream=self.stream)


class ParallelRecorder(BaseParallelWrapper):
    """A parallel environment that writes its agents' steps to `buffer`. `record` makes one."""

    def __init__(self, env: Any, buffer: Any, default: rb.Spec, timeout: float | None) -> None:
        _require_parallel(env)
        super().__init__(env)
        self._timeout = seconds("timeout", timeout)
        self._is_shared = not (isinstance(buffer, Mapping) or callable(buffer))
        self.buffer: Any = open_buffer(buffer, default) if self._is_shared else buffer
        self._numbers = {agent: number for number, agent in enumerate(_possible_agents(env))}
        self._connected: dict[str, rb.Buffer | rb.Handle] = {}
        self._chosen: dict[Any, rb.Buffer | rb.Handle | None] = {}
        self._chosen = {agent: self._buffer_of(agent) for agent in self._numbers}
        self._check_possible_agents()
        self._writers: dict[int, tuple[Any, Writer]] = {}  # by the id of the buffer, which it keeps
        self._streams = itertools.count()
        self._lives: dict[Any, _Life] = {}
        self._needs_reset = True

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, _ = result = self.env.reset(seed=seed, options=options)
        self._needs_reset = True
        while self._lives:
            self._lives.popitem()[1].cut()
        self._welcome(observations, ended=set())
        self._needs_reset = False
        return result

    def step(self, actions: Any) -> Any:
        if self._needs_reset:
            raise ResetNeeded
        if not isinstance(actions, Mapping):
            raise rb.ConfigError(f"actions must be a dict by agent, not {shown(actions)}.")
        lives = dict(self._lives)
        taken = {
            agent: life.rows.read_action(actions[agent])
            for agent, life in lives.items()
            if actions.get(agent) is not None
        }
        result = self.env.step(actions)
        try:
            self._record(lives, taken, *result[:4])
        except BaseException:
            for life in lives.values():
                with suppress(rb.Error):
                    life.cut()  # the environment moved on, and no sample may span the gap
            raise
        return result

    def flush(self) -> None:
        """Returns when every step so far is stored."""
        for _, writer in self._writers.values():
            writer.flush()

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self.env.close)
            for _, writer in self._writers.values():
                closing.callback(writer.close)

    def _record(
        self,
        lives: dict[Any, _Life],
        taken: dict[Any, Arrays],
        observations: Any,
        rewards: Any,
        terminations: Any,
        truncations: Any,
    ) -> None:
        """Every observation is read before any row is written, so a failed write needs no reset."""
        self._needs_reset = True
        ended = {agent for flags in (terminations, truncations) for agent in flags if flags[agent]}
        seen = {}
        for agent, life in lives.items():
            if observations.get(agent) is not None:
                seen[agent] = life.rows.advance(observations[agent])
            elif terminations.get(agent):  # its last reward counts, and its next_obs does not
                seen[agent] = life.rows.stay()
        staying = (seen.keys() - ended).intersection(self.env.agents)
        self._lives = {agent: life for agent, life in lives.items() if agent in staying}
        self._welcome(observations, ended)
        self._needs_reset = False

        for agent, life in lives.items():
            reward, is_whole = rewards.get(agent, 0.0), agent in taken and agent in seen
            if is_whole:
                flags = terminations.get(agent, False), truncations.get(agent, False)
                life.write(seen[agent] | taken[agent], (reward, *flags))
            elif np.any(reward):
                lacking = "an observation" if agent in taken else "an action"
                warn(f"A reward is not stored, because its agent's step lacks {lacking}.")
            if not is_whole or (agent not in staying and agent not in ended):
                life.cut()

    def _welcome(self, observations: Any, ended: set[Any]) -> None:
        """Begins a life for each agent that has none, and now has an observation to act on."""
        for agent in self.env.agents:
            if agent in self._lives or agent in ended or observations.get(agent) is None:
                continue
            if (buffer := self._buffer_of(agent)) is not None:
                life = self._new_life(agent, buffer)
                life.rows.restart(observations[agent])
                self._lives[agent] = life

    def _new_life(self, agent: Any, buffer: rb.Buffer | rb.Handle) -> _Life:
        spaces = _spaces(self.env, agent)
        if buffer.spec.schema is None:
            buffer._declare(_schema(spaces))
        schema = buffer.spec.schema
        identity = self._identity(agent, schema)
        if id(buffer) not in self._writers:
            self._writers[id(buffer)] = buffer, buffer.writer(timeout=self._timeout)
        writer = self._writers[id(buffer)][1]
        return _Life(RowMaker(spaces, schema), identity, writer, next(self._streams))

    def _buffer_of(self, agent: Any) -> rb.Buffer | rb.Handle | None:
        if self._is_shared:
            return self.buffer
        if agent in self._chosen:
            return self._chosen[agent]
        if isinstance(self.buffer, Mapping) and agent not in self.buffer:
            raise rb.ConfigError(
                f"buffer has no entry for agent {shown(agent)}. Give it one, or None to leave "
                f"that agent out."
            )
        chosen = self.buffer[agent] if isinstance(self.buffer, Mapping) else self.buffer(agent)
        if not isinstance(chosen, str):
            return None if chosen is None else open_buffer(chosen)
        if chosen not in self._connected:
            self._connected[chosen] = open_buffer(chosen)
        return self._connected[chosen]

    def _check_possible_agents(self) -> None:
        """Refuses now what would be refused at an agent's birth, and declares the schemas."""
        schemas: dict[int, tuple[Any, Any]] = {}
        for agent, buffer in self._chosen.items():
            if buffer is not None:
                if id(buffer) not in schemas:
                    own = _schema(_spaces(self.env, agent))
                    schemas[id(buffer)] = buffer, buffer.spec.schema or own
                self._identity(agent, schemas[id(buffer)][1])
        for buffer, schema in schemas.values():
            buffer._declare(schema)

    def _identity(self, agent: Any, schema: Any) -> Arrays:
        """The value of the field `agent` under a schema, once the agent's spaces fit that."""
        held, own = flatten(schema), flatten(_schema(_spaces(self.env, agent)))
        for key in own | held:
            if key[0] in _FROM_SPACES and not _fits(own.get(key), held.get(key)):
                raise _unlike(key, agent, own, "its buffer", held)
        if AGENT not in held:
            return {}
        if is_text(held[AGENT].dtype):
            return {AGENT: str(agent)}  # type: ignore[dict-item]
        if agent not in self._numbers:
            raise rb.ConfigError(
                f'field "agent" holds places in possible_agents, which lacks {shown(agent)}. '
                f'Declare it as Field((), "str").'
            )
        return {AGENT: np.array(self._numbers[agent])}


def _require_parallel(env: Any) -> None:
    if isinstance(env, AECEnv):
        raise rb.ConfigError(
            "env is a PettingZoo AEC environment, but record takes a parallel one. Make it with "
            "parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel(env)."
        )
    while isinstance(env, BaseParallelWrapper):
        env = env.env
    if isinstance(env, turn_based_aec_to_parallel_wrapper):
        raise rb.ConfigError(
            "turn_based_aec_to_parallel ignores every action but one at each step, so record would "
            "store steps that did not happen. Write each turn with writer.add(row, stream=agent)."
        )


def _possible_agents(env: Any) -> list[Any]:
    return list(getattr(env, "possible_agents", ()))


def _spaces(env: Any, agent: Any) -> Spaces:
    return env.observation_space(agent), env.action_space(agent)


def _schema(spaces: Spaces) -> dict[str, Any]:
    return step_schema(spaces) | {AGENT[0]: rb.Field((), "str")}


def _fits(own: rb.Field | None, held: rb.Field | None) -> bool:
    if own is None or held is None or len(own.shape) != len(held.shape):
        return False
    return all(size in (None, mine) for mine, size in zip(own.shape, held.shape, strict=True))


def _unlike(
    key: Key, agent: Any, fields: dict[Key, rb.Field], other: str, others: dict[Key, rb.Field]
) -> rb.ConfigError:
    def told(field: rb.Field | None) -> str:
        return "no such field" if field is None else f"{field.dtype.name} of shape {field.shape}"

    return rb.ConfigError(
        f'field "{label(key)}": agent {shown(agent)} has {told(fields.get(key))}, but {other} has '
        f"{told(others.get(key))}. Agents with unlike spaces need a buffer each: give record a "
        f"dict or a function from agent to buffer, and schema_for an agent."
    )
