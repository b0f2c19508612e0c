"""Windows of steps for world models, with the interface of a Dreamer replay buffer."""

from typing import Any

import numpy as np
import torch

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.field import Field
from raybuffer.core.rows.converting import cast, field_array, refusal
from raybuffer.core.spec import Spec, Window
from raybuffer.kinds import _seeds
from raybuffer.kinds._kind import Device, Kind, Storage
from raybuffer.kinds._steps import Step, fit, following, shapes_of

OBSERVATIONS = ("observations", "nextObservations")


class Sequences(dict[str, torch.Tensor]):
    """A dict whose entries are also its attributes."""

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise AttributeError(f"There is no field {name!r}; the fields are {', '.join(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: torch.Tensor) -> None:
        self[name] = value


class SequenceBuffer(Kind):
    """Steps in, windows out. A window may cross an episode's end, but is all of one writer.

    Observations are held as uint8 if the first are, and else as float32. Two arguments serve those
    who use `buffer` directly: `observation_dtype` makes that choice before the first step, and
    `sequence_size` is the length of the windows that `buffer.batches()` gives.
    """

    _global_seed = staticmethod(_seeds.from_numpy)

    def __init__(
        self,
        observation_shape: tuple[int, ...],
        actions_size: int,
        config: Any,
        device: Device,
        *,
        observation_dtype: Any = None,
        sequence_size: int = 1,
        seed: int | None = None,
        storage: Storage = None,
    ) -> None:
        self.capacity = checks.whole("config.capacity", getattr(config, "capacity", config))
        self._observation_shape = Field(observation_shape, "float32").shape
        self._actions_size = checks.whole("actions_size", actions_size)
        for size in self._observation_shape:
            checks.whole("a size in observation_shape", size)
        spec = Spec(
            self.capacity,
            None if observation_dtype is None else self._schema(observation_dtype),
            view=_window("sequence_size", sequence_size),
            storage="cpu" if storage is None else storage,
            seed=seed,
        )
        self._open(spec, device)

    def add(
        self, observation: Any, action: Any, reward: Any, nextObservation: Any, done: Any
    ) -> Any:
        """Stores one step."""
        step = {
            "observations": observation,
            "actions": action,
            "rewards": reward,
            "nextObservations": nextObservation,
            "dones": done,
        }
        if self._shapes is None:
            self._declare_from(step)
        return self._add(step)

    def sample(self, batchSize: int, sequenceSize: int) -> Any:
        """Every field as float32 `[batch, time, ...]`, by attribute or key."""
        return self._draw(batchSize, _as_sequences, view=_window("sequenceSize", sequenceSize))

    def _schema(self, observation_dtype: Any) -> dict[str, Field]:
        observation = Field(self._observation_shape, observation_dtype)
        return {
            "observations": observation,
            "actions": Field((self._actions_size,), "float32"),
            "rewards": Field((), "float32"),
            "nextObservations": following(observation, "observations"),
            "dones": Field((), "float32"),
        }

    def _declare_from(self, step: Step) -> None:
        are_bytes = all(field_array((name,), step[name]).dtype == np.uint8 for name in OBSERVATIONS)
        schema = self._schema("uint8" if are_bytes else "float32")
        # A step that will be refused must not decide the dtype.
        for name, value in fit(step, shapes_of(schema)).items():
            array, field = field_array((name,), value), schema[name]
            if array.shape != field.shape:
                raise refusal(
                    (name,), f"shape is {array.shape}, but the buffer holds {field.shape}"
                )
            cast((name,), array, field.dtype)
        self.buffer._declare(schema)
        self._refresh_shapes()


def _window(name: str, length: Any) -> Window:
    return Window(checks.whole(name, length), cross_episodes=True)


def _as_sequences(batch: Batch) -> Sequences:
    sequences = Sequences({name: tensor.float() for name, tensor in batch._tensors().items()})
    for name in ("rewards", "dones"):
        sequences[name] = sequences[name].view(*sequences[name].shape[:2], 1)
    return sequences
