"""Times raybuffer beside its peers, writes JSON and a chart, and says which targets are met.

scripts/bench/run                                         # the targets and the docs' tables
scripts/bench/run -g targets                              # the targets alone
scripts/bench/run -g shards -w prioritized                # one ratio, while tuning
scripts/bench/run -g algorithms --only mix                # some of that group's cases
scripts/bench/run -g pipeline -c raybuffer                # that group without its peer
scripts/bench/run -g replicas --only catch-up             # a new replica of about 1 GB
scripts/bench/run -w control -c raybuffer cpprb           # a slice of the speed table
scripts/bench/run -c raybuffer raybuffer-oldest           # the newest stack and the oldest
scripts/bench/run -g growth memory                        # these two run only when named

Each group's file in scripts/bench/groups gives its method.
"""

import argparse
import sys
import time
from pathlib import Path

import chart
from contestants import CONTESTANTS, RIVALS, UNSHARED
from launch import OUT, Run, positive
from report import report, values_of
from timing import machine
from workloads import WORKLOADS

TARGET_GROUPS = ("peers", "images", "contended", "shards", "shards-unshared", "away")
TARGET_GROUPS += ("writers", "processes", "algorithms", "pipeline", "replicas")
USUAL_GROUPS = (*TARGET_GROUPS, "link", "speed", "load", "shapes", "startup")
GROUPS = ("targets", *USUAL_GROUPS, "growth", "memory")
GROUP_RIVALS = {"peers": ("torchrl-ray-default", "cpprb"), "pipeline": ("transferqueue",)}


def arguments():
    parser = argparse.ArgumentParser(
        "scripts/bench/run", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, choices in (
        ("groups", GROUPS),
        ("workloads", WORKLOADS),
        ("contestants", RIVALS),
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
    add(
        "--only",
        default="",
        help="part of a case's name, in growth, algorithms, pipeline, replicas",
    )
    add("--seconds", type=positive, default=0.4, help="a timed window; a ratio's scale with it")
    add("--scale", type=positive, default=1.0, help="multiplies the rows held, for a trial")
    add("--blas-threads", type=int, default=1, help="OPENBLAS_NUM_THREADS")
    add("--processes", type=int, nargs=2, default=(8, 64), metavar="N", help="few and many clients")
    add("--delay", type=positive, default=0.5, help="the link's milliseconds, each way")
    add("--out", type=Path, help="the JSON to write; the chart and the tables go beside it")
    given = parser.parse_args()
    if not 0 < given.processes[0] < given.processes[1]:
        parser.error("--processes takes two positive numbers, the smaller first")
    is_slice = given.groups or given.workloads or given.contestants or given.scale != 1
    given.out = given.out or OUT / ("slice.json" if is_slice else "full.json")
    # Naming workloads or contestants asks for the group that has them all.
    named = given.groups or (["speed"] if given.workloads or given.contestants else USUAL_GROUPS)
    given.groups = dict.fromkeys(
        group for name in named for group in (TARGET_GROUPS if name == "targets" else [name])
    )
    if "speed" in given.groups and "transferqueue" in (given.contestants or ()):
        parser.error("transferqueue has no place in the speed table: use -g pipeline")
    return given


def time_workloads(run, contestants, workloads):
    """Contestants that need the same kind of process share one."""
    processes = {}
    for name in contestants:
        processes.setdefault(CONTESTANTS[name]._replace(title="", shared=False), []).append(name)
    for needs, names in processes.items():
        where = (needs.environment, needs.variables, needs.private_network)
        what = {"module": needs.module, "contestants": names, "workloads": workloads}
        run.job(", ".join(names), "groups.speed:measure", *where, **what)


def run_group(run, group, given):
    what = {"workloads": given.workloads or [*WORKLOADS]}
    if group == "speed":
        usual = [name for name in CONTESTANTS if name != "raybuffer-oldest"]
        time_workloads(run, given.contestants or usual, what["workloads"])
        return
    if group == "growth":
        held = {"raybuffer", "raybuffer-local"} & set(given.contestants or ["raybuffer"])
        what |= {"contestants": sorted(held)}
    elif rivals := GROUP_RIVALS.get(group):
        what["rivals"] = [name for name in rivals if name in (given.contestants or rivals)]
    what |= {"group": group, "processes": given.processes, "delay": given.delay, "only": given.only}
    variables = UNSHARED if group in ("shards-unshared", "away") else ()
    run.job(group, f"groups.{group.removesuffix('-unshared')}:measure", None, variables, **what)


def main():
    given, hardware, start = arguments(), machine(), time.perf_counter()
    run = Run(given.seconds, given.scale, given.blas_threads)
    for group in given.groups:
        run_group(run, group, given)
    run.save(given.out, machine=hardware, took_seconds=round(time.perf_counter() - start))
    chart.draw(values_of(run.figures), hardware, given.out.with_suffix(".png"))
    text = report(run.figures)
    given.out.with_suffix(".md").write_text(text + "\n")
    print(f"{text}\n\nWrote {given.out}.")
    if run.failures:
        sys.exit(f"Failed: {'; '.join(run.failures)}.")


if __name__ == "__main__":
    main()
