"""Times raybuffer on a GPU beside a plain tensor ring and TorchRL, and runs the CUDA tests.

scripts/bench/gpu
scripts/bench/gpu --device stand-in --scale 0.03   # a rehearsal, on the tests' stand-in for CUDA
scripts/bench/gpu pack --help                      # for a machine without a network

It ends within ten minutes, and fails if anything went wrong or was left undone.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
from groups.simulator import MOST
from launch import OUT, Run, positive
from report import listing, number
from timing import machine, markdown
from workloads import WORKLOADS

SECONDS = 560  # for all the jobs, which leaves time to unpack and to report
PLACES = {
    "cpu": "CPU tensors, which say nothing of a GPU",
    "stand-in": "a stand-in, which says nothing of a GPU's speed",
}


def arguments():
    parser = argparse.ArgumentParser(
        "scripts/bench/gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=("cuda", *PLACES), default="cuda")
    parser.add_argument("-w", "--workloads", nargs="*", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--seconds", type=positive, default=0.2, help="of each timed window")
    parser.add_argument("--scale", type=positive, default=1.0, help="multiplies the rows held")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-peers", action="store_true", help="leaves out TorchRL")
    parser.add_argument("--out", type=Path, default=OUT / "gpu.json")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. --device stand-in runs without one.")
    return given


def measure(run, given):
    """The most telling come first, in case time runs out."""
    is_cpu = given.device == "cpu"
    what = {"device": "cpu" if is_cpu else "cuda", "storage": "torch:cpu" if is_cpu else "cuda"}
    what |= {"workloads": given.workloads, "peers": not given.no_peers}
    what |= {"stand_in": given.device == "stand-in"}
    run.job("a simulator's buffer", "groups.simulator:local", **what)
    run.job("a simulator's service", "groups.simulator:served", **what)
    if not given.no_tests and not is_cpu:
        workers = min(max((os.cpu_count() or 1) // 2, 2), 8)
        run.job(
            "the CUDA tests", "groups.device:tests", workers=workers, real=given.device == "cuda"
        )
    if given.workloads:
        run.job("raybuffer", "groups.device:raybuffer", **what)
    if given.workloads and not given.no_peers:
        run.job("torchrl", "groups.device:torchrl", **what)


def targets(figures):
    rows = [
        (
            name.removesuffix("/time/raybuffer:plain"),
            number(ratio),
            "yes" if ratio <= MOST else "no",
        )
        for name, figure in figures.items()
        if name.startswith("simulator/") and name.endswith(":plain") and (ratio := figure["value"])
    ]
    return markdown(("What", "Times the plain ring's time", f"At most {MOST}"), rows)


def main():
    given = arguments()
    run = Run(given.seconds, given.scale, seconds_in_all=SECONDS)
    place = PLACES.get(given.device) or torch.cuda.get_device_name()
    hardware = machine() | {"gpu": place if given.device == "cuda" else None}
    measure(run, given)
    run.save(given.out, machine=hardware)
    figures = run.figures
    tables = [listing(figures, group) for group in ("tests", "device", "served", "simulator")]
    print(f"## On {place}", *filter(None, tables), targets(figures), sep="\n\n")
    print(f"\nWrote {given.out}.")
    if run.failures:
        sys.exit(f"Failed: {'; '.join(run.failures)}.")


if __name__ == "__main__":
    main()
