"""Draws follow the probabilities that they report, however unequal the shards.

With a seed, a check fails at a chi-square p-value under 1e-4. With 20,000 draws over at most 40
samples, that catches a shard whose share is off by about 3 points in 100. Without one, it fails
under 1e-9, and catches about 4 points. It then uses the G-test, which holds better so far out.
"""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy import stats

import raybuffer as rb
from tests.contract.holders import SHARDED, UNSEEDED, held_by
from tests.contract.rows import direct_sample, next_batches, samples_directly, steps

LEAST_P, LEAST_UNSEEDED_P = 1e-4, 1e-9
DRAWS = 20_000

pytestmark = held_by(
    "buffer", "buffer_stand_in", "buffer_cuda", "handle", "handle_calls", *SHARDED, *UNSEEDED
)


@pytest.fixture(params=["sample", "batches"])
def draw(request, make):
    def by_sample(buffer, n, count):
        if samples_directly(make.holder, buffer.spec):
            return [direct_sample(buffer, n) for _ in range(count)]
        return [buffer.sample(n) for _ in range(count)]

    return by_sample if request.param == "sample" else next_batches


def firsts(batch):
    return batch["obs"].reshape(len(batch), -1)[:, 0].long().tolist()


def assert_counts_follow(make, drawn, masses):
    counts, total = Counter(drawn), sum(masses.values())
    assert set(counts) <= set(masses)
    expected = [len(drawn) * mass / total for mass in masses.values()]
    seen = [counts[key] for key in masses]
    if make.holder.seed is None:
        assert stats.power_divergence(seen, expected, lambda_=0).pvalue > LEAST_UNSEEDED_P
    else:
        assert stats.chisquare(seen, expected).pvalue > LEAST_P


def assert_drawn_by_mass(make, batches, masses, beta=0):
    assert_counts_follow(make, [value for batch in batches for value in firsts(batch)], masses)
    for batch in batches:
        chance = np.array([masses[value] for value in firsts(batch)]) / sum(masses.values())
        np.testing.assert_allclose(batch.probabilities.cpu(), chance, rtol=1e-5)
        np.testing.assert_allclose(batch.weights.cpu(), (chance / chance.min()) ** -beta, rtol=1e-5)


def write_unequally(buffer, priority=None):
    """Two open streams, one nine times as fast. They give windows 0..35 and 100..103."""
    with buffer.writer(streams=2) as writer:
        for step in range(37):
            values = [step, 100 + step // 9]
            priorities = priority and [priority(value) for value in values]
            writer.add(steps(values), mask=[True, step % 9 == 0], priorities=priorities)
    assert [s.size for s in buffer.stats().shards] in ([42], [37, 5], [5, 37])
    return [*range(36), *range(100, 104)]


def test_uniform_rows_after_the_ring_has_turned(make, draw):
    buffer = make(30)
    for start in range(0, 77, 7):
        buffer.store(steps(range(start, start + 7)))
    masses = dict.fromkeys(firsts(buffer.get(buffer.ids())), 1)
    assert_drawn_by_mass(make, draw(buffer, DRAWS // 10, 10), masses)


def test_uniform_windows_of_unequal_streams(make, draw):
    buffer = make(100, view=rb.Window(2, cross_episodes=True))
    masses = dict.fromkeys(write_unequally(buffer), 1)
    assert_drawn_by_mass(make, draw(buffer, DRAWS // 10, 10), masses)


def test_a_length_for_one_call_is_uniform_over_its_own_windows(make):
    buffer = make(100, view=rb.Window(2, cross_episodes=True))
    write_unequally(buffer)
    batch = buffer.sample(DRAWS, view=rb.Window(5, cross_episodes=True))
    assert_drawn_by_mass(make, [batch], dict.fromkeys([*range(33), 100], 1))


def test_priorities_that_favour_the_small_shard(make, draw):
    def priority(value):
        return 400 if value >= 100 else 1 + value % 5

    sampler = rb.Prioritized(alpha=0.7, beta=0.5, eps=0.1)
    buffer = make(100, view=rb.Window(2, cross_episodes=True), sampler=sampler)
    masses = {v: (priority(v) + 0.1) ** 0.7 for v in write_unequally(buffer, priority)}
    assert_drawn_by_mass(make, draw(buffer, DRAWS // 10, 10), masses, beta=0.5)


def test_draws_follow_an_update_that_moves_the_mass(make, draw):
    buffer = make(sampler=rb.Prioritized(alpha=1, beta=1, eps=0))
    ids = torch.cat([buffer.store(steps([value]), [1000.0 ** (value % 2)]) for value in range(20)])
    draw(buffer, 8, 2)
    masses = {value: 1 if value % 2 else 10 + value for value in range(20)}
    buffer.update_priorities(ids, list(masses.values()))
    assert_drawn_by_mass(make, draw(buffer, DRAWS // 10, 10), masses, beta=1)


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Uniform(False), rb.Prioritized()], ids=repr)
def test_small_batches_are_fair_at_every_position(make, draw, sampler):
    """A split that rounds, or a batch left in order of shard or age, fails this."""
    buffer = make(100, view=rb.Window(2, cross_episodes=True), sampler=sampler)
    write_unequally(buffer)
    count = 300 if make.holder.seed is None else 120  # enough to notice a shard that is never drawn
    batches = [firsts(batch) for batch in draw(buffer, 4, count)]
    for position in (0, 3):
        groups = [min(batch[position] // 12, 3) for batch in batches]
        assert_counts_follow(make, groups, {0: 12, 1: 12, 2: 12, 3: 4})


def test_the_samples_of_a_batch_are_drawn_independently(make, draw):
    """Batches that each come from one shard, or from all in fixed parts, fail this."""
    buffer = make(100, view=rb.Window(2, cross_episodes=True))
    write_unequally(buffer)
    slow = stats.binom(16, 4 / 40)  # how many samples of a batch are the slow stream's
    chances = {k: slow.pmf(k) for k in range(3)} | {3: slow.sf(2)}
    counts = [min(sum(v >= 100 for v in firsts(batch)), 3) for batch in draw(buffer, 16, 150)]
    assert_counts_follow(make, counts, chances)


def test_without_replacement_every_row_is_as_likely(make, draw):
    buffer = make(100, view=rb.Window(2, cross_episodes=True), sampler=rb.Uniform(replace=False))
    masses = dict.fromkeys(write_unequally(buffer), 1)
    batches = draw(buffer, 20, 60)
    assert all(len(set(firsts(batch))) == 20 for batch in batches)
    assert_drawn_by_mass(make, batches, masses)


def test_every_order_of_a_shuffled_epoch_is_as_likely(make):
    buffer = make()
    for value in range(3):
        buffer.store(steps([value]))
    orders = [tuple(firsts(batch)) for batch in buffer.epoch_batches(3, 120, shuffle=True)]
    assert_counts_follow(make, orders, dict.fromkeys(permutations(range(3)), 1))
