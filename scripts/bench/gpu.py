"""Runs the tests that need a GPU, then times batches that end on it, beside TorchRL's.

scripts/bench/gpu
scripts/bench/gpu --device cpu --scale 0.1    # the same code on CPU tensors, as a trial
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from launch import OUT, ROOT, Run
from main import positive
from report import listing
from timing import machine
from workloads import WORKLOADS


def arguments():
    parser = argparse.ArgumentParser(
        "scripts/bench/gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--seconds", type=positive, default=0.4, help="of each timed window")
    parser.add_argument("--scale", type=positive, default=1.0, help="multiplies the rows held")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-peers", action="store_true", help="installs nothing")
    parser.add_argument("--out", type=Path, default=OUT / "gpu.json")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. --device cpu runs without one.")
    return given


def main():
    given = arguments()
    run, on_gpu = Run(given.seconds, given.scale), given.device == "cuda"
    hardware = machine() | {"gpu": torch.cuda.get_device_name() if on_gpu else None}
    if not given.no_tests:
        tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda"], cwd=ROOT)
        if tests.returncode:
            run.failures["the CUDA tests"] = f"exit status {tests.returncode}"
    what = {"device": given.device, "workloads": given.workloads}
    run.job("raybuffer", "groups.device:raybuffer", **what)
    if not given.no_peers:
        run.job("torchrl", "groups.device:torchrl", "torchrl", **what)
    run.save(given.out, machine=hardware)
    figures = dict(sorted(run.figures.items()))
    where = hardware["gpu"] or "CPU tensors, which say nothing of a GPU"
    print(f"## On {where}\n\n{listing(figures, 'device')}\n\nWrote {given.out}.")
    if run.failures:
        sys.exit(f"Failed: {'; '.join(run.failures)}.")


if __name__ == "__main__":
    main()
