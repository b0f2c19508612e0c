"""The object that RLlib knows as an algorithm's `local_replay_buffer`."""

from __future__ import annotations

import dataclasses
import itertools
from abc import ABCMeta
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import metrics
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer
from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key
from raybuffer.integrations._common import AGENT, open_buffer
from raybuffer.integrations.rllib import _nstep
from raybuffer.integrations.rllib._algorithm import (
    Attachment,
    algorithm_under_construction,
    modules_of,
)
from raybuffer.integrations.rllib._episodes import SINGLE, Arrival, Module, Transitions, to_episodes
from raybuffer.integrations.rllib._module import ModuleBuffer, OwnBuffer
from raybuffer.integrations.rllib._modules import Modules

DEFAULT_CAPACITY = 10_000  # as in RLlib's own buffers

_METRICS: dict[str, Callable[[rb.Stats], int]] = {
    metrics.NUM_MODULE_STEPS_STORED: lambda stats: stats.size,
    metrics.NUM_MODULE_STEPS_ADDED_LIFETIME: lambda stats: stats.stored,
    metrics.NUM_MODULE_STEPS_EVICTED_LIFETIME: lambda stats: stats.stored - stats.size,
    metrics.NUM_MODULE_STEPS_SAMPLED_LIFETIME: lambda stats: stats.sampled,
}


class _Named(ABCMeta):
    def __contains__(cls, text: str) -> bool:
        # Under Tune the dotted name becomes the class, and RLlib still searches it as a string.
        return text in cls.__name__


@PrioritizedEpisodeReplayBuffer.register  # RLlib sends TD errors to no other kind of buffer
class EpisodeReplayBuffer(ReplayBufferInterface, metaclass=_Named):
    """Replay for DQN and SAC: takes episode chunks, and gives n-step transitions.

    The arguments are the keys of `replay_buffer_config`. It is prioritized if `alpha` is above 0.
    The rows are in `.buffer`, which is the given `buffer` (a handle or a name), or else its own:
    in this process, or served if there is a `placement`. `from_runners=True` has remote EnvRunners
    write to the service themselves. `checkpoint=False` leaves the rows out of the algorithm's
    checkpoints. `timeout` bounds each wait for a service, in seconds.

    With several agents each module has a buffer, in `.buffers`, and `buffer` is a dict by module.

    `algorithm` is the one to work for. It is found without help when RLlib makes the buffer.
    """

    def __init__(
        self,
        capacity: int | None = None,
        *,
        alpha: float | None = None,
        beta: float | None = None,
        buffer: rb.Buffer | rb.Handle | str | Mapping[str, Any] | None = None,
        placement: rb.Placement | None = None,
        storage: str | rb.Disk | None = None,
        from_runners: bool = False,
        checkpoint: bool = True,
        seed: int | None = None,
        timeout: float | None = 60,
        algorithm: Any = None,
        **others: Any,
    ) -> None:
        others.pop("metrics_num_episodes_for_smoothing", None)  # RLlib adds it to the config
        if others:
            raise rb.ConfigError(f"EpisodeReplayBuffer has no option {checks.shown(min(others))}.")
        from_runners = checks.flag("from_runners", from_runners)
        checkpoint = checks.flag("checkpoint", checkpoint)
        self._timeout = checks.seconds("timeout", timeout)
        self._beta = None if beta is None else checks.real("beta", beta)
        steps, gamma = _nstep.choices(1), 1.0
        if (algorithm := algorithm or algorithm_under_construction()) is not None:
            _check_algorithm(algorithm)
            steps, gamma = _nstep.choices(algorithm.config.n_step), algorithm.config.gamma
            seed = algorithm.config.seed if seed is None else seed
        elif from_runners:
            raise rb.ConfigError("from_runners needs the algorithm whose EnvRunners are to write.")

        if buffer is None:
            spec = rb.Spec(
                DEFAULT_CAPACITY if capacity is None else capacity,
                view=_nstep.view_for(steps, gamma),
                sampler=rb.Uniform() if alpha is None or alpha == 0 else rb.Prioritized(alpha),
                storage=storage or "cpu",
                seed=seed,
            )
            placement = placement or (rb.Placement() if from_runners else None)
            make = partial(_own_buffer, spec, placement, self._timeout)
            self._modules = Modules({SINGLE: make(0)}, make)
        elif placement is not None or storage is not None:
            raise rb.ConfigError(
                "A given buffer has its own placement and storage: leave them out."
            )
        else:
            self._modules = Modules(_given_buffers(buffer, self._timeout), None)
            for each in self._modules.held.values():
                _check_given(each.buffer.spec, capacity, alpha)
                if algorithm is not None:
                    each.view_for(steps, gamma)
        if algorithm is not None:
            self._require_or_close(modules_of(algorithm))

        self._rng = np.random.default_rng(seed).spawn(1)[0]  # apart from the buffer's own draws
        self._attachment = algorithm and Attachment(
            algorithm, self, self._modules, checkpoint, from_runners
        )

    @property
    def buffer(self) -> rb.Buffer | rb.Handle:
        """Where the rows are. Restoring a checkpoint replaces a buffer of its own making."""
        return self._one(None).buffer

    @property
    def buffers(self) -> dict[str, rb.Buffer | rb.Handle]:
        """Each module's buffer."""
        held = self._modules.held.items()
        return {module or DEFAULT_MODULE_ID: each.buffer for module, each in held}

    def add(self, episodes: Any, weight: Any = None, **_: Any) -> None:  # type: ignore[override]
        """Stores an episode of one agent or several, or a list. Chunks of one episode are joined.

        `weight` is the priority of every step, or a dict of priorities by module.
        """
        arrival = Arrival(episodes)
        weights = weight if isinstance(weight, Mapping) else dict.fromkeys(arrival.pieces, weight)
        priorities = {m: checks.real("weight", w) for m, w in weights.items() if w is not None}
        if isinstance(weight, Mapping) and SINGLE in arrival.pieces:
            raise rb.ConfigError("weight is a dict by module, but the episodes are of one agent.")
        self._modules.require(arrival.pieces)
        arrival.write({m: each.writer for m, each in self._modules.held.items()}, priorities)
        if arrival.pieces and self._attachment:
            self._attachment.note_rows_from_driver()

    def sample(
        self,
        num_items: int | None = None,
        *,
        batch_size_B: int | None = None,
        batch_length_T: int | None = None,
        n_step: int | tuple[int, int] | None = None,
        gamma: float = 0.99,
        beta: float | None = None,
        to_numpy: bool = False,
        replay_mode: str = "independent",
        modules_to_sample: Any = None,
        **others: Any,
    ) -> Any:
        """A list of one-step episodes, with `weights` and `n_step` in `extra_model_outputs`.

        It has `num_items` for each module, or each of `modules_to_sample`, that has any to give.
        """
        if replay_mode != "independent":
            raise rb.ConfigError(
                f'replay_mode must be "independent", not {checks.shown(replay_mode)}: each '
                f"module's steps are in a buffer of their own, and are drawn apart."
            )
        if batch_length_T and batch_length_T > 1:
            raise rb.ConfigError(
                f"EpisodeReplayBuffer gives single transitions, not sequences of {batch_length_T}, "
                f"so it cannot train a recurrent module."
            )
        for name in ("infos", "extra_model_outputs"):
            if others.get(f"include_{name}"):
                checks.warn(f"include_{name} has no effect: the buffer does not store {name}.")
        size = checks.whole("num_items", batch_size_B if num_items is None else num_items)
        steps, gamma = _nstep.choices(n_step), checks.real("gamma", gamma, 0, 1)
        beta = self._beta if beta is None else beta
        chosen = self._to_sample(modules_to_sample)
        views = {module: each.view_for(steps, gamma) for module, each in chosen.items()}
        if len(chosen) > 1:  # if none has begun, the first to be asked waits, or says why not
            chosen = {module: each for module, each in chosen.items() if each.has_begun()} or chosen
        drawn = {}
        for module, each in chosen.items():
            batch, dicts = each.draw(size, beta, views[module]), self._dicts(module)
            columns = _nstep.to_columns(batch, views[module], steps, gamma, self._rng, dicts)
            drawn[module] = Transitions(columns, self._agents(module, batch))
        if self._is_in_step and not to_numpy:
            return self._attachment.for_learner(drawn)
        episodes = [episode for pair in drawn.items() for episode in to_episodes(*pair)]
        return [episode.to_numpy() for episode in episodes] if to_numpy else episodes

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Gives a module's rows in the last batch these TD errors. Uniform replay ignores them."""
        each = self._one(module_id)
        if each.buffer.spec.sampler.uses_priorities:
            if each.last_ids is None:
                raise rb.ConfigError("update_priorities is for the last batch, but there is none.")
            each.buffer.update_priorities(each.last_ids, priorities)

    def __len__(self) -> int:
        return self.get_num_timesteps()

    def get_module_ids(self) -> list[str]:
        """The modules that have had rows."""
        return [module for module in self.buffers if self.get_added_timesteps(module)]

    def get_num_timesteps(self, module_id: Any = None) -> int:
        return sum(each.stats().size for each in self._modules.chosen(module_id))

    def get_added_timesteps(self, module_id: Any = None) -> int:
        return sum(each.stats().stored for each in self._modules.chosen(module_id))

    def get_sampled_timesteps(self, module_id: Any = None) -> int:
        return sum(each.stats().sampled for each in self._modules.chosen(module_id))

    def get_num_agent_timesteps(self) -> int:
        return self.get_num_timesteps()

    def get_added_agent_timesteps(self) -> int:
        return self.get_added_timesteps()

    def get_metrics(self) -> dict[str, Any]:
        """Each module's counts of steps. RLlib asks at every training step, and is then told
        nothing: they are put in the results once for each iteration."""
        if self._is_in_step:
            return {}
        stats = {module: self._one(module).stats() for module in self.buffers}
        return {
            name: {module: count(each) for module, each in stats.items()}
            for name, count in _METRICS.items()
        }

    def get_state(self) -> dict[str, Any]:
        """A copy of the rows, in memory. The algorithm's checkpoints go straight to disk."""
        held = self._modules.held
        states = {module: each.get_state() for module, each in held.items()}
        return states[SINGLE] if SINGLE in held else {"modules": states}

    def set_state(self, state: dict[str, Any]) -> None:
        self._modules.set_state(state.get("modules", {SINGLE: state}))

    def close(self) -> None:
        """Shuts down the services of its own making. The algorithm's `stop()` calls this."""
        with ExitStack() as closing:
            for each in self._modules.held.values():
                closing.callback(each.close)

    @property
    def _is_in_step(self) -> bool:
        return self._attachment is not None and self._attachment.in_step

    def _require_or_close(self, modules: list[Module]) -> None:
        try:
            self._modules.require(modules)
        except BaseException:
            self.close()
            raise

    def _one(self, module: Module) -> ModuleBuffer:
        if len(chosen := self._modules.chosen(module)) == 1:
            return chosen[0]
        modules = checks.shown(list(self.buffers))
        if module is None:
            raise rb.ConfigError(
                f"Each of the modules {modules} has a buffer: pass module_id, or use .buffers."
            )
        raise rb.ConfigError(f"Module {checks.shown(module)} has no buffer. Those of {modules} do.")

    def _to_sample(self, asked: Any) -> dict[Module, ModuleBuffer]:
        held = self._modules.held
        if SINGLE in held or not (asked or self._attachment):
            return held
        if asked:
            asked = [asked] if isinstance(asked, str) else asked
            return {module: self._one(module) for module in asked}
        self._modules.require(modules := self._attachment.modules())
        return {module: held[module] for module in modules}

    def _dicts(self, module: Module) -> set[Key]:
        seen = self._modules.held[module].writer.dicts
        return seen | self._attachment.dicts(module) if self._attachment else seen

    def _agents(self, module: Module, batch: rb.Batch) -> list[Any]:
        """Whose step each sample is. Where the rows do not say, it is their module's."""
        each = self._modules.held[module]
        if module is SINGLE or AGENT[0] not in (each.buffer.spec.schema or ()):
            return [module] * len(batch)
        known = (self._attachment.agents if self._attachment else {}) | each.writer.agents
        names = (name[0] if isinstance(name, list) else name for name in batch[AGENT[0]])
        return [known.get(name, name) for name in names]


def _own_buffer(
    spec: rb.Spec, placement: rb.Placement | None, timeout: float | None, number: int
) -> OwnBuffer:
    seed = None if spec.seed is None else spec.seed ^ number  # or modules would draw alike
    return OwnBuffer(dataclasses.replace(spec, seed=seed), placement, timeout)


def _given_buffers(given: Any, timeout: float | None) -> dict[Module, ModuleBuffer]:
    by_module = given if isinstance(given, Mapping) and given else {SINGLE: given}
    for first, second in itertools.combinations(by_module, 2):
        if by_module[first] == by_module[second]:
            raise rb.ConfigError(
                f"Modules {checks.shown(first)} and {checks.shown(second)} were given the same "
                f"buffer, so each would learn from the other's steps. Give them one each."
            )
    return {module: ModuleBuffer(open_buffer(each), timeout) for module, each in by_module.items()}


def _check_algorithm(algorithm: Any) -> None:
    given = algorithm.config.replay_buffer_config.get("buffer")
    if isinstance(given, Mapping) and not algorithm.config.is_multi_agent:
        raise rb.ConfigError("buffer is a dict by module, but the config is for a single agent.")
    if any(isinstance(each, rb.Buffer) for each in tree.flatten(given)):
        raise rb.ConfigError(
            "RLlib copies its config, and a Buffer with it. Give a handle or a name, or leave "
            "buffer out and use algorithm.local_replay_buffer.buffer."
        )


def _check_given(spec: rb.Spec, capacity: Any, alpha: Any) -> None:
    if spec.sampler.takes_rows:
        raise rb.ConfigError("Replay needs a Uniform or Prioritized buffer, but this is a Queue.")
    held = {"capacity": spec.capacity, "alpha": getattr(spec.sampler, "alpha", 0)}
    for name, asked in {"capacity": capacity, "alpha": alpha}.items():
        if asked is not None and asked != held[name]:
            raise rb.ConfigError(
                f"{name} is {checks.shown(asked)}, but the given buffer's is {held[name]}. "
                f"Leave it out."
            )
