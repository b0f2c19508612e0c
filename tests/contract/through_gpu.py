"""A buffer with CUDA storage, used as a GPU simulator and a learner would use it."""

import numpy as np
import torch

from raybuffer.core.batch import Batch
from raybuffer.core.field import DTYPES
from raybuffer.core.tensors import as_tensor
from tests.contract.holders import Resolved


class ThroughGpu(Resolved):
    """Arrays and tensors are put on the GPU before they are written, and `batches` reads to it.

    Batches are then brought to the host, so that a test can compare them as it does any others.
    """

    def __getattr__(self, name):
        verb = super().__getattr__(name)
        if name not in ("sample", "get"):
            return verb
        return lambda *args, **kwargs: _as_asked(verb(*args, **kwargs), kwargs)

    def store(self, rows, *args, **kwargs):
        return super().__getattr__("store")(on_gpu(rows), *args, **kwargs)

    def update(self, ids, values):
        return super().__getattr__("update")(on_gpu(ids), on_gpu(values))

    def ack(self, batch, keep=None):
        batch = batch.to("cuda") if isinstance(batch, Batch) else batch
        return super().__getattr__("ack")(batch, on_gpu(keep))

    def epoch_batches(self, *args, **kwargs):
        return [_as_asked(batch, kwargs) for batch in super().epoch_batches(*args, **kwargs)]

    def batches(self, *args, **kwargs):
        batches = super().__getattr__("batches")(*args, **{"device": "cuda"} | kwargs)

        class ToHost(type(batches)):
            def __next__(self):
                return _as_asked(super().__next__(), kwargs)

        batches.__class__ = ToHost
        return batches

    def writer(self, *args, **kwargs):
        writer = super().__getattr__("writer")(*args, **kwargs)

        class FromGpu(type(writer)):
            def add(self, row, *args, **kwargs):
                super().add(on_gpu(row), *args, **kwargs)

            def extend(self, rows, *args, **kwargs):
                super().extend(on_gpu(rows), *args, **kwargs)

        writer.__class__ = FromGpu
        return writer


def on_gpu(value, depth=0):
    if type(value) in (dict, list) and depth < 8:
        if type(value) is list:
            return [each if np.isscalar(each) else on_gpu(each, depth + 1) for each in value]
        return {name: on_gpu(each, depth + 1) for name, each in value.items()}
    is_array = type(value) is np.ndarray or isinstance(value, np.generic)
    if is_array and value.dtype.name in DTYPES and value.dtype.isnative:
        value = as_tensor(np.array(value))
    return value.to("cuda") if type(value) is torch.Tensor and not value.is_sparse else value


def _as_asked(batch, arguments):
    return batch.to("cpu") if isinstance(batch, Batch) and "device" not in arguments else batch
