"""Sets up the peers' environments, and runs each job in one of them, on loopback."""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from contestants import RIVALS
from timing import ONE_THREAD

from raybuffer.service.cluster.private_ray import quiet_environment

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
OUT = ROOT / "out" / "bench"
PATIENCE = 900  # seconds for one job
PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c"]
PRIVATE_NETWORK += ['PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"', "sh"]
LIBRARIES = ("cpprb", "dm-reverb", "numba", "numpy", "ray", "stable_baselines3")
LIBRARIES += ("tensordict", "torch", "torchrl", "TransferQueue")


def positive(text):
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def python_of(environment):
    """That environment's interpreter. It is installed first, unless it is up to date."""
    if environment is None:
        return sys.executable
    if environment == "oldest":
        subprocess.run([ROOT / "scripts" / "setup-oldest"], check=True)
        return str(ROOT / ".venv-oldest" / "bin" / "python")
    requirements = HERE / "requirements" / f"{environment}.txt"
    folder = ROOT / f".venv-bench-{environment}"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing {folder.name}, once.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
        shutil.copy(requirements, installed)
    return str(python)


def versions(python):
    script = "from importlib.metadata import *\nfor d in distributions(): print(d.name, d.version)"
    listed = subprocess.check_output([python, "-c", script], text=True)
    found = dict(line.split() for line in listed.splitlines())
    return {name: found[name] for name in LIBRARIES if name in found}


class Run:
    """Runs jobs one after another, and gathers their figures. A failed job ends no other."""

    def __init__(self, seconds, scale=1.0, blas_threads=1, seconds_in_all=math.inf):
        self.deadline = time.monotonic() + seconds_in_all
        self.settings = {"seconds": seconds, "scale": scale}
        self.threads = ONE_THREAD | {"OPENBLAS_NUM_THREADS": str(blas_threads)}
        self.figures, self.failures, self.versions = {}, {}, {}
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is ended too

    def job(self, label, function, environment=None, variables=(), private_network=False, **given):
        """The function gets `given`. If that names `rivals`, it gets each one's interpreter."""
        rivals = {name: RIVALS[name].environment for name in given.get("rivals", ())}
        try:
            pythons = {each: python_of(each) for each in (environment, *rivals.values())}
        except subprocess.CalledProcessError as error:
            self.failures[label] = f"Its environment could not be installed: {error}"
            print(f"{label} failed: {self.failures[label]}", file=sys.stderr)
            return
        given["rivals"] = {name: pythons[each] for name, each in rivals.items()}
        command = [*PRIVATE_NETWORK * private_network, pythons[environment], HERE / "job.py"]
        for each, python in pythons.items():
            if (name := each or "raybuffer") not in self.versions:
                self.versions[name] = versions(python)
        print(f"{label} ...", end="", file=sys.stderr, flush=True)
        started = time.perf_counter()
        # A short name: Ray's sockets lie under it, and a socket's path is limited.
        with tempfile.TemporaryDirectory(prefix="rb", ignore_cleanup_errors=True) as home:
            figures, log = Path(home, "figures"), Path(home, "log")
            figures.touch()
            job = {"function": function, "arguments": given, "path": str(figures), **self.settings}
            settings = quiet_environment(home) | self.threads | dict(variables)
            patience = max(min(self.deadline - time.monotonic(), PATIENCE), 0)
            status = _wait(
                [*command, json.dumps(job)], settings | {"RAY_TMPDIR": home}, log, patience
            )
            for line in figures.read_text().splitlines():
                self.figures |= json.loads(line)
            print(f" {time.perf_counter() - started:.0f} s", file=sys.stderr)
            if status:
                self.failures[label] = f"{status}\n{log.read_text(errors='replace')[-4000:]}"
                print(f"{label} failed: {self.failures[label]}", file=sys.stderr)

    def save(self, path, **more):
        path.parent.mkdir(parents=True, exist_ok=True)
        kept = {"settings": self.settings | self.threads, "versions": self.versions, **more}
        kept |= {"figures": self.figures, "failures": self.failures}
        path.write_text(json.dumps(kept, indent=1) + "\n")


def _wait(command, variables, log, patience):
    """Returns what went wrong, if anything. Nothing that the job started outlives it."""
    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | variables | {"PYTHONPATH": paths}
    try:
        with log.open("w") as output:
            process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
    except FileNotFoundError as error:
        return f"it needs {error.filename}"
    try:
        return f"exit status {process.returncode}" if process.wait(patience) else None
    except subprocess.TimeoutExpired:
        return f"no end after {patience:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
