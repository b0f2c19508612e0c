"""Random histories of groups and consumers against their list-based model.

HISTORIES=20 in the environment plays twenty times as many. A failure prints its seed and events.
"""

import os
import random

import pytest

import raybuffer as rb
from tests.contract.holders import held_by
from tests.contract.rollout_histories import RolloutHistory
from tests.contract.rollouts import HOUR, STAGES

SOON = 1.5 * HOUR  # time passes by whole hours, so the real time that a test takes cannot matter
GROUPS = [rb.Group(size, "prompt", wait) for size in (1, 2, 3) for wait in (None, SOON)]
CONSUMERS = [STAGES, {"train": None}, {"a": ["obs"], "b": ["obs", "score"], "c": None}]
SAMPLERS = {
    "replay": [rb.Uniform(), rb.Prioritized()],
    "queue": [rb.Queue()],
    "consumers": [rb.Queue(each, SOON, attempts) for each in CONSUMERS for attempts in (1, 2, 3)],
}
EVENTS = 200


def play(make, directory, pass_time, sampler, count):
    for seed in range(count * int(os.environ.get("HISTORIES", 1))):
        chance = random.Random(f"{seed} {make.holder}")
        spec = {
            "view": chance.choice(GROUPS + [rb.Rows()] * (sampler == "consumers")),
            "sampler": chance.choice(SAMPLERS[sampler]),
            "capacity": chance.randint(12, 20) * make.shards,  # more than stragglers can fill
            "limit": rb.Limit(max_lag=chance.choice([None, 1, 0])),
        }
        print(f"\nSeed {seed}, {spec}:")
        RolloutHistory(make, directory, pass_time, chance, **spec).play(EVENTS)


@held_by("buffer")
@pytest.mark.parametrize(("sampler", "count"), [("replay", 6), ("queue", 4), ("consumers", 12)])
def test_a_buffer_agrees_with_the_model(make, tmp_path, pass_time, sampler, count):
    play(make, tmp_path, pass_time, sampler, count)


@held_by("buffer_disk", "buffer_stand_in", "buffer_cuda", "handle", "handle_calls", "shards")
@pytest.mark.parametrize(("sampler", "count"), [("replay", 1), ("queue", 1), ("consumers", 3)])
def test_every_other_holder_agrees_with_the_model(make, tmp_path, pass_time, sampler, count):
    play(make, tmp_path, pass_time, sampler, count)
