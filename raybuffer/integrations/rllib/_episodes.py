"""From RLlib's episode chunks to rows, and from a batch's columns back to episodes."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import batch, unbatch

import raybuffer as rb
from raybuffer.core.checks import shown
from raybuffer.core.field import flatten, nest
from raybuffer.core.rows.inferring import infer_schema
from raybuffer.core.verbs import resolve

# An episode that its runner abandoned never says so. Past this many, the stalest is forgotten.
MAX_OPEN_EPISODES = 65_536


class EpisodeWriter:
    """Stores chunks, and joins those that continue one another into one stream."""

    def __init__(self, buffer: rb.Buffer | rb.Handle, timeout: float | None) -> None:
        self.buffer, self._timeout = buffer, timeout
        # By episode and next step, so that the chunk after a lost one starts a new stream.
        self._streams: dict[tuple[str, int], str] = {}

    def write(self, episodes: Any) -> int:
        """Returns the number of steps, once they are all stored."""
        episodes = episodes if isinstance(episodes, list | tuple) else [episodes]
        for episode in episodes:
            if not isinstance(episode, SingleAgentEpisode):
                raise rb.SchemaError(
                    f"The buffer takes SingleAgentEpisodes, not {shown(episode)}. "
                    f"Nothing was stored."
                )
        for stored in [self._store(episode) for episode in episodes if len(episode)]:
            resolve(stored)
        return sum(map(len, episodes))

    def _store(self, chunk: SingleAgentEpisode) -> Any:
        rows = _rows(chunk)
        if self.buffer.spec.schema is None:
            self.buffer._declare(_schema(rows))
        stream = self._streams.pop((chunk.id_, chunk.t_started), None) or uuid.uuid4().hex
        stored = self.buffer.store(rows, stream=stream, timeout=self._timeout)
        if not chunk.is_done:
            self._streams[chunk.id_, chunk.t] = stream
            if len(self._streams) > MAX_OPEN_EPISODES:
                del self._streams[next(iter(self._streams))]
        return stored


def _rows(chunk: SingleAgentEpisode) -> dict[str, Any]:
    obs, action = chunk.get_observations(), chunk.get_actions()
    if not chunk.is_numpy:
        obs, action = batch(obs), batch(action)
    is_last = np.arange(len(chunk)) == len(chunk) - 1
    return {
        "obs": _fields(obs, slice(None, -1)),
        "action": _fields(action, slice(None)),
        "reward": np.asarray(chunk.get_rewards(), np.float32),
        "next_obs": _fields(obs, slice(1, None)),
        "terminated": is_last & bool(chunk.is_terminated),
        "truncated": is_last & bool(chunk.is_truncated),
    }


def _schema(rows: dict[str, Any]) -> dict[str, Any]:
    """The rows' schema, with each observation kept once, as RLlib's own buffers keep it."""
    fields = flatten(infer_schema(rows, leading=1))
    for key in fields:
        if key[0] == "next_obs":
            fields[key] = dataclasses.replace(fields[key], next_of=("obs", *key[1:]))
    return nest(fields)


def _fields(value: Any, steps: slice) -> Any:
    """Some steps of a value, with a Tuple space's parts named "0", "1" and so on."""
    if isinstance(value, tuple):
        value = {str(index): part for index, part in enumerate(value)}
    if isinstance(value, Mapping):
        return {name: _fields(part, steps) for name, part in value.items()}
    return value[steps]


def to_arrays(field: Any) -> Any:
    """A field of a batch as NumPy arrays, in the dicts and tuples that were written."""
    if not hasattr(field, "items"):
        return field.numpy(force=True)
    parts = {name: to_arrays(part) for name, part in field.items()}
    numbers = [str(index) for index in range(len(parts))]
    return tuple(parts[number] for number in numbers) if set(parts) == set(numbers) else parts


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
