"""A short chaos run, and proof that its checks can fail."""

import importlib
import json
import subprocess
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from tests.cluster.jobs import ROOT

BENCH = ROOT / "scripts" / "bench"


@pytest.fixture
def chaos(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    with mock.patch.dict("os.environ"):
        return importlib.import_module("chaos")


def test_a_short_run_loses_repeats_tears_and_reorders_nothing(tmp_path):
    options = ["--kills=6", "--seed=0", "--shards=2", "--writers=2"]
    subprocess.run(
        [sys.executable, BENCH / "chaos.py", *options, "--json", tmp_path / "out"], check=True
    )

    report = json.loads((tmp_path / "out").read_text())
    assert report["faults"] == {"lost": 0, "repeated": 0, "torn": 0, "reordered": 0}
    assert report["kills"].keys() == {"shard", "writer", "reader"}
    assert sum(report["kills"].values()) == 6
    assert report["restarts"] == report["kills"]["shard"] == len(report["recovery_seconds"])
    assert min(report["acknowledged"], report["read"]) > 0


def steps(chaos, numbers):
    return {name: column[numbers] for name, column in chaos.make_rows(1, 0, 200).items()}


# What each look at a shard of four rows finds, as {id: step}; and how many were acknowledged.
@pytest.mark.parametrize(
    ("looks", "acknowledged", "faults"),
    [
        ([{0: 0, 1: 1, 2: 2}, {2: 2, 3: 3, 4: 4, 5: 5}], 6, {}),
        ([{0: 0, 1: 1, 2: 2}], 2, {}),
        ([{0: 0, 1: 1}], 3, {"lost": 1}),
        ([{0: 0, 1: 2}], 3, {"lost": 1}),
        ([{0: 0, 1: 1, 2: 2}, {2: 2}], 3, {"lost": 2}),
        ([{0: 0, 1: 1, 2: 2, 3: 3}, {0: 0, 1: 1, 2: 2, 4: 4}], 5, {"lost": 1}),
        ([{0: 0, 1: 1}, {0: 0, 1: 2}], 3, {"lost": 1}),
        ([{0: 0, 1: 1, 2: 1}], 2, {"repeated": 1}),
        ([{0: 0, 1: 1, 2: 2, 3: 3}, {3: 3, 4: 4, 5: 5, 6: 6}, {6: 6, 7: 7, 8: 8, 9: 0}], 9,
         {"repeated": 1, "reordered": 1}),
        ([{0: 0, 1: 2, 2: 1}], 3, {"reordered": 1}),
    ],
)  # fmt: skip
def test_the_ledger_tells_eviction_from_each_kind_of_fault(chaos, looks, acknowledged, faults):
    ledger = chaos.Ledger(shards=1, least_when_full=4)
    for look in looks:
        ids = np.array(list(look))
        ledger.see_ids(ids)
        ledger.see_rows(ids, steps(chaos, list(look.values())))
    assert ledger.faults({1: acknowledged}) == Counter(faults)


@pytest.mark.parametrize("field", ["stream", "step", "checksum", "done"])
def test_a_row_with_any_part_of_another_is_torn(chaos, field):
    rows, other = chaos.make_rows(1, 0, 3), chaos.make_rows(2, 99, 102)
    rows[field].flat[0] = other[field].flat[0]
    ledger = chaos.Ledger(shards=1, least_when_full=4)
    ledger.see_rows(np.arange(3), rows)
    assert ledger.faults({})["torn"] == 1


def test_a_window_that_skips_repeats_or_spans_episodes_is_disordered(chaos):
    windows = steps(
        chaos, np.array([[97, 98, 99], [1, 2, 4], [1, 1, 2], [99, 100, 101], [1, 2, 3]])
    )
    windows["stream"][-1, -1] += 1
    assert chaos.is_disordered(windows).tolist() == [False, True, True, True, True]


def test_a_fault_or_growing_memory_fails_the_run(chaos):
    flat, leaking = ([(t, 100 + rate * t) for t in range(600)] for rate in (0, 0.02))
    report = {"seconds": 600, "faults": {"lost": 0, "torn": 0}, "memory": {"shard": flat}}
    assert chaos.failures(report) == []
    report |= {"faults": {"lost": 0, "torn": 2}, "memory": {"shard": leaking}}
    assert chaos.failures(report) == ["2 rows torn", "shard grew by 7%"]
