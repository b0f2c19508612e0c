"""A few random runs with lost nodes. `scripts/simulate --replicas` makes more."""

import pytest

from tests.simulation.replicas.run import ReplicatedPipelineRun, ReplicatedRun


@pytest.mark.parametrize(
    ("kind", "seed"), [*((ReplicatedRun, n) for n in range(10)), (ReplicatedPipelineRun, 0)]
)
def test_a_random_run_meets_the_model_and_ends_with_equal_copies(kind, seed):
    run = kind(seed)
    try:
        run.play()
    finally:
        print(*run.story, sep="\n")
    assert run.ledger.landings


def test_a_seed_replays_its_run():
    assert ReplicatedRun(3).play() == ReplicatedRun(3).play()
