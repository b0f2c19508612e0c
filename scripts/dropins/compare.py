"""Trains one library several times with a kind for its buffer, and compares the runs.

    python scripts/dropins/compare.py {omnisafe,objectrl}

It fails unless every step and every batch went through the kind, the weights changed, and two local
and two served runs end with the same weights. One more run changes only the buffer's seed, and must
end with other weights: that shows that the comparison would notice other batches.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

RUNS = ("local", "local", "served", "served", "reseeded")
SETTINGS = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MUJOCO_GL": "disable",
    "MPLBACKEND": "agg",
    "OMP_NUM_THREADS": "1",
    "RAY_worker_niceness": "0",  # or a busy machine starves the shard
}


def train(library, way):
    """In a process of its own, so that a run inherits no generator from another."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve().with_name("train.py"), library, way]
        # In one home, two new Rays would race to write its token.
        env = os.environ | SETTINGS | {"HOME": folder}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}\nThe {way} run of {library} failed.")
        run = json.loads((Path(folder) / "result.json").read_text())
    counts = f"{run['stored']} steps, {run['updates']} updates, {run['sampled']} rows drawn"
    print(f"  {way:8} {counts}, weights {run['weights'][:16]}", flush=True)
    return run


def faults(results):
    """What is wrong with the results of RUNS, in words."""
    for way, run in zip(RUNS, results, strict=True):
        if run["holder"] != ("Handle" if way == "served" else "Buffer"):
            yield f"The {way} run kept its rows in a {run['holder']}."
        if run["stored"] != run["steps"]:
            yield f"The {way} run stored {run['stored']} of its {run['steps']} steps in the kind."
        if not run["updates"] or run["weights"] == run["first_weights"]:
            yield f"The {way} run made no update."
        if run["sampled"] != run["updates"] * run["batch_size"]:
            yield f"The {way} run drew {run['sampled']} rows for {run['updates']} updates."
        if not run["is_finite"]:
            yield f"The {way} run's weights are not finite."
    *seeded, reseeded = (run["weights"] for run in results)
    if len(set(seeded)) > 1:
        yield "The seeded runs ended with different weights."
    if reseeded in seeded:
        yield "Another seed for the buffer gave the same weights."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", choices=["omnisafe", "objectrl"])
    library = parser.parse_args().library

    packages = (f"{name} {version(name)}" for name in (library, "torch", "numpy", "ray"))
    print(f"Python {sys.version.split()[0]}, {', '.join(packages)}", flush=True)
    with ThreadPoolExecutor(len(RUNS)) as pool:
        results = list(pool.map(partial(train, library), RUNS))
    if found := list(faults(results)):
        sys.exit("\n".join(found))
    print(f"{library} trains on the kind, and repeats.")


if __name__ == "__main__":
    main()
