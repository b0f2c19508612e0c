"""Without a `seed`, a kind takes one from the global generator that its original samples with."""

import copy

import numpy as np
import pytest
import ray
import torch
from tensordict import TensorDict

import raybuffer as rb
from raybuffer import kinds
from tests.kinds.uses import drawn, every_kind

SAMPLE_WITH_NUMPY = (kinds.EpisodeBuffer, kinds.SequenceBuffer)


@pytest.fixture(autouse=True)
def generators_put_back():
    state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    np.random.set_state(state)


def seed_globals(use, own, other):
    """Seeds the generator of this kind's original, and the other one."""
    for_numpy, for_torch = (own, other) if use.kind in SAMPLE_WITH_NUMPY else (other, own)
    np.random.seed(for_numpy)
    torch.manual_seed(for_torch)


@every_kind
@pytest.mark.parametrize("shards", [0, 1, 2])
def test_a_loop_repeats_when_the_originals_generator_is_seeded(use, shards, request):
    def run(own, other):
        seed_globals(use, own, other)
        arguments = use.arguments("cpu")
        if shards:
            pooled = request.getfixturevalue("pooled")
            buffer = use.kind._served_by(
                lambda spec: pooled(spec, shards, reuse=True),
                20,
                *arguments,
                storage="cpu",
                blocking=True,
            )
        else:
            buffer = use.kind(*arguments)
        use.fill(buffer, range(10))
        batches = []
        for n in range(10, 16):
            use.fill(buffer, [n])
            batches.append(use.numbers(use.sample(buffer)))
        return torch.stack(batches)

    first = run(1, 1)
    assert torch.equal(run(1, 2), first)
    assert not torch.equal(run(2, 1), first)


@every_kind
def test_buffers_made_in_a_row_draw_differently(use):
    seed_globals(use, 1, 1)
    assert not torch.equal(drawn(use), drawn(use))


@every_kind
def test_a_given_seed_leaves_the_global_generators_alone(use):
    seed_globals(use, 1, 1)
    expected = torch.rand(1).item(), np.random.rand()
    seed_globals(use, 1, 1)
    drawn(use, seed=0)
    assert (torch.rand(1).item(), np.random.rand()) == expected


def test_draws_after_a_reset_are_new_yet_repeat_from_run_to_run(one_ring):
    def run():
        torch.manual_seed(0)
        memory, slots = one_ring.make(kinds.TensorDictBuffer, "cpu", "cpu", 50, storage="cpu"), []
        for _ in range(3):
            memory.add_batch(TensorDict({"x": torch.arange(50)}, [50]))
            slots.append(tuple(one_ring.get(memory.sample_batch(8))["x"].tolist()))
            one_ring.get(memory.reset())
        return slots

    assert len(set(first := run())) == 3
    assert run() == first


@every_kind
def test_a_restored_buffer_goes_on_with_the_draws_it_would_have_made(
    use, pooled, monkeypatch, tmp_path
):
    def serve(spec, placement, name, detached, restore, *_):
        return pooled(spec, placement.shards, restore)

    # A new service takes seconds.
    monkeypatch.setattr("raybuffer.service.cluster.launch.serve", serve)
    options = {"placement": rb.Placement(2), "storage": "cpu", "blocking": True}
    buffer = use.kind.remote(*use.arguments("cpu"), **options)
    use.fill(buffer, range(16))
    use.sample(buffer)
    ray.get(buffer.buffer.save(tmp_path / "saved"))
    restored = use.kind.remote(*use.arguments("cpu"), restore=tmp_path / "saved", **options)
    assert torch.equal(use.numbers(use.sample(restored)), use.numbers(use.sample(buffer)))
    use.fill(restored, [16])
    assert (len(restored), len(buffer)) == (17, 16)


@pytest.mark.parametrize(("seed", "orders"), [(None, 2), (5, 1)])
def test_copies_shuffle_alike_only_under_a_seed_that_was_given(pooled, seed, orders):
    ring = kinds.RingBuffer._served_by(pooled, 20, 50, "cpu", seed=seed, blocking=True)
    ring.store({"n": torch.arange(50)})
    epochs = [copy.deepcopy(ring).buffer.epochs(50, shuffle=True) for _ in range(2)]
    assert len({tuple(ray.get(next(iter(each)))["n"].tolist()) for each in epochs}) == orders
