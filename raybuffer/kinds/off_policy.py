"""Transitions with a cost signal, with the interface of OmniSafe's off-policy buffer."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field, flatten, is_text, label, nest
from raybuffer.core.rows.converting import cast, field_array, stays_on_gpu
from raybuffer.core.rows.inferring import schema_of
from raybuffer.core.spec import Spec
from raybuffer.core.transfers import uploaded
from raybuffer.core.verbs import resolve
from raybuffer.kinds._kind import Device, Kind, Storage
from raybuffer.kinds._steps import Step, fit, following

_FLOAT32 = np.dtype(np.float32)
_PRICED = "reward", "cost"


class OffPolicyBuffer(Kind):
    """Steps of `obs`, `act`, `reward`, `cost`, `done` and `next_obs`, sampled uniformly."""

    penalty_coefficient = 0.0
    _env_axis: tuple[int, ...] = ()  # what comes before each field's own shape

    def __init__(
        self,
        obs_space: Any,
        act_space: Any,
        size: int,
        batch_size: int,
        device: Device = "cpu",
        *,
        penalty_coefficient: float = 0.0,
        seed: int | None = None,
        storage: Storage = None,
    ) -> None:
        self.max_size = checks.whole("size", size)
        self.batch_size = checks.whole("batch_size", batch_size)
        if self.max_size <= self.batch_size:
            raise ConfigError(
                f"size must exceed batch_size, but {self.max_size:,} does not exceed "
                f"{self.batch_size:,}."
            )
        if isinstance(device, float):
            raise ConfigError(
                f"The fifth argument is device, not {device}. Pass penalty_coefficient by keyword."
            )
        self._open_for(obs_space, act_space, penalty_coefficient, device, seed, storage)

    def _open_for(
        self,
        obs_space: Any,
        act_space: Any,
        penalty_coefficient: Any,
        device: Device,
        seed: int | None,
        storage: Storage,
    ) -> None:
        self.penalty_coefficient = checks.real(
            "penalty_coefficient", penalty_coefficient, -math.inf
        )
        scalar = Field((), "float32")
        schema = self._for_each_env(
            {
                "obs": _schema_of_space("obs", obs_space),
                "act": _schema_of_space("act", act_space),
                "reward": scalar,
                "cost": scalar,
                "done": scalar,
            }
        )
        schema["next_obs"] = following(schema["obs"], "obs")
        storage = self._storage_beside(device, storage)
        self._open(Spec(self.max_size, schema, storage=storage, seed=seed), device)

    @property
    def size(self) -> int:
        return len(self)

    @property
    def data(self) -> dict[str, Any]:
        """A copy of the stored rows, in slot order."""
        rows = self._settled()._get_slots(None, device=self.device, finish=Batch._tensors)
        return resolve(self._given(rows))

    def store(self, /, **data: Any) -> Any:
        """Stores one step, which must have every field. The cost's penalty comes off the reward."""
        if self._shapes is None or len(data) != len(self._shapes):
            self._refresh_shapes()  # any copy may have added a field
        return self._add(self._penalized(data) if self.penalty_coefficient else data)

    def sample_batch(self) -> Any:
        """A dict of `batch_size` rows, uniform with replacement."""
        return self._draw(self.batch_size, Batch._tensors)

    def add_field(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        """Declares one more field. It must come before the first write."""
        if not isinstance(name, str):
            raise ConfigError(f"name must be a string, not {checks.shown(name)}.")
        spec = self._settled()._current_spec()
        if name in spec.schema:
            raise ConfigError(f'There already is a field "{name}".')
        added = self._for_each_env({name: Field(shape, dtype)})
        spec = dataclasses.replace(spec, schema={**spec.schema, **added})
        if self.buffer._written():
            raise ConfigError(
                f'field "{name}" must be added before the first write: the stored rows lack it.'
            )
        resolve(self._given(self.buffer._reset(spec)))
        self._shapes = self._writer = None

    def _for_each_env(self, schema: dict[str, Any]) -> dict[str, Any]:
        fields = flatten(schema)
        for key, field in fields.items():
            if self._env_axis and (None in field.shape or is_text(field.dtype)):
                raise ConfigError(
                    f'field "{label(key)}" cannot vary in size or be text: a step stacks the '
                    f"environments. Pad it or encode it as numbers, or use OffPolicyBuffer."
                )
            fields[key] = dataclasses.replace(field, shape=(*self._env_axis, *field.shape))
        return nest(fields)

    def _penalized(self, step: Step) -> Step:
        """A step with a missing or misshapen reward or cost is left for the buffer to refuse."""
        step = fit(step, self._shapes)
        if "reward" not in step or "cost" not in step:
            return step
        gpu = next(
            (step[name].device for name in _PRICED if stays_on_gpu(step[name], _FLOAT32)), None
        )
        reward, cost = (_as_floats(name, step[name], gpu) for name in _PRICED)
        if reward.shape == cost.shape:
            step["reward"] = reward - cost * np.float32(self.penalty_coefficient)
        return step


def _as_floats(name: str, value: Any, gpu: Any) -> Any:
    """On a GPU, a double is left for the buffer to narrow, which checks that it fits."""
    if stays_on_gpu(value, _FLOAT32):
        return value.to(gpu) if value.dtype is torch.float64 else value.to(gpu, torch.float32)
    array = cast((name,), field_array((name,), value), _FLOAT32)
    return array if gpu is None else uploaded([array], gpu)[0]


def _schema_of_space(name: str, space: Any) -> Any:
    if not (hasattr(space, "sample") and hasattr(space, "contains")):
        raise ConfigError(f"{name}_space must be a Gymnasium space, not {checks.shown(space)}.")
    is_box = hasattr(space, "low")
    schema = Field(space.shape, "float32") if is_box else schema_of({name: space})[name]
    if any(None in field.shape for field in flatten({name: schema}).values()):
        raise ConfigError(
            f"{name}_space has a Sequence, which this kind does not store. Pad it to a Box, or "
            f"use a Buffer with gymnasium.record."
        )
    return schema
