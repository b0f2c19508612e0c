"""Transitions with a cost signal, with the interface of OmniSafe's off-policy buffer."""

import dataclasses
from typing import Any

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field
from raybuffer.core.infer import schema_of
from raybuffer.core.spec import Spec
from raybuffer.core.verbs import resolve
from raybuffer.kinds._kind import Device, Kind, Storage
from raybuffer.kinds._steps import following


class OffPolicyBuffer(Kind):
    """Steps of `obs`, `act`, `reward`, `cost`, `done` and `next_obs`, sampled uniformly."""

    def __init__(
        self,
        obs_space: Any,
        act_space: Any,
        size: int,
        batch_size: int,
        device: Device = "cpu",
        *,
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
        obs, scalar = _schema_of_space("obs", obs_space), Field((), "float32")
        schema = {
            "obs": obs,
            "act": _schema_of_space("act", act_space),
            "reward": scalar,
            "cost": scalar,
            "done": scalar,
            "next_obs": following(obs, "obs"),
        }
        storage = self._storage_beside(device, storage)
        self._open(Spec(self.max_size, schema, storage=storage, seed=seed), device)

    @property
    def size(self) -> int:
        return len(self)

    @property
    def data(self) -> dict[str, Any]:
        """A copy of the stored rows, in slot order."""
        return resolve(self.buffer._get_slots(None, device=self.device, finish=Batch._tensors))

    def store(self, /, **data: Any) -> Any:
        """Stores one step, which must have every field."""
        if self._shapes is None or len(data) != len(self._shapes):
            self._refresh_shapes()  # any copy may have added a field
        return self._add(data)

    def sample_batch(self) -> Any:
        """A dict of `batch_size` rows, uniform with replacement."""
        return self._draw(self.batch_size, Batch._tensors)

    def add_field(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        """Declares one more field. It must come before the first write."""
        if not isinstance(name, str):
            raise ConfigError(f"name must be a string, not {checks.shown(name)}.")
        spec = self.buffer._current_spec()
        if name in spec.schema:
            raise ConfigError(f'There already is a field "{name}".')
        spec = dataclasses.replace(spec, schema={**spec.schema, name: Field(shape, dtype)})
        if self.buffer._written():
            raise ConfigError(
                f'field "{name}" must be added before the first write: the stored rows lack it.'
            )
        resolve(self.buffer._reset(spec))
        self._shapes = self._writer = None


def _schema_of_space(name: str, space: Any) -> Any:
    if not (hasattr(space, "sample") and hasattr(space, "contains")):
        raise ConfigError(f"{name}_space must be a Gymnasium space, not {checks.shown(space)}.")
    is_box = hasattr(space, "low")
    return Field(space.shape, "float32") if is_box else schema_of({name: space})[name]
