"""The floors in pyproject.toml are the versions that are tested, and admit our users' libraries."""

import re
import runpy
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomlkit.parse((ROOT / "pyproject.toml").read_text()).unwrap()["project"]
SETUP = (ROOT / "scripts" / "setup-oldest").read_text()
NEIGHBOURS = runpy.run_path(str(ROOT / "scripts" / "neighbours.py"))["NEIGHBOURS"]
EXTRAS = {name: each for name, each in PROJECT["optional-dependencies"].items() if name != "dev"}
NEED_A_NEWER_STACK = {"rllib", "torchrl", "transformers"}


def ranges(lines):
    found = {}
    for each in map(Requirement, lines):
        name = canonicalize_name(each.name)
        found[name] = found.get(name, SpecifierSet()) & each.specifier
    return found


def named(specifiers):
    return [Version(each.version) for each in specifiers]


def pins(file):
    lines = (ROOT / file).read_text().splitlines()
    exact = ranges(line for line in lines if not line.startswith("#"))
    return {name: named(pin)[0] for name, pin in exact.items()}


def needed(extras):
    return ranges([*PROJECT["dependencies"], *(each for name in extras for each in EXTRAS[name])])


def test_the_oldest_stack_is_at_every_floor():
    floors = {
        name: max(named(each)) for name, each in needed(EXTRAS.keys() - NEED_A_NEWER_STACK).items()
    }
    oldest = pins("constraints-oldest.txt")
    # Of torch 2.5, conda-forge has only 2.5.1.
    assert floors.pop("torch").release == oldest["torch"].release[:2]
    assert {name: oldest.get(name) for name in floors} == floors
    assert f" python={named(SpecifierSet(PROJECT['requires-python']))[0]} " in SETUP


def test_the_newest_stack_is_in_every_range():
    newest = pins("constraints.txt")
    assert [name for name, each in needed(EXTRAS).items() if newest[name] not in each] == []


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_some_version_suits_both_raybuffer_and(name):
    ours, neighbour = needed([]), NEIGHBOURS[name]
    assert neighbour.python in SpecifierSet(PROJECT["requires-python"])
    for package, theirs in ranges(neighbour.pins.split()).items():
        both = ours[package] & theirs
        assert list(both.filter(named(both))), f"{package}{ours[package]} against {theirs}"


def test_the_docs_give_the_versions_of_both_stacks():
    row = re.compile(r"^\| `([\w-]+)` \|.* ([\d.]+) \| ([\d.]+) \|$", re.MULTILINE)
    rows = row.findall((ROOT / "docs" / "install.md").read_text())
    given = {canonicalize_name(name): tuple(map(Version, versions)) for name, *versions in rows}
    oldest, newest = pins("constraints-oldest.txt"), pins("constraints.txt")
    tested = needed(EXTRAS.keys() - NEED_A_NEWER_STACK)
    assert given == {name: (oldest[name], newest[name]) for name in tested}
