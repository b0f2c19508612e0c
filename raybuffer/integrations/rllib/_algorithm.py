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
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics import REPLAY_BUFFER_RESULTS

from raybuffer.core.field import Key
from raybuffer.integrations.rllib._checkpoint import COMPONENT, Rows
from raybuffer.integrations.rllib._episodes import (
    SINGLE,
    Arrival,
    EpisodeWriter,
    Module,
    Transitions,
    to_episodes,
)
from raybuffer.integrations.rllib._modules import Modules
from raybuffer.integrations.rllib._values import dict_keys

# All that these do, for a module without state, is to gather episodes into columns.
_STOCK_CONNECTORS = (
    "AddObservationsFromEpisodesToBatch",
    "AddNextObservationsFromEpisodesToTrainBatch",
    "AddColumnsFromEpisodesToTrainBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AddStatesFromEpisodesToBatch",
    "AgentToModuleMapping",  # only with several agents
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


def modules_of(algorithm: Any) -> list[Module]:
    """Those that it has now. `add_module` and `remove_module` change them."""
    return sorted(algorithm.config.policies) if algorithm.config.is_multi_agent else [SINGLE]


class Attachment:
    """Ties a buffer to an algorithm, whose setup need not have finished."""

    def __init__(
        self,
        algorithm: Any,
        replay: Any,
        modules: Modules,
        checkpoint: bool,
        from_runners: bool,
    ) -> None:
        self._algorithm, self._replay, self._modules = algorithm, replay, modules
        self._from_runners = from_runners
        self._shared: dict[Module, Any] = {}  # the buffers that the runners write to
        self._a_runner_lacks_them = False
        self.in_step = False
        _wrap(algorithm, "step", self._step)
        _wrap(algorithm, "training_step", self._training_step)
        _wrap(algorithm, "cleanup", self._cleanup)
        if checkpoint:
            _wrap(algorithm, "get_checkpointable_components", self._components)
            _wrap(algorithm, "get_state", self._state)

    def note_rows_from_driver(self) -> None:
        self._a_runner_lacks_them = True  # it was restarted, or has just joined

    def modules(self) -> list[Module]:
        return modules_of(self._algorithm)

    def for_learner(self, drawn: dict[Module, Transitions]) -> Any:
        """Columns where only RLlib's own code will see them, and otherwise episodes."""
        if self._takes_columns:
            batches = {m or DEFAULT_MODULE_ID: SampleBatch(t.columns) for m, t in drawn.items()}
            return MultiAgentBatch(batches, sum(map(len, batches.values())))
        learners = max(self._algorithm.config.num_learners, 1)
        return [each for pair in drawn.items() for each in _dealt(to_episodes(*pair), learners)]

    def dicts(self, module: Module) -> set[Key]:
        """The groups of fields that are dicts, for rows that the driver never saw as episodes."""
        obs, action = self._algorithm.spaces.get(module or DEFAULT_MODULE_ID, (None, None))
        return dict_keys(("obs",), obs) | dict_keys(("action",), action)

    @cached_property
    def agents(self) -> dict[str, Any]:
        """The environment's agents by their text, likewise."""
        spaces, _ = self._algorithm.spaces.get(INPUT_ENV_SINGLE_SPACES, (None, None))
        return {str(agent): agent for agent in getattr(spaces, "spaces", spaces) or ()}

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

    def _step(self, stock: Callable[[], Any]) -> Any:
        results = stock()
        results.setdefault(REPLAY_BUFFER_RESULTS, {}).update(self._replay.get_metrics())
        return results

    def _training_step(self, stock: Callable[[], Any]) -> Any:
        if self._from_runners:
            self._share_with_runners()
        self.in_step = True
        try:
            return stock()
        finally:
            self.in_step = False

    def _share_with_runners(self) -> None:
        self._modules.require(self.modules())
        buffers = {module: each.buffer for module, each in self._modules.held.items()}
        new = [m for m, buffer in buffers.items() if buffer is not self._shared.get(m)]
        if new or self._a_runner_lacks_them:
            writers = {m: EpisodeWriter(each, self._replay._timeout) for m, each in buffers.items()}
            self._algorithm.env_runner_group.foreach_env_runner(
                partial(_write_from, writers=writers, new=new), local_env_runner=False
            )
            self._shared, self._a_runner_lacks_them = buffers, False

    def _cleanup(self, stock: Callable[[], None]) -> None:
        try:
            stock()
        finally:
            self._replay.close()

    def _components(self, stock: Callable[[], list[Any]]) -> list[Any]:
        return [*stock(), (COMPONENT, Rows(self._modules.save, self._modules.restore))]

    def _state(self, stock: Callable[..., Any], components: Any = None, **kwargs: Any) -> Any:
        return {COMPONENT: {}} if components == COMPONENT else stock(components, **kwargs)


def _wrap(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Has calls of a method go to `wrapper`, with the method as its first argument."""
    setattr(instance, name, partial(wrapper, getattr(instance, name)))


def _has_stock_connectors(learner: Any) -> bool:
    kinds = [type(connector) for connector in learner._learner_connector.connectors]
    left_out = None if learner.config.is_multi_agent else "AgentToModuleMapping"
    stock = [name for name in _STOCK_CONNECTORS if name != left_out]
    return [kind.__name__ for kind in kinds] == stock and all(
        kind.__module__.startswith("ray.rllib.") for kind in kinds
    )


def _dealt(episodes: list[Any], learners: int) -> list[Any]:
    """RLlib deals episodes to its learners in turn, but lists TD errors learner by learner."""
    if len(episodes) % learners:
        return episodes
    each = len(episodes) // learners
    return [episodes[i % learners * each + i // learners] for i in range(len(episodes))]


def _update(stock: Callable[..., Any], *, episodes: Any = None, **kwargs: Any) -> Any:
    name = "batch" if isinstance(episodes, MultiAgentBatch) else "episodes"
    return stock(**{name: episodes}, **kwargs)


def _write_from(runner: Any, writers: dict[Module, EpisodeWriter], new: list[Module]) -> None:
    """Runs in an EnvRunner, which from now on stores what the training step asks it for."""
    if not hasattr(runner, "_raybuffer_writers"):
        _wrap(runner, "sample", partial(_sample_and_store, runner))
        runner._raybuffer_writers = {}
    kept = {module: old for module, old in runner._raybuffer_writers.items() if module not in new}
    runner._raybuffer_writers = writers | kept  # an old writer knows which episodes go on


def _sample_and_store(runner: Any, stock: Callable[..., Any], **kwargs: Any) -> Any:
    if kwargs:  # the training step passes none, so this caller wants the episodes themselves
        return stock(**kwargs)
    Arrival(stock()).write(runner._raybuffer_writers, {})
    return []
