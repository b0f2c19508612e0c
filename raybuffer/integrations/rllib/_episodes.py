"""From RLlib's episode chunks to rows, and from a batch's columns back to episodes."""

from __future__ import annotations

import dataclasses
import uuid
from typing import Any

import numpy as np
import tree
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import unbatch

import raybuffer as rb
from raybuffer.core.checks import shown
from raybuffer.core.field import Key, flatten, is_text, nest
from raybuffer.core.rows.inferring import infer_schema
from raybuffer.core.verbs import resolve
from raybuffer.integrations.rllib._values import dict_keys, refuse_torn, some_steps, stacked

# An episode that its runner abandoned never says so. Past this many, the stalest is forgotten.
MAX_OPEN_EPISODES = 65_536


class EpisodeWriter:
    """Stores chunks, and joins those that continue one another into one stream."""

    def __init__(self, buffer: rb.Buffer | rb.Handle, timeout: float | None) -> None:
        self.buffer, self._timeout = buffer, timeout
        # By episode and next step, so that the chunk after a lost one starts a new stream.
        self._streams: dict[tuple[str, int], str] = {}
        self.dicts: set[Key] = set()  # the groups of fields that came as dicts

    def write(self, episodes: Any, priority: float | None = None) -> int:
        """Returns the number of steps, once they are all stored."""
        episodes = episodes if isinstance(episodes, list | tuple) else [episodes]
        for episode in episodes:
            if not isinstance(episode, SingleAgentEpisode):
                raise rb.SchemaError(
                    f"The buffer takes SingleAgentEpisodes, not {shown(episode)}. "
                    f"Nothing was stored."
                )
        chunks = [(episode, self._rows(episode)) for episode in episodes if len(episode)]
        for stored in [self._store(chunk, rows, priority) for chunk, rows in chunks]:
            resolve(stored)
        return sum(map(len, episodes))

    def _store(self, chunk: SingleAgentEpisode, rows: Any, priority: float | None) -> Any:
        if self.buffer.spec.schema is None:
            self.buffer._declare(_schema(rows))
        stream = self._streams.pop((chunk.id_, chunk.t_started), None) or uuid.uuid4().hex
        priorities = None if priority is None else np.full(len(chunk), priority)
        stored = self.buffer.store(rows, priorities, stream=stream, timeout=self._timeout)
        if not chunk.is_done:
            self._streams[chunk.id_, chunk.t] = stream
            if len(self._streams) > MAX_OPEN_EPISODES:
                del self._streams[next(iter(self._streams))]
        return stored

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


def to_episodes(columns: dict[str, Any]) -> list[SingleAgentEpisode]:
    """One episode of one step for each transition."""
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
        )
        for obs, next_obs, action, reward, weight, n_step, terminated, truncated in zip(
            *values, *flags, strict=True
        )
    ]
