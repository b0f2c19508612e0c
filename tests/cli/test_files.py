import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.cli import commands
from raybuffer.core.memory.machine import size_text

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def checkpoint(tmp_path):
    buffer = rb.Buffer(rb.Spec(50, sampler=rb.Prioritized()))
    buffer.store({"obs": {"[bold]arm\x1b": np.ones((20, 3), np.float16)}})
    buffer.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture
def dataset(tmp_path):
    steps = np.arange(12, dtype=np.float32)
    np.savez(
        tmp_path / "steps.npz",
        observations=steps[:, None],
        next_observations=steps[:, None] + 1,
        actions=steps[:, None],
        rewards=steps,
        terminals=np.zeros(12, bool),
        costs=-steps,
    )
    return tmp_path / "steps.npz"


def test_help_lists_every_command_and_loads_neither_ray_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "raybuffer", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [name for name in commands.commands if f"\n  {name} " not in shown.stdout] == []
    imported = {line.split("|")[-1].strip() for line in shown.stderr.splitlines()}
    assert "click" in imported and not {"ray", "torch"} & imported


def test_every_option_is_explained():
    options = [each for command in commands.commands.values() for each in command.params]
    assert [o.name for o in options if o.param_type_name == "option" and not o.help] == []


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_plan_gives_the_footprint_of_a_shipped_config(run, file):
    spec = rb.load_config(file).spec
    needs = spec.schema and dataclasses.asdict(rb.footprint(spec))
    assert json.loads(run("plan", file, "--json").stdout)["bytes"] == needs
    assert f"{spec.capacity:,}" in run("plan", file).stdout


def test_plan_shows_that_atari_fits_in_seven_gibibytes(run):
    assert "about 6.7" in run("plan", CONFIGS / "atari.yaml").stdout


@pytest.mark.parametrize(
    ("storage", "more"),
    [
        ("cpu", "as much memory again, {twice} in all"),
        ("{kind: disk, directory: rows}", "as much disk again, {twice} in all"),
        ("cuda", "as much again in host memory, which both of a shard's nodes reserve"),
    ],
)
def test_plan_says_what_replicas_add(run, config, storage, more):
    one = f"capacity: 1e6\nstorage: {storage}\nschema: {{x: {{shape: [64], dtype: uint8}}}}\n"
    alone = json.loads(run("plan", config(one), "--json").stdout)
    assert (alone["name"], alone["shards"], alone["replicas"], alone["nodes"]) == (None, 1, 1, 1)
    assert "replicas" not in run("plan", config(one)).stdout

    file = config(one + "placement: {shards: 3, strategy: strict-spread, replicas: 2}")
    changes = {"shards": 3, "replicas": 2, "nodes": 6}
    assert json.loads(run("plan", file, "--json").stdout) == alone | changes
    lines = [" ".join(line.split()) for line in run("plan", file).stdout.splitlines()]
    more = more.format(twice=size_text(2 * alone["bytes"]["least"]))
    assert f"replicas 2 copies of each shard: {more}" in lines
    assert "nodes at least 6, each with what a shard reserves" in lines


def test_plan_gives_no_total_for_replicas_of_unknown_size(run, config):
    said = run("plan", config("capacity: 10\nplacement: {replicas: 2}")).stdout
    assert "as much memory again" in said and "in all" not in said


def test_plan_does_not_pass_off_a_part_as_the_whole_when_sizes_vary(run, config):
    file = config("capacity: 10\nschema: {x: {shape: [null], dtype: uint8}}")
    assert "the fields whose size varies, without bound" in run("plan", file).stdout


@pytest.mark.parametrize("command", ["plan", "serve", "bench"])
def test_a_mistake_in_a_config_is_one_line_and_starts_nothing(run, config, command):
    said = run(command, config("capacty: 5"), status=1).stderr
    assert said.endswith('line 1: capacty: is not a key here. Did you mean "capacity"?\n')
    assert said.count("\n") == 1


def test_inspect_describes_a_checkpoint_and_shows_names_as_they_are(run, checkpoint):
    facts = json.loads(run("inspect", checkpoint, "--json", "--verify").stdout)
    assert (facts["rows"], facts["shards"], facts["spec"]["capacity"]) == (20, 1, 50)
    shown = run("inspect", checkpoint).stdout
    assert "obs/[bold]arm\\x1b" in shown and "float16" in shown and "Prioritized" in shown


def test_inspect_finds_damage_when_asked_to_verify(run, checkpoint):
    file = max(checkpoint.rglob("*.safetensors"), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    run("inspect", checkpoint)
    assert file.name in run("inspect", checkpoint, "--verify", status=1).stderr


def test_inspect_says_when_a_directory_is_no_checkpoint(run, tmp_path):
    assert "is no checkpoint" in run("inspect", tmp_path, status=1).stderr


def test_import_makes_a_checkpoint_with_the_options_given(run, config, dataset, tmp_path):
    options = "--config", config("capacity: 99"), "--extra", "costs", "--max-episode-steps", 4
    assert "Imported 12 rows" in run("import", dataset, tmp_path / "out", *options).stdout
    buffer = rb.Buffer.load(tmp_path / "out")
    rows = buffer.get(buffer.ids())
    assert buffer.spec.capacity == 99
    assert rows["costs"].tolist() == [-step for step in range(12)]
    assert rows["truncated"].nonzero().flatten().tolist() == [3, 7, 11]


def test_import_says_what_it_skipped_and_each_remedy_works(run, tmp_path):
    steps = np.arange(4.0)
    arrays = {"pixels": steps, "acts": steps, "alive": steps, "masks": steps < 3}
    np.savez(tmp_path / "odd.npz", **arrays)
    command = ["import", tmp_path / "odd.npz", tmp_path / "out", "--quiet"]
    assert "--map obs=NAME" in run(*command, status=1).stderr
    command += ["--map", "obs=pixels"]
    assert "--map continues=masks" in run(*command, status=1).stderr
    command += ["--map", "continues=masks"]
    said = run(*command).stderr
    assert "--map reward=NAME" in said
    assert "Skipped: alive." in said and "Warning: The dataset has neither timeouts" in said
    assert run(*command, "--map", "reward=alive", "--max-episode-steps", 9).stderr.strip() == ""
    assert "FIELD=NAME" in run(*command, "--map", "obs", status=2).stderr


def test_export_writes_a_checkpoint_to_a_file_that_import_reads(run, checkpoint, tmp_path):
    exported = run("export", checkpoint, tmp_path / "rows.parquet")
    assert "Exported 20 rows" in exported.stdout and "20/20" in exported.stderr
    run("import", tmp_path / "rows.parquet", tmp_path / "again")
    assert rb.Buffer.load(tmp_path / "again").spec == rb.Buffer.load(checkpoint).spec
    assert ".parquet" in run("export", checkpoint, tmp_path / "rows.csv", status=1).stderr
    assert (
        "no checkpoint" in run("export", tmp_path / "absent", tmp_path / "x.npz", status=1).stderr
    )


def test_import_of_something_else_names_it_and_writes_nothing(run, config, tmp_path):
    assert (
        "notes.npz" in run("import", config("hi", "notes.npz"), tmp_path / "out", status=1).stderr
    )
    assert not (tmp_path / "out").exists()


def test_plan_knows_that_text_varies_and_warns_of_a_flag_without_a_role(run, config):
    file = config(
        "capacity: 100\nview: {kind: window, length: 2}\n"
        "schema: {task: {shape: [], dtype: str}, dones: {shape: [], dtype: bool}}"
    )
    with pytest.warns(UserWarning, match='"dones"'):
        assert "size varies" in run("plan", file).stdout
