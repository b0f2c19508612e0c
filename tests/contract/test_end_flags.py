"""A view never passes in silence over a field that looks like an end flag."""

import re

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.core.field import flatten, nest
from tests.contract.holders import BOTH, held_by

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ENDS = np.array([0, 0, 1, 0, 0, 1], bool)
REWARDS = {"reward": np.array([1, 1, 1, 100, 100, 100], np.float32)}
RETURNS = rb.NStep(3, 1.0, lasts=())
FLAG = rb.Field((), "bool")


def returns(buffer):
    return next(iter(buffer.epochs(9)))["reward"].tolist()[:3]


def spec_with(fields, view=RETURNS):
    return rb.Spec(16, {"reward": rb.Field((), "float32"), **fields}, view)


@pytest.mark.parametrize(
    "name",
    [
        *("dones", "Done", "DONE", "is_done", "next_done", "reset_buf", "is_last", "isLast"),
        *("terminal", "terminals", "terminateds", "terminations", "is_terminal", "absorbing"),
        *("timeouts", "time_outs", "truncateds", "truncations", "episode_terminals"),
        *("next/done", "next.done", "info/TimeLimit.truncated", "terminated/red", "agent_0_done"),
    ],
)
def test_a_flag_of_another_name_is_warned_of_and_the_remedy_works(name):
    key = tuple(name.split("/"))
    buffer, rows = rb.Buffer(rb.Spec(16, view=RETURNS)), REWARDS | nest({key: ENDS})
    with pytest.warns(UserWarning, match=f'"{re.escape(name)}".*role=') as caught:
        buffer.store(rows)
    assert returns(buffer) == [3, 102, 201]  # as before
    assert [each.filename for each in caught] == [__file__]

    role = re.search(r'role="(\w+)"', str(caught[0].message))[1]
    fields = flatten(buffer.spec.schema) | {key: rb.Field((), "bool", role=role)}
    mended = rb.Buffer(rb.Spec(16, nest(fields), RETURNS))
    mended.store(rows)
    assert returns(mended) == [3, 2, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"terminated": {"red": FLAG, "blue": FLAG}},
        {"dones": rb.Field((4,), "bool")},
        {"agents": {"done": rb.Field((4, 1), "bool")}},
        {"episode_starts": FLAG},
        {"is_first": FLAG},
        {"not_done": rb.Field((1,), "float32")},
        {"masks": rb.Field((), "float32")},
        {"discount": rb.Field((), "float32")},
        {"step_type": rb.Field((), "int32")},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_take_a_role_itself_is_told_to_add_a_flag(fields):
    with pytest.warns(
        UserWarning, match=f'"{next(iter(fields))}.*Give each row one flag'
    ) as caught:
        rb.Buffer(spec_with(fields))
    role = re.search(r'role="(\w+)"', str(caught[0].message))[1]
    rb.Buffer(spec_with(fields | {"over": rb.Field((), "bool", role=role)}))


@pytest.mark.parametrize(
    ("known", "passed"),
    [("terminated", "timeouts"), ("terminated", "dones"), ("done", "terminals")],
)
def test_one_flag_does_not_excuse_another_that_says_more(known, passed):
    with pytest.warns(UserWarning, match=f'"{passed}"'):
        rb.Buffer(spec_with({known: FLAG, passed: FLAG}, rb.Window(2)))


@pytest.mark.parametrize(
    "spec",
    [
        spec_with({"dones": FLAG}, rb.Rows()),
        spec_with({"dones": FLAG}, rb.Window(2, cross_episodes=True)),
        spec_with(dict.fromkeys(["terminated", "truncated", "dones", "is_first"], FLAG)),
        spec_with({"done": FLAG, "discount": rb.Field((), "float32")}),
        spec_with({"action_mask": rb.Field(4, "bool"), "mask": rb.Field(4, "bool")}),
        spec_with(dict.fromkeys(["last_action", "abandoned", "determined"], FLAG)),
        spec_with({"terminal_reward": rb.Field((), "float32"), "terminal": rb.Field((), "str")}),
        spec_with({"obs": {"terminal": rb.Field((24, 80), "uint8")}}),
    ],
)
def test_there_is_no_warning_where_no_end_is_missed(spec, recwarn):
    rb.Buffer(spec)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, ()) for name in ("dones_float", "done_bool", "not_dones_no_max", "terminal1")),
        *((name, ()) for name in ("done_mask", "agent_0_done", "d", "episode_ended", "bad_masks")),
        ("dones", (2, 3, 1)),
    ],
)
def test_a_flag_that_is_a_float_is_warned_of_too(name, shape):
    with pytest.warns(UserWarning, match=f'"{name}"'):
        rb.Buffer(spec_with({name: rb.Field(shape, "float32")}))


def test_a_flag_that_is_nan_is_warned_of():
    with pytest.warns(UserWarning, match="done flag of a row is NaN"):
        rb.Buffer(rb.Spec(16, view=RETURNS)).store(REWARDS | {"done": np.where(ENDS, np.nan, 0)})


@held_by(*BOTH)
def test_a_writers_first_step_is_warned_of(make):
    with make(view=RETURNS).writer() as writer, pytest.warns(UserWarning, match='"dones"'):
        writer.add({"reward": 1.0, "dones": False})


def test_serving_and_loading_under_a_new_view_are_warned_of(serve, tmp_path):
    buffer = rb.Buffer(rb.Spec(16))
    buffer.store(REWARDS | {"dones": ENDS})
    buffer.save(tmp_path)
    with pytest.warns(UserWarning, match='"dones"'):
        rb.Buffer.load(tmp_path, view=RETURNS)
    with pytest.warns(UserWarning, match='"dones"'):
        serve(rb.Spec(16, view=RETURNS), restore=tmp_path)


@pytest.mark.parametrize("view", [RETURNS, rb.Window(2)], ids=["nstep", "window"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"done": rb.Field((3,), "bool")}, r"not shape \(3,\). Rename"),
        ({"done": rb.Field((None,), "bool")}, r"not shape \(None,\). Rename"),
        ({"done": rb.Field((), "str")}, "a bool or a number, not str. Rename"),
        ({"done": rb.Field((), "bytes", compress="lz4")}, "a bool or a number, not bytes. Rename"),
        ({"done": rb.Field((), "bool", compress="lz4")}, "Leave out its compress"),
        ({"over": rb.Field((1,), "bool", role="done", compress="lz4")}, "Leave out its compress"),
        ({"done": rb.Field((), "bool", next_of="was"), "was": FLAG}, "any next_of"),
        ({"done": FLAG, "then": rb.Field((), "bool", next_of="done")}, "any next_of"),
    ],
)
def test_a_field_that_cannot_be_an_end_flag_is_refused_for_its_own_cause(view, fields, cause):
    with pytest.raises(rb.ConfigError, match=f'"{next(iter(fields))}" marks the end.*{cause}'):
        spec_with(fields, view)
