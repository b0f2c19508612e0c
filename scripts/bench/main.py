"""Times raybuffer beside its peers, writes JSON and a chart, and says which targets are met.

scripts/bench/run                                              # everything
scripts/bench/run -g speed -w control -c raybuffer cpprb       # one slice
scripts/bench/run -g speed -c raybuffer --peers-from full.json # while tuning
scripts/bench/run -c raybuffer raybuffer-oldest                # the newest stack and the oldest
"""

import argparse
import json
import sys
import time
from pathlib import Path

import chart
from contestants import CONTESTANTS
from launch import OUT, Run
from report import report, values_of
from timing import machine
from workloads import WORKLOADS

GROUPS = ("speed", "growth", "memory", "load", "shards", "shapes", "startup")


def arguments():
    parser = argparse.ArgumentParser(
        "scripts/bench/run", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, choices in (
        ("groups", GROUPS),
        ("workloads", WORKLOADS),
        ("contestants", CONTESTANTS),
    ):
        parser.add_argument(
            f"-{name[0]}",
            f"--{name}",
            nargs="+",
            choices=choices,
            metavar="NAME",
            help=", ".join(choices),
        )
    add = parser.add_argument
    add("--only", default="", help="growth cases whose names contain this, such as window-queue")
    add("--seconds", type=positive, default=0.4, help="the length of each of three timed windows")
    add("--scale", type=positive, default=1.0, help="multiplies the rows held, for a trial")
    add("--blas-threads", type=int, default=1, help="OPENBLAS_NUM_THREADS")
    add("--peers-from", type=Path, help="an earlier run's JSON, for the peers that are not run")
    add("--out", type=Path, help="the JSON to write; the chart and the tables go beside it")
    given = parser.parse_args()
    is_slice = given.groups or given.workloads or given.contestants or given.scale != 1
    given.out = given.out or OUT / ("slice.json" if is_slice else "full.json")
    # Naming workloads or contestants asks for the group that has them.
    given.groups = given.groups or (["speed"] if given.workloads or given.contestants else GROUPS)
    return given


def positive(text):
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def time_workloads(run, contestants, workloads):
    """Contestants that need the same kind of process share one."""
    processes = {}
    for name in contestants:
        processes.setdefault(CONTESTANTS[name]._replace(title="", shared=False), []).append(name)
    for needs, names in processes.items():
        where = (needs.environment, needs.variables, needs.private_network)
        what = {"module": needs.module, "contestants": names, "workloads": workloads}
        run.job(", ".join(names), "groups.speed:measure", *where, **what)


def earlier_peers(path):
    return {
        name: figure | {"note": "an earlier run"}
        for name, figure in json.loads(path.read_text())["figures"].items()
        if name.startswith("speed/") and "/raybuffer" not in name
    }


def main():
    given, hardware, start = arguments(), machine(), time.perf_counter()
    borrowed = earlier_peers(given.peers_from) if given.peers_from else {}
    run = Run(given.seconds, given.scale, given.blas_threads)
    for group in given.groups:
        if group == "speed":
            time_workloads(run, given.contestants or CONTESTANTS, given.workloads or [*WORKLOADS])
        elif group == "growth":
            held = {"raybuffer", "raybuffer-local"} & set(given.contestants or ["raybuffer"])
            run.job(group, "groups.growth:measure", contestants=sorted(held), only=given.only)
        else:
            run.job(group, f"groups.{group}:measure")
    run.save(given.out, machine=hardware, took_seconds=round(time.perf_counter() - start))
    chart.draw(values_of(run.figures), hardware, given.out.with_suffix(".png"))
    text = report(borrowed | run.figures)
    given.out.with_suffix(".md").write_text(text + "\n")
    print(f"{text}\n\nWrote {given.out}.")
    if run.failures:
        sys.exit(f"Failed: {'; '.join(run.failures)}.")


if __name__ == "__main__":
    main()
