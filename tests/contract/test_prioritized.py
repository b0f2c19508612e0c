"""Priorities, probabilities and importance weights."""

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import BOTH, UNSHARDED, held_by
from tests.contract.rows import both_reads, chances, held, steps, write

PLAIN = rb.Prioritized(alpha=1, eps=0)


def shares(masses):
    """The chances of rows with these masses."""
    total = sum(masses.values())
    return pytest.approx({value: mass / total for value, mass in masses.items() if mass}, rel=1e-5)


def store_each(buffer, priorities):
    """Stores row i with the i-th priority, a call each, so that every shard gets some."""
    return torch.cat([buffer.store(steps([i]), [p]) for i, p in enumerate(priorities)])


@pytest.mark.parametrize(("alpha", "eps"), [(1, 0), (0.6, 0.5), (0, 1e-6), (2, 0)])
def test_probability_follows_priority_plus_eps_to_the_alpha(make, alpha, eps):
    buffer = make(sampler=rb.Prioritized(alpha=alpha, eps=eps))
    store_each(buffer, [0, 1, 2, 3])
    assert chances(buffer) == shares({p: (p + eps) ** alpha for p in range(4)})


def test_weights_are_probability_to_minus_beta_over_the_batchs_largest(make):
    buffer = make(sampler=rb.Prioritized(alpha=1, beta=0.5, eps=0))
    store_each(buffer, [1e-9, 1, 4, 16])
    reads = [(0.5, batch) for batch in both_reads(buffer, 200)]
    reads += [(beta, buffer.sample(n, beta=beta)) for beta in (0, 1) for n in (1, 200)]
    for beta, batch in [*reads, (0.5, buffer.sample(200))]:
        raw = (4.0 ** batch["obs"]) ** -beta
        assert batch.weights.dtype == torch.float32
        assert batch.weights.tolist() == pytest.approx((raw / raw.max()).tolist(), rel=1e-5)


def test_an_update_takes_effect_before_the_next_draw(make):
    buffer = make(sampler=PLAIN)
    ids = store_each(buffer, [1, 1, 1, 1])
    for chosen in (2, 1, 3, 0):
        assert buffer.raw.update_priorities(ids, np.arange(4) == chosen) is None
        assert buffer.sample(20)["obs"].tolist() == [chosen] * 20


def test_an_update_reaches_a_running_reader_after_its_prefetched_batches(make):
    buffer = make(sampler=PLAIN)
    ids = store_each(buffer, [1, 0, 0, 0])
    batches = buffer.batches(8, prefetch=2)
    for chosen in (1, 2, 3):
        next(batches)
        buffer.update_priorities(ids, np.arange(4) == chosen)
        assert [next(batches) for _ in range(3)][-1]["obs"].tolist() == [chosen] * 8
    batches.close()


def test_updates_take_lists_arrays_and_tensors_and_copy_them(make):
    buffer = make(sampler=PLAIN)
    ids, reused = store_each(buffer, [9, 9, 9, 9]), np.array([2.0])
    buffer.update_priorities(ids[:1].tolist(), [1])
    buffer.update_priorities(ids[1:2].numpy(), reused)
    reused[:] = 50
    buffer.update_priorities(ids[2:3], torch.tensor([3.0], requires_grad=True))
    buffer.update_priorities(ids[3:], torch.tensor([4.0], dtype=torch.bfloat16))
    buffer.update_priorities([], [])
    assert chances(buffer) == shares({0: 1, 1: 2, 2: 3, 3: 4})


def test_the_largest_wins_within_an_update_and_the_latest_between_updates(make):
    buffer = make(sampler=PLAIN)
    ids = store_each(buffer, [9, 9])
    buffer.update_priorities(ids[[0, 0, 0, 1]], [1, 3, 2, 8])
    buffer.update_priorities(ids[1:], [1])
    assert chances(buffer) == shares({0: 3, 1: 1})


def test_updates_to_evicted_rows_are_ignored_and_counted(make):
    buffer = make(4, sampler=PLAIN)
    ids = store_each(buffer, [1] * 12)
    kept = held(buffer)
    buffer.update_priorities(ids, [i if i in kept else 1000 for i in range(12)])
    assert buffer.stats().stale_updates == 8
    assert chances(buffer) == shares({value: value for value in kept})


def test_an_update_from_before_clear_touches_no_new_row(make):
    buffer = make(4, sampler=PLAIN)
    old = store_each(buffer, [50] * 4)
    buffer.clear()
    buffer.store(steps([0]))
    buffer.store(steps([1]), [3])
    buffer.update_priorities(old, [100] * 4)
    assert chances(buffer) == shares({0: 1, 1: 3})


@pytest.mark.parametrize("bad", [[2, np.nan], [2, np.inf], [2, -1], [2], [2, 2, 2], 2], ids=repr)
def test_bad_priorities_are_refused_at_the_call_and_change_nothing(make, bad):
    buffer = make(sampler=PLAIN)
    ids = store_each(buffer, [1, 1])
    with pytest.raises(rb.SchemaError, match="priorities"):
        buffer.raw.update_priorities(ids, bad)
    with pytest.raises(rb.SchemaError, match="priorities"):
        buffer.raw.store(steps([5, 6]), bad)
    assert chances(buffer) == shares({0: 1, 1: 1})


@held_by(*UNSHARDED)
def test_a_new_row_gets_the_largest_priority_now_held(make):
    buffer = make(sampler=rb.Prioritized(alpha=0.5, eps=0))
    first = buffer.store(steps([0]))
    second = buffer.store(steps([1]), [4])
    assert chances(buffer) == shares({0: 1, 1: 2})
    buffer.update_priorities(second, [1e6])
    buffer.update_priorities(torch.cat([first, second]), [0.04, 0.25])
    buffer.store(steps([2]))
    with buffer.writer() as writer:
        writer.add(steps(3))
    assert chances(buffer) == shares({0: 0.2, 1: 0.5, 2: 0.5, 3: 0.5})


@held_by(*UNSHARDED)
def test_an_evicted_outlier_is_forgotten(make):
    buffer = make(3, sampler=PLAIN)
    store_each(buffer, [1e6, 1, 2, 3])
    buffer.store(steps([4]))
    assert chances(buffer) == shares({2: 2, 3: 3, 4: 3})


def test_if_all_priorities_are_zero_draws_are_uniform(make):
    buffer = make(sampler=PLAIN)
    buffer.store(steps([0]), [0])
    buffer.store(steps([1, 2, 3]), [0] * 3)
    assert chances(buffer) == shares(dict.fromkeys(range(4), 1))
    assert buffer.sample(8).weights.tolist() == [1] * 8


@pytest.mark.parametrize("scale", [1e-300, 1e300, 5e307])
def test_priorities_of_any_finite_size_leave_a_working_buffer(make, scale):
    buffer = make(sampler=PLAIN)
    ids = store_each(buffer, [scale] * 8)
    for batch in both_reads(buffer, 200):
        assert set(batch["obs"].tolist()) == set(range(8))
        assert batch.weights.tolist() == pytest.approx([1] * 200)
    buffer.update_priorities(ids, range(8))
    assert chances(buffer) == shares({value: value for value in range(8)})


def test_a_row_keeps_its_priority_until_its_window_is_whole(make):
    buffer = make(view=rb.Window(2), sampler=PLAIN)
    ids = buffer.store(steps([0, 1]), [1, 2], stream="open")
    assert chances(buffer) == shares({0: 1})
    buffer.update_priorities(ids[1:], [3])
    assert chances(buffer) == shares({0: 1})
    buffer.store(steps([2]), [1000], stream="open")
    assert chances(buffer) == shares({0: 1, 1: 3})


def test_zero_priorities_draw_only_whole_windows(make):
    buffer = make(view=rb.Window(2), sampler=PLAIN)
    buffer.store(steps([0, 1, 2]), [0, 0, 5])
    assert chances(buffer) == shares({0: 1, 1: 1})


@held_by(*BOTH)
def test_rows_with_and_without_priorities_may_share_a_chunk(make):
    buffer = make(sampler=PLAIN)
    buffer.store(steps([0]), [4])
    with buffer.writer() as writer:
        writer.add(steps(1), priorities=2)
        write(writer, [2])
    assert chances(buffer) == shares({0: 4, 1: 2, 2: 4})
