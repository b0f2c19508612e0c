"""Faults that users met in other replay buffers, each reduced to a small input."""

import itertools
import random

import gymnasium
import numpy as np
import pytest
import torch

import raybuffer as rb
from raybuffer.core.verbs import resolve
from tests.contract.holders import UNSHARDED, held_by
from tests.contract.rows import STEP, chances, held, served, steps, write

pytestmark = held_by(*UNSHARDED)

PLAIN = rb.Prioritized(alpha=1, eps=0)


def test_a_late_priority_update_does_not_land_on_the_row_that_took_the_slot(make):
    buffer = make(2, sampler=PLAIN)
    ids = buffer.store(steps([0, 1]))
    buffer.store(steps([2]))
    buffer.sample(1)
    buffer.update_priorities(ids[:1], [100])
    assert chances(buffer) == {1: 0.5, 2: 0.5}


def test_the_tree_does_not_drift(make):
    buffer, rng = make(8, sampler=PLAIN), np.random.default_rng(0)
    ids = buffer.store(steps(range(3)))
    for swing in range(400):
        buffer.update_priorities(ids, rng.choice([1e8, 1e-3], 3) * rng.uniform(0.9, 1.1, 3))
        if swing % 20 == 0:
            buffer.sample(1)
    buffer.update_priorities(ids, [1, 1, 2])
    assert chances(buffer) == {0: 0.25, 1: 0.25, 2: 0.5}
    assert set(buffer.sample(20_000).ids.tolist()) == set(ids.tolist())


def test_an_episode_that_wraps_round_the_ring_is_whole(make):
    buffer = make(6, view=rb.Window(3))
    with buffer.writer() as writer:
        write(writer, [0, 1, 2, 3, 10, 11, 12, 13], terminated=[3, 13])
    assert served(buffer) == [[10, 11, 12], [11, 12, 13]]


def test_no_window_crosses_the_write_head(make):
    buffer = make(5, view=rb.Window(3))
    with buffer.writer() as writer:
        write(writer, range(7))
        assert served(buffer) == [[2, 3, 4], [3, 4, 5], [4, 5, 6]]


def test_no_window_mixes_interleaved_writers(make):
    buffer = make(view=rb.Window(3))
    with buffer.writer() as left, buffer.writer() as right:
        for step in range(3):
            write(left, [step])
            write(right, [100 + step])
        assert held(buffer) == [0, 100, 1, 101, 2, 102]
        assert served(buffer) == [[0, 1, 2], [100, 101, 102]]


def test_a_final_observation_is_not_the_next_episodes_first(make):
    buffer = make(schema=STEP | {"next_obs": rb.Field((), "float32", next_of="obs")})
    with buffer.writer() as writer:
        write(writer, [0, 1, 100], truncated=[1])
    expected = [(0, 1, False), (1, 2, False), (100, 101, False)]
    assert served(buffer, "obs", "next_obs", "terminated") == expected


@pytest.mark.parametrize(("end", "discounts"), [("truncated", [0.25, 0.5]), ("terminated", [0, 0])])
def test_a_short_n_step_return_has_its_true_discount(make, end, discounts):
    buffer = make(view=rb.NStep(3, 0.5))
    buffer.store(steps([0, 1], reward=[1, 2], **{end: [1]}), stream="open")
    expected = [(0, 2, discounts[0]), (1, 2, discounts[1])]
    assert served(buffer, "obs", "reward", "discounts") == expected


def test_a_checkpoint_keeps_priorities_and_the_order_of_eviction(make, tmp_path):
    buffer = make(3, sampler=PLAIN)
    buffer.update_priorities(buffer.store(steps(range(4)))[1:], [1, 1, 2])
    buffer.save(tmp_path / "saved")
    restored = make.restore(tmp_path / "saved", buffer.spec)
    assert chances(restored) == {1: 0.25, 2: 0.25, 3: 0.5}
    restored.store(steps([4]))
    assert held(restored) == [2, 3, 4]


@pytest.mark.parametrize(("capacity", "expected"), [(8, [2, 3, 4, 5]), (2, [4, 5])])
def test_loading_at_another_size_keeps_the_newest(make, tmp_path, capacity, expected):
    buffer = make(4)
    buffer.store(steps(range(6)))
    buffer.save(tmp_path / "saved")
    restored = make.restore(tmp_path / "saved", buffer.spec, capacity=capacity)
    assert held(restored) == served(restored) == expected
    restored.store(steps(range(6, 11)))
    assert held(restored) == list(range(11))[-capacity:]


def test_an_epochs_last_batches_survive_fetching_ahead(make):
    buffer = make()
    buffer.store(steps(range(10)))
    fetched_ahead = list(buffer.epochs(4, 2, shuffle=True))
    batches = [resolve(item)["obs"].tolist() for item in fetched_ahead]
    assert list(map(len, batches)) == [4, 4, 2] * 2
    for epoch in (batches[:3], batches[3:]):
        assert sorted(itertools.chain(*epoch)) == list(range(10))


def test_a_seed_does_not_depend_on_the_global_generators(make, tmp_path):
    def draws(interrupted):
        buffer = make(seed=7)
        buffer.store(steps(range(50)))
        for turn in range(4):
            yield buffer.sample(8)["obs"].tolist()
            if interrupted:
                np.random.rand(), torch.rand(1), random.random()
            if interrupted and turn == 1:
                buffer.save(tmp_path / "saved")
                buffer = make.restore(tmp_path / "saved", buffer.spec)

    assert list(draws(False)) == list(draws(True))


def test_unequal_fields_are_refused(make):
    buffer = make()
    buffer.store({"obs": np.zeros((2, 3)), "reward": np.zeros(2)})
    with pytest.raises(rb.SchemaError, match="reward"):
        buffer.store({"obs": np.zeros((4, 3)), "reward": np.zeros(1)})
    assert len(buffer) == 2


def cartpole(worker):
    env = gymnasium.make("CartPole-v1")
    env.action_space.seed(worker)
    for episode in itertools.count():
        obs, _ = env.reset(seed=1000 * worker + episode)
        done = False
        while not done:
            next_obs, _, done, _, _ = env.step(env.action_space.sample())
            yield {"obs": obs, "next_obs": next_obs, "done": done, "worker": worker}
            obs = next_obs


def test_no_window_mixes_two_cartpole_workers(make):
    buffer, workers = make(500, view=rb.Window(8)), [cartpole(0), cartpole(1)]
    with buffer.writer() as left, buffer.writer() as right:
        for writer, worker in [*zip((left, right), workers, strict=True)] * 20:
            for step in itertools.islice(worker, 17):
                writer.add(step)
            writer.flush()
    batch = buffer.sample(2000)
    assert batch["worker"].unique(dim=0).tolist() == [[0] * 8, [1] * 8]
    assert torch.equal(batch["obs"][:, 1:], batch["next_obs"][:, :-1])
    assert not batch["done"][:, :-1].any()


def test_an_epoch_under_writes_keeps_its_length_and_repeats_nothing(make):
    buffer, batches = make(100), []
    buffer.store(steps(range(64)))
    for item in buffer.epochs(4, shuffle=True):
        batches.append(resolve(item))
        buffer.store(steps([-1] * 5))
    read = [value for batch in batches for value in batch["obs"].tolist()]
    assert len(batches) == 16
    assert len(set(read) - {-1}) == len(read) == 64 - sum(batch.evicted for batch in batches)


def test_two_readers_of_epochs_have_a_cursor_each(make):
    buffer = make()
    buffer.store(steps(range(6)))
    in_turn = zip(buffer.epochs(2), buffer.epochs(2), strict=True)
    read = [[resolve(item)["obs"].tolist() for item in pair] for pair in in_turn]
    assert read == [[[0, 1]] * 2, [[2, 3]] * 2, [[4, 5]] * 2]


def test_a_wrong_shape_or_a_missing_field_leaves_the_oldest_row_alone(make):
    buffer = make(1)
    buffer.store({"a": [1], "b": [[1, 1]]})
    for rows in ({"a": [2], "b": [[2, 2, 2]]}, {"a": [2]}):
        with pytest.raises(rb.SchemaError, match='"b"'):
            buffer.store(rows)
    assert served(buffer, "a", "b") == [(1, [1, 1])]


def test_a_nan_priority_is_refused_at_the_update(make):
    buffer = make(sampler=PLAIN)
    ids = buffer.store(steps([0, 1]))
    with pytest.raises(rb.SchemaError):
        buffer.raw.update_priorities(ids, [3, np.nan])
    assert chances(buffer) == {0: 0.5, 1: 0.5}
