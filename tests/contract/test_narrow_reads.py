"""Reads of some fields, or among the newest samples."""

from itertools import islice

import pytest

import raybuffer as rb
from tests.contract.holders import BOTH, EVERY, SHARDED, UNSEEDED, UNSHARDED, held_by
from tests.contract.rows import first_batch, held, steps


def reads(buffer, n, **arguments):
    """The later ones come from mapped memory, where that can be had."""
    with buffer.batches(n, **arguments) as batches:
        return [*islice(batches, 4), *(buffer.sample(n, **arguments) for _ in range(2))]


def drawn(buffer, n=300, **arguments):
    (found,) = {
        frozenset(b["obs"].view(n, -1)[:, 0].tolist()) for b in reads(buffer, n, **arguments)
    }
    return sorted(found)


@held_by(*EVERY, *UNSEEDED, "shards_stand_in")
@pytest.mark.parametrize("view", [rb.Rows(), rb.NStep(2, 1.0)], ids=str)
def test_only_the_fields_that_are_named_come(make, view):
    buffer = make(32, view=view)
    for start in (0, 4):
        rows = steps(range(start, start + 4), terminated=[start + 3])
        buffer.store(rows | {"name": list("abcd"), "arm": {"q": rows["obs"] * 2}})
    ahead = view.span

    for batch in reads(buffer, 50, fields=["arm", "next_obs"]) + buffer.epoch_batches(
        8, fields=["arm", "next_obs"]
    ):
        assert set(batch.data.keys()) == {"arm", "next_obs"} and "name" not in batch
        obs = batch["arm/q"] / 2
        assert batch["next_obs"].tolist() == (obs + ahead).minimum(obs // 4 * 4 + 4).tolist()
    assert set(first_batch(buffer, 99, fields="name")["name"]) == set("abcd")
    assert set(buffer.sample(99, fields="reward")["reward"].tolist()) == {1, ahead}


@held_by(*BOTH)
def test_a_wrong_name_takes_nothing_from_a_queue(make):
    buffer = make(8, sampler=rb.Queue())
    buffer.store(steps([0, 1]))
    for read in (buffer.sample, lambda *n, **more: first_batch(buffer, *n, **more)):
        with pytest.raises(KeyError, match='no field "ob"'):
            read(2, fields=["ob"])
    assert buffer.sample(2, fields=["obs"]).data.to_dict().keys() == {"obs"}


@held_by(*UNSHARDED, "unseeded")
@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()], ids=str)
def test_newest_draws_among_the_last_samples_round_the_rings_end(make, sampler):
    buffer = make(20, sampler=sampler, limit=rb.Limit(min_size=10))
    for start in range(0, 23, 1):
        buffer.store(steps([start]))
    assert drawn(buffer, newest=5) == [18, 19, 20, 21, 22]
    assert buffer.sample(3, newest=5).probabilities.tolist() == pytest.approx([0.2] * 3)
    assert drawn(buffer, 1000, newest=99) == [*range(3, 23)]


@held_by(*UNSHARDED)
def test_newest_counts_samples_and_not_rows(make):
    buffer = make(32, view=rb.Window(3))
    buffer.store(steps(range(12), terminated=[4, 9]))
    assert drawn(buffer, newest=4) == [2, 5, 6, 7]
    assert drawn(buffer, newest=2**63 - 1) == [0, 1, 2, 5, 6, 7]
    assert set(buffer.sample(99, view=rb.Window(5), newest=1)["obs"][:, 0].tolist()) == {5}


@held_by(*BOTH)
def test_huge_priorities_before_the_newest_do_not_blur_them(make):
    buffer = make(1000, sampler=rb.Prioritized(alpha=1, eps=0))
    buffer.store(steps(range(700)), [1e30] * 600 + [0, 1, 3, 0] * 25)
    batch = buffer.sample(4000, newest=100)
    kinds = batch["obs"] % 4
    assert batch["obs"].min() == 601 and batch["obs"].max() == 698
    assert batch.probabilities.tolist() == pytest.approx((2 * kinds - 1).div(100).tolist())
    assert (kinds == 2).float().mean() == pytest.approx(0.75, abs=0.04)  # 6 deviations


@held_by(*SHARDED, "unseeded_shards")
def test_each_shard_gives_its_part_of_the_newest(make):
    buffer = make(32)
    buffer.store(steps(range(32)))
    rows = held(buffer)
    assert drawn(buffer, newest=5) == sorted(rows[13:16] + rows[30:])


@held_by(*BOTH, "shards")
def test_newest_without_replacement_fills_a_batch_or_is_refused(make):
    buffer = make(32, sampler=rb.Uniform(replace=False))
    buffer.store(steps(range(32)))
    assert drawn(buffer, 4, newest=4) == [28, 29, 30, 31]
    with pytest.raises(rb.ConfigError, match="newest=4 cannot fill a batch of 5"):
        buffer.sample(5, newest=4)
    with pytest.raises(rb.ConfigError, match="takes no newest"):
        make(8, sampler=rb.Queue()).batches(1, newest=4)
