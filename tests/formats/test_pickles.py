"""What a release pickled still opens whole, draws what it would have drawn, and takes more rows."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tests.formats import contents
from tests.formats.releases import RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)

IN_SLOT_ORDER = [10, 11, *range(2, 10)]  # twelve steps, in a ring of ten


def test_a_buffer(release):
    buffer = release.unpickle("buffer")

    contents.assert_holds_windows(buffer)
    assert buffer.sample(8).ids.tolist() == release.drawn["buffer"]
    with buffer.writer() as writer:
        writer.add(contents.step(12))
    contents.assert_holds_steps(buffer.get(buffer.ids()), range(3, 13))


def test_a_batch(release):
    batch = release.unpickle("batch")

    assert len(batch) == 4 and batch.data.batch_size == (4, 3)
    for index, first in enumerate(batch.ids.tolist()):
        for offset, step in enumerate(map(contents.step, range(first, first + 3))):
            for name in ("obs", "next_obs", "words", "done"):
                assert batch[name][index][offset].tolist() == np.asarray(step[name]).tolist()
            assert {k: v[index, offset].item() for k, v in batch["info"].items()} == step["info"]
    assert np.allclose(batch.probabilities, batch.ids / 33)
    assert np.allclose(batch.weights, (batch.ids / batch.ids.min()) ** -0.4)


def test_descriptions_and_stats(release):
    descriptions = contents.WINDOWS, contents.PLACEMENT, contents.CHECKPOINTS
    assert release.unpickle("descriptions") == descriptions
    stats = release.unpickle("stats")
    assert (stats.size, stats.stored, stats.sampled, stats.restarts) == (10, 12, 4, 0)
    assert "size=10" in repr(stats)  # which reads every attribute


def test_a_ring_buffer(release):
    ring = release.unpickle("ring")

    assert (len(ring), ring.get_buffer_size()) == (10, 10)
    assert ring.sample(8)["x"].tolist() == release.drawn["ring"]
    ring.store({"x": torch.tensor([12])})
    assert ring.buffer.get(ring.buffer.ids())["x"].tolist() == list(range(3, 13))


def test_a_tensor_dict_buffer(release):
    memory = release.unpickle("tensor_dict")

    assert (memory.size, memory.pointer, memory.buffer_size) == (10, 2, 10)
    assert memory.sample_all()["x"].tolist() == IN_SLOT_ORDER
    assert memory.sample_all()["more", "y"].tolist() == [[t, 0.5] for t in IN_SLOT_ORDER]
    assert memory.sample_batch(8)["x"].tolist() == release.drawn["tensor_dict"]
    memory.add(TensorDict(x=torch.tensor(12), more={"y": torch.zeros(2)}))
    assert memory.sample_by_index([2])["x"].tolist() == [12]


def test_an_off_policy_buffer(release):
    safe = release.unpickle("off_policy")

    assert (safe.size, safe.max_size, safe.batch_size) == (10, 10, 8)
    data = safe.data
    assert data.pop("t").tolist() == IN_SLOT_ORDER
    written = list(map(contents.transition, IN_SLOT_ORDER))
    assert data.keys() == written[0].keys()
    for name, values in data.items():
        assert values.tolist() == [torch.as_tensor(step[name]).tolist() for step in written]
    assert safe.sample_batch()["t"].tolist() == release.drawn["off_policy"]
    safe.store(t=12, **contents.transition(12))
    assert safe.data["t"][2] == 12


def test_an_episode_buffer(release):
    episodes = release.unpickle("episode")

    assert (len(episodes), episodes.capacity, episodes.total_episodes) == (4, 4, 6)
    assert episodes.sample(3)[1][:, 0].tolist() == release.drawn["episode"]
    episodes.push(*contents.episode(6))
    for held, written in zip(episodes, map(contents.episode, range(3, 7)), strict=True):
        assert all(map(torch.equal, held, written))


def test_a_sequence_buffer(release):
    sequences = release.unpickle("sequence")

    assert sequences.sample(4, 3).rewards.tolist() == release.drawn["sequence"]
    window = sequences.sample(1, 10)
    assert np.array_equal(window.observations[0], list(map(contents.picture, range(2, 12))))
    assert np.array_equal(window.nextObservations[0], list(map(contents.picture, range(3, 13))))
    assert window.actions[0].tolist() == [[t, -t] for t in range(2, 12)]
    assert window.dones.flatten().tolist() == [t == 6 for t in range(2, 12)]
    sequences.add(contents.picture(12), np.zeros(2), 12, contents.picture(13), False)
    assert sequences.buffer.stats().stored == 13


def test_the_stable_baselines3_adapter(release):
    pytest.importorskip("stable_baselines3")
    adapter = release.unpickle("sb3")

    assert (adapter.size(), adapter.pos, adapter.full) == (10, 2, True)
    rows = adapter.buffer.get(adapter.buffer.ids())
    assert rows["obs"].flatten().tolist() == [x for t in range(2, 12) for x in (t, 100 + t)]
    assert torch.equal(rows["next_obs"], rows["obs"] + 1)
    assert rows["action"].tolist() == [t for t in range(2, 12) for _ in range(2)]
    assert rows["obs"][rows["terminated"]].tolist() == [[6]]
    drawn = adapter.sample(8)
    steps = (drawn.next_observations - drawn.observations).flatten()
    assert drawn.rewards.flatten().tolist() == [{1: 1, 2: 1.5}[n] for n in steps.tolist()]
    obs = np.zeros((2, 1), np.float32)
    adapter.add(obs, obs, np.zeros(2, int), np.ones(2), np.zeros(2, bool), [{}, {}])
    assert adapter.size() == 10 and adapter.buffer.stats().stored == 26
