"""The CUDA tests, and the usual workloads. A read ends on the device, with the device idle."""

import dataclasses
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch
from contestants import local, served
from launch import ROOT
from workloads import WORKLOADS, Operation

import raybuffer as rb

_BATCHES_TO_MAP = 50


def tests(job):
    """Those that need a real GPU; or, in a rehearsal, those of its own folder that do not."""
    real = ["-m", "cuda", "tests/gpu", "tests/contract", "tests/kinds"]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"]
        command += ["--timeout=90", f"-n{job.arguments['workers']}"]
        command += real if job.arguments["real"] else ["-m", "not cuda", "tests/gpu"]
        status = subprocess.run(command, cwd=ROOT).returncode
        counts = ElementTree.parse(report).find("testsuite").attrib
    for name in ("tests", "failures", "errors", "skipped"):
        job.record(f"tests/{name}", int(counts[name]), "tests")
    if status or counts["skipped"] == counts["tests"]:
        raise RuntimeError(f"pytest ended with status {status}: {counts}")


def raybuffer(job):
    device = job.arguments["device"]
    for workload in map(job.workload, job.arguments["workloads"]):
        for place, storage in {"device": job.arguments["storage"], "host": "cpu"}.items():
            spec = local.spec_of(workload, storage=storage)
            buffer, name = local.filled(rb.Buffer(spec), workload), f"raybuffer-local/{place}-rows"
            if workload.batch:
                _time(job, workload, Operation(name, local.sampler(buffer, workload, device)))
            for operation in local.streamed(f"{name}/streamed", buffer, workload, device):
                _time(job, workload, operation)
            del buffer, operation
            with served.serve(spec) as replay:
                _time_served(job, workload, local.filled(replay, workload), place)


def _time_served(job, workload, replay, place):
    name, device = f"raybuffer/{place}-rows", job.arguments["device"]
    if workload.batch and place == "device":
        with through_ipc(replay, workload.batch, device) as read:
            run = local.reader(replay, workload, read, device)
            _time(job, workload, Operation(name, run, local.settle(replay, workload)))
        return
    verify = partial(served.verify_sharing, replay, True) if workload.batch else None
    for operation in local.streamed(name, replay, workload, device):
        _time(job, workload, dataclasses.replace(operation, verify=verify))


@contextmanager
def through_ipc(replay, n, device):
    """Gives a function that reads a batch, and fails if that was not gathered through CUDA IPC."""

    def is_mapped():
        return device != "cuda" or all(pool.mapping for pool in batches._block.pools)

    def read():
        batch = next(batches)
        if not is_mapped():
            notices = " ".join(local.resolve(replay, replay.stats()).notices)
            raise RuntimeError(f"A batch came in a message, and not through CUDA IPC. {notices}")
        return batch

    with replay.batches(n, device=device, timeout=60) as batches:
        for _ in zip(range(_BATCHES_TO_MAP), batches, strict=False):
            if is_mapped():
                break
        yield read


def torchrl(job):
    """Without priorities, for which TorchRL must have been compiled for this very torch."""
    from contestants import torchrl

    device = job.arguments["device"]
    for workload in job.workloads(*(name for name in WORKLOADS if name != "prioritized")):
        for place, storage in {"device": device, "host": "cpu"}.items():
            buffer = torchrl.filled(torchrl.data.ReplayBuffer, workload, storage)
            run = torchrl.operation(buffer, workload, storage)
            if workload.batch and place == "host":
                run = _delivering(run, workload, device)
            _time(job, workload, Operation(f"torchrl-local/{place}-rows", run))
            del buffer, run


def _delivering(run, workload, device):
    def read():
        batch = run()
        columns = {name: batch[name] for name in workload.fields}
        if device == "cuda":
            columns = {name: column.pin_memory() for name, column in columns.items()}
        return {name: column.to(device, non_blocking=True) for name, column in columns.items()}

    return read


def _time(job, workload, operation):
    device = job.arguments["device"]
    if workload.batch and (found := operation.run()["obs"].device.type) != device:
        raise ValueError(f"{operation.contestant} delivered to {found}, not {device}.")

    def finish():
        if operation.finish:
            operation.finish()
        torch.get_device_module(device).synchronize()

    name = f"device/{workload.name}/{operation.contestant}"
    job.time_operation(name, workload, dataclasses.replace(operation, finish=finish))
