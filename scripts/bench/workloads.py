"""What is held and what is timed. Every contestant gets the same rows, and is checked alike."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

EPISODE = 500  # steps
ALPHA, BETA = 0.6, 0.4
FLAGS = {"reward": ((), "float32"), "done": ((), "bool")}


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    fields: dict  # name: (shape, dtype)
    held: int
    batch: int = 0  # 0: the operation adds a step
    window: int = 0
    prioritized: bool = False

    @property
    def row_bytes(self):
        return sum(math.prod(shape) * np.dtype(t).itemsize for shape, t in self.fields.values())

    @property
    def batch_shape(self):
        return (self.batch, self.window) if self.window else (self.batch,)

    @property
    def batch_bytes(self):
        return math.prod(self.batch_shape) * self.row_bytes

    def holding(self, rows):
        """The same with about that many rows, in whole episodes."""
        return dataclasses.replace(self, held=max(2, round(rows / EPISODE)) * EPISODE)

    def rows(self, count):
        """Random columns, in which every EPISODE-th row ends an episode."""
        rng = np.random.default_rng(0)
        columns = {
            name: rng.random((count, *shape), np.float32)
            if dtype == "float32"
            else rng.integers(256, size=(count, *shape), dtype=np.uint8).astype(dtype)
            for name, (shape, dtype) in self.fields.items()
        }
        return columns | {"done": np.arange(1, count + 1) % EPISODE == 0}

    def blocks(self):
        """Yields `held` rows, a few megabytes of whole episodes at a time."""
        size = min(self.held, max(1, 2**22 // (self.row_bytes * EPISODE)) * EPISODE)
        block = self.rows(size)
        for start in range(0, self.held, size):
            yield {name: column[: self.held - start] for name, column in block.items()}

    def step(self):
        """One row as an environment gives it: arrays, a Python float and a Python bool."""
        return {name: c[0] if c.ndim > 1 else c[0].item() for name, c in self.rows(1).items()}

    def vector_steps(self, steps, streams):
        """`[steps, streams, ...]` columns in which no episode ends."""
        columns = self.rows(steps * streams) | {"done": np.zeros(steps * streams, bool)}
        return {name: c.reshape(steps, streams, *c.shape[1:]) for name, c in columns.items()}

    def priorities(self):
        return np.random.default_rng(0).random(self.batch, np.float32) + 0.01

    def check(self, batch):
        """Refuses a read that did not end with every field as a writable torch tensor."""
        import torch

        for name, (shape, dtype) in self.fields.items():
            tensor, wanted = batch[name], ((*self.batch_shape, *shape), getattr(torch, dtype))
            # cpprb gives a scalar field a last axis of 1.
            if not torch.is_tensor(tensor) or (tensor.squeeze(-1).shape, tensor.dtype) != wanted:
                raise ValueError(f"{self.name}: {name} should be a tensor of {wanted}: {tensor!r}")
            if name == "obs" and not tensor.any():
                raise ValueError(f"{self.name}: the batch holds no row that was written.")
            tensor.zero_()


@dataclass(frozen=True)
class Operation:
    """`run()` does the workload's operation once. `finish()` waits for what is unacknowledged.

    `verify()` runs afterwards, off the clock, and raises if something else was timed.
    """

    contestant: str
    run: Callable
    finish: Callable | None = None
    note: str = ""
    verify: Callable | None = None
    ramp: int = 0  # the calls that it may take to reach full speed after a pause
    after_each: Callable | None = None  # runs after every call, off the clock


def tensors(arrays):
    """Torch tensors that the caller may write to. Only read-only arrays are copied."""
    import torch

    return {k: torch.from_numpy(a if a.flags.writeable else a.copy()) for k, a in arrays.items()}


def _transition(obs, action):
    return {"obs": obs, "next_obs": obs, "action": action, **FLAGS}


_TORQUES = ((6,), "float32")
_CONTROL = _transition(((17,), "float32"), _TORQUES)
_ATARI = _transition(((4, 84, 84), "uint8"), ((), "int64"))
_DREAMER = {"obs": ((64, 64, 3), "uint8"), "action": _TORQUES, **FLAGS}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("control", "Sample 256 small rows", _CONTROL, 1_000_000, 256),
        Workload("add", "Add one step", _CONTROL, 1_000_000),
        Workload("prioritized", "Sample 256, update priorities", _CONTROL, 1_000_000, 256, 0, True),
        Workload("atari", "Sample 32 Atari steps", _ATARI, 20_000, 32),
        Workload("dreamer", "Sample 16 windows of 64 images", _DREAMER, 50_000, 16, 64),
    )
}
