"""Specs, fields and placements: what they accept, and what they refuse at construction."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import raybuffer as rb
from raybuffer import Field, Limit, NStep, Prioritized, Queue, Spec, Uniform, Window

SCALAR = Field((), "float32")
IMAGE = Field((4, 8), "uint8")
FOLLOWER = Field((4, 8), "uint8", next_of="obs")


@pytest.mark.parametrize(
    ("short", "spelt_out"),
    [
        (Spec(8), Spec(8, None, rb.Rows(), Uniform(), Limit(), "cpu", None, None)),
        (NStep(3, 0.9), NStep(3, 0.9, ("reward",), ("next_obs",))),
        (Window(4), Window(4, cross_episodes=False, pad=False)),
        (Uniform(), Uniform(replace=True)),
        (Prioritized(), Prioritized(alpha=0.6, beta=0.4, eps=1e-6)),
        (Limit(), Limit(min_size=1, samples_per_insert=None, slack=None)),
        (rb.Placement(), rb.Placement(1, 0, 0, "SPREAD", None, None)),
        (Spec(1e6), Spec(np.int64(1_000_000))),
        (NStep(3, 0.9, "cost", ["a"]), NStep(3, 0.9, ("cost",), ("a",))),
        (Field([3, None], torch.bfloat16), Field((3, None), "bfloat16")),
        (Field(torch.Size([3]), np.float32), Field((3,), torch.float32)),
        (Field((), bool), Field((), np.dtype("bool"))),
        (Spec(8, {"a": {"b": SCALAR}}), Spec(8, {"a": {"b": Field((), float)}})),
    ],
)
def test_descriptions_are_frozen_values_with_the_stated_defaults(short, spelt_out):
    assert short == spelt_out == pickle.loads(pickle.dumps(short))
    assert hash(short) == hash(spelt_out)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(short, dataclasses.fields(short)[0].name, 1)


def test_a_spec_keeps_its_own_copy_of_the_schema():
    schema = {"obs": {"a": SCALAR}}
    spec = Spec(8, schema)
    schema["obs"]["b"] = SCALAR
    assert spec.schema == {"obs": {"a": SCALAR}}


REFUSED = [
    ("capacity", lambda: Spec(0)),
    ("capacity", lambda: Spec(1.5)),
    ("capacity", lambda: Spec(True)),
    ("capacity", lambda: Spec("8")),
    ("capacity", lambda: Spec(10**400)),
    ("capacity", lambda: Spec(3, view=Window(4))),
    ("capacity", lambda: Spec(2, view=NStep(3, 0.9))),
    ("view", lambda: Spec(8, view=Window)),
    ("sampler", lambda: Spec(8, sampler="uniform")),
    ("limit", lambda: Spec(8, limit=5)),
    ("storage", lambda: Spec(8, storage="gpu")),
    ("storage", lambda: Spec(8, storage="cuda:-1")),
    ("seed", lambda: Spec(8, seed=-1)),
    ("max_bytes", lambda: Spec(8, max_bytes=0)),
    ("max_bytes", lambda: Spec(8, {"obs": IMAGE}, max_bytes=31)),
    ("min_size", lambda: Spec(8, limit=Limit(min_size=9))),
    ("min_size", lambda: Spec(8, view=Window(4), limit=Limit(min_size=6))),
    ("min_size", lambda: Spec(8, view=Window(4), sampler=Queue(), limit=Limit(min_size=3))),
    ("min_size", lambda: Spec(80, {"obs": IMAGE}, limit=Limit(min_size=50), max_bytes=320)),
    ("Queue", lambda: Spec(8, sampler=Queue(), limit=Limit(samples_per_insert=2))),
    ("Queue", lambda: Spec(8, sampler=Queue(), max_bytes=1000)),
    ("schema", lambda: Spec(8, {})),
    ("schema", lambda: Spec(8, SCALAR)),
    ("obs", lambda: Spec(8, {"obs": (3,)})),
    ("obs", lambda: Spec(8, {"obs": {}})),
    ("string", lambda: Spec(8, {0: SCALAR})),
    ("reward", lambda: Spec(8, {"next_obs": SCALAR}, NStep(2, 0.9))),
    ("next_obs", lambda: Spec(8, {"reward": SCALAR}, NStep(2, 0.9))),
    ("reward", lambda: Spec(8, {"reward": Field((None,), float)}, NStep(2, 0.9, lasts=()))),
    ("done", lambda: Spec(8, {"done": Field((3,), bool)}, Window(2))),
    ("role", lambda: Spec(8, dict.fromkeys("ab", Field((), bool, role="done")))),
    ("next_of", lambda: Spec(8, {"next_obs": FOLLOWER})),
    ("next_of", lambda: Spec(8, {"obs": FOLLOWER})),
    ("next_of", lambda: Spec(8, {"obs": SCALAR, "next_obs": FOLLOWER})),
    ("next_of", lambda: Spec(8, {"obs": IMAGE, "a": FOLLOWER, "b": FOLLOWER})),
    ("compress", lambda: Spec(8, {"obs": Field((4,), "uint8", compress="lz4")}, storage="cuda")),
    ("shape", lambda: Field((-1,), "uint8")),
    ("shape", lambda: Field("3", "uint8")),
    ("shape", lambda: Field((1,) * 100, "uint8")),
    ("shape", lambda: Field((2**20, 2**20), "uint8")),
    ("dtype", lambda: Field((), object)),
    ("dtype", lambda: Field((), "U3")),
    ("dtype", lambda: Field((), None)),
    ("role", lambda: Field((), bool, role="over")),
    ("role", lambda: Field((2,), bool, role="done")),
    ("pad", lambda: Field((None,), "uint8", pad="wrap")),
    ("pad", lambda: Field((3,), "uint8", pad="edge")),
    ("compress", lambda: Field((3,), "uint8", compress="zip")),
    ("frames", lambda: Field((3, 8), "uint8", frames=4)),
    ("frames", lambda: Field((), "uint8", frames=4)),
    ("shape", lambda: Field((2,), "str")),
    ("only compress", lambda: Field((), "bytes", next_of="obs")),
    ("frames", lambda: Field((4, None), "uint8", frames=4)),
    ("frames", lambda: Field((4,), "uint8", frames=0)),
    ("next_of", lambda: Field((None,), "uint8", next_of="obs")),
    ("^n ", lambda: NStep(0, 0.9)),
    ("gamma", lambda: NStep(3, 1.1)),
    ("gamma", lambda: NStep(3, float("nan"))),
    ("sums", lambda: NStep(3, 0.9, sums=[1])),
    ("both", lambda: NStep(3, 0.9, sums=("a",), lasts=("a",))),
    ("length", lambda: Window(0)),
    ("pad", lambda: Window(2, pad="zero")),
    ("replace", lambda: Uniform("no")),
    ("alpha", lambda: Prioritized(alpha=-1)),
    ("beta", lambda: Prioritized(beta=float("inf"))),
    ("eps", lambda: Prioritized(eps=-1e-6)),
    ("min_size", lambda: Limit(min_size=-1)),
    ("samples_per_insert", lambda: Limit(samples_per_insert=0)),
    ("slack", lambda: Limit(samples_per_insert=1, slack=-1)),
    ("slack", lambda: Limit(slack=5)),
    ("directory", lambda: rb.Disk("")),
    ("shards", lambda: rb.Placement(shards=0)),
    ("cpus", lambda: rb.Placement(cpus=-1)),
    ("gpus", lambda: rb.Placement(gpus=1.5)),
    ("strategy", lambda: rb.Placement(strategy="NEAR")),
    ("resources", lambda: rb.Placement(resources=["ssd"])),
    ("group", lambda: rb.Placement(group="mine")),
    ("every_seconds", lambda: rb.Checkpoints("saved", every_seconds=0)),
    ("keep", lambda: rb.Checkpoints("saved", keep=0)),
]


@pytest.mark.parametrize(("named", "describe"), REFUSED, ids=[named for named, _ in REFUSED])
def test_what_cannot_work_is_refused_by_name(named, describe):
    with pytest.raises(rb.ConfigError, match=named):
        describe()


def test_a_schema_past_the_limits_of_depth_or_width_is_refused():
    endless = {}
    endless["again"] = endless
    wide = SCALAR
    for _ in range(10):
        wide = dict.fromkeys("abcdefghij", wide)
    for schema in (endless, wide):
        with pytest.raises(rb.ConfigError, match="limit"):
            Spec(8, schema)


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
) | st.sampled_from([10**400, np.zeros(2), np.array(["edge"]), np.float32(2), object, b"x"])


@pytest.mark.parametrize(
    "valid",
    [Spec(8), IMAGE, NStep(2, 0.9), Window(2), Prioritized(), Limit(1, 2), rb.Placement()],
    ids=lambda valid: type(valid).__name__,
)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(value=ANYTHING)
def test_any_argument_is_either_refused_or_settles_into_a_stable_value(valid, value):
    for field in dataclasses.fields(valid):
        try:
            changed = dataclasses.replace(valid, **{field.name: value})
        except rb.ConfigError:
            continue
        assert hash(changed) == hash(dataclasses.replace(changed))


def test_the_schema_of_an_example_row():
    row = {"obs": {"arm": np.zeros(3), "eye": torch.zeros(2, 2).bfloat16()}, "action": 1}
    assert rb.schema_of(row | {"reward": 1, "value": 0.5, "done": False}) == {
        "obs": {"arm": Field((3,), "float64"), "eye": Field((2, 2), "bfloat16")},
        "action": Field((), "int64"),
        "reward": SCALAR,
        "value": SCALAR,
        "done": Field((), "bool"),
    }
    assert rb.schema_of(TensorDict({"a": {"b": torch.zeros(())}})) == {"a": {"b": SCALAR}}


def test_the_schema_of_gymnasium_spaces():
    parts = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([3, 4])])
    obs = spaces.Dict({"eye": spaces.Box(0, 255, (4, 8), np.uint8), "parts": parts})
    assert rb.schema_of({"obs": obs, "action": spaces.Discrete(3)}) == {
        "obs": {"eye": IMAGE, "parts": {"0": Field((2,), "int8"), "1": Field((2,), "int64")}},
        "action": Field((), "int64"),
    }


def test_the_schema_of_text_and_sequence_spaces():
    units = spaces.Sequence(spaces.Dict({"at": spaces.Box(0, 1, (2,)), "kind": spaces.Discrete(3)}))
    assert rb.schema_of({"mission": spaces.Text(5), "units": units}) == {
        "mission": Field((), "str"),
        "units": {"at": Field((None, 2), "float32"), "kind": Field((None,), "int64")},
    }


@pytest.mark.parametrize(
    "value", [spaces.Sequence(spaces.Text(5)), spaces.OneOf([spaces.Discrete(2)]), object(), None]
)
def test_a_value_that_is_neither_numbers_nor_text_has_no_schema(value):
    with pytest.raises(rb.Error, match="mission"):
        rb.schema_of({"mission": value})


def test_errors_derive_from_one_base_and_from_the_standard_classes():
    standard = {rb.ConfigError: ValueError, rb.SchemaError: ValueError, rb.NotReady: TimeoutError}
    for error in (*standard, rb.PlacementError, rb.CheckpointError, rb.DataLost):
        assert issubclass(error, rb.Error)
        assert issubclass(error, standard.get(error, Exception))
