import pickle
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import raybuffer as rb
from raybuffer.kinds import SequenceBuffer

IMAGE = (3, 64, 64)


def step(n, shape=(2,), dtype=np.float64):
    return np.full(shape, n, dtype), np.full(3, -n), n, np.full(shape, n + 1, dtype), n % 3 == 2


def filled(way, capacity, count, **kwargs):
    buffer = way.make(SequenceBuffer, (2,), 3, capacity, "cpu", **kwargs)
    for n in range(count):
        assert way.get(buffer.add(*step(n))) is None
    return buffer


def windows(way, buffer, length):
    return set(map(tuple, way.get(buffer.sample(300, length)).rewards[..., 0].int().tolist()))


def test_a_sample_is_float32_batch_by_time_by_attribute_or_key(way):
    batch = way.get(filled(way, 20, 6).sample(5, 4))
    assert {name: tuple(value.shape) for name, value in batch.items()} == {
        "observations": (5, 4, 2),
        "actions": (5, 4, 3),
        "rewards": (5, 4, 1),
        "nextObservations": (5, 4, 2),
        "dones": (5, 4, 1),
    }
    assert all(getattr(batch, name) is batch[name] for name in batch)
    assert {value.dtype for value in batch.values()} == {torch.float32}
    assert torch.equal(batch.nextObservations, batch.observations + 1)
    assert torch.equal(batch.dones, (batch.rewards % 3 == 2).float())
    batch.rewards = batch.rewards * 0
    assert not pickle.loads(pickle.dumps(batch))["rewards"].any()
    assert not hasattr(batch, "reward")


def test_windows_cross_episode_ends_but_never_the_write_head(one_ring):
    buffer = filled(one_ring, 5, 7)
    assert windows(one_ring, buffer, 3) == {(2, 3, 4), (3, 4, 5), (4, 5, 6)}
    assert windows(one_ring, buffer, 5) == {(2, 3, 4, 5, 6)}
    assert windows(one_ring, buffer, 1) == {(n,) for n in range(2, 7)}


def test_one_full_window_is_enough(way):
    buffer = filled(way, 100, 3, read_timeout=0.5)
    with pytest.raises(rb.NotReady):
        way.get(buffer.sample(1, 4))
    buffer.add(*step(3))
    assert windows(way, buffer, 4) == {(0, 1, 2, 3)}


def test_windows_never_mix_two_workers(remote):
    buffer = filled(remote, 40, 1)
    twin = pickle.loads(pickle.dumps(buffer))
    for n in range(1, 4):
        remote.get(twin.add(*step(100 + n)))
        remote.get(buffer.add(*step(n)))
    assert windows(remote, buffer, 3) == {(0, 1, 2), (1, 2, 3), (101, 102, 103)}


@pytest.mark.parametrize("config", [SimpleNamespace(capacity=1e3), 1e3, 1000])
def test_capacity_comes_from_a_config_or_a_number(config):
    buffer = SequenceBuffer((2,), 3, config, "cpu")
    assert (buffer.capacity, type(buffer.capacity), len(buffer)) == (1000, int, 0)


def test_one_step_may_carry_a_leading_axis_and_one_element_arrays(way):
    buffer = filled(way, 8, 0)
    for n in (0, 1):
        buffer.add(torch.ones(1, 2), np.ones((1, 3)), np.array([n]), [[2, 2]], torch.tensor([True]))
    assert windows(way, buffer, 2) == {(0, 1)}


def test_uint8_frames_are_stored_once_and_as_bytes(way):
    buffer = way.make(SequenceBuffer, IMAGE, 3, 200, "cpu")
    for n in (*range(20), *range(50, 70)):
        buffer.add(*step(n, IMAGE, np.uint8))
    batch = way.get(buffer.sample(2, 40))
    assert batch.observations.dtype == torch.float32
    assert torch.equal(batch.observations, batch.rewards[..., None, None].expand(2, 40, *IMAGE))
    assert torch.equal(batch.nextObservations, batch.observations + 1)
    assert way.stats(buffer).bytes < 1.1 * 40 * np.prod(IMAGE)


@pytest.mark.parametrize(
    ("position", "value", "field"),
    [
        (0, np.ones(3), "observations"),
        (1, 1.0, "actions"),
        (2, [1, 2], "rewards"),
        (3, np.ones((2, 2), np.uint8), "nextObservations"),
        (4, None, "dones"),
    ],
)
def test_a_bad_step_changes_nothing_even_if_it_is_the_first(way, position, value, field):
    buffer, bad = filled(way, 8, 0), list(step(9, dtype=np.uint8))
    bad[position] = value
    for n in (0, 1):
        with pytest.raises(rb.SchemaError, match=field):
            way.get(buffer.add(*bad))
        way.get(buffer.add(np.full(2, 0.5), *step(n)[1:]))
    assert windows(way, buffer, 2) == {(0, 1)}


def test_a_fraction_is_refused_once_observations_are_bytes(way):
    buffer = filled(way, 8, 0)
    buffer.add(*step(0, dtype=np.uint8))
    with pytest.raises(rb.SchemaError, match="uint8"):
        way.get(buffer.add(np.full(2, 0.5), *step(1)[1:]))


@pytest.mark.parametrize("arguments", [(0, 2), (2, 0), (2, 1.5), (2, 9)])
def test_impossible_sizes_are_refused(way, arguments):
    with pytest.raises(rb.ConfigError):
        way.get(filled(way, 8, 2).sample(*arguments))


def test_the_underlying_writer_and_batches_work_with_it(way):
    buffer = filled(way, 40, 0, observation_dtype="uint8", sequence_size=3)
    names = "observations", "actions", "rewards", "nextObservations", "dones"
    with buffer.buffer.writer() as writer:
        for n in range(5):
            writer.add(dict(zip(names, step(n), strict=True)))
    with closing(buffer.buffer.batches(4)) as batches:
        observations = next(batches)["observations"]
    assert (observations.shape, observations.dtype) == ((4, 3, 2), torch.uint8)
    assert windows(way, buffer, 4) == {(0, 1, 2, 3), (1, 2, 3, 4)}
    assert windows(way, buffer, 2) == {(0, 1), (1, 2), (2, 3), (3, 4)}
