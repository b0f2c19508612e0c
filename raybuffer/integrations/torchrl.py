"""A replay buffer that TorchRL's collectors can fill and its losses can read."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import ROLES, Key, flatten, label, nest
from raybuffer.core.rows.converting import field_array
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import needs_extra, open_buffer
from raybuffer.integrations._steps import Arrays, StepWriter, leaves

with needs_extra("torchrl"):
    import torchrl  # noqa: F401  (it finds a buffer's methods by name, so nothing is derived)

__all__ = ["ReplayBuffer"]

_DEFAULT_CAPACITY = 1_000_000
_OBSERVATION = ("observation",)
_NOT_ENTRIES = {"index", "priority_weight", "steps_to_next_obs", *ROLES}


class ReplayBuffer:
    """Stands in for a `TensorDictReplayBuffer`, prioritized if the spec's sampler is.

    `buffer` is a buffer, the name of a served one, or the spec of a new one; None makes one of a
    million rows. Steps are stored under the fields that `gymnasium.record` writes, and are read
    under TorchRL's keys again. Entries that the buffer's schema has no field for are left out.
    A served buffer that is not ready after `timeout` seconds raises `NotReady`.
    """

    # A multiprocess collector reads these, and then calls share().
    shared = False
    _storage = SimpleNamespace(initialized=False, shared_init=True)

    def __init__(
        self,
        buffer: rb.Buffer | rb.Handle | rb.Spec | str | None = None,
        *,
        batch_size: int | None = None,
        priority_key: str | tuple[str, ...] = "td_error",
        device: torch.device | str = "cpu",
        timeout: float | None = 60,
    ) -> None:
        self.buffer = open_buffer(buffer, rb.Spec(_DEFAULT_CAPACITY))
        self.batch_size = None if batch_size is None else checks.whole("batch_size", batch_size)
        self.priority_key = priority_key
        self.storage = SimpleNamespace(device=device)  # where trainers look for the device
        self._timeout = checks.seconds("timeout", timeout)
        self._steps: StepWriter | None = None

    @property
    def write_count(self) -> int:
        """The rows written since it was last emptied, by every writer."""
        return self.buffer._written()

    def __len__(self) -> int:
        return len(self.buffer)

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def add(self, data: TensorDictBase) -> torch.Tensor | None:
        """Writes one step of one environment, or of each of a batch of them."""
        return self.extend(_tensordict(data).unsqueeze(-1))

    def extend(self, data: TensorDictBase) -> torch.Tensor | None:
        """Writes steps shaped `[T]` or `[n_envs, T]`, and returns once they are stored.

        Under the `Rows` view it returns their ids. Under another, each environment's trajectory
        continues from call to call, for as long as its observations and `traj_ids` do.
        """
        if not _tensordict(data).ndim:
            raise rb.SchemaError("extend() takes steps along a last axis. For one, use add().")
        data = data.reshape(data.batch_size[:-1].numel(), data.batch_size[-1])
        spec = self.buffer.spec
        real, labels = (_array(data, ("collector", name)) for name in ("mask", "traj_ids"))
        priorities = self._priorities(data, 2)
        rows = _to_rows(data.exclude(self.priority_key, ("collector", "mask")))
        if spec.schema is not None:
            rows = {key: rows[key] for key in flatten(spec.schema) if key in rows}
        has_neighbours = spec.view != rb.Rows()
        if real is not None or not has_neighbours:
            # Laid end to end as one stream, without the padding of split trajectories.
            real = np.ones(data.batch_size, bool) if real is None else real
            rows = {key: array[real][None] for key, array in rows.items()}
            labels, priorities = (a if a is None else a[real][None] for a in (labels, priorities))
        if has_neighbours:
            self._continue(rows, labels, priorities)
            return None
        flat = nest({key: array[0] for key, array in rows.items()})
        priorities = None if priorities is None else priorities[0]
        return resolve(self.buffer.store(flat, priorities, timeout=self._timeout))

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A batch with `index`, and `priority_weight` if it is prioritized.

        `NStep` adds `steps_to_next_obs`, and a padded `Window` adds `("collector", "mask")`.
        """
        n = self.batch_size if batch_size is None else batch_size
        if n is None:
            raise rb.ConfigError("Pass batch_size to sample(), or to the ReplayBuffer.")
        batch = resolve(self.buffer.sample(n, device=self.storage.device, timeout=self._timeout))
        spec, data = self.buffer.spec, _from_rows(batch.data)
        info = {"index": batch.ids}
        if spec.sampler.uses_priorities:
            info["priority_weight"] = batch.weights
        if isinstance(spec.view, rb.NStep):
            data["steps_to_next_obs"] = batch._steps.unsqueeze(-1)
        if batch.mask is not None:
            data["collector", "mask"] = batch.mask
        for name, values in info.items():
            data[name] = values if data.ndim == 1 else values[:, None].expand(data.batch_size)
        return (data, info) if return_info else data

    def update_priority(self, index: Any, priority: Any) -> None:
        if self.buffer.spec.sampler.uses_priorities:
            self.buffer.update_priorities(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Takes each sample's priority from what a loss wrote: the largest, if it wrote several."""
        if not self.buffer.spec.sampler.uses_priorities:
            return
        priorities, index = self._priorities(_tensordict(data), 1), data.get("index", None)
        if priorities is None or index is None:
            raise rb.SchemaError(
                f'Priorities need the entries "index", from sample(), and '
                f'"{label(self.priority_key)}", which a loss writes.'
            )
        self.buffer.update_priorities(index.reshape(len(index), -1)[:, 0], priorities)

    def empty(self) -> None:
        """Drops every row, other writers' too."""
        self._end_trajectories()
        resolve(self.buffer.clear())

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A checkpoint's files as tensors, which `torch.load` reads without trusting them."""
        with tempfile.TemporaryDirectory() as folder:
            resolve(self.buffer.save(folder))
            return {
                path.relative_to(folder).as_posix(): torch.from_numpy(np.fromfile(path, np.uint8))
                for path in Path(folder).rglob("*")
                if path.is_file()
            }

    def load_state_dict(self, state_dict: dict[str, torch.Tensor]) -> None:
        """Puts the saved rows, priorities and spec in place of the buffer's own."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state_dict.items():
                path = Path(folder, name).resolve()
                if Path(folder).resolve() not in path.parents or not torch.is_tensor(content):
                    raise rb.CheckpointError(f"{name!r} is not from this class's state_dict().")
                path.parent.mkdir(parents=True, exist_ok=True)
                content.numpy(force=True).tofile(path)
            self._end_trajectories()
            resolve(self.buffer._restore(folder))

    def share(self) -> None:
        raise rb.ConfigError(
            "The workers of a multiprocess collector cannot reach this buffer. Iterate over the "
            "collector and call extend(), or run Collectors in Ray tasks on a served buffer."
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": None}  # a copy writes trajectories of its own

    def _priorities(self, data: TensorDictBase, axes: int) -> np.ndarray | None:
        values = data.get(self.priority_key, None)
        if values is None or not self.buffer.spec.sampler.uses_priorities:
            return None
        return values.unsqueeze(-1).flatten(axes).amax(-1).double().numpy(force=True)

    def _continue(self, rows: Arrays, labels: Any, priorities: Any) -> None:
        """Writes `[n_envs, T, ...]` arrays."""
        streams = len(next(iter(rows.values())))
        if self._steps is None or self._steps.streams != streams:
            self._end_trajectories()
            self._steps = StepWriter(self.buffer, streams, self._timeout)
        by_time = {key: array.swapaxes(0, 1) for key, array in rows.items()}
        self._steps.extend(by_time, *(None if a is None else a.T for a in (labels, priorities)))
        self._steps.writer.flush()

    def _end_trajectories(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.writer.close()


def _tensordict(data: Any) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise rb.SchemaError(f"Steps must be a TensorDict, not {checks.shown(data)}.")
    return data


def _array(data: TensorDictBase, key: Key) -> np.ndarray | None:
    values = data.get(key, None)
    return None if values is None else values.numpy(force=True)


def _to_rows(data: TensorDictBase) -> Arrays:
    """TorchRL's entries as fields. An observation is whatever also comes under "next"."""
    entries = {key: field_array(key, value) for key, value in leaves(data).items()}
    after = {key[1:]: entries.pop(key) for key in list(entries) if key[0] == "next"}
    if not after:
        raise rb.SchemaError('Steps need a "next" entry, as a collector or a rollout gives them.')
    outcome = {
        name: _squeezed(after.pop((name,))) for name in ("reward", *ROLES) if (name,) in after
    }
    is_plain = list(after) == [_OBSERVATION] and ("reward",) not in entries
    rows = {}
    for key, array in entries.items():
        if key in after or key[0] in ("obs", "next_obs", "reward"):
            rows[("obs",) if is_plain and key == _OBSERVATION else ("obs", *key)] = array
        elif key[0] not in _NOT_ENTRIES:
            rows[key] = array
    rows |= {("next_obs",) if is_plain else ("next_obs", *key): a for key, a in after.items()}
    if "reward" in outcome:
        rows[("reward",)] = outcome.pop("reward")
    if outcome:
        never = np.zeros_like(next(iter(outcome.values())))
        done, truncated = outcome.get("done", never), outcome.get("truncated", never)
        rows[("terminated",)] = terminated = outcome.get("terminated", done & ~truncated)
        rows[("truncated",)] = truncated | (done & ~terminated)
    return rows


def _squeezed(array: np.ndarray) -> np.ndarray:
    return array[..., 0] if array.shape[2:] == (1,) else array


def _from_rows(rows: TensorDictBase) -> TensorDictBase:
    entries: dict[Key, torch.Tensor] = {}
    for key, values in leaves(rows).items():
        if key[0] in ("obs", "next_obs"):
            key = ("next",) * (key[0] == "next_obs") + (key[1:] or _OBSERVATION)
        elif key in [(name,) for name in ("reward", *ROLES)]:
            key, values = ("next", *key), values[..., None] if values.ndim == rows.ndim else values
        entries[key] = values
    if ("next", "terminated") in entries and ("next", "truncated") in entries:
        entries["next", "done"] = entries["next", "terminated"] | entries["next", "truncated"]
        entries |= {(name,): torch.zeros_like(entries["next", "done"]) for name in ROLES}
    return TensorDict(nest(entries), rows.batch_size, device=rows.device)
