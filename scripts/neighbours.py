"""Asks a resolver whether raybuffer can be installed beside the libraries that its users have.

python scripts/neighbours.py [NAME...]

It needs `uv` on PATH and the package index. It installs nothing.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Neighbour(NamedTuple):
    python: str
    requirements: str
    pins: str  # what those ask, at any depth, of the packages that raybuffer needs too


NEIGHBOURS = {
    # Not on PyPI, so these are the requirements of its version 3.1.0.
    "ProtoMotions": Neighbour(
        "3.11",
        """dm-control>=1.0 easydict>=1.10 lightning>=2.3,<2.6 matplotlib>=3.6 moviepy>=2,<3
        omegaconf==2.3.0 rtree>=1.2,<2 scikit-image>=0.19 scipy>=1.8 termcolor>=1.1
        tensorboardX>=2.6 trimesh>=4.4 wandb>=0.15,<0.24""",
        "numpy>=1.21.1 pyyaml>=6 rich>=13 tensordict>=0.5,<0.10 torch>=2.2",
    ),
    "OmniSafe": Neighbour(
        "3.10",
        "omnisafe==0.5.0 safety-gymnasium==1.0.0",
        "numpy>=1.21,<1.24 pyyaml>=6.0 torch>=1.10",
    ),
    "IsaacLab": Neighbour(
        "3.12",
        "isaaclab==3.0.0",
        "numba>=0.63.1 numpy>=2 torch==2.11.0 typing_extensions>=4.15",
    ),
    "verl": Neighbour(
        "3.12",
        "verl==0.9.1",
        "numpy>=2.0 ray>=2.41 tensordict>=0.8,<=0.10.0,!=0.9.0",
    ),
    "ObjectRL": Neighbour("3.12", "objectrl==0.2.1", "pyyaml>=6.0.2 torch>=2.7"),
}
SHOWN = ("numpy==", "ray==", "tensordict==", "torch==")


def resolve(neighbour: Neighbour, *more: str) -> subprocess.CompletedProcess[str]:
    command = ["uv", "pip", "compile", "-", "--quiet", "--no-python-downloads"]
    command += ["--python-version", neighbour.python, "--python-platform", "x86_64-manylinux_2_35"]
    wanted = "\n".join([*neighbour.requirements.split(), *neighbour.pins.split(), *more])
    return subprocess.run(command, input=wanted, capture_output=True, text=True)


def check(name: str) -> bool:
    neighbour = NEIGHBOURS[name]
    beside = resolve(neighbour, f"raybuffer @ {ROOT.as_uri()}")
    if beside.returncode == 0:
        chosen = [line for line in beside.stdout.splitlines() if line.startswith(SHOWN)]
        print(f"{name}, Python {neighbour.python}: resolves, with {', '.join(chosen)}")
    elif (alone := resolve(neighbour)).returncode:
        print(f"{name} does not resolve even alone:\n{alone.stderr}")
    else:
        print(f"{name} resolves alone, but not beside raybuffer:\n{beside.stderr}")
    return beside.returncode == 0


def main(names: list[str]) -> None:
    if not set(names) <= set(NEIGHBOURS):
        sys.exit(f"usage: python scripts/neighbours.py [{' '.join(NEIGHBOURS)}]")
    if not shutil.which("uv"):
        sys.exit("This needs uv on PATH: pip install uv")
    if failed := [name for name in names or NEIGHBOURS if not check(name)]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
