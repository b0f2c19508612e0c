"""Kills shards, writers and readers at random, and checks that no acknowledged row is lost.

    python scripts/bench/chaos.py --kills 200 --seconds 600 --json chaos.json

The rows are those of checked_rows.py. The last shard and the first writer and reader are never
killed: a process that restarts could hide a leak. The exit status is 1 if any check fails.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from functools import partial
from pathlib import Path

from timing import ONE_THREAD, machine, markdown

os.environ.update(ONE_THREAD)

import numpy as np
import psutil
import ray
from checked_rows import FAULTS, SCHEMA, WINDOW, Ledger, arrays, is_disordered, is_torn, make_rows

import raybuffer as rb
from raybuffer.core.ring.ids import shards_of
from raybuffer.service.cluster import private_ray
from raybuffer.service.recipe import find_actor

NAME = "chaos"
BURST, BURSTS_IN_FLIGHT = 25, 8
SHARD_ROWS = 30_000
PATIENCE = 120  # seconds, after which a wait counts as a hang
MOST_GROWTH = 0.05  # of a process's memory, over a run of at least SOAK_SECONDS
SOAK_SECONDS = 300
ROWS, TORN, REORDERED = range(3)  # a client's tally
STOP, AUDITS = range(2)  # what all clients are told


def write(replay, stream, tally, signals, options):
    """Odd streams go through a writer, and even ones through `store`."""
    writer, refs, sent = replay.writer(), deque(), 0
    audits, allowed = None, 0
    while not signals[STOP]:
        if audits != signals[AUDITS]:  # however slow the audits are, no row is evicted unseen
            audits, allowed = signals[AUDITS], sent + SHARD_ROWS // (4 * options.writers)
        if sent >= allowed:
            time.sleep(0.02)
            continue
        for _ in range(BURSTS_IN_FLIGHT):
            rows = make_rows(stream, sent, sent + BURST)
            if stream % 2:
                writer.extend(rows)
            else:
                refs.append(replay.store(rows, stream=stream))
            sent += BURST
            time.sleep(BURST / options.rate)
        writer.flush()
        while refs:
            ray.get(refs.popleft())
        tally[ROWS] = sent


def read(replay, number, tally, signals, options):
    """Odd readers map the shards' memory, and even ones read by calls."""
    os.environ["RAYBUFFER_SHARED_MEMORY"] = str(number % 2)
    generator = np.random.default_rng(number)
    for batch in replay.batches(64):
        windows = arrays(batch)
        tally[TORN] += int(is_torn(windows).sum())
        tally[REORDERED] += int(is_disordered(windows).sum())
        tally[ROWS] += windows["step"].size
        replay.update_priorities(batch.ids, generator.random(len(batch)))
        if signals[STOP]:
            return
        time.sleep(len(batch) / options.rate)


def _client_main(work, address, *arguments):
    private_ray.init_on_loopback(address=address, logging_level="ERROR")
    work(rb.connect(NAME), *arguments)


class Client:
    """A Ray driver of its own. Its tally is in shared memory, and so outlives it."""

    def __init__(self, context, work, number, signals, options):
        self.work, self.number, self.tally = work, number, context.RawArray("q", 3)
        address = ray.get_runtime_context().gcs_address
        arguments = work, address, number, self.tally, signals, options
        self.process = context.Process(target=_client_main, args=arguments, daemon=True)
        self.process.start()

    def has_passed(self, rows):
        if not self.process.is_alive():
            raise RuntimeError(f"Client {self.number} ended with status {self.process.exitcode}.")
        return self.tally[ROWS] > rows


def until(is_done, waited_for):
    deadline = time.monotonic() + PATIENCE
    while not (result := is_done()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {PATIENCE} s for {waited_for}.")
        time.sleep(0.02)
    return result


class Chaos:
    def __init__(self, replay, options):
        self.replay, self.options, self.random = replay, options, random.Random(options.seed)
        # A write that dies with its writer may have evicted rows without taking their place.
        self.ledger = Ledger(options.shards, SHARD_ROWS - BURST * BURSTS_IN_FLIGHT)
        self.context = multiprocessing.get_context("forkserver")
        # torch is slow to load.
        self.context.set_forkserver_preload(["raybuffer.service.cluster.launch"])
        self.signals = self.context.RawArray("q", 2)
        self.everyone, self.kills, self.recoveries = [], Counter(), []
        self.memory = defaultdict(list)
        # Full from the start, so that every write evicts and memory has no reason to grow.
        self.filling = SHARD_ROWS * options.shards
        ray.get(replay.store(make_rows(0, 0, self.filling)))
        self.audit()
        self.clients = {f"writer {i}": self.start(write) for i in range(options.writers)}
        self.clients |= {f"reader {i}": self.start(read) for i in range(options.readers)}
        self.wait_for_clients()
        self.spared = self.find_spared()

    def start(self, work):
        number = 1 + sum(client.work is work for client in self.everyone)
        self.everyone.append(Client(self.context, work, number, self.signals, self.options))
        return self.everyone[-1]

    def wait_for_clients(self):
        """Each must get further, so none can have hung unnoticed."""
        marks = {client: client.tally[ROWS] for client in self.clients.values()}
        self.signals[AUDITS] += 1  # the callers have just audited
        until(lambda: all(client.has_passed(n) for client, n in marks.items()), "the clients")

    def shard_pids(self):
        return [shard.pid for shard in ray.get(self.replay.stats(), timeout=PATIENCE).shards]

    def is_back(self, shard, old_pid):
        return self.shard_pids()[shard] not in (None, old_pid)

    def every_id(self):
        """None while the shard that answers has not heard that another is back."""
        ids = ray.get(self.replay.ids(), timeout=PATIENCE).numpy()
        shards = shards_of(ids, self.options.shards)
        return (ids, shards) if len(np.unique(shards)) == self.options.shards else None

    def find_spared(self):
        last = self.options.shards - 1
        pids = {f"shard {last}": self.shard_pids()[last]}
        pids |= {name: self.clients[name].process.pid for name in ("writer 0", "reader 0")}
        for index in range(self.options.shards):
            shard = find_actor(self.replay._recipe.shard_name(index))
            pids[f"keeper {index}"] = ray.get(shard.__ray_call__.remote(keeper_pid))
        return {name: psutil.Process(pid) for name, pid in pids.items()}

    def run(self):
        options, began = self.options, time.monotonic()
        while (done := self.kills.total()) < options.kills or self.since(began) < options.seconds:
            due = options.seconds * done / options.kills if done < options.kills else np.inf
            if self.since(began) >= due:
                time.sleep(self.random.random() / 4)  # out of step with the clients
                self.strike(options.kills - done)
            else:
                time.sleep(min(due - self.since(began), 1))
            self.audit()
            self.measure_memory(self.since(began))
            print(f"{self.since(began):.0f} s, {self.kills.total()} kills", file=sys.stderr)
        self.wait_for_clients()
        self.signals[STOP] = 1
        for name, client in self.clients.items():
            client.process.join(PATIENCE)
            if client.process.exitcode != 0:
                raise RuntimeError(f"{name} ended with status {client.process.exitcode}.")
        self.audit()
        return self.report(self.since(began))

    @staticmethod
    def since(began):
        return time.monotonic() - began

    def strike(self, most):
        """Kills a shard and, by the toss of a coin, each other process. Waits for the shards."""
        shards = range(self.options.shards - 1)
        clients = [name for name in self.clients if name not in self.spared]
        victims = [self.random.choice(shards)]
        victims += [other for other in (*shards, *clients) if self.random.random() < 0.5]
        victims = list(dict.fromkeys(victims))[:most]
        pids = until(lambda: None not in (found := self.shard_pids()) and found, "every shard")
        for name in (victim for victim in victims if victim in clients):
            until(partial(self.clients[name].has_passed, 0), name)
        ours, began = psutil.Process().children(recursive=True), time.monotonic()
        for victim in victims:
            pid = self.clients[victim].process.pid if victim in clients else pids[victim]
            next(process for process in ours if process.pid == pid).kill()
            self.kills[victim.split()[0] if victim in clients else "shard"] += 1
        for shard in (victim for victim in victims if victim in shards):
            until(partial(self.is_back, shard, pids[shard]), f"shard {shard}")
            self.recoveries.append(self.since(began))
        for name in (victim for victim in victims if victim in clients):
            self.clients[name].process.join()
            self.clients[name] = self.start(self.clients[name].work)

    def audit(self):
        self.signals[AUDITS] += 1
        ids, shards = until(self.every_id, "rows on every shard")
        self.ledger.see_ids(ids)
        for shard in range(self.options.shards):
            for piece in np.array_split(ids[shards == shard], [SHARD_ROWS // 16, SHARD_ROWS // 4]):
                try:
                    batch = ray.get(self.replay.get(piece), timeout=PATIENCE)
                except KeyError:  # evicted since: these rows were seen before, or count as lost
                    continue
                self.ledger.see_rows(piece, arrays(batch))

    def measure_memory(self, now):
        for name, process in self.spared.items():
            self.memory[name].append((round(now, 1), process.memory_info().rss))
        kept = sum(kept_bytes(p) for name, p in self.spared.items() if name.startswith("keeper"))
        self.memory["rows and journals"].append((round(now, 1), kept))

    def report(self, seconds):
        writers = {c.number: c.tally[ROWS] for c in self.everyone if c.work is write}
        readers = [client.tally for client in self.everyone if client.work is read]
        faults = self.ledger.faults({0: self.filling} | writers)
        faults["torn"] += sum(tally[TORN] for tally in readers)
        faults["reordered"] += sum(tally[REORDERED] for tally in readers)
        return {
            "options": {
                name: value for name, value in vars(self.options).items() if name != "json"
            },
            "machine": machine(),
            "seconds": round(seconds, 1),
            "kills": dict(self.kills),
            "restarts": ray.get(self.replay.stats()).restarts,
            "acknowledged": sum(writers.values()),
            "read": sum(tally[ROWS] for tally in readers),
            "faults": dict(faults),
            "recovery_seconds": [round(each, 2) for each in self.recoveries],
            "memory": dict(self.memory),
        }


def keeper_pid(shard):
    return shard.keeper.pid


def kept_bytes(keeper):
    files = [path for path in Path(f"/proc/{keeper.pid}/fd").iterdir() if path.exists()]
    return sum(512 * path.stat().st_blocks for path in files if "raybuffer-" in os.readlink(path))


def early_and_late(series):
    """The median bytes in the second fifth of a run, once it is warm, and in the last."""
    fifths = np.array_split([nbytes for _, nbytes in series], min(5, len(series)))
    return float(np.median(fifths[min(1, len(fifths) - 1)])), float(np.median(fifths[-1]))


def failures(report):
    found = [f"{count:,} rows {fault}" for fault, count in report["faults"].items() if count]
    for name, series in report["memory"].items() if report["seconds"] >= SOAK_SECONDS else ():
        early, late = early_and_late(series)
        if late > early * (1 + MOST_GROWTH):
            found.append(f"{name} grew by {late / early - 1:.0%}")
    return found


def summary(report):
    kills = ", ".join(f"{count} {kind}s" for kind, count in sorted(report["kills"].items()))
    figures = [
        ["Killed", f"{sum(report['kills'].values())} in {report['seconds']:.0f} s ({kills})"],
        ["Rows acknowledged", f"{report['acknowledged']:,}"],
        ["Rows checked by readers", f"{report['read']:,}"],
        *([f"Rows {fault}", report["faults"][fault]] for fault in FAULTS),
    ]
    if times := report["recovery_seconds"]:
        spread = f"{min(times):.1f} / {statistics.median(times):.1f} / {max(times):.1f} s"
        figures.append(["Recovery: least / median / most", spread])
    memory = [
        [name, *(f"{nbytes / 2**20:.1f}" for nbytes in early_and_late(series))]
        for name, series in report["memory"].items()
    ]
    tables = markdown(["", ""], figures), markdown(["Resident MiB", "early", "late"], memory)
    return "\n\n".join([*tables, "; ".join(failures(report)) or "No check failed."])


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=0, help="spread the kills over this long")
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.add_argument("--shards", type=int, default=3)
    parser.add_argument("--writers", type=int, default=3)
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--rate", type=float, default=500, help="rows a second for each client")
    options = parser.parse_args()
    if min(options.shards, options.writers, options.readers) < 2:
        parser.error("one shard, one writer and one reader are spared, so each needs at least 2")
    if options.rate <= 0:
        parser.error("--rate must be positive")
    return options


def main():
    options = parse()
    spec = rb.Spec(SHARD_ROWS * options.shards, SCHEMA, rb.Window(WINDOW), rb.Prioritized())
    with tempfile.TemporaryDirectory(prefix="raybuffer-chaos-") as scratch:
        private_ray.start(num_cpus=1, object_store_memory=200 << 20, log_to_driver=False)
        saving = rb.Checkpoints(scratch, every_seconds=10)
        with rb.serve(spec, rb.Placement(options.shards), NAME, checkpoints=saving) as replay:
            report = Chaos(replay, options).run()
    if options.json:
        options.json.write_text(json.dumps(report) + "\n")
    print(summary(report))
    return 1 if failures(report) else 0


if __name__ == "__main__":
    sys.exit(main())
