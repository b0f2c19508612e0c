import pickle

import pytest
import torch

import raybuffer as rb
from raybuffer.kinds import EpisodeBuffer


def episode(n):
    """Every size follows from n, and so does every value."""
    obss = 100 * n + torch.arange(n + 2.0)[:, None].expand(-1, 3)
    rews = 100 * n + torch.arange(n + 1.0)
    return obss, rews, torch.full((n + 1, 2, n + 3), n), torch.full((n + 1, n % 3), n / 2)


def filled(way, capacity, count, **kwargs):
    buffer = way.make(EpisodeBuffer, capacity, "cpu", **kwargs)
    for n in range(count):
        assert way.get(buffer.push(*episode(n))) is None
    return buffer


def checked(batch):
    """Which episodes a batch holds, once its padding and its lists are seen to be right."""
    assert [type(part) for part in batch] == [torch.Tensor, torch.Tensor, list, list]
    numbers = [int(rews[0]) // 100 for rews in batch[1]]
    assert (batch[0].shape[1], batch[1].shape[1]) == (max(numbers) + 2, max(numbers) + 1)
    for n, got in zip(numbers, zip(*batch, strict=True), strict=True):
        obss, rews, *automaton = episode(n)
        padded = [torch.cat([x, *[x[-1:]] * (max(numbers) - n)]) for x in (obss, rews)]
        torch.testing.assert_close(got, (*padded, *automaton), rtol=0, atol=0)
    return numbers


def test_a_sample_is_distinct_episodes_padded_by_their_last_entry(way):
    buffer = filled(way, 20, 6)
    assert sorted(checked(way.get(buffer.sample(6)))) == list(range(6))
    assert all(len(set(checked(way.get(buffer.sample(3))))) == 3 for _ in range(10))


def test_batches_come_oldest_first_and_end_short(one_ring):
    batches = filled(one_ring, 5, 7).iter_batches(2)
    assert [checked(one_ring.get(batch)) for batch in batches] == [[2, 3], [4, 5], [6]]


def test_single_episodes_come_oldest_first_and_unpadded(one_ring):
    episodes = [one_ring.get(each) for each in filled(one_ring, 3, 5)]
    torch.testing.assert_close(episodes, [episode(n) for n in (2, 3, 4)], rtol=0, atol=0)


def test_iteration_covers_every_shard(sharded):
    buffer = filled(sharded, 20, 7)
    batches = [checked(sharded.get(batch)) for batch in buffer.iter_batches(3)]
    assert list(map(len, batches)) == [3, 3, 1]
    assert sorted(n for batch in batches for n in batch) == list(range(7))
    assert sorted(len(sharded.get(each)[1]) for each in buffer) == list(range(1, 8))


def test_episodes_evicted_during_iteration_are_left_out(one_ring):
    buffer = filled(one_ring, 4, 4)
    singles, batches = iter(buffer), buffer.iter_batches(2)
    for n in (4, 5, 6):
        buffer.push(*episode(n))
    assert [len(one_ring.get(each)[1]) for each in singles] == [4]
    assert [[len(part) for part in one_ring.get(each)] for each in batches] == [[0] * 4, [1] * 4]


def test_total_episodes_counts_across_eviction_and_clear(way):
    buffer = filled(way, 4, 12)
    assert (len(buffer), buffer.total_episodes) == (4, 12)
    assert way.get(buffer.clear()) is None
    assert (len(buffer), list(buffer), list(buffer.iter_batches(2))) == (0, [], [])
    buffer.push(*episode(1))
    assert (len(buffer), buffer.total_episodes) == (1, 13)


def test_two_copies_may_both_push_first(remote):
    buffer = filled(remote, 8, 0)
    twin = pickle.loads(pickle.dumps(buffer))
    for ref in [buffer.push(*episode(1)), twin.push(*episode(2))]:
        remote.get(ref)
    assert sorted(checked(remote.get(twin.sample(2)))) == [1, 2]


def test_lists_work_and_whole_rewards_do_not_rule_out_fractions(way):
    buffer = filled(way, 4, 0)
    buffer.push([torch.ones(2), torch.ones(2)], [0, 1], [[0, 1]], [1])
    buffer.push([[0.5, 0.5]], [0.5], [[2], [3]], [0.25, 0.5])
    obss, rews, trans, _ = way.get(buffer.sample(2))
    assert sorted(rews.tolist()) == [[0, 1], [0.5, 0.5]]
    assert (obss.shape, rews.dtype, trans[0].dtype) == ((2, 2, 2), torch.float32, torch.int64)


def test_more_episodes_than_are_held_cannot_be_sampled(way):
    buffer = filled(way, 8, 0, read_timeout=0.2)
    with pytest.raises(rb.NotReady):
        way.get(buffer.sample(1))
    buffer.push(*episode(0))
    with pytest.raises(rb.NotReady):
        way.get(buffer.sample(2))
    with pytest.raises(rb.ConfigError, match="capacity"):
        buffer.sample(9)


@pytest.mark.parametrize(
    ("position", "value", "field"),
    [
        (0, torch.ones(3, 4), "obss"),
        (0, torch.ones(0, 3), "obss"),
        (1, 1.0, "rews"),
        (2, torch.ones(2, 2), "dfa_trans"),
        (3, None, "dfa_rews"),
    ],
)
def test_a_bad_episode_is_refused_and_changes_nothing(way, position, value, field):
    buffer, bad = filled(way, 4, 1), list(episode(1))
    bad[position] = value
    with pytest.raises(rb.SchemaError, match=field):
        way.get(buffer.push(*bad))
    assert (len(buffer), buffer.total_episodes) == (1, 1)
    assert checked(way.get(buffer.sample(1))) == [0]


def test_a_refused_first_episode_decides_no_shape(way):
    buffer = filled(way, 4, 0)
    with pytest.raises(rb.SchemaError, match="dfa_rews"):
        buffer.push(torch.ones(2, 9), [0], [0], "none")
    buffer.push(*episode(1))
    assert checked(way.get(buffer.sample(1))) == [1]


def test_what_is_read_does_not_alias_storage(way):
    buffer = filled(way, 4, 1)
    for part in (*way.get(next(iter(buffer))), way.get(buffer.sample(1))[2][0]):
        part.fill_(7)
    assert checked(way.get(buffer.sample(1))) == [0]


def test_it_defaults_to_a_thousand_episodes_on_cuda_if_there_is_one():
    buffer = EpisodeBuffer()
    assert buffer.capacity == 1000
    assert buffer.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
