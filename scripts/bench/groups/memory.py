"""Bytes a row beyond its fields: what `stats()` says, and what the process really took."""

import itertools

from contestants import local
from weighing import memory_in_use

import raybuffer as rb
from groups.growth import SAMPLERS, VIEWS


def measure(job):
    workload = job.workload("control")
    for view, sampler in itertools.product(VIEWS, ("uniform", "prioritized")):
        parts = {"view": VIEWS[view], "sampler": SAMPLERS[sampler]}
        _used(workload.holding(workload.held / 10), parts)  # compiled code is not a row's cost
        before = _resident()
        buffer = _used(workload, parts)
        taken = {"stats": buffer.stats().bytes, "resident": _resident() - before}
        for how, total in taken.items():
            extra = total / len(buffer) - workload.row_bytes
            job.record(f"memory/{view}-{sampler}/{how}", extra, "bytes")
        del buffer


def _used(workload, parts):
    """A buffer that has wrapped round and been read, so that all its memory has been touched."""
    buffer = rb.Buffer(local.spec_of(workload, **parts))
    local.filled(local.filled(buffer, workload), workload).sample(16)
    return buffer


def _resident():
    return memory_in_use()["resident"]
