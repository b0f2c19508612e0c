import json
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import ray

import raybuffer as rb
from raybuffer.cli import served
from raybuffer.core.stats import ShardStats
from raybuffer.service.cluster import launch

NAME = "[red]replay :smile: {0}"  # which must never be taken for markup


def test_a_buffer_is_served_listed_watched_saved_stopped_and_restored(
    ray_session, run, config, tmp_path, monkeypatch
):
    resumes = f"checkpoints: {{directory: {tmp_path}/series}}\nrestore: {tmp_path}/series"
    file = config(f"name: '{NAME}'\ncapacity: 1e3\n{resumes}")
    started = run("serve", file)
    assert "no checkpoint yet, so the buffer starts empty" in started.stderr
    assert f'Serving "{NAME}": 0 of 1,000 rows, in 1 shard' in started.stdout
    try:
        ray.get(rb.connect(NAME).store({"x": np.arange(30)}))
        assert NAME in run("serve", file, status=1).stderr.splitlines()[-1]

        assert f"{NAME}  30" in run("ls").stdout
        listed = {each["name"]: each for each in json.loads(run("ls", "--json").stdout)}
        assert listed[NAME]["capacity"] == 1000
        assert listed[NAME]["replicas"] == listed[NAME]["shards"][0]["replicas"] == 1
        shown = run("stats", NAME).stdout
        assert "30 of 1,000 (3%)" in shown and "REPLICA" not in shown

        def write_then_interrupt(seconds):
            if len(rb.connect(NAME)) > 30:
                raise KeyboardInterrupt
            ray.get(rb.connect(NAME).store({"x": np.arange(5)}))

        monkeypatch.setattr(served, "time", SimpleNamespace(sleep=write_then_interrupt))
        lines = run("stats", NAME, "--watch", "--json").stdout.splitlines()
        assert [json.loads(line)["size"] for line in lines] == [30, 35]

        assert str(tmp_path) in run("save", NAME, tmp_path, status=1).stderr.splitlines()[-1]
        assert file.exists()
        run("save", NAME, tmp_path / "saved")
        run("export", NAME, tmp_path / "rows.npz")
        assert np.load(tmp_path / "rows.npz")["x"].tolist() == [*range(30), *range(5)]
    finally:
        run("stop", NAME)
    assert NAME not in run("ls").stdout

    file = config("capacity: 50", "unnamed.yaml")
    said = run("serve", file, "--restore", tmp_path / "saved").stdout
    run("stop", "unnamed")
    assert 'Serving "unnamed": 35 of 50 rows' in said


def test_stats_shows_each_consumers_backlog_and_the_incomplete_groups(ray_session, run):
    schema = {"prompt": rb.Field((), "int64"), "reward": rb.Field((), "float32", mutable=True)}
    queue = rb.Queue(consumers={NAME: ["prompt"], "train": None})
    with rb.serve(rb.Spec(64, schema, rb.Group(2, "prompt"), queue), name="stages") as replay:
        replay.store({"prompt": [1, 1, 2, 2, 3, 3, 4]})
        ray.get(replay.sample(1, consumer=NAME))
        lines = [" ".join(line.split()) for line in run("stats", "stages").stdout.splitlines()]
        data = json.loads(run("stats", "stages", "--json").stdout)
    assert "incomplete groups 1" in lines
    at = lines.index("CONSUMER READY LEASED UNFILLED ACKNOWLEDGED REDELIVERED FILTERED DROPPED")
    assert lines[at + 1 : at + 3] == [f"{NAME} 2 1 0 0 0 0 0", "train 0 0 3 0 0 0 0"]
    assert (data["incomplete"], data["consumers"][NAME]["ready"]) == (1, 2)


def test_stats_and_ls_show_a_shard_that_lacks_its_replica(run, monkeypatch):
    whole = ShardStats(4, 71, "a" * 56, 0, replicas=2, replica_node_id="b" * 56)
    now = rb.Stats(9, 10, 9, 0, 90, 0, (whole, ShardStats(5, 72, "b" * 56, 1)))
    replay = SimpleNamespace(placement=rb.Placement(2, replicas=2))
    monkeypatch.setattr(served, "join", lambda address: None)
    monkeypatch.setattr(served, "_ask", lambda replay, seconds=0: now)
    monkeypatch.setattr(launch, "names", lambda: ["pair"])
    monkeypatch.setattr(rb, "connect", lambda name: replay)

    def lines(*command):
        return [" ".join(line.split()) for line in run(*command).stdout.splitlines()]

    assert lines("ls") == ["NAME ROWS CAPACITY BYTES SHARDS REPLICAS", "pair 9 10 90 B 2 1 of 2"]
    assert lines("stats", "pair")[-3:] == [
        "SHARD ROWS NODE PID RESTARTS REPLICAS REPLICA NODE",
        f"0 4 {'a' * 12} 71 0 2 of 2 {'b' * 12}",
        f"1 5 {'b' * 12} 72 1 1 of 2",
    ]
    data = json.loads(run("stats", "pair", "--json").stdout)
    assert (data["replicas"], [shard["replicas"] for shard in data["shards"]]) == (2, [2, 1])
    assert json.loads(run("ls", "--json").stdout) == [data]


@pytest.mark.parametrize(
    "arguments", [["stats"], ["stop"], ["describe"], ["save", "somewhere"], ["export", "x.npz"]]
)
def test_an_unknown_name_is_an_error(ray_session, run, arguments):
    assert "absent" in run(arguments[0], "absent", *arguments[1:], status=1).stderr


def test_a_placement_that_cannot_be_met_is_an_error(ray_session, run, config):
    file = config("capacity: 10\nplacement: {resources: {unicorn: 1}}")
    assert "unicorn" in run("serve", file, "--timeout", 1, status=1).stderr


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("127.0.0.1:{port}", 1, "No Ray cluster answers at 127.0.0.1:"),
        ("127.0.0.1", 2, "must be HOST:PORT"),
        ("127.0.0.1:99999", 2, "must be HOST:PORT"),
        ("local", 2, "must be HOST:PORT"),
    ],
)
def test_an_address_without_a_cluster_is_refused(run, monkeypatch, address, status, message):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.format(port=deaf.getsockname()[1])
        assert message in run("ls", "--address", address, status=status).stderr
