"""Packs what `scripts/bench/gpu` needs, for an x86-64 Linux machine that has no network.

    scripts/bench/gpu pack --python 3.12 --beside installed.txt

It writes out/carried.tar.xz. Copy that with the repository, and run `scripts/bench/gpu` there.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from launch import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ARCHIVE = ROOT / "out" / "carried.tar.xz"
WANTED = ("raybuffer", "torchrl", "gymnasium", "hypothesis", "scipy", "pandas", "pyarrow")
WANTED += ("pytest", "pytest-timeout", "pytest-xdist")
UNUSED = ("ray/jars", "ray/rllib", "ray/dashboard/client")  # nearly half of Ray
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]


def missing(there, python):
    """The version here of each package that is needed, and that the other machine lacks."""
    versions, names = {}, list(WANTED)
    target = {"extra": "", "python_version": python, "python_full_version": f"{python}.0"}
    while names:
        if (name := canonicalize_name(names.pop())) not in {*versions, *there}:
            versions[name] = metadata.version(name)
            needs = map(Requirement, metadata.requires(name) or ())
            names += [
                each.name for each in needs if not each.marker or each.marker.evaluate(target)
            ]
    del versions["raybuffer"]
    return versions


def main():
    parser = argparse.ArgumentParser(
        "scripts/bench/gpu pack", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--python", default="3.12", help="the other machine's version")
    parser.add_argument("--beside", type=Path, help="its `pip list`. Without it, it has only torch")
    given = parser.parse_args()
    listed = re.findall(r"(?m)^[\w.-]+", given.beside.read_text()) if given.beside else []
    versions = missing({"torch", *map(canonicalize_name, listed)}, given.python)
    with tempfile.TemporaryDirectory() as scratch:
        wheels, site = Path(scratch, "wheels"), Path(scratch, "site")
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", wheels]
        command += ["--only-binary=:all:", "--python-version", given.python]
        command += [f"--platform={platform}" for platform in PLATFORMS]
        subprocess.run([*command, *(f"{n}=={v}" for n, v in versions.items())], check=True)
        for wheel in wheels.iterdir():
            with zipfile.ZipFile(wheel) as files:
                files.extractall(site)
        for folder in UNUSED:
            shutil.rmtree(site / folder, ignore_errors=True)
        ARCHIVE.parent.mkdir(exist_ok=True)
        # A wheel's programs, such as Ray's servers, have lost their permissions by now.
        tar = ["tar", "--mode=a+x", "-I", "xz -3 -T0", "-C", site, "-cf", ARCHIVE, "."]
        subprocess.run(tar, check=True)
    print(
        f"Wrote {ARCHIVE} ({ARCHIVE.stat().st_size / 1e6:.0f} MB): {', '.join(sorted(versions))}."
    )


if __name__ == "__main__":
    main()
