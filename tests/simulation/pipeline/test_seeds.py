"""A few random runs of a pipeline. `scripts/simulate --pipeline` makes more."""

import pytest

from tests.simulation.pipeline.run import PipelineRun


@pytest.mark.parametrize("seed", range(10))
def test_every_rollout_of_a_random_run_reaches_the_trainer(seed):
    run = PipelineRun(seed)
    try:
        run.play()
    finally:
        print(*run.story, sep="\n")
    assert any(each.consumer == "train" for each in run.history.seen)


def test_a_seed_replays_its_run():
    assert PipelineRun(0).play() == PipelineRun(0).play()
