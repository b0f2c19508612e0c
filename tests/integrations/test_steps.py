import numpy as np
import pytest

import raybuffer as rb
from raybuffer.integrations._steps import StepWriter

VARYING = rb.Field((None,), "float32")


def objects(values):
    return np.fromiter((np.float32(v) if isinstance(v, list) else v for v in values), object)


def writer_of(field):
    schema = {"obs": field, "next_obs": field, "t": rb.Field((), "int64")}
    buffer = rb.Buffer(rb.Spec(20, schema, rb.Window(2)))
    return buffer, StepWriter(buffer, 1, None)


def steps(obs, next_obs, start=0):
    rows = {"obs": obs, "next_obs": next_obs, "t": start + np.arange(len(obs))}
    return {(name,): values[:, None] for name, values in rows.items()}


def windows(buffer):
    return [pair for batch in buffer.epochs(20) for pair in batch["t"].tolist()]


@pytest.mark.parametrize("verb", ["add", "extend", "extend each"])
@pytest.mark.parametrize(
    ("dtype", "to_array", "values"),
    [
        ("str", objects, ["", "go", "go\0", "é", "x", "y"]),
        ("str", np.array, ["", "go", "go on", "é", "x", "y"]),
        ("bytes", objects, [b"", b"\0", b"\0\0", b"\xff", b"x", b"y"]),
        ("bytes", np.array, [b"", b"a", b"ab", b"\xff", b"x", b"y"]),
        ("float32", objects, [[], [np.nan], [1], [1, 1], [], [3]]),
    ],
)
def test_a_stream_is_cut_where_text_or_a_varying_value_jumps(verb, dtype, to_array, values):
    buffer, writer = writer_of(VARYING if dtype == "float32" else rb.Field((), dtype))
    obs, next_obs = ([values[at + ahead] for at in (0, 1, 3, 4)] for ahead in (0, 1))
    if verb == "extend":
        writer.extend(steps(to_array(obs), to_array(next_obs)))
    for t in range(0 if verb == "extend" else 4):
        step = steps(to_array([obs[t]]), to_array([next_obs[t]]), t)
        if verb == "add":
            writer.add({key: array[0] for key, array in step.items()}, np.zeros(1, bool))
        else:
            writer.extend(step)
    assert windows(buffer) == [[0, 1], [2, 3]]
    stored = buffer.get(buffer.ids())["obs"]
    np.testing.assert_equal([v.tolist() if dtype == "float32" else v for v in stored], obs)


def test_a_varying_value_may_come_as_a_plain_array_and_be_edited_afterwards():
    buffer, writer = writer_of(VARYING)
    reused = objects([[1, 1]])
    writer.extend(steps(np.zeros((1, 2), np.float32), reused))
    reused[0][:] = 9
    writer.extend(steps(np.ones((1, 2), np.float32), np.ones((1, 2), np.float32), 1))
    writer.extend(steps(np.ones((1, 3), np.float32), np.ones((1, 3), np.float32), 2))
    assert windows(buffer) == [[0, 1]]


def test_a_refusal_after_a_jump_stores_none_of_the_steps():
    buffer, writer = writer_of(rb.Field((), "uint8"))
    with pytest.raises(rb.SchemaError, match="300"):
        writer.extend(steps(np.array([0, 5]), np.array([1, 300])))
    assert len(buffer) == 0
