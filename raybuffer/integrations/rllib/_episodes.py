"""From RLlib's episode chunks to rows, and from a batch's columns back to episodes."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
import tree
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import unbatch

import raybuffer as rb
from raybuffer.core.checks import shown
from raybuffer.core.field import Key, flatten, is_text, nest
from raybuffer.core.rows.checking import many_values
from raybuffer.core.rows.inferring import infer_schema
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import AGENT
from raybuffer.integrations.rllib._values import dict_keys, refuse_torn, some_steps, stacked

# An episode that its runner abandoned never says so. Past this many, the stalest is cut.
MAX_OPEN_EPISODES = 65_536

Module = str | None
SINGLE: Final = None  # stands for the module of a single agent's episodes, which name none


class Piece(NamedTuple):
    """One agent's part of a chunk."""

    episode: str
    agent: Any  # None in a single agent's episode
    steps: SingleAgentEpisode


class Transitions(NamedTuple):
    """One module's samples: the columns that RLlib's losses read, and whose step each was."""

    columns: dict[str, Any]
    agents: list[Any]


class Arrival:
    """The chunks of one call, sorted by the module that each agent belongs to."""

    def __init__(self, episodes: Any) -> None:
        self.pieces: dict[Module, list[Piece]] = {}
        self._ended: list[str] = []  # where an agent may have left earlier, or without a flag
        for episode in episodes if isinstance(episodes, list | tuple) else [episodes]:
            if isinstance(episode, SingleAgentEpisode):
                self._add(SINGLE, Piece(episode.id_, None, episode))
            elif isinstance(episode, MultiAgentEpisode):
                for agent, steps in episode.agent_episodes.items():
                    self._add(episode.module_for(agent), Piece(episode.id_, agent, steps))
                if episode.is_done:
                    self._ended.append(episode.id_)
            else:
                raise rb.SchemaError(
                    f"The buffer takes SingleAgentEpisodes or MultiAgentEpisodes, not "
                    f"{shown(episode)}. Nothing was stored."
                )

    def write(
        self, writers: Mapping[Module, EpisodeWriter], priorities: Mapping[Module, float]
    ) -> None:
        """Returns once every step is stored."""
        ready = [
            (module, piece, writers[module].rows(piece))
            for module, pieces in self.pieces.items()
            for piece in pieces
        ]
        for module, _, rows in ready:  # a refusal must come before the first is stored
            writers[module].check(rows)
        results = [writers[m].store(piece, rows, priorities.get(m)) for m, piece, rows in ready]
        for writer in writers.values():
            results += [cut for episode in self._ended for cut in writer.cut(episode)]
        for result in results:
            resolve(result)

    def _add(self, module: Module, piece: Piece) -> None:
        if len(piece.steps):
            self.pieces.setdefault(module, []).append(piece)


class EpisodeWriter:
    """Stores one module's pieces, and joins those that continue one another into one stream."""

    def __init__(self, buffer: rb.Buffer | rb.Handle, timeout: float | None) -> None:
        self.buffer, self._timeout = buffer, timeout
        # By episode, then by agent and next step: the piece after a lost one starts a new stream.
        self._streams: dict[str, dict[tuple[Any, int], str]] = {}
        self.dicts: set[Key] = set()  # the groups of fields that came as dicts
        self.agents: dict[str, Any] = {}  # by their text, the agents' ids that are not text

    def check(self, rows: dict[str, Any]) -> None:
        if self.buffer.spec.schema is None:
            self.buffer._declare(_schema(rows))
        self.buffer._fit(rows, (-1,), partial(many_values, rows=rows, axes=1))

    def store(self, piece: Piece, rows: dict[str, Any], priority: float | None) -> Any:
        steps, streams = piece.steps, self._streams.pop(piece.episode, {})
        stream = streams.pop((piece.agent, steps.t_started), None) or uuid.uuid4().hex
        priorities = None if priority is None else np.full(len(steps), priority)
        try:
            stored = self.buffer.store(rows, priorities, stream=stream, timeout=self._timeout)
            if not steps.is_done:
                streams[piece.agent, steps.t] = stream
        finally:
            if streams:
                self._streams[piece.episode] = streams
        if len(self._streams) > MAX_OPEN_EPISODES:
            self.cut(next(iter(self._streams)))
        return stored

    def cut(self, episode: str) -> list[Any]:
        """Ends an episode's open streams, so that their last steps can be drawn."""
        return [self.buffer.cut(stream) for stream in self._streams.pop(episode, {}).values()]

    def rows(self, piece: Piece) -> dict[str, Any]:
        rows, schema = self._rows(piece.steps), self.buffer.spec.schema
        if piece.agent is not None and (schema is None or AGENT[0] in schema):
            rows[AGENT[0]] = [str(piece.agent)] * len(piece.steps)
            if not isinstance(piece.agent, str):
                self.agents[str(piece.agent)] = piece.agent
        return rows

    def _rows(self, chunk: SingleAgentEpisode) -> dict[str, Any]:
        obs, action = chunk.get_observations(), chunk.get_actions()
        if not chunk.is_numpy:
            obs, action = stacked(("obs",), obs), stacked(("action",), action)
        refuse_torn(("obs",), chunk.observation_space, obs)
        self.dicts |= dict_keys(("obs",), obs) | dict_keys(("action",), action)
        is_last = np.arange(len(chunk)) == len(chunk) - 1
        return nest(
            {
                **some_steps(("obs",), obs, slice(None, -1)),
                **some_steps(("action",), action, slice(None)),
                ("reward",): np.asarray(chunk.get_rewards(), np.float32),
                **some_steps(("next_obs",), obs, slice(1, None)),
                ("terminated",): is_last & bool(chunk.is_terminated),
                ("truncated",): is_last & bool(chunk.is_truncated),
            }
        )


def _schema(rows: dict[str, Any]) -> dict[str, Any]:
    """The rows' schema, with each observation kept once, as RLlib's own buffers keep it."""
    fields = flatten(infer_schema(rows, leading=1))
    for key in fields:
        if key[0] == "next_obs" and not is_text(fields[key].dtype):
            fields[key] = dataclasses.replace(fields[key], next_of=("obs", *key[1:]))
    return nest(fields)


def to_episodes(module: Module, transitions: Transitions) -> list[SingleAgentEpisode]:
    """One episode of one step for each transition."""
    columns, agents = transitions
    names = ("obs", "new_obs", "actions", "rewards", "weights", "n_step")
    values = [unbatch(columns[n]) if tree.is_nested(columns[n]) else columns[n] for n in names]
    flags = columns["terminateds"].tolist(), columns["truncateds"].tolist()
    return [
        SingleAgentEpisode(
            observations=[obs, next_obs],
            actions=[action],
            rewards=[reward],
            terminated=terminated,
            truncated=truncated,
            extra_model_outputs={"weights": [weight], "n_step": [n_step]},
            len_lookback_buffer=0,
            module_id=module,
            agent_id=agent,
            # Connectors gather the samples of one episode, which would reorder the TD errors.
            multi_agent_episode_id=None if module is SINGLE else uuid.uuid4().int,
        )
        for obs, next_obs, action, reward, weight, n_step, terminated, truncated, agent in zip(
            *values, *flags, agents, strict=True
        )
    ]
