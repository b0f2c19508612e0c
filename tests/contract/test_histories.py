"""Random histories against the list-based model, for every view with every sampler.

HISTORIES=20 in the environment plays twenty times as many.
"""

import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import raybuffer as rb
from tests.contract.histories import WIDE, WRITES, History, UnseededHistory, schema_with
from tests.contract.holders import SHARDED_ON_GPU, UNSEEDED, held_by

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIEWS = {
    "rows": st.just(rb.Rows()),
    "nstep": st.builds(rb.NStep, st.integers(1, 4), st.just(0.5)),
    "window": st.builds(rb.Window, st.integers(1, 4), st.just(False), st.just(False)),
    "padded": st.builds(rb.Window, st.integers(1, 4), st.just(False), st.just(True)),
    "crossing": st.builds(rb.Window, st.integers(1, 4), st.just(True), st.booleans()),
}
SAMPLERS = {
    "uniform": rb.Uniform(),
    "distinct": rb.Uniform(replace=False),
    "prioritized": rb.Prioritized(alpha=0.5, beta=0.7, eps=0),
    "queue": rb.Queue(),
}
EVENTS = [*WRITES * 3, *["update", "dequeue"] * 4, "cut", "cut_wide", "replace_writers"]
EVENTS += ["clear", "reload"]
MOST_EVENTS, MOST_STEPS = 30, 5


def play_histories(make, directory, views, samplers, count, schemas=None):
    in_host_memory = make.holder.storage in ("cpu", "disk")
    any_schema = st.builds(
        schema_with,
        next_of=st.booleans(),
        frames=st.booleans(),
        compress=st.booleans() if in_host_memory else st.just(False),
        varying=st.sampled_from([None, "list", "edge", "zero"]),
    )
    schemas = any_schema if schemas is None else schemas
    events = st.tuples(st.sampled_from(EVENTS), st.integers(1, MOST_STEPS))
    kind = UnseededHistory if make.holder.seed is None else History

    @settings(
        max_examples=count * int(os.environ.get("HISTORIES", 1)),
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(
        spec=st.fixed_dictionaries({"view": views, "sampler": samplers, "schema": schemas}),
        capacity=st.integers(10, 30),  # less could be too little for the wide writer's windows
        max_bytes=st.sampled_from([None, None, 2500]),
        seed=st.integers(0, 1000),
        events=st.lists(events, min_size=12, max_size=MOST_EVENTS),
    )
    def play(spec, capacity, max_bytes, seed, events):
        if spec["sampler"] == rb.Queue():
            capacity, max_bytes = max(capacity, MOST_STEPS * WIDE), None
        if make.shards > 1:
            capacity, max_bytes = capacity * make.shards, None
        history = kind(make, directory, seed, capacity=capacity, max_bytes=max_bytes, **spec)
        try:
            for name, n in events:
                history.happen(name, n)
        finally:
            history.close()
        history.check()

    play()


@held_by("buffer")
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_buffer_agrees_with_the_model(make, tmp_path, view, sampler):
    play_histories(make, tmp_path, VIEWS[view], st.just(SAMPLERS[sampler]), count=8)


@held_by(
    "buffer_disk",
    "buffer_stand_in",
    "buffer_cuda",
    "handle",
    "handle_calls",
    "shards",
    *SHARDED_ON_GPU,
)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_other_holder_agrees_with_the_model(make, tmp_path, sampler):
    views = st.one_of(*VIEWS.values())
    play_histories(make, tmp_path, views, st.just(SAMPLERS[sampler]), count=3)


@held_by(*UNSEEDED)
@pytest.mark.parametrize("sampler", ["uniform", "distinct", "prioritized"])
def test_a_handle_without_a_seed_agrees_with_the_model(make, tmp_path, sampler):
    views = st.one_of(*VIEWS.values())
    play_histories(make, tmp_path, views, st.just(SAMPLERS[sampler]), count=3)


@held_by(*UNSEEDED)
def test_the_default_spec_agrees_with_the_model(make, tmp_path):
    plain = st.just(schema_with(next_of=False, frames=False, compress=False, varying=None))
    play_histories(make, tmp_path, VIEWS["rows"], st.just(rb.Uniform()), count=4, schemas=plain)
