"""What a read gives."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import torch

from raybuffer.core.errors import Missing
from raybuffer.core.field import Key, Name, label, nest, under
from raybuffer.core.samplers.prioritized import importance_weights
from raybuffer.core.tensors import moved, usable_device

if TYPE_CHECKING:
    from tensordict import TensorDict

Value = TypeVar("Value")

_CPU = torch.device("cpu")
_NO_COMPANIONS = ("_ids", "ids", "row_ids", "_probabilities", "probabilities", "weights")


class _lazy(Generic[Value]):
    """As `functools.cached_property`, without its lock, which costs a microsecond."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, batch: Any, owner: Any = None) -> Value:
        if batch is None:
            return self  # type: ignore[return-value]
        value = batch.__dict__[self._make.__name__] = self._make(batch)
        return value


class Batch:
    """Samples that belong to the caller: contiguous, writable, and sharing nothing with the buffer.

    `data` is a TensorDict of every field but text and unpadded varying ones, which `batch[name]`
    gives as lists. `discounts` is set under NStep, `mask` for padded samples, `relabelled` under
    Hindsight and `sources` in a mix; else they are None. `lengths` has the true sizes of each
    padded field. `evicted` counts the samples of an epoch's batch that were gone when it was read.
    `consumer` names the consumer of a queue that has it on lease.
    """

    discounts: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    relabelled: torch.Tensor | None = None
    sources: torch.Tensor | None = None
    evicted = 0
    consumer: str | None = None
    _row_ids: np.ndarray | None = None
    _steps: np.ndarray | None = None  # under NStep, how many steps each sample sums
    _slots: np.ndarray | None = None

    def __init__(
        self,
        fields: dict[Key, Any],
        shape: torch.Size,
        ids: np.ndarray,
        probabilities: np.ndarray | float,
        beta: float,
        device: torch.device = _CPU,
    ) -> None:
        self._fields, self._shape, self._device = fields, shape, device
        self._ids, self._probabilities, self._beta = ids, probabilities, beta
        self.lengths: dict[str, torch.Tensor] = {}

    # These are made on first use: for small rows they cost as much as copying the rows does.

    @_lazy
    def data(self) -> "TensorDict":
        flat = {k[0]: v for k, v in self._fields.items() if len(k) == 1 and type(v) is not list}
        if len(flat) == len(self._fields):
            return _unchecked()(flat, self._shape, self._device)
        return _tensordict(self._tensors(), self._shape, self._device)

    @_lazy
    def ids(self) -> torch.Tensor:
        return self._placed(self._ids)

    @_lazy
    def row_ids(self) -> torch.Tensor | None:
        """For samples of several rows, the id of each row, and -1 in padding."""
        return None if self._row_ids is None else self._placed(self._row_ids)

    @_lazy
    def probabilities(self) -> torch.Tensor:
        return self._placed(np.full(len(self), self._probabilities, np.float32))

    @_lazy
    def weights(self) -> torch.Tensor:
        """Importance weights: `probability ** -beta`, over the batch's largest."""
        if isinstance(self._probabilities, float) or not len(self):
            return self._placed(np.ones(len(self), np.float32))
        return self._placed(importance_weights(self._probabilities, self._beta))

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, name: Name) -> Any:
        """A field or a group of fields, by a name such as "obs", "obs/arm" or ("obs", "arm")."""
        if isinstance(name, str) and (name,) in self._fields and "data" not in self.__dict__:
            return self._fields[(name,)]
        if not isinstance(name, str | tuple):
            raise TypeError(
                f"A batch takes a field's name, not {name!r}. Index batch.data instead."
            )
        found = under(name, self._fields)
        if not found:
            if name in self.data.keys(include_nested=True):  # the caller added it
                return self.data[name]
            names = ", ".join(map(label, self._fields))
            raise Missing(f'There is no field "{label(name)}"; the batch has {names}.')
        depth = next(d for d in range(1, len(found[0]) + 1) if label(found[0][:d]) == label(name))
        if not any(isinstance(self._fields[key], list) for key in found):
            return self.data[found[0][:depth]]
        if len(found[0]) == depth:
            return self._fields[found[0]]
        return nest({key[depth:]: self._fields[key] for key in found})

    def __contains__(self, name: Name) -> bool:
        return bool(under(name, self._fields))

    def to(self, device: Any) -> "Batch":
        """The same batch with every tensor on that device."""
        target = usable_device(device)
        batch = self._mapped(lambda tensor: moved(tensor, target))
        batch._device = target
        if "data" in self.__dict__:
            batch.data = self.data.to(target)
        return batch

    def __repr__(self) -> str:
        names = ", ".join(map(label, self._fields))
        return f"Batch({list(self._shape)} of {names} on {self._device})"

    def _tensors(self) -> dict[str, Any]:
        """The fields as plain nested dicts."""
        return nest(self._fields)

    def _companions(self) -> dict[str, Any]:
        """What it has for each sample beside its fields: tensors, or if private, arrays."""
        return {
            name: each
            for name, each in vars(self).items()
            if isinstance(each, torch.Tensor | np.ndarray) and name not in _NO_COMPANIONS
        }

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        def apply(value: Any) -> Any:
            if isinstance(value, list):
                return [apply(item) for item in value]
            return value if isinstance(value, str | bytes) else function(value)

        batch = copy.copy(self)
        batch._fields = {key: apply(value) for key, value in self._fields.items()}
        batch.lengths = {name: function(value) for name, value in self.lengths.items()}
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                setattr(batch, name, function(value))
        return batch

    def _placed(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device is _CPU else moved(tensor, self._device)


def _tensordict(fields: dict[str, Any], shape: torch.Size, device: torch.device) -> "TensorDict":
    entries = {
        name: _tensordict(value, shape, device) if type(value) is dict else value
        for name, value in fields.items()
        if type(value) is not list
    }
    return _unchecked()(entries, shape, device)


@cache
def _unchecked() -> Any:
    """Makes a TensorDict. The public constructor's checks cost more than a small batch's rows."""
    from tensordict import TensorDict  # only now: it takes seconds, and writers never need it

    if hasattr(TensorDict, "_new_unsafe"):
        return partial(TensorDict._new_unsafe, nested=False)
    return TensorDict
