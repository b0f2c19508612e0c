"""Hindsight replay for Stable-Baselines3, on the `Hindsight` view."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import label, under
from raybuffer.core.spec import View
from raybuffer.core.views.hindsight import STRATEGIES
from raybuffer.integrations._steps import Arrays
from raybuffer.integrations.sb3 import _infos
from raybuffer.integrations.sb3._buffer import ReplayBuffer
from raybuffer.integrations.sb3._infos import INFO

_ACHIEVED = ("next_obs", "achieved_goal")
_GOALS = ("obs", "desired_goal"), ("next_obs", "desired_goal")


# The algorithms give `env` only to a subclass of their own class, which also brings `set_env`.
class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """A `replay_buffer_class` that stands in for the library's own of this name.

    `buffer` and `timeout` are as for `ReplayBuffer`. A given buffer needs a `Hindsight` view, which
    `n_sampled_goal` and `goal_selection_strategy` must agree with if they are passed. For a new
    one they default to 4 and "future". `copy_info_dict` adds the field "info".
    """

    _is_midway = False  # through an episode of any environment
    _was_cut_by_loading = False

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: float | None = None,
        goal_selection_strategy: her.GoalSelectionStrategy | str | None = None,
        copy_info_dict: bool = False,
        *,
        buffer: rb.Buffer | rb.Handle | rb.Spec | str | None = None,
        timeout: float | None = 60,
    ) -> None:
        _check_space(observation_space)
        options = optimize_memory_usage, handle_timeout_termination, timeout
        self._describe(buffer_size, observation_space, action_space, device, n_envs, *options)
        self.env, self.copy_info_dict = env, checks.flag("copy_info_dict", copy_info_dict)
        self._widen_goals()
        more = {INFO: rb.Field((), "bytes")} if self.copy_info_dict else {}

        asked = _asked(n_sampled_goal, goal_selection_strategy)
        wanted = rb.Hindsight(label(_ACHIEVED), tuple(map(label, _GOALS)), **asked)
        self._open(buffer, wanted, partial(self._check_view, wanted, asked), more)
        view: Any = self._view
        self.her_ratio = share = view.share
        count: Any = round(share / (1 - share), 6) if share < 1 else np.inf
        self.n_sampled_goal = count
        self.goal_selection_strategy = her.GoalSelectionStrategy[view.strategy.upper()]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Relabelled samples get their rewards from `compute_reward` of the first environment."""
        if self.env is None:
            raise rb.ConfigError("A loaded HerReplayBuffer needs set_env() to compute rewards.")
        try:
            batch = self._batch(batch_size)
        except rb.NotReady as error:
            raise rb.NotReady(
                f"{error} Give learning_starts more steps than the first episodes take."
            ) from None
        assert batch.relabelled is not None
        chosen = batch.relabelled.numpy().nonzero()[0]
        if len(chosen):
            rewards = batch._fields[("reward",)] = self._field(batch, ("reward",))
            rewards.numpy()[chosen] = self._new_rewards(batch, chosen)
        return self._samples(batch, env)

    def truncate_last_trajectory(self) -> None:
        """Ends each environment's episode where it stands, so that its rows can be drawn."""
        self._steps.writer.cut()
        self._is_midway = self._was_cut_by_loading = False

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["env"]
        return state | {"_was_cut_by_loading": self._is_midway}

    def _write(self, rows: Arrays, ended: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if self._was_cut_by_loading:
            self._was_cut_by_loading = False
            checks.warn(
                "A loaded buffer does not continue its unfinished episodes, even with "
                "truncate_last_traj=False: their saved steps get goals only from each other."
            )
        if self.copy_info_dict:
            rows[INFO] = [_infos.packed(info) for info in infos]  # type: ignore[assignment]
        super()._write(rows, ended, infos)
        self._is_midway = not ended.all()

    def _new_rewards(self, batch: rb.Batch, chosen: np.ndarray) -> np.ndarray:
        achieved, goals = (
            self._field(batch, key).numpy().take(chosen, 0) for key in (_ACHIEVED, _GOALS[0])
        )
        if _ACHIEVED[1:] in self._discrete:
            achieved, goals = achieved[:, None], goals[:, None]
        infos: Any
        if self.copy_info_dict:
            stored = batch._fields[INFO]
            infos = np.array([_infos.unpacked(stored[index]) for index in chosen])
        else:
            infos = [{} for _ in range(len(chosen))]
        assert self.env is not None
        (rewards,) = self.env.env_method("compute_reward", achieved, goals, infos, indices=[0])
        if (rewards := np.asarray(rewards)).size != len(chosen):
            raise rb.ConfigError(
                f"compute_reward gave shape {rewards.shape} for {len(chosen)} goals. "
                f"It must take a batch of goals, and give one reward for each."
            )
        return rewards.reshape(-1)

    def _widen_goals(self) -> None:
        """One field takes the other's values, so both get the dtype that holds either's."""
        keys = ("obs", _ACHIEVED[1]), _ACHIEVED, *_GOALS
        dtype = np.result_type(*(self._fields[key].dtype for key in keys))
        self._fields |= {key: dataclasses.replace(self._fields[key], dtype=dtype) for key in keys}

    def _check_view(self, wanted: rb.Hindsight, asked: dict[str, Any], view: View) -> None:
        def fields_of(view: rb.Hindsight) -> list[Any]:
            goals = {key for name in view.goals for key in under(name, self._fields)}
            return [under(view.achieved, self._fields), goals]

        if not isinstance(view, rb.Hindsight) or fields_of(view) != fields_of(wanted):
            raise rb.ConfigError(
                f"HerReplayBuffer needs a buffer whose view is like {wanted}, not {view}."
            )
        is_alike = {"share": abs(view.share - wanted.share) < 1e-3}  # as a config would round it
        if not all(is_alike.get(name, getattr(view, name) == asked[name]) for name in asked):
            raise rb.ConfigError(
                f"n_sampled_goal and goal_selection_strategy ask for {asked}, but the buffer's "
                f"view is {view}. Give its spec those, or leave the two arguments out."
            )


def _check_space(space: spaces.Space) -> None:
    for _, name in (_ACHIEVED, _GOALS[0]):
        part = space.spaces.get(name) if isinstance(space, spaces.Dict) else None
        if part is None or part.shape is None:
            raise rb.ConfigError(
                f'HerReplayBuffer needs Dict observations with an array "{name}", but the '
                f"space is {checks.shown(space)}. Without goals, use ReplayBuffer."
            )


def _asked(n_sampled_goal: Any, strategy: Any) -> dict[str, Any]:
    """The arguments of `Hindsight` that the library's stand for."""
    asked: dict[str, Any] = {}
    if n_sampled_goal is not None:
        count = checks.real("n_sampled_goal", n_sampled_goal)
        asked["share"] = count / (count + 1)
    if strategy is not None:
        name = strategy.name if isinstance(strategy, her.GoalSelectionStrategy) else strategy
        name = name.lower() if isinstance(name, str) else name
        asked["strategy"] = checks.one_of("goal_selection_strategy", name, STRATEGIES)
    return asked
