"""Whole episodes, with the interface used in reward-machine and automaton learning."""

from collections.abc import Iterator
from typing import Any

import torch

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field
from raybuffer.core.rows.converting import cast, field_array, is_tensor, refusal
from raybuffer.core.spec import Spec, Uniform
from raybuffer.core.verbs import resolve
from raybuffer.kinds import _seeds
from raybuffer.kinds._kind import Device, Kind, Storage

STACKED = ("obss", "rews")
FIELDS = (*STACKED, "dfa_trans", "dfa_rews")


class EpisodeBuffer(Kind):
    """Holds the newest `capacity` episodes. The first decides each field's dtype and rank."""

    _global_seed = staticmethod(_seeds.from_numpy)

    def __init__(
        self,
        capacity: int = 1000,
        device: Device | None = None,
        *,
        seed: int | None = None,
        storage: Storage = None,
    ) -> None:
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        storage = "cpu" if storage is None else storage
        spec = Spec(capacity, sampler=Uniform(replace=False), storage=storage, seed=seed)
        self.capacity = spec.capacity
        self._is_declared = False
        self._open(spec, device)

    @property
    def total_episodes(self) -> int:
        """Every episode pushed, including those since evicted or cleared."""
        return resolve(self._given(self._settled().stats())).stored

    def push(self, obss: Any, rews: Any, dfa_trans: Any, dfa_rews: Any) -> Any:
        """Stores one episode."""
        _check_steps("obss", obss)
        _check_steps("rews", rews)
        episode = {"obss": obss, "rews": rews, "dfa_trans": dfa_trans, "dfa_rews": dfa_rews}
        if not self._is_declared:
            self.buffer._declare({name: _field(name, value) for name, value in episode.items()})
            self._is_declared = True
        if self._served:  # episodes are no stream, so any shard may take the next one
            return self._append({name: [value] for name, value in episode.items()})
        return self._local_writer().add(episode)

    def sample(self, batch_size: int) -> Any:
        """Distinct episodes: `obss` and `rews` padded and stacked, and the other two as lists."""
        if checks.whole("batch_size", batch_size) > self.capacity:
            raise ConfigError(
                f"A batch of {batch_size:,} distinct episodes is more than the capacity of "
                f"{self.capacity:,}."
            )
        return self._draw(batch_size, _as_tuple)

    def iter_batches(self, batch_size: int) -> Iterator[Any]:
        """The episodes now held, oldest first, less those evicted on the way."""
        return self._each(self._settled()._epochs(batch_size, device=self.device, finish=_as_tuple))

    def __iter__(self) -> Iterator[Any]:
        """Single episodes, unpadded, oldest first, less those evicted on the way."""
        episodes = self._each(self._settled()._epochs(1, device=self.device, finish=_as_episode))
        return (episode for episode in episodes if resolve(episode) is not None)

    def clear(self) -> Any:
        return self._given(self._settled().clear())


def _check_steps(name: str, value: Any) -> None:
    shape = getattr(value, "shape", None) or field_array((name,), value).shape
    if not shape or not shape[0]:
        raise refusal((name,), f"an episode needs at least one entry, but shape is {tuple(shape)}")


def _field(name: str, value: Any) -> Field:
    array = field_array((name,), value)
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    has_dtype = is_tensor(first) or hasattr(first, "dtype")
    # One episode's rewards of [0, 0, 1] must not make the next one's 0.5 an error.
    is_real = array.dtype.kind == "f" or name in ("rews", "dfa_rews")
    dtype = "float32" if is_real and not has_dtype else array.dtype
    if name in STACKED:
        field = Field((None, *array.shape[1:]), dtype, pad="edge")
    else:
        field = Field((None,) * array.ndim, dtype)
    cast((name,), array, field.dtype)  # an episode that will be refused must decide nothing
    return field


def _as_tuple(batch: Batch) -> tuple[Any, ...]:
    obss, rews, dfa_trans, dfa_rews = map(batch._tensors().__getitem__, FIELDS)
    return obss, rews, list(dfa_trans), list(dfa_rews)


def _as_episode(batch: Batch) -> tuple[Any, ...] | None:
    return tuple(field[0] for field in _as_tuple(batch)) if len(batch) else None
