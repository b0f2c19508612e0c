"""The methods of TorchRL's replay buffers, over a buffer or a handle."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key, label, nest
from raybuffer.core.verbs import resolve
from raybuffer.integrations._common import open_buffer
from raybuffer.integrations._steps import Arrays, StepWriter
from raybuffer.integrations.torchrl._reading import to_sample
from raybuffer.integrations.torchrl._writing import MASK, checked, steps_in, to_rows

_DEFAULT_CAPACITY = 1_000_000


class ReplayBuffer:
    """Stands in for a `TensorDictReplayBuffer`, prioritized if the spec's sampler is.

    `buffer` is a buffer, the name of a served one, or the spec of a new one; None makes one of a
    million rows. Steps are stored under the fields that `gymnasium.record` writes, and are read
    under TorchRL's keys again. An entry that the buffer's schema has no field for is left out,
    with a warning. A served buffer that is not ready after `timeout` seconds raises `NotReady`.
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
        return self._write(data, (checked(data).batch_size.numel(), 1))

    def extend(self, data: TensorDictBase) -> torch.Tensor | None:
        """Writes steps shaped `[T]` or `[n_envs, T]`, and returns once they are stored.

        Under the `Rows` view it returns their ids. Under another, each environment's trajectory
        continues from call to call, for as long as its observations and `traj_ids` do.
        """
        if not checked(data).ndim:
            raise rb.SchemaError("extend() takes steps along a last axis. For one, use add().")
        return self._write(data, (data.batch_size[:-1].numel(), data.batch_size[-1]))

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A batch with `index`, and `priority_weight` if it is prioritized.

        `NStep` adds `steps_to_next_obs`, `Episodes` or a padded `Window` adds
        `("collector", "mask")`, and `Hindsight` adds `relabelled`.
        """
        n = self.batch_size if batch_size is None else batch_size
        if n is None:
            raise rb.ConfigError("Pass batch_size to sample(), or to the ReplayBuffer.")
        batch = resolve(self.buffer.sample(n, device=self.storage.device, timeout=self._timeout))
        data, info = to_sample(batch, self.buffer.spec)
        return (data, info) if return_info else data

    def update_priority(self, index: Any, priority: Any) -> None:
        if self.buffer.spec.sampler.uses_priorities:
            self.buffer.update_priorities(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Takes each sample's priority from what a loss wrote: the largest, if it wrote several."""
        if not self.buffer.spec.sampler.uses_priorities:
            return
        priorities, index = self._priorities(checked(data), 1), data.get("index", None)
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

    def _write(self, data: TensorDictBase, shape: tuple[int, int]) -> torch.Tensor | None:
        """`shape` is `(n_envs, T)`."""
        steps, spec, layout = steps_in(data, shape), self.buffer.spec, self.buffer._layout
        has_neighbours = spec.view != rb.Rows()
        if 0 in shape:
            return None if has_neighbours else torch.empty(0, dtype=torch.int64)
        fields = None if layout is None else layout.fields
        rows = to_rows(steps, spec, fields, _key(self.priority_key))
        real, labels = (steps.entries.get(key) for key in (MASK, ("collector", "traj_ids")))
        priorities = self._priorities(data, data.ndim)
        priorities = None if priorities is None else priorities.reshape(shape)

        def one_stream(array: Any) -> Any:
            """Laid end to end, without the padding of split trajectories."""
            if real is None:
                return array.reshape(1, shape[0] * shape[1], *array.shape[2:])
            return array[real][None]

        if real is not None or not has_neighbours:
            rows = {key: one_stream(array) for key, array in rows.items()}
            labels, priorities = (a if a is None else one_stream(a) for a in (labels, priorities))
        if has_neighbours:
            self._continue(rows, labels, priorities)
            return None
        flat = nest({key: array[0] for key, array in rows.items()})
        priorities = None if priorities is None else priorities[0]
        return resolve(self.buffer.store(flat, priorities, timeout=self._timeout))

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


def _key(name: Any) -> Key:
    name = unravel_key(name)
    return (name,) if isinstance(name, str) else name
