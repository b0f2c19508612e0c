"""Runs the simulation on many seeds, or replays one."""

import argparse
import sys
import time
import traceback

import torch

from tests.simulation.pipeline.run import PipelineRun
from tests.simulation.replicas.run import ReplicatedPipelineRun, ReplicatedRun
from tests.simulation.run import Run


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many to run (default: 100)")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one, and tell its story")
    parser.add_argument("--pipeline", action="store_true", help="run queues with consumers")
    parser.add_argument("--replicas", action="store_true", help="with replicas, and lost nodes")
    options = parser.parse_args()
    kinds = (ReplicatedRun, ReplicatedPipelineRun) if options.replicas else (Run, PipelineRun)
    kind = kinds[options.pipeline]
    torch.set_num_threads(1)
    if options.replay is not None:
        return replay(kind(options.replay))
    began, failed = time.process_time(), 0
    for seed in range(options.first, options.first + options.seeds):
        try:
            kind(seed).play()
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {error}"[:300], flush=True)
    seconds = time.process_time() - began
    print(f"{failed} of {options.seeds} seeds failed, in {seconds:.0f} s of processor time.")
    return bool(failed)


def replay(run):
    try:
        digest = run.play()
    except Exception:
        print(*run.story, traceback.format_exc(), sep="\n")
        return 1
    rows, samples = len(run.ledger.landings), len(run.history.seen)
    print(*run.story, f"Passed, with {rows} rows and {samples} samples. Digest: {digest}", sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
