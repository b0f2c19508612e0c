"""Powers off hosts that hold a buffer's two copies, and checks that no acknowledged row is lost.

    python scripts/bench/node_loss.py --losses 30 --seed 1 --json node_loss.json

The hosts are Linux namespaces that share no memory or processes, so this needs the tests'
environment. Writers and readers of checked_rows.py's rows run on the head. After each loss a fresh
host boots, and once there are two copies again, all that is held is compared with what was
acknowledged. The exit status is 1 if any check fails.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

from timing import machine, markdown

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.cluster import hosts
from tests.replicas.cluster import QUICK_VERDICT, new_cluster
from tests.replicas.traffic import Trajectories

FAULTS = {
    "lost": "Rows lost",
    "repeated": "Rows repeated",
    "torn": "Rows torn",
    "reordered": "Rows reordered",
    "renamed": "Ids that came to name another row, or rows another id",
    "cut": "Trajectories cut",
}
MOST_SECONDS_TO_WRITE = 10  # from Ray's verdict


def lose_a_host(cluster, traffic, generator):
    """A host that dies in one instant seldom has a write half done. So most fall silent to one
    side first: then the replica lacks changes, or has some that no client was told of."""
    shard, replica = cluster.holders(traffic)
    victim = generator.choice(["shard", "replica"])
    host, other = (shard, replica) if victim == "shard" else (replica, shard)
    sides = {"the other copy": [other], "the clients": [cluster.head], "all": []}
    side = generator.choice(list(sides))
    time.sleep(generator.random())  # out of step with the clients
    host.lose_packets_to(*sides[side])
    time.sleep(0.5)
    cluster.power_off(host)

    verdict = cluster.verdict_on(host)
    written = traffic.first_write_after(verdict)
    cluster.boot()
    traffic.wait_for_copies(2)
    return {
        "victim": victim,
        "first_silent_to": side,
        "to_write": round(written - verdict, 2),
        "to_two_copies": round(time.time() - verdict, 2),
    }


def soak(cluster, options):
    """It ends at the first fault, or error such as DataLost."""
    cluster.boot(2)
    traffic = cluster.start(Trajectories, filled=Trajectories.CAPACITY)
    generator, began = random.Random(options.seed), time.monotonic()
    losses, faults, error = [], {}, None
    try:
        while len(losses) < options.losses and not faults:
            losses.append(lose_a_host(cluster, traffic, generator))
            faults = traffic.faults()
            print(f"{time.monotonic() - began:.0f} s, {len(losses)}: {losses[-1]}", file=sys.stderr)
    except (AssertionError, TimeoutError):
        error = traceback.format_exc()
    return {
        "options": {name: value for name, value in vars(options).items() if name != "json"},
        "machine": machine(),
        "seconds": round(time.monotonic() - began, 1),
        "losses": losses,
        **traffic.totals(),
        "faults": faults,
        "error": error,
    }


def failures(report):
    found = [f"{count:,} {fault}" for fault, count in report["faults"].items()]
    most = report["options"]["within"]
    if slow := sum(loss["to_write"] > most for loss in report["losses"]):
        found.append(f"{slow} times no write was acknowledged within {most:g} s of Ray's verdict")
    return found + [report["error"]] * bool(report["error"])


def summary(report):
    losses = report["losses"]
    of_shards = [loss for loss in losses if loss["victim"] == "shard"]
    of_replicas = [loss for loss in losses if loss["victim"] == "replica"]
    kinds = f"{len(of_shards)} of the shard, {len(of_replicas)} of its replica"
    counts = [
        ["Hosts lost", f"{len(losses)} in {report['seconds']:.0f} s ({kinds})"],
        ["Rows acknowledged", f"{report['acknowledged']:,}"],
        ["Rows checked by readers", f"{report['read']:,}"],
        *([label, report["faults"].get(fault, 0)] for fault, label in FAULTS.items()),
    ]
    times = {
        "An acknowledged write, the shard's host lost": [loss["to_write"] for loss in of_shards],
        "An acknowledged write, the replica's lost": [loss["to_write"] for loss in of_replicas],
        "Two copies, a host's boot included": [loss["to_two_copies"] for loss in losses],
    }
    spreads = [
        [label, *(f"{figure(seconds):.1f}" for figure in (min, statistics.median, max))]
        for label, seconds in times.items()
        if seconds
    ]
    header = ["Seconds from Ray's verdict to", "least", "median", "most"]
    tables = markdown(["", ""], counts), markdown(header, spreads)
    return "\n\n".join([*tables, "; ".join(failures(report)) or "No check failed."])


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--losses", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.add_argument(
        "--within",
        type=float,
        default=MOST_SECONDS_TO_WRITE,
        help="the most seconds from Ray's verdict to an acknowledged write (default: %(default)s)",
    )
    parser.add_argument(
        "--usual-verdict",
        action="store_true",
        help="keep Ray's own health checks, which take about a minute, and not 7 s",
    )
    options = parser.parse_args()
    if not 1 <= options.losses <= (most := hosts.MOST_HOSTS - 3):
        parser.error(f"--losses must be from 1 to {most}, since each takes a new address")
    return options


def main():
    options = parse()
    if hosts.obstacle():
        sys.exit(f"Cannot make separate hosts: {hosts.obstacle()}.")
    settings = {} if options.usual_verdict else QUICK_VERDICT
    with (
        tempfile.TemporaryDirectory(prefix="raybuffer-node-loss-") as scratch,
        new_cluster(Path(scratch), settings) as cluster,
    ):
        report = soak(cluster, options)
    if options.json:
        options.json.write_text(json.dumps(report) + "\n")
    print(summary(report))
    return 1 if failures(report) else 0


if __name__ == "__main__":
    sys.exit(main())
