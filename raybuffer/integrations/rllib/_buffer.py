"""The object that RLlib knows as an algorithm's `local_replay_buffer`."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
from abc import ABCMeta
from typing import Any

import numpy as np
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer
from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.checkpoint.manifest import read_manifest
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import open_buffer
from raybuffer.integrations.rllib import _nstep
from raybuffer.integrations.rllib._algorithm import Attachment, algorithm_under_construction
from raybuffer.integrations.rllib._episodes import EpisodeWriter, to_episodes

logger = logging.getLogger(__name__)

DEFAULT_CAPACITY = 10_000  # as in RLlib's own buffers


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

    `algorithm` is the one to work for. It is found without help when RLlib makes the buffer.
    """

    def __init__(
        self,
        capacity: int | None = None,
        *,
        alpha: float | None = None,
        beta: float | None = None,
        buffer: rb.Buffer | rb.Handle | str | None = None,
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

        self._is_own = buffer is None
        self._placement = placement or (rb.Placement() if from_runners else None)
        if self._is_own:
            spec = rb.Spec(
                DEFAULT_CAPACITY if capacity is None else capacity,
                view=_nstep.view_for(steps, gamma),
                sampler=rb.Uniform() if alpha is None or alpha == 0 else rb.Prioritized(alpha),
                storage=storage or "cpu",
                seed=seed,
            )
            buffer = rb.Buffer(spec) if self._placement is None else rb.serve(spec, self._placement)
        elif placement is not None or storage is not None:
            raise rb.ConfigError(
                "A given buffer has its own placement and storage: leave them out."
            )
        self._writer = EpisodeWriter(open_buffer(buffer), self._timeout)
        if not self._is_own:
            _check_given(self.buffer.spec, capacity, alpha)
            if algorithm is not None:
                _nstep.view_to_ask(self.buffer.spec, steps, gamma)

        self._rng = np.random.default_rng(seed).spawn(1)[0]  # apart from the buffer's own draws
        self._last_ids: Any = None
        self._attachment = algorithm and Attachment(algorithm, self, checkpoint, from_runners)

    @property
    def buffer(self) -> rb.Buffer | rb.Handle:
        """Where the rows are. Restoring a checkpoint replaces a buffer of its own making."""
        return self._writer.buffer

    def add(self, episodes: Any, weight: float | None = None, **_: Any) -> None:  # type: ignore[override]
        """Stores a `SingleAgentEpisode`, or a list of them. Chunks of one episode are joined.

        `weight` is the priority of every step.
        """
        priority = None if weight is None else checks.real("weight", weight)
        if self._writer.write(episodes, priority) and self._attachment:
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
        **others: Any,
    ) -> Any:
        """A list of one-step episodes, with `weights` and `n_step` in `extra_model_outputs`."""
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
        if self._is_own and not _nstep.serves(self.buffer.spec.view, steps, gamma):
            self._look_ahead(steps[-1])
        view = _nstep.view_to_ask(self.buffer.spec, steps, gamma)
        beta = self._beta if beta is None else beta
        batch = resolve(self.buffer.sample(size, beta=beta, view=view, timeout=self._timeout))
        self._last_ids = batch.ids
        dicts = self._writer.dicts | (self._attachment.dicts if self._attachment else set())
        columns = _nstep.to_columns(batch, view, steps, gamma, self._rng, dicts)
        if to_numpy:
            return [episode.to_numpy() for episode in to_episodes(columns)]
        return self._attachment.for_learner(columns) if self._attachment else to_episodes(columns)

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Gives the last batch's rows these TD errors. A uniform buffer ignores them."""
        if self.buffer.spec.sampler.uses_priorities:
            if self._last_ids is None:
                raise rb.ConfigError("update_priorities is for the last batch, but there is none.")
            self.buffer.update_priorities(self._last_ids, priorities)

    def __len__(self) -> int:
        return len(self.buffer)

    def get_num_timesteps(self, module_id: Any = None) -> int:
        return len(self.buffer)

    def get_added_timesteps(self, module_id: Any = None) -> int:
        return resolve(self.buffer.stats()).stored

    def get_sampled_timesteps(self, module_id: Any = None) -> int:
        return resolve(self.buffer.stats()).sampled

    def get_metrics(self) -> dict[str, Any]:
        """Nothing, since RLlib asks at every step. `.buffer.stats()` has the figures."""
        return {}

    def get_state(self) -> dict[str, Any]:
        """A copy of the rows, in memory. The algorithm's checkpoints go straight to disk."""
        with tempfile.TemporaryDirectory() as folder:
            self._save(folder)
            return {"rows": rb.Buffer.load(folder), "dicts": set(self._writer.dicts)}

    def set_state(self, state: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            checks.instance('state["rows"]', state.get("rows"), rb.Buffer).save(folder)
            self._restore(folder)
        self._writer.dicts.update(state.get("dicts", ()))

    def close(self) -> None:
        """Shuts down a service of its own making. The algorithm's `stop()` calls this."""
        if self._is_own and self._placement is not None:
            self.buffer.shutdown()  # type: ignore[union-attr]

    def _save(self, path: str) -> None:
        resolve(self.buffer.save(path))

    def _restore(self, path: str) -> None:
        self._last_ids = None
        if self._is_own:
            self._reopen(path, self.buffer.spec.view)
        elif _may_take(self.buffer, read_manifest(path).spec):
            resolve(self.buffer._restore(path))
        else:
            logger.warning(
                "The given buffer keeps its rows, because it is not empty or has another spec than "
                "the checkpoint's. To load those, serve it with restore=%r.",
                path,
            )
        self._writer = EpisodeWriter(self.buffer, self._timeout)  # saved episodes do not go on

    def _look_ahead(self, steps: int) -> None:
        """Changes to a view that serves any n up to `steps`, and any gamma."""
        with tempfile.TemporaryDirectory() as folder:
            self._save(folder)
            self._reopen(folder, rb.Window(max(steps, self.buffer.spec.view.span), pad=True))

    def _reopen(self, path: str, view: Any) -> None:
        """Replaces its own buffer with a checkpoint's rows. If that fails, the old one stays."""
        spec = dataclasses.replace(self.buffer.spec, view=view)
        opened: rb.Buffer | rb.Handle
        if self._placement is None:
            opened = rb.Buffer.load(path, **vars(spec))
        else:
            opened = rb.serve(spec, self._placement, restore=path)
        self.close()
        self._writer.buffer = opened


def _check_algorithm(algorithm: Any) -> None:
    if algorithm.config.is_multi_agent:
        raise rb.ConfigError("EpisodeReplayBuffer is for one agent, but the config has several.")
    if isinstance(algorithm.config.replay_buffer_config.get("buffer"), rb.Buffer):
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


def _may_take(buffer: rb.Buffer | rb.Handle, saved: rb.Spec) -> bool:
    """Whether restoring would cost the others who use a buffer neither rows nor their spec."""
    spec = buffer.spec
    spec = dataclasses.replace(spec, schema=spec.schema or saved.schema, storage=saved.storage)
    return spec == saved and not len(buffer)
