"""The simulation can fail: each fault that is put back is caught."""

from functools import partial

import pytest

import raybuffer as rb
from tests.simulation import bugs
from tests.simulation import test_cases as cases
from tests.simulation.history import schema
from tests.simulation.network import Weather
from tests.simulation.pipeline import rollouts
from tests.simulation.pipeline.run import CONSUMERS, PipelineRun
from tests.simulation.run import Run

CAUGHT_BY_A_CASE = {
    "no_renewal_of_leases": partial(
        cases.test_an_episode_stays_whole_while_a_full_queue_holds_its_end, rb.Window(4), True
    ),
    "an_open_connection_counts_for_nothing": cases.test_a_stopped_writer_keeps_its_trajectory,
    "a_cut_writer_is_not_told": cases.test_a_writer_that_was_out_of_reach_is_cut_and_told,
    "a_gap_uses_up_the_news_of_a_cut": cases.test_a_cut_writer_is_told_even_if_its_next_store_fails,
    "a_batch_is_dropped_before_it_is_delivered": (
        cases.test_a_cancelled_wait_for_a_batch_loses_no_row
    ),
    "a_hand_over_is_not_repeated": cases.test_ctrl_c_in_a_loop_of_add_loses_no_step,
    "a_call_is_counted_after_it_is_sent": cases.test_a_store_after_an_interrupted_one_is_stored,
    "no_receipts": cases.test_a_write_whose_reply_is_lost_is_stored_once,
    "the_splits_seed_repeats": cases.test_a_seeded_queue_serves_equal_writers_equally,
    "no_reopening": (
        cases.test_a_shard_that_cannot_open_its_rows_keeps_trying_while_the_other_serves
    ),
    "no_cap_on_catching_up": cases.test_a_shard_that_was_down_does_not_starve_the_other,
    "no_timeout_on_silence_in_sample": partial(
        cases.test_sample_times_out_while_another_shard_than_its_leader_is_stopped,
        rb.Uniform(),
        False,
    ),
    "no_timeout_on_silence_in_batches": partial(
        cases.test_batches_times_out_whichever_shard_is_stopped, 0
    ),
}

_QUEUE = rb.Queue()
_WINDOWS = rb.Spec(2000, schema(), rb.Window(3, pad=True))
_RATIO = rb.Spec(2000, schema(), rb.Window(3), limit=rb.Limit(1, 1, 8))
_UPDATED = rb.Spec(24, schema(mutable=["mark", "note"]))
_LAGGING = {"schema": schema(has_version=True), "limit": rb.Limit(max_lag=0)}
_GOALS = rb.Spec(2000, schema(has_goal=True), rb.Hindsight("next_obs", "goal"))
# What the audit says, and a kind of run in which the fault soon shows.
CAUGHT_BY_THE_AUDIT = {
    "no_receipts": ("stored twice", {"spec": _WINDOWS, "weather": Weather(drop=0.05)}),
    "a_hand_over_is_not_repeated": ("and lost", {"spec": _WINDOWS, "upsets": 0.5}),
    "a_batch_is_dropped_before_it_is_delivered": (
        "reached no caller",
        {"spec": rb.Spec(2000, schema(), sampler=_QUEUE), "upsets": 0},
    ),
    "no_renewal_of_leases": ("living writer was cut", {"spec": _WINDOWS}),
    "no_cut_at_a_gap": ("across a gap|should not exist", {"spec": _RATIO}),
    "no_refunds": ("paid for", {"spec": _RATIO, "upsets": 0}),
    "no_limit_on_readers": ("Readers ran ahead", {"spec": _RATIO}),
    "no_limit_on_writers": ("Writers ran ahead", {"spec": _RATIO}),
    "no_check_for_overwritten_rows": ("another's id|torn", {"spec": rb.Spec(24, schema())}),
    "no_check_for_updated_rows": ("Half an update", {"spec": _UPDATED}),
    "changes_leave_newest_first": ("out of order", {"spec": _UPDATED, "upsets": 0}),
    "an_update_does_not_wait_for_a_shard_that_is_down": ("update was lost", {"spec": _UPDATED}),
    "the_first_of_a_repeated_id_wins": ("missed an update", {"spec": _UPDATED}),
    "no_wait_for_unfilled_rows": (
        "drawn unfilled",
        {"spec": rb.Spec(48, schema(mutable=["mark"]), rb.NStep(3, 0.5))},
    ),
    "a_reader_keeps_outdated_blocks": ("stale sample", {"spec": rb.Spec(2000, **_LAGGING)}),
    "no_expiry_of_leftovers": ("stale sample", {"spec": rb.Spec(2000, sampler=_QUEUE, **_LAGGING)}),
    "outdated_blocks_are_thrown_away": (
        "reached no caller",
        {"spec": rb.Spec(2000, sampler=_QUEUE, **_LAGGING), "upsets": 0, "weather": Weather()},
    ),
    "any_row_may_begin_an_episode": (
        "should not exist",
        {"spec": rb.Spec(24, None, rb.Episodes())},
    ),
    "a_goal_comes_from_the_next_slot": ("not of its episode", {"spec": _GOALS}),
}

_STAGES = rb.Queue(consumers=CONSUMERS[0], attempts=1000)
_PIPELINE = rb.Spec(64, rollouts.schema(), rb.Group(2, "prompt"), _STAGES)
CAUGHT_IN_A_PIPELINE = {
    "a_sample_is_lost_with_its_lease": "never reached the trainer",
    "no_wait_for_scores": "lacks its own values or scores",
    "any_consecutive_rows_make_a_group": "mixed or split",
    "a_killed_shard_forgets_its_leases": "twice on one lease",
    "a_dead_reader_keeps_its_samples": "after its death",
}


@pytest.mark.parametrize("bug", CAUGHT_BY_THE_AUDIT)
def test_the_audit_of_random_runs_catches(bug):
    complaint, given = CAUGHT_BY_THE_AUDIT[bug]
    with getattr(bugs, bug), pytest.raises(AssertionError, match=complaint):
        for seed in range(50):
            Run(seed, shards=1, **given).play()


@pytest.mark.parametrize("bug", CAUGHT_IN_A_PIPELINE)
def test_the_audit_of_random_pipelines_catches(bug):
    with getattr(bugs, bug), pytest.raises(AssertionError, match=CAUGHT_IN_A_PIPELINE[bug]):
        for seed in range(50):
            PipelineRun(seed, shards=1, spec=_PIPELINE, weather=Weather(), upsets=0).play()


@pytest.mark.parametrize("bug", CAUGHT_BY_A_CASE)
def test_a_case_catches(bug):
    with getattr(bugs, bug), pytest.raises((AssertionError, pytest.fail.Exception)):
        CAUGHT_BY_A_CASE[bug]()
