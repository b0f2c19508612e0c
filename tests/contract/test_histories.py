"""Random histories against the list-based model, for every view with every sampler.

HISTORIES=20 in the environment plays twenty times as many.
"""

import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import raybuffer as rb
from raybuffer.core.write import lanes
from tests.contract.histories import WIDE, History, UnseededHistory, events_for
from tests.contract.history_steps import schema_with
from tests.contract.holders import SHARDED_ON_GPU, UNSEEDED, held_by

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIEWS = {
    "rows": st.just(rb.Rows()),
    "nstep": st.builds(rb.NStep, st.integers(1, 4), st.just(0.5)),
    "window": st.builds(rb.Window, st.integers(1, 4), st.booleans(), st.booleans()),
    "episodes": st.builds(rb.Episodes, st.sampled_from([None, 3])),
    "hindsight": st.builds(
        lambda names, share, strategy: rb.Hindsight(*names, share, strategy),
        st.sampled_from([("next_obs", "goal"), ("latent", "goal"), ("obs", ("goal", "latent"))]),
        st.sampled_from([0.8, 1, 0]),
        st.sampled_from(["future", "final", "episode"]),
    ),
}
SAMPLERS = {
    "uniform": rb.Uniform(),
    "distinct": rb.Uniform(replace=False),
    "prioritized": rb.Prioritized(alpha=0.5, beta=0.7, eps=0),
    "queue": rb.Queue(),
}
MUTABLE = [(), (), ("latent",), ("reward", "note"), ("latent", "reward", "note")]
MOST_EVENTS, MOST_STEPS = 30, 5


@st.composite
def any_spec(draw, make, view, sampler):
    view, max_lag = draw(view), draw(st.sampled_from([None, 0, None, 1]))
    has_goals, mutable = isinstance(view, rb.Hindsight), draw(st.sampled_from(MUTABLE))
    if has_goals and view.strategy == "episode":  # an earlier row could lack what it achieved
        mutable = set(mutable) - {view.achieved}
    schema = schema_with(
        next_of=draw(st.booleans()),
        frames=draw(st.booleans()),
        compress=make.holder.storage in ("cpu", "disk") and draw(st.booleans()),
        varying=draw(st.sampled_from([None, "list", "edge", "zero"])),
        mutable=mutable,
        has_goals=has_goals,
        lags=max_lag is not None,
    )
    return {"view": view, "sampler": sampler, "schema": schema, "limit": rb.Limit(max_lag=max_lag)}


def play_histories(make, directory, specs, count):
    kind = UnseededHistory if make.holder.seed is None else History

    @settings(
        max_examples=count * int(os.environ.get("HISTORIES", 1)),
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(
        spec=specs,
        capacity=st.integers(10, 30),  # less could be too little for the wide writer's windows
        max_bytes=st.sampled_from([None, None, 3000]),
        seed=st.integers(0, 1000),
        data=st.data(),
    )
    def play(spec, capacity, max_bytes, seed, data):
        event = st.tuples(st.sampled_from(events_for(spec)), st.integers(1, MOST_STEPS))
        events = data.draw(st.lists(event, min_size=10, max_size=MOST_EVENTS))
        if spec["sampler"] == rb.Queue():
            capacity, max_bytes = max(capacity, MOST_STEPS * WIDE), None
        capacity, max_bytes = capacity * make.shards, max_bytes and max_bytes * make.shards
        history = kind(make, directory, seed, capacity=capacity, max_bytes=max_bytes, **spec)
        try:
            for name, n in events:
                history.happen(name, n)
        finally:
            history.close()
        history.check()

    # So that a writer runs out of room for its keys, and forgets those that are over.
    with mock.patch.object(lanes, "_LEAST_SPARE", 1):
        play()


@held_by("buffer")
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_buffer_agrees_with_the_model(make, tmp_path, view, sampler):
    play_histories(make, tmp_path, any_spec(make, VIEWS[view], SAMPLERS[sampler]), count=8)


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
    specs = any_spec(make, st.one_of(*VIEWS.values()), SAMPLERS[sampler])
    play_histories(make, tmp_path, specs, count=3)


@held_by(*UNSEEDED)
@pytest.mark.parametrize("sampler", ["uniform", "distinct", "prioritized"])
def test_a_handle_without_a_seed_agrees_with_the_model(make, tmp_path, sampler):
    specs = any_spec(make, st.one_of(*VIEWS.values()), SAMPLERS[sampler])
    play_histories(make, tmp_path, specs, count=3)


@held_by(*UNSEEDED)
def test_the_default_spec_agrees_with_the_model(make, tmp_path):
    schema = schema_with(next_of=False, frames=False, compress=False, varying=None)
    spec = {"view": rb.Rows(), "sampler": rb.Uniform(), "schema": schema, "limit": rb.Limit()}
    play_histories(make, tmp_path, st.just(spec), count=4)
