"""A short run of scripts/bench/node_loss.py, and proof that its checks can fail."""

import importlib
import json
import sys

import pytest

from tests.cluster.hosts import obstacle
from tests.cluster.jobs import ROOT

# The seed's first victim is the shard's host. A loaded machine is not held to any speed.
OPTIONS = "--seed=18", "--within=inf"


@pytest.fixture
def node_loss(monkeypatch):
    if obstacle():
        pytest.skip(f"cannot make separate hosts: {obstacle()}")
    monkeypatch.syspath_prepend(ROOT / "scripts" / "bench")
    return importlib.import_module("node_loss")


@pytest.fixture
def run(node_loss, monkeypatch, tmp_path):
    """Gives the script's exit status and its report."""

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["node_loss.py", *options, f"--json={tmp_path / 'out'}"])
        return node_loss.main(), json.loads((tmp_path / "out").read_text())

    return run


def test_a_short_run_finds_no_fault(run, capsys):
    status, report = run("--losses=2", *OPTIONS)

    assert (status, report["faults"], report["error"]) == (0, {}, None)
    assert {loss["victim"] for loss in report["losses"]} == {"shard", "replica"}
    assert all(loss["to_write"] > 0 and loss["to_two_copies"] > 0 for loss in report["losses"])
    assert min(report["acknowledged"], report["read"]) > 0
    assert "No check failed." in capsys.readouterr().out


def test_a_shard_that_acknowledges_before_its_replica_has_the_rows_fails_the_run(
    run, node_loss, monkeypatch, capsys
):
    def plant_the_bug(_):
        from raybuffer.service.replication.leader import Leader

        async def return_at_once(*_, **__):
            pass

        assert hasattr(Leader, "safeguard")
        Leader.safeguard = return_at_once

    lose_a_host = node_loss.lose_a_host

    def with_the_bug(cluster, traffic, generator):
        traffic.in_shard(plant_the_bug)
        return lose_a_host(cluster, traffic, generator)

    monkeypatch.setattr(node_loss, "lose_a_host", with_the_bug)
    status, report = run("--losses=1", *OPTIONS)

    (loss,) = report["losses"]
    assert (loss["victim"], loss["first_silent_to"]) == ("shard", "the other copy")
    assert status == 1 and report["faults"]["lost"] > 0
    assert f"{report['faults']['lost']:,} lost" in capsys.readouterr().out
