import dataclasses
import json
from pathlib import Path

import pytest
import ray

import raybuffer as rb
from raybuffer.cli.bench import _warm_up
from raybuffer.cli.load import Tally
from raybuffer.cli.synthetic import DEFAULT_SCHEMA, loop_of_steps

CONFIGS = Path(__file__).parents[2] / "configs"


def test_bench_measures_the_ratio_that_the_config_enforces(ray_session, run, config):
    file = config(
        "capacity: 10_000\nsampler: prioritized\n"
        "limit: {min_size: 100, samples_per_insert: 4, slack: 64}"
    )
    options = "--seconds", 1.5, "--batch", 32, "--chunk", 16, "--json"
    results = json.loads(run("bench", file, *options).stdout)
    assert results["sampled"]["rate"] / results["written"]["rate"] == pytest.approx(4, rel=0.5)
    for side in results.values():
        assert 0 < side["latency_seconds"]["p50"] <= side["latency_seconds"]["p99"]


def test_bench_ends_its_episodes_for_a_view_that_waits_for_them(ray_session, run, config):
    file = config("capacity: 10_000\nview: episodes")
    results = json.loads(run("bench", file, "--seconds", 0.5, "--batch", 4, "--json").stdout)
    assert results["sampled"]["rate"] > 0


def test_bench_reads_groups_as_each_consumer(ray_session, run, config):
    file = config(
        "capacity: 256\nschema: {prompt: {shape: [], dtype: str}}\n"
        "view: {kind: group, size: 8, by: prompt}\n"
        "sampler: {kind: queue, consumers: {score: prompt, train: null}}"
    )
    results = json.loads(run("bench", file, "--seconds", 2, "--batch", 4, "--json").stdout)
    assert results["sampled"]["rate"] / results["written"]["rate"] == pytest.approx(2 / 8, rel=0.5)


def test_warming_up_ends_though_readers_have_emptied_the_queue(pooled, monkeypatch):
    monkeypatch.setattr("raybuffer.cli.bench.STALL_SECONDS", 0.5)
    replay = pooled(rb.Spec(8, sampler=rb.Queue()))
    with pytest.raises(rb.NotReady, match="0 rows stored"):
        _warm_up(replay, [], [])
    replay.store({"x": [1, 2]})
    assert len(ray.get(replay.sample(2))) == 2
    assert len(replay) == 0
    _warm_up(replay, [], [])


def test_percentiles_are_within_one_percent():
    tally = Tally()
    assert tally.percentile(50) is None
    for microseconds in range(1, 1001):
        tally.add(1, microseconds * 1e-6)
    for percent in (50, 90, 99):
        assert tally.percentile(percent) == pytest.approx(percent * 1e-5, rel=0.01)


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_made_up_steps_fit_a_shipped_config_and_take_the_room_of_real_ones(file):
    spec = rb.load_config(file).spec
    schema = spec.schema or DEFAULT_SCHEMA
    spec = dataclasses.replace(spec, capacity=256, schema=schema, limit=rb.Limit(), storage="cpu")
    group = spec.view if isinstance(spec.view, rb.Group) else None
    buffer, rows = rb.Buffer(spec), loop_of_steps(schema, 64, seed=0, group=group)
    with buffer.writer() as writer:
        for _ in range(4):
            writer.extend(rows)
    needs = rb.footprint(spec)
    assert buffer.stats().bytes <= (
        (needs.most or spec.max_bytes) if spec.max_bytes else 1.1 * needs.expected
    )
    for consumer in spec.sampler.consumers or [None]:
        assert len(buffer.sample(2, consumer=consumer)) == 2


def test_made_up_steps_have_text_and_stacks_on_the_last_axis():
    texts = {"task": rb.Field((), "str"), "raw": rb.Field((), "bytes")}
    schema = texts | {"obs": rb.Field((32, 32, 4), "uint8", frames=4)}
    buffer = rb.Buffer(rb.Spec(64, schema))
    batch = buffer.get(buffer.store(loop_of_steps(schema, 64, seed=0)))
    assert all(batch["task"]) and all(batch["raw"])
    assert buffer.stats().bytes / 64 < 1.3 * 32 * 32
