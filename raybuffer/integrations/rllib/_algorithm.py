"""What a buffer needs from its algorithm, and RLlib offers no hook for.

RLlib tells a buffer neither `n_step` nor `gamma` before it samples, leaves it out of checkpoints
and never closes it. So the methods concerned are wrapped, on that one algorithm and never on a
class. Every use of RLlib's private names is in this file.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from ray.rllib.algorithms.dqn import DQN
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from raybuffer.core.field import Key
from raybuffer.integrations.rllib._checkpoint import COMPONENT, Rows
from raybuffer.integrations.rllib._episodes import EpisodeWriter, to_episodes
from raybuffer.integrations.rllib._values import dict_keys

# All that these do, for a module without state, is to gather episodes into columns.
_STOCK_CONNECTORS = (
    "AddObservationsFromEpisodesToBatch",
    "AddNextObservationsFromEpisodesToTrainBatch",
    "AddColumnsFromEpisodesToTrainBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AddStatesFromEpisodesToBatch",
    "BatchIndividualItems",
    "NumpyToTensor",
)


def algorithm_under_construction() -> Any:
    """The algorithm that is making its replay buffer in this call, if one is."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_create_local_replay_buffer_if_necessary":
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


class Attachment:
    """Ties a buffer to an algorithm, whose setup need not have finished."""

    def __init__(
        self,
        algorithm: Any,
        replay: Any,
        checkpoint: bool,
        from_runners: bool,
    ) -> None:
        self._algorithm, self._replay, self._from_runners = algorithm, replay, from_runners
        self._shared: Any = None  # the buffer that the runners write to
        self._a_runner_lacks_it = False
        self._in_step = False
        _wrap(algorithm, "training_step", self._training_step)
        _wrap(algorithm, "cleanup", self._cleanup)
        if checkpoint:
            _wrap(algorithm, "get_checkpointable_components", self._components)
            _wrap(algorithm, "get_state", self._state)

    def note_rows_from_driver(self) -> None:
        self._a_runner_lacks_it = True  # it was restarted, or has just joined

    def for_learner(self, columns: dict[str, Any]) -> Any:
        """Columns where only RLlib's own code will see them, and otherwise episodes."""
        if not self._in_step:
            return to_episodes(columns)
        if self._takes_columns:
            rows = SampleBatch(columns)
            return MultiAgentBatch({DEFAULT_MODULE_ID: rows}, len(rows))
        # RLlib deals episodes to its learners in turn, but lists TD errors learner by learner.
        episodes, learners = to_episodes(columns), max(self._algorithm.config.num_learners, 1)
        if len(episodes) % learners:
            return episodes
        each = len(episodes) // learners
        return [episodes[i % learners * each + i // learners] for i in range(len(episodes))]

    @cached_property
    def dicts(self) -> set[Key]:
        """The groups of fields that are dicts, for rows that the driver never saw as episodes."""
        obs, action = self._algorithm.spaces[DEFAULT_MODULE_ID]
        return dict_keys(("obs",), obs) | dict_keys(("action",), action)

    @cached_property
    def _takes_columns(self) -> bool:
        kind, learners = type(self._algorithm), self._algorithm.learner_group
        steps = ("training_step", "_training_step_new_api_stack")
        if any(getattr(kind, name, None) is not getattr(DQN, name) for name in steps):
            return False
        if not all(result.get() for result in learners.foreach_learner(_has_stock_connectors)):
            return False
        _wrap(learners, "update", _update)
        return True

    def _training_step(self, stock: Callable[[], Any]) -> Any:
        if self._from_runners:
            self._share_with_runners()
        self._in_step = True
        try:
            return stock()
        finally:
            self._in_step = False

    def _share_with_runners(self) -> None:
        buffer = self._replay.buffer
        is_new = buffer is not self._shared
        if is_new or self._a_runner_lacks_it:
            writer = EpisodeWriter(buffer, self._replay._timeout)
            self._algorithm.env_runner_group.foreach_env_runner(
                partial(_write_from, writer=writer, replace=is_new), local_env_runner=False
            )
            self._shared, self._a_runner_lacks_it = buffer, False

    def _cleanup(self, stock: Callable[[], None]) -> None:
        try:
            stock()
        finally:
            self._replay.close()

    def _components(self, stock: Callable[[], list[Any]]) -> list[Any]:
        return [*stock(), (COMPONENT, Rows(self._replay._save, self._replay._restore))]

    def _state(self, stock: Callable[..., Any], components: Any = None, **kwargs: Any) -> Any:
        return {COMPONENT: {}} if components == COMPONENT else stock(components, **kwargs)


def _wrap(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Has calls of a method go to `wrapper`, with the method as its first argument."""
    setattr(instance, name, partial(wrapper, getattr(instance, name)))


def _has_stock_connectors(learner: Any) -> bool:
    kinds = [type(connector) for connector in learner._learner_connector.connectors]
    return tuple(kind.__name__ for kind in kinds) == _STOCK_CONNECTORS and all(
        kind.__module__.startswith("ray.rllib.") for kind in kinds
    )


def _update(stock: Callable[..., Any], *, episodes: Any = None, **kwargs: Any) -> Any:
    name = "batch" if isinstance(episodes, MultiAgentBatch) else "episodes"
    return stock(**{name: episodes}, **kwargs)


def _write_from(runner: Any, writer: EpisodeWriter, replace: bool) -> None:
    """Runs in an EnvRunner, which from now on stores what the training step asks it for."""
    if not hasattr(runner, "_raybuffer_writer"):
        _wrap(runner, "sample", partial(_sample_and_store, runner))
    elif not replace:
        return
    runner._raybuffer_writer = writer


def _sample_and_store(runner: Any, stock: Callable[..., Any], **kwargs: Any) -> Any:
    if kwargs:  # the training step passes none, so this caller wants the episodes themselves
        return stock(**kwargs)
    runner._raybuffer_writer.write(stock())
    return []
