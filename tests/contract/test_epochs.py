"""Epochs: a fixed set of samples, a cursor each, and ranks."""

import pytest
import torch

import raybuffer as rb
from raybuffer.core.verbs import resolve
from tests.contract.holders import UNSHARDED, held_by
from tests.contract.rows import STEP, distinct, held, steps


def filled(make, n, capacity=64, **arguments):
    buffer = make(capacity, **arguments)
    for start in range(0, n, 5):
        buffer.store(steps(range(start, min(start + 5, n))))
    return buffer


def values(batches):
    return [value for batch in batches for value in resolve(batch)["obs"].tolist()]


@pytest.mark.parametrize(
    ("batch_size", "drop_last", "sizes"),
    [
        (4, False, [4, 4, 2]),
        (4, True, [4, 4]),
        (5, True, [5, 5]),
        (11, False, [10]),
        (11, True, []),
    ],
)
def test_an_epoch_knows_its_length(make, batch_size, drop_last, sizes):
    epochs = filled(make, 10).epochs(batch_size, 2, drop_last=drop_last)
    assert len(epochs) == 2 * len(sizes)
    assert [len(resolve(item)) for item in epochs] == sizes * 2


@held_by(*UNSHARDED)
def test_an_epoch_goes_oldest_first(make):
    batches = filled(make, 13, capacity=8).epoch_batches(3, 2)
    assert values(batches) == list(range(5, 13)) * 2
    assert [batch.evicted for batch in batches] == [0] * 6


def test_each_shuffled_epoch_has_every_row_once_in_a_new_order(make):
    buffer = filled(make, 20)
    read = values(buffer.epochs(6, 2, shuffle=True, seed=1))
    assert sorted(read[:20]) == sorted(read[20:]) == list(range(20))
    assert held(buffer) != read[:20] != read[20:]
    assert read == values(buffer.epochs(6, 2, shuffle=True, seed=1))
    assert read != values(buffer.epochs(6, 2, shuffle=True, seed=2))
    assert values(buffer.epochs(6, shuffle=True)) != values(buffer.epochs(6, shuffle=True))


def test_the_specs_seed_fixes_a_shuffle_that_has_none(make):
    first, second = (values(filled(make, 20, seed=3).epochs(6, shuffle=True)) for _ in range(2))
    assert first == second


def test_an_epoch_is_fixed_when_it_is_asked_for(make):
    buffer = filled(make, 6)
    epochs = buffer.epochs(4, 2)
    buffer.store(steps([100]))
    assert sorted(values(epochs)) == sorted([*range(6)] * 2)


def test_each_iterator_has_its_own_cursor(make):
    epochs = filled(make, 10).epochs(3, shuffle=True)
    pairs = list(zip(epochs, epochs, strict=True))
    first, second = (values(side) for side in zip(*pairs, strict=True))
    assert sorted(first) == sorted(second) == list(range(10))


@held_by(*UNSHARDED)
def test_rows_evicted_meanwhile_are_left_out_and_counted(make):
    buffer = filled(make, 8, capacity=8)
    epochs = buffer.epochs(3)
    buffer.store(steps(range(100, 104)))
    batches = [resolve(item) for item in epochs]
    assert [batch["obs"].tolist() for batch in batches] == [[], [4, 5], [6, 7]]
    assert [(len(batch), batch.evicted) for batch in batches] == [(0, 3), (2, 1), (2, 0)]


@pytest.mark.parametrize("view", [rb.Rows(), rb.Window(2, pad=True), rb.NStep(2, 0.5)], ids=repr)
def test_an_epoch_over_cleared_rows_gives_empty_batches_of_the_usual_form(make, view):
    buffer = filled(make, 10, view=view)
    epochs = buffer.epochs(10)
    (usual,) = buffer.epoch_batches(10)
    buffer.clear()
    buffer.store(steps(range(100, 110)))
    (batch,) = map(resolve, epochs)
    assert (len(batch), batch.evicted, batch.weights.shape) == (0, 10, (0,))
    assert batch["obs"].shape == (0, *usual["obs"].shape[1:])
    assert set(batch.data.keys()) == set(STEP)


def test_an_epoch_is_over_the_samples_that_were_drawable(make):
    buffer = make(view=rb.Window(3))
    buffer.store(steps(range(4)), stream="open")
    epochs = buffer.epochs(8)
    buffer.store(steps([4]), stream="open")
    assert values(epochs) == [[0, 1, 2], [1, 2, 3]]


def test_an_epoch_ignores_priorities_and_min_size(make):
    buffer = make(sampler=rb.Prioritized(eps=0), limit=rb.Limit(min_size=50))
    buffer.store(steps(range(3)), [0, 1, 100])
    (batch,) = buffer.epoch_batches(8)
    assert (distinct(batch, "obs"), batch.weights.tolist()) == ([0, 1, 2], [1, 1, 1])


def test_an_epoch_may_be_over_chosen_ids(make):
    buffer = make()
    ids = torch.cat([buffer.store(steps([value])) for value in range(6)])
    assert sorted(values(buffer.epochs(2, ids=ids[[1, 2, 5]]))) == [1, 2, 5]
    assert len(buffer.epochs(2, ids=[])) == 0


def test_chosen_ids_that_start_no_window_give_none(make):
    buffer = make(view=rb.Window(3))
    ids = buffer.store(steps(range(4)))
    (batch,) = buffer.epoch_batches(8, ids=ids)
    assert (batch["obs"].tolist(), batch.evicted) == ([[0, 1, 2], [1, 2, 3]], 0)


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_disjoint_rows_and_equally_many_batches(make, drop_last):
    buffer = filled(make, 25)
    for count, world_size, shuffle in [(25, 2, True), (25, 3, False), (24, 3, True), (2, 3, True)]:
        shared = {"ids": buffer.ids()[:count], "seed": 5, "world_size": world_size}
        ranks = [
            buffer.epochs(4, shuffle=shuffle, drop_last=drop_last, rank=rank, **shared)
            for rank in range(world_size)
        ]
        batches = [[resolve(item) for item in rank] for rank in ranks]
        assert len({*map(len, ranks), *map(len, batches)}) == 1
        read = [value for each in batches for value in values(each)]
        assert len(set(read)) == len(read)
        if drop_last:
            assert len(read) == count - count % (4 * world_size)
        else:
            assert len(read) == count


@held_by(*UNSHARDED)
def test_ranks_stay_disjoint_when_rows_are_evicted_between_their_calls(make):
    buffer = filled(make, 20, capacity=20)
    shared = {"ids": buffer.ids(), "seed": 0, "shuffle": True, "world_size": 2}
    early = buffer.epochs(2, rank=0, **shared)
    buffer.store(steps(range(100, 107)))
    late = buffer.epochs(2, rank=1, **shared)
    assert len(early) == len(late)
    assert sorted(values(early) + values(late)) == list(range(7, 20))
