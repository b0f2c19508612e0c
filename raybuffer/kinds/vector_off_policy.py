"""Steps of several environments at once, with the interface of OmniSafe's vector buffer."""

from functools import partial
from typing import Any

import numpy as np
import torch

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.field import nest
from raybuffer.core.tensors import signed
from raybuffer.kinds._kind import Device, Storage
from raybuffer.kinds.off_policy import OffPolicyBuffer

# A row holds every environment, so giving each its own draw copies `num_envs` times the batch.
# Where that would be more than this, environments share draws.
MOST_DRAWN_BYTES = 8 << 20


class VectorOffPolicyBuffer(OffPolicyBuffer):
    """A row is one step of every environment: each field has a first axis of `num_envs`."""

    def __init__(
        self,
        obs_space: Any,
        act_space: Any,
        size: int,
        batch_size: int,
        num_envs: int,
        penalty_coefficient: float | Device = 0.0,
        device: Device = "cpu",
        *,
        seed: int | None = None,
        storage: Storage = None,
    ) -> None:
        sixth = _as_device(penalty_coefficient)  # where OmniSafe 0.5.0 has the device
        if sixth is not None and device == "cpu":
            penalty_coefficient, device = 0.0, sixth
        self.max_size = checks.whole("size", size)
        self.batch_size = checks.whole("batch_size", batch_size)
        self.num_envs = checks.whole("num_envs", num_envs)
        self._env_axis = (self.num_envs,)
        self._open_for(obs_space, act_space, penalty_coefficient, device, seed, storage)

    def sample_batch(self, batch_size: int | None = None) -> Any:
        """`batch_size` steps of each environment. Entry i is of environment `i % num_envs`."""
        steps = self.batch_size if batch_size is None else checks.whole("batch_size", batch_size)
        batch_bytes = steps * sum(column.nbytes for column in self.buffer._layout.columns)
        draws = min(max(MOST_DRAWN_BYTES // batch_bytes, 1), self.num_envs)
        return self._draw(steps * draws, partial(_interleaved, self.num_envs, draws))


def _as_device(value: Any) -> torch.device | None:
    try:
        return torch.device(value) if isinstance(value, str | torch.device) else None
    except RuntimeError:
        return None


def _interleaved(num_envs: int, draws: int, batch: Batch) -> dict[str, Any]:
    """Of each `draws` rows, environment e takes its part of row `e % draws`."""
    fields = {key: tensor.flatten(0, 1) for key, tensor in batch._fields.items()}
    if draws > 1:
        envs = np.arange(num_envs)
        rows = np.arange(0, len(batch), draws)[:, None] + envs % draws
        kept = batch._placed((rows * num_envs + envs).ravel())
        fields = {key: signed(t).index_select(0, kept).view(t.dtype) for key, t in fields.items()}
    return nest(fields)
