"""What each hot path may ask of a GPU: its copies, its waits, and calls that do not grow."""

import gymnasium
import numpy as np
import pytest
import torch

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.kinds import OffPolicyBuffer, RingBuffer, VectorOffPolicyBuffer
from tests.gpu.steps import PLAIN, SHARING, VIEWS, filled, step

ENVS = 4096
each_view = pytest.mark.parametrize("view", VIEWS, ids=str)
each_schema = pytest.mark.parametrize("schema", [PLAIN, SHARING], ids=["plain", "sharing"])


def on_gpu(schema=PLAIN, envs=ENVS, **arguments):
    return rb.Buffer(rb.Spec(32 * envs, schema, storage="cuda", **arguments))


def costs_of_a_step(gpu, buffer, envs, change=lambda rows: rows, **arguments):
    writer, rows = filled(buffer, envs, episode=50), change(step(envs, 12))
    with gpu.costs() as costs:
        writer.add(rows, **arguments)
        len(buffer)
    return costs


@each_view
def test_a_step_sends_only_its_end_flags_to_the_host_in_one_copy(stand_in, view):
    few, many = (costs_of_a_step(stand_in, on_gpu(view=view), envs) for envs in (8, ENVS))
    assert (many.downloads, many.uploads, len(many.waits)) == ([2 * ENVS], [], 1)
    assert many.calls == few.calls and len(many.calls) <= 20


def test_shared_frames_add_one_byte_for_each_comparison_to_that_copy(stand_in):
    few, many = (costs_of_a_step(stand_in, on_gpu(SHARING), envs) for envs in (8, ENVS))
    assert (many.downloads, len(many.waits)) == ([(2 + 10) * ENVS], 1)
    assert many.calls == few.calls


def test_conversions_and_fields_from_the_host_add_no_wait(stand_in):
    def change(rows):
        others = {"reward": rows["reward"].double(), "truncated": np.zeros(ENVS, bool)}
        return rows | others | {"terminated": rows["terminated"].long(), "obs": rows["obs"].half()}

    costs = costs_of_a_step(stand_in, on_gpu(), ENVS, change, mask=np.arange(ENVS) > 0)
    assert (costs.downloads, len(costs.waits)) == ([ENVS - 1 + 2], 1)


def test_rows_without_end_flags_are_stored_without_a_wait(stand_in):
    ring, rows = RingBuffer(10 * ENVS, "cuda"), {"obs": step(ENVS, 0)["obs"]}
    with stand_in.costs() as costs:
        ring.store(rows)
        ring.store({"obs": np.zeros((ENVS, 48), np.float32)})
        ring.sample(256)
    assert (costs.downloads, costs.waits, len(ring)) == ([], [], 2 * ENVS)


@each_view
@each_schema
@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()], ids=str)
def test_a_sample_never_waits_and_its_calls_do_not_grow(stand_in, schema, view, sampler):
    buffer, calls = on_gpu(schema, 256, view=view, sampler=sampler, seed=0), []
    filled(buffer, 256)
    for n in (256, 32_768):
        with stand_in.costs() as costs:
            batch = buffer.sample(n)
            assert batch.data.device == batch.weights.device == torch.device("cuda", 0)
        assert (costs.downloads, costs.waits) == ([], [])
        assert len(costs.uploads) <= (4 if schema is PLAIN else 6)
        calls.append(costs.calls)
    assert calls[0] == calls[1]


@pytest.mark.parametrize("pad", [None, "edge", "zero"])
def test_nor_do_those_for_fields_of_varying_size(stand_in, pad):
    seen = []
    for n in (8, 512):
        buffer = rb.Buffer(
            rb.Spec(2 * n, {"x": rb.Field((None, 3), "float32", pad=pad)}, storage="cuda")
        )
        rows = {"x": [torch.ones((1 + row % 5, 3), device="cuda") for row in range(n)]}
        for _ in range(8):  # so that the memory has grown
            buffer.store(rows)
        with stand_in.costs() as costs:
            buffer.store(rows)
            buffer.sample(n)
        assert (costs.downloads, costs.waits) == ([], [])
        seen.append(costs.calls)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("penalty", [0.0, 0.5])
@pytest.mark.parametrize("envs", [None, 64])
def test_an_off_policy_buffer_waits_at_most_once_to_store(stand_in, envs, penalty):
    spaces = [gymnasium.spaces.Box(-1, 1, (size,)) for size in (48, 12)]
    options = {"device": "cuda", "penalty_coefficient": penalty}
    if envs:
        buffer = VectorOffPolicyBuffer(*spaces, 100, 4, envs, **options)
    else:
        buffer = OffPolicyBuffer(*spaces, 100, 4, **options)
    rows = step(envs or 1, 2)
    row = {"obs": rows["obs"], "act": rows["action"], "next_obs": rows["next_obs"]}
    row |= {"reward": rows["reward"], "cost": rows["reward"].double(), "done": rows["terminated"]}
    for _ in range(2):
        with stand_in.costs() as costs:
            buffer.store(**row)
            batch = buffer.sample_batch()
        assert len(costs.waits) == len(costs.downloads) == 1
    assert batch["reward"][0].item() == 1 - penalty


@pytest.mark.parametrize("holder", ["buffer", "handle"])
def test_a_step_for_the_host_goes_in_one_copy_that_add_does_not_wait_for(stand_in, pooled, holder):
    spec = rb.Spec(4 * ENVS, PLAIN)
    buffer = rb.Buffer(spec) if holder == "buffer" else pooled(spec)
    writer, rows = filled(buffer, ENVS, steps=1), step(ENVS, 1)
    stand_in.is_busy = True
    with stand_in.costs() as costs:
        writer.add(rows)
    assert (costs.downloads, costs.waits) == ([ENVS * (4 * 109 + 2)], [])
    rows["obs"].zero_()
    writer.flush()
    stored = resolve(buffer.get(resolve(buffer.ids())[ENVS:]))
    assert torch.equal(stored["obs"], step(ENVS, 1)["obs"].cpu())


def test_a_store_for_the_host_is_one_copy(stand_in, pooled):
    replay, rows = pooled(rb.Spec(ENVS, PLAIN)), step(ENVS, 0)
    with stand_in.costs() as costs:
        resolve(replay.store(rows))
    assert len(costs.downloads) == len(costs.waits) == 1


@pytest.mark.cuda
@each_view
@each_schema
def test_a_sample_does_not_wait_for_a_real_gpu(outlasts, schema, view):
    buffer = on_gpu(schema, view=view)
    filled(buffer, ENVS)
    assert outlasts(lambda: buffer.sample(32_768))
