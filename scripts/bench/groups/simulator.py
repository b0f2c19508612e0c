"""Writing the steps of a simulator on a GPU, and sampling them there, beside a plain tensor ring.

A window ends with the device idle. Before anything is timed, it is seen to take its own path.
"""

import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from contestants.plain_ring import PlainRing
from workloads import Operation

import raybuffer as rb
from raybuffer.core import transfers

ENVS, STEPS, EPISODE = 4096, 256, 100
BATCHES = (256, 32_768)
N_STEP = rb.NStep(3, 0.99)
WIDTHS = {"obs": (48,), "next_obs": (48,), "action": (12,), "reward": ()}
MOST = 1.2  # times the plain ring's time, for each ratio under simulator/


def local(job):
    steps, held = _steps(job), _held(job)
    for name, view in {"rows": rb.Rows(), "n-step": N_STEP}.items():
        buffer, ring = rb.Buffer(_spec(job, view)), PlainRing(steps[0], held)
        writes = {"raybuffer": buffer.writer(ENVS).add, "plain": ring.add}
        reads = {"raybuffer": partial(_fields, buffer.sample), "plain": ring.sample}
        if view is N_STEP:
            reads["plain"] = ring.n_step_sampler(view.n, view.gamma)
        elif job.arguments["peers"]:
            writes["torchrl"], reads["torchrl"] = _torchrl(job, held)
        writes = {side: _feeding(add, steps, held) for side, add in writes.items()}
        _check_path(job, writes["raybuffer"], [2 * ENVS])
        _compare(job, f"simulator/{name}/write", writes)
        for n in BATCHES:
            sides = {side: _checked(job, partial(read, n), n) for side, read in reads.items()}
            _check_path(job, sides["raybuffer"], [])
            _compare(job, f"simulator/{name}/sample-{n}", sides)


def served(job):
    from contestants.served import serve

    from groups.device import through_ipc

    steps, held = _steps(job), _held(job)
    ring = PlainRing(steps[0], held)
    with serve(_spec(job, N_STEP)) as replay:
        writer = replay.writer(ENVS)
        writes = {"raybuffer": writer.add, "plain": ring.add}
        writes = {side: _feeding(add, steps, held) for side, add in writes.items()}
        _check_path(job, writes["raybuffer"], [sum(each.nbytes for each in steps[0].values())])
        _compare(job, "served/n-step/write", writes, writer.flush)
        plain = ring.n_step_sampler(N_STEP.n, N_STEP.gamma)
        for n in BATCHES:
            with through_ipc(replay, n, job.arguments["device"]) as read:
                sides = {"raybuffer": partial(_fields, read), "plain": partial(plain, n)}
                sides = {side: _checked(job, run, n) for side, run in sides.items()}
                _compare(job, f"served/n-step/batches-{n}", sides)


def _held(job):
    return max(round(STEPS * job.scale), 8)


def _spec(job, view):
    schema = {name: rb.Field(shape, "float32") for name, shape in WIDTHS.items()}
    schema |= dict.fromkeys(("terminated", "truncated"), rb.Field((), "bool"))
    return rb.Spec(_held(job) * ENVS, schema, view, storage=job.arguments["storage"])


def _steps(job):
    """One episode's worth, in each of which some environments end."""
    device = job.arguments["device"]
    values = {name: torch.rand((ENVS, *shape), device=device) for name, shape in WIDTHS.items()}
    age = torch.arange(ENVS, device=device) % (2 * EPISODE)
    return [
        values | {"terminated": age == t, "truncated": age == EPISODE + t} for t in range(EPISODE)
    ]


def _feeding(add, steps, held):
    """Fills the ring, and gives a function that writes the next step."""
    count = 0

    def write():
        nonlocal count
        add(steps[(count := count + 1) % EPISODE])

    for _ in range(held):
        write()
    return write


def _torchrl(job, held):
    from torchrl import data

    storage = data.LazyTensorStorage(held * ENVS, device=job.arguments["device"])
    buffer = data.ReplayBuffer(storage=storage)  # of plain dicts, which is its quickest form
    return buffer.extend, buffer.sample


def _fields(read, *arguments):
    batch = read(*arguments)
    return {name: batch[name] for name in (*WIDTHS, "terminated", "truncated")}


def _checked(job, read, n):
    batch = read()
    for name, shape in WIDTHS.items():
        found = batch[name].shape, batch[name].device.type, bool(batch[name].any())
        if found != ((n, *shape), job.arguments["device"], True):
            raise RuntimeError(f"A batch's {name} has the shape, device and content {found}.")
    return read


def _check_path(job, run, expected):
    """Fails unless a call copies just these bytes to the host, and waits for nothing else."""
    if job.arguments["device"] == "cuda":
        with _downloads() as sizes, warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            run()
            torch.cuda.set_sync_debug_mode("default")
        waits = [each for each in waits if "called a synchronizing" in str(each.message)]
        if sizes != expected or len(waits) > len(expected):
            raise RuntimeError(
                f"It left the path under test: it copied {sizes} bytes to the host, not "
                f"{expected}, and torch saw {len(waits)} waits."
            )


@contextmanager
def _downloads():
    sizes, start = [], transfers.Download.__init__

    def noted(download, tensors):
        sizes.append(sum(tensor.nbytes for tensor in tensors))
        start(download, tensors)

    with mock.patch.object(transfers.Download, "__init__", noted):
        yield sizes


def _compare(job, name, runs, flush=lambda: None):
    def finish():
        flush()
        torch.get_device_module(job.arguments["device"]).synchronize()

    job.compare(name, {side: job.side(Operation(side, run, finish)) for side, run in runs.items()})
