"""N-step returns. With gamma 0.5 and small whole rewards, every expected value is exact."""

import numpy as np
import pytest
import torch

import raybuffer as rb
from tests.contract.holders import UNSHARDED, held_by
from tests.contract.rows import assert_same, both_reads, distinct, held, served, steps, write

THREE = rb.NStep(3, gamma=0.5)
PARTS = ("obs", "reward", "next_obs", "discounts")


def test_a_row_is_served_once_its_n_steps_have_come(make):
    buffer = make(view=THREE)
    with buffer.writer() as writer:
        writer.extend(steps([0, 1], reward=[1, 2]))
        writer.flush()
        assert served(buffer) == []
        writer.extend(steps([2, 3], reward=[4, 16]))
        writer.flush()
        assert served(buffer, *PARTS) == [(0, 3, 3, 0.125), (1, 8, 4, 0.125)]


@pytest.mark.parametrize(
    ("ending", "discounts"),
    [
        ({"terminated": [3]}, [0.125, 0, 0, 0]),
        ({"truncated": [3]}, [0.125, 0.125, 0.25, 0.5]),
        ({"terminated": [3], "truncated": [3]}, [0.125, 0, 0, 0]),
    ],
    ids=["terminated", "truncated", "both"],
)
def test_an_episodes_end_releases_its_tail_with_the_last_steps_flags(make, ending, discounts):
    buffer = make(view=THREE)
    with buffer.writer() as writer:
        write(writer, [0, 1, 2, 3, 100], **ending)
        expected = zip(range(4), [1.75, 1.75, 1.5, 1], [3, 4, 4, 4], discounts, strict=True)
        assert served(buffer, *PARTS) == list(expected)
        for flag in ending:
            assert served(buffer, "obs", flag) == [(0, False), (1, True), (2, True), (3, True)]


def test_a_cut_releases_the_tail_and_still_bootstraps(make):
    buffer = make(view=THREE)
    with buffer.writer() as writer:
        write(writer, [0, 1])
        writer.cut()
        write(writer, [100])
        assert served(buffer, *PARTS) == [(0, 1.5, 2, 0.25), (1, 1, 2, 0.5)]
        assert served(buffer, "terminated", "truncated") == [(False, False)] * 2


@pytest.mark.parametrize(
    ("flags", "discount"),
    [
        ({"done": True}, 0),
        ({"done": True, "truncated": False}, 0),
        ({"done": True, "truncated": True}, 0.25),
        ({"done": True, "terminated": False}, 0.25),
    ],
    ids=repr,
)
def test_without_terminated_it_is_done_and_not_truncated(make, flags, discount):
    buffer = make(view=rb.NStep(3, 0.5, lasts=()))
    ends = {name: [False, value, False] for name, value in flags.items()}
    buffer.store({"obs": [0, 1, 2], "reward": [1, 1, 1]} | ends)
    assert served(buffer, "obs", "reward", "done", "discounts")[0] == (0, 1.5, True, discount)


def test_a_field_with_a_role_acts_as_that_flag(make):
    schema = {"reward": rb.Field((), "float32"), "dead": rb.Field((), "bool", role="terminated")}
    buffer = make(schema=schema, view=rb.NStep(2, 0.5, lasts=()))
    buffer.store({"reward": [1, 2, 4], "dead": [False, True, False]})
    expected = [(2, True, 0), (2, True, 0), (4, False, 0.5)]
    assert served(buffer, "reward", "dead", "discounts") == expected


def test_any_fields_may_be_summed_or_taken_from_the_last_step(make):
    view = rb.NStep(2, 0.5, sums=("gain", "costs"), lasts=("next",))
    buffer = make(view=view)
    costs = {"heat": np.array([[2.0, 4], [8, 16]]), "wear": np.array([200, 201], np.uint8)}
    buffer.store({"gain": [1, 1], "costs": costs, "next": {"x": [5, 6]}, "reward": [7, 8]})
    names = ("reward", "gain", ("costs", "heat"), ("costs", "wear"), ("next", "x"))
    assert served(buffer, *names) == [(7, 1.5, [6, 12], 300.5, 6), (8, 1, [8, 16], 201, 6)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_sums_are_floats_as_precise_as_what_was_written(make, dtype):
    rewards = torch.tensor([1, 2 * torch.finfo(dtype).eps], dtype=dtype)
    buffer = make(view=rb.NStep(2, 0.5, lasts=()))
    buffer.store({"reward": rewards})
    assert served(buffer, "reward")[-1] == 1 + torch.finfo(dtype).eps


def test_a_reward_past_the_end_never_reaches_a_sum(make):
    buffer = make(view=THREE)
    buffer.store(steps([0, 1, 2], terminated=[0, 1, 2], reward=[np.inf, 1, np.inf]))
    assert served(buffer, "reward") == [1, np.inf, np.inf]


@pytest.mark.parametrize(
    ("view", "first"),
    [
        (rb.NStep(1, 0.5), (0, 1, 1, 0.5)),
        (rb.NStep(3, 0), (0, 1, 3, 0)),
        (rb.NStep(3, 1), (0, 3, 3, 1)),
    ],
    ids=["one_step", "gamma_0", "gamma_1"],
)
def test_the_extremes_of_n_and_gamma(make, view, first):
    buffer = make(view=view)
    buffer.store(steps(range(4)))
    assert served(buffer, *PARTS)[0] == first


def test_an_n_step_batch_has_no_time_axis_and_get_gives_rows_as_stored(make):
    buffer = make(view=THREE)
    ids = buffer.store(steps(range(4), terminated=[3]))
    for batch in both_reads(buffer, 5):
        assert batch["obs"].shape == batch["reward"].shape == batch.discounts.shape == (5,)
        assert batch["reward"].dtype == batch.discounts.dtype == torch.float32
    for name, written in steps(range(4), terminated=[3]).items():
        assert_same(buffer.get(ids)[name], written)


def test_interleaved_environments_sum_their_own_rewards(make):
    buffer = make(view=rb.NStep(2, 0.5))
    with buffer.writer(streams=2) as writer:
        write(writer, [[0, 10], [1, 11]], reward=[2, 64])
        assert served(buffer, *PARTS) == [(0, 3, 2, 0.25), (10, 96, 12, 0.25)]


@held_by(*UNSHARDED)
def test_sums_reach_across_the_wrap_but_not_the_write_head(make):
    buffer = make(4, view=THREE)
    with buffer.writer() as writer:
        write(writer, range(6))
        assert held(buffer) == [2, 3, 4, 5]
        assert served(buffer, *PARTS) == [(2, 1.75, 5, 0.125), (3, 1.75, 6, 0.125)]


def test_one_call_may_ask_for_another_n(make):
    buffer = make(view=rb.NStep(2, 0.5))
    buffer.store(steps(range(3)), stream="open")
    shorter, longer = (buffer.sample(100, view=rb.NStep(n, 0.5)) for n in (1, 3))
    assert distinct(shorter, *PARTS) == [(0, 1, 1, 0.5), (1, 1, 2, 0.5), (2, 1, 3, 0.5)]
    assert distinct(longer, *PARTS) == [(0, 1.75, 3, 0.125)]


def test_a_first_write_that_lacks_a_summed_field_is_refused(make):
    buffer = make(view=THREE)
    with pytest.raises(rb.Error, match="reward"):
        buffer.store({"obs": [0, 1, 2], "next_obs": [1, 2, 3]})
    buffer.store(steps(range(3)))
    assert len(buffer) == 3


def test_a_field_may_be_summed_inside_a_group_that_comes_from_the_last_step(make):
    buffer = make(view=rb.NStep(2, 1.0, sums=("next_obs/reward",)))
    buffer.store({"next_obs": {"at": [1, 2], "reward": [10.0, 1.0]}, "done": [False, True]})
    (batch,) = buffer.epoch_batches(2)
    assert (batch["next_obs/at"].tolist(), batch["next_obs/reward"].tolist()) == ([2, 2], [11, 1])
