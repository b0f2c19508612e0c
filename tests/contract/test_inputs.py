"""What may be written: dtypes, nesting, kinds of input, conversions, and what is refused."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import raybuffer as rb
from tests.contract.holders import BOTH, held_by
from tests.contract.rows import STEP, assert_same, both_reads, held, steps

DTYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]
WRITE_PATHS = ["store", "add", "extend"]


def put(buffer, path, row):
    """Writes one row by one of the three ways in."""
    rows = {name: [value] if np.isscalar(value) else value[None] for name, value in row.items()}
    rows = {k: np.array(v) if isinstance(row[k], np.generic) else v for k, v in rows.items()}
    if path == "store":
        buffer.store(rows)
        return
    with buffer.writer() as writer:
        writer.add(row) if path == "add" else writer.extend(rows)


def random_bits(name, *shape):
    dtype, generator = getattr(torch, name), torch.Generator().manual_seed(0)
    shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    most = 2 if name == "bool" else 256
    return torch.randint(most, shape, dtype=torch.uint8, generator=generator).view(dtype)


@pytest.mark.parametrize("declared", [True, False])
def test_every_dtype_reads_back_bit_for_bit(make, declared):
    rows = {name: random_bits(name, 6, 3) for name in DTYPES}
    buffer = make(schema={name: rb.Field((3,), name) for name in DTYPES} if declared else None)
    ids = buffer.store(rows).tolist()
    for batch in (buffer.get(ids), *both_reads(buffer, 9), *buffer.epoch_batches(4)):
        order = [ids.index(row_id) for row_id in batch.ids.tolist()]
        for name, values in rows.items():
            assert_same(batch[name], values.view(torch.uint8)[order].view(values.dtype))


def test_a_writer_takes_every_dtype(make):
    rows = {name: random_bits(name, 1, 3) for name in DTYPES}
    buffer = make()
    with buffer.writer() as writer:
        writer.add({name: values[0] for name, values in rows.items()})
        writer.extend(rows)
    for batch in buffer.epoch_batches(1):
        for name, values in rows.items():
            assert_same(batch[name], values)
    assert len(buffer) == 2


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 3), (1, 1), (2, 3, 4, 5)])
def test_a_field_keeps_its_shape(make, shape):
    values = np.arange(3 * np.prod(shape, dtype=int), dtype=np.int16).reshape(3, *shape)
    buffer = make()
    ids = buffer.store({"x": values, "odd_width": np.zeros((3, 3), np.uint8)})
    assert_same(buffer.get(ids)["x"], values)
    assert [batch["x"].shape for batch in both_reads(buffer, 5)] == [(5, *shape)] * 2


@pytest.mark.parametrize("kind", ["numpy", "torch", "tensordict", "mixed"])
def test_nested_fields_come_back_nested(make, kind):
    arm, depth, action = torch.rand(4, 3), torch.arange(8).view(4, 2), torch.arange(4).int()
    leaves = {
        "numpy": (arm.numpy(), depth.numpy(), action.numpy()),
        "mixed": (arm.tolist(), depth, action.numpy()),
    }.get(kind, (arm, depth, action))
    rows = {"obs": {"arm": leaves[0], "camera": {"depth": leaves[1]}}, "action": leaves[2]}
    buffer = make()
    batch = buffer.get(buffer.store(TensorDict(rows, [4]) if kind == "tensordict" else rows))
    assert isinstance(batch.data, TensorDict)
    assert batch.data.batch_size == (4,)
    assert_same(batch.data["obs", "arm"], arm)
    assert_same(batch["obs"]["camera"]["depth"], depth)
    assert_same(batch["action"], action)


def test_no_field_name_is_reserved(make):
    names = ["ids", "weights", "mask", "data", "discounts", "lengths", "probabilities", "evicted"]
    names += ["batch_size", "items", "keys", "_id", "a.b", "a/b", "../up", "two words", "名", "0"]
    buffer = make()
    ids = buffer.store({name: np.array([100 + i]) for i, name in enumerate(names)})
    for batch in (buffer.get(ids), *both_reads(buffer, 1)):
        assert [batch[name].item() - 100 for name in names] == list(range(len(names)))
        assert batch.ids.tolist() == ids.tolist()


def test_fields_may_come_in_any_order(make):
    buffer = make()
    buffer.store({"a": [1], "b": [2]})
    buffer.store({"b": [2], "a": [1]})
    with buffer.writer() as writer:
        writer.add({"a": 1, "b": 2})
        writer.add({"b": 2, "a": 1})
    assert (held(buffer, "a"), held(buffer, "b")) == ([1] * 4, [2] * 4)


GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
AWKWARD = {
    "transposed": lambda: GRID.T.copy().T,
    "reversed": lambda: GRID[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda: GRID.repeat(2, axis=1)[:, ::2],
    "read_only": lambda: np.frombuffer(GRID.tobytes(), np.float32).reshape(3, 4),
    "big_endian": lambda: GRID.astype(">f4"),
    "packed_column": lambda: np.array([(0, row) for row in GRID], "u1, (4,)f4")["f1"],
    "with_gradient": lambda: torch.tensor(GRID, requires_grad=True) * 1,
    "transposed_tensor": lambda: torch.tensor(GRID.T.copy()).T,
    "list_of_arrays": lambda: list(GRID),
    "list_of_tensors": lambda: list(torch.tensor(GRID)),
}


@held_by(*BOTH, "buffer_stand_in")
@pytest.mark.parametrize("layout", AWKWARD)
def test_the_memory_layout_of_input_does_not_matter(make, layout):
    buffer = make()
    buffer.store({"x": AWKWARD[layout]()})
    with buffer.writer() as writer:
        writer.extend({"x": AWKWARD[layout]()})
        for row in AWKWARD[layout]():
            writer.add({"x": row})
    stored = buffer.get(buffer.ids())["x"]
    assert_same(stored, np.tile(GRID, (3, 1)))
    assert not stored.requires_grad


def test_store_copies_its_input_before_returning(make):
    buffer, rows = make(), steps([1, 2])
    buffer.raw.store(rows)
    rows["obs"][:] = -1
    assert sorted(held(buffer)) == [1, 2]


@held_by(*BOTH)
@pytest.mark.parametrize("path", WRITE_PATHS)
def test_an_inferred_schema_keeps_array_dtypes_and_narrows_python_floats(make, path):
    buffer = make(view=rb.NStep(1, 0.9, sums=("cost",), lasts=()))
    row = {"wide": np.zeros(2), "scalar": np.float64(1), "half": torch.zeros(2).half()}
    put(buffer, path, row | {"x": 0.5, "reward": 1, "cost": 2, "action": 3, "done": False})
    assert {name: value.dtype for name, value in buffer.get(buffer.ids()).data.items()} == {
        **dict.fromkeys(["wide", "scalar"], torch.float64),
        **dict.fromkeys(["x", "reward", "cost"], torch.float32),
        "half": torch.float16,
        "action": torch.int64,
        "done": torch.bool,
    }


ACCEPTED = [
    (np.float64(0.1), "float32", np.float32(0.1)),
    (0.1, "float16", np.float16(0.1)),
    (1e-300, "float32", 0),
    (np.float16(0.5), "float64", 0.5),
    (np.float32(1.001), "bfloat16", 1),
    (torch.tensor(1.5, dtype=torch.bfloat16), "float32", 1.5),
    (np.inf, "float16", np.inf),
    (np.int64(255), "uint8", 255),
    (3.0, "int32", 3),
    (2**24, "float32", 2**24),
    (2**63 - 1, "int64", 2**63 - 1),
    (2**64 - 1, "uint64", 2**64 - 1),
    (True, "float32", 1),
    (1.0, "bool", True),
    (0, "bool", False),
]
REFUSED = [
    (1e39, "float32"),
    (np.float64(-1e39), "float32"),
    (np.float32(70_000), "float16"),
    (70_000.0, "float16"),
    (256, "uint8"),
    (-1, "uint8"),
    (np.int64(-1), "uint64"),
    (np.int8(-1), "uint8"),
    (2**63, "int64"),
    (2**70, "int64"),
    (0.5, "int64"),
    (torch.tensor(0.5), "int64"),
    (np.nan, "int32"),
    (np.inf, "int64"),
    (2**24 + 1, "float32"),
    (2**53 + 1, "float64"),
    (257, "bfloat16"),
    (2, "bool"),
    (0.5, "bool"),
    (1 + 1j, "float32"),
    ("1", "float32"),
]


@held_by(*BOTH, "buffer_stand_in")
@pytest.mark.parametrize("path", WRITE_PATHS)
def test_a_value_converts_between_float_widths_or_when_it_does_not_change(make, path):
    buffer = make(schema={str(i): rb.Field((), case[1]) for i, case in enumerate(ACCEPTED)})
    put(buffer, path, {str(i): case[0] for i, case in enumerate(ACCEPTED)})
    batch = buffer.sample(1)
    for i, (_, dtype, expected) in enumerate(ACCEPTED):
        assert (batch[str(i)].dtype, batch[str(i)].item()) == (getattr(torch, dtype), expected)


@held_by(*BOTH, "buffer_stand_in")
@pytest.mark.parametrize("path", WRITE_PATHS)
def test_a_value_that_would_change_is_refused(make, path):
    buffer = make(schema={f"<{i}>": rb.Field((), case[1]) for i, case in enumerate(REFUSED)})
    good = {f"<{i}>": False for i in range(len(REFUSED))}
    for i, (value, _) in enumerate(REFUSED):
        with pytest.raises(rb.SchemaError, match=f"<{i}>"):
            put(buffer, path, good | {f"<{i}>": value})
    assert len(buffer) == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_writers_later_steps_are_converted_or_refused_as_its_first_is(dtype):
    """Later steps take quicker ways in, which must not differ from the general one."""
    values = [case[0] for case in ACCEPTED + REFUSED]
    values += [-0.0, 3.4028235e38, 3.4028236e38, 2**31, -(2**31), np.int64(2**31), np.int32(-7)]
    values += [np.True_, np.uint8(200), np.float32(np.nan), np.zeros(1), np.array(1, "f4")]
    schema = {"x": rb.Field((), dtype), "pair": rb.Field((2,), "int16")}
    good = {"x": np.zeros((), schema["x"].dtype)[()], "pair": np.array([1, 2], np.int16)}

    def outcome(row, earlier):
        buffer = rb.Buffer(rb.Spec(8, schema=schema))
        with buffer.writer() as writer:
            for _ in range(earlier):
                writer.add(good)
            try:
                writer.add(row)
            except rb.SchemaError as error:
                return str(error), len(buffer) - earlier
        stored = buffer.get(buffer.ids()[earlier:])
        return [stored[name].contiguous().view(torch.uint8).tolist() for name in schema]

    rows = [good | {"x": value} for value in values]
    rows += [
        good | {"pair": pair} for pair in (np.ones(2), np.ones((1, 2), "i2"), np.ones(3, "i2"))
    ]
    rows += [good | {"extra": 1}, {"x": good["x"]}, {"x": good["x"], "other": good["pair"]}]
    for row in rows:
        assert outcome(row, earlier=2) == outcome(row, earlier=0), row


def arm_rows(value, n=2):
    return {"obs": {"arm": np.full((n, 3), value, np.float32)}, "reward": np.full(n, value, "f4")}


def bad_writes():
    """Each with the field that its error must name."""
    rows = arm_rows(9)
    yield "reward", {"obs": rows["obs"]}
    yield "obs", {"reward": rows["reward"]}
    yield "obs", rows | {"obs": {}}
    yield "obs", rows | {"obs": rows["obs"]["arm"]}
    yield "extra", rows | {"extra": np.zeros(2)}
    yield "obs/leg", rows | {"obs": rows["obs"] | {"leg": np.zeros(2)}}
    yield "reward", rows | {"reward": {"inner": np.zeros(2)}}
    for shape in [(2, 4), (2, 1), (2,), (3,), (3, 2), (2, 3, 1), (2, 1, 3), (6,)]:
        yield "obs/arm", rows | {"obs": {"arm": np.zeros(shape, np.float32)}}
    for reward in [
        np.zeros(1),
        np.zeros(3),
        np.zeros((2, 1)),
        1.0,
        None,
        "ab",
        [1, [2]],
        [1, 1e99],
    ]:
        yield "reward", rows | {"reward": reward}


def test_a_bad_write_names_its_field_and_changes_nothing(make):
    buffer = make(4)
    for value in range(4):
        buffer.store(arm_rows(value))
    ids = buffer.ids()
    before = buffer.get(ids).data
    for name, rows in bad_writes():
        with pytest.raises(rb.SchemaError, match=name):
            buffer.store(rows)
        with buffer.writer() as writer, pytest.raises(rb.SchemaError, match=name):
            writer.extend(rows)
    assert buffer.ids().tolist() == ids.tolist()
    assert (buffer.get(ids).data == before).all()
    assert buffer.stats().stored == 8


@held_by(*BOTH)
@pytest.mark.parametrize("rows", [None, 3, "obs", {}, [1, 2], np.zeros(3), {1: [1]}], ids=repr)
@pytest.mark.parametrize("schema", [None, STEP], ids=["inferred", "declared"])
def test_rows_must_be_named_fields(make, rows, schema):
    buffer = make(schema=schema)
    with pytest.raises(rb.SchemaError):
        buffer.store(rows)
    with buffer.writer() as writer, pytest.raises(rb.SchemaError):
        writer.add(rows)
    assert len(buffer) == 0


def test_a_refused_first_write_does_not_fix_the_schema(make):
    buffer = make(sampler=rb.Prioritized())
    with pytest.raises(rb.SchemaError):
        buffer.store({"a": np.zeros(4), "b": np.zeros(1)})
    with pytest.raises(rb.SchemaError):
        buffer.store({"a": np.zeros(2)}, priorities=[1, np.nan])
    with buffer.writer(streams=2) as writer, pytest.raises(rb.SchemaError):
        writer.add({"a": np.zeros(3)})
    buffer.store(steps([1]))
    assert held(buffer) == [1]


def test_the_first_write_fixes_the_schema(make):
    buffer = make()
    buffer.store(steps([1]))
    for _ in range(2 * make.shards):
        with pytest.raises(rb.SchemaError):
            buffer.store({"other": np.zeros(8)})
    assert held(buffer) == [1]
    assert buffer.spec.schema == STEP


@held_by(*BOTH)
def test_sizes_that_vary_must_be_declared(make):
    with pytest.raises(rb.SchemaError, match="tokens"):
        make().store({"tokens": [np.zeros(2), np.zeros(3)]})


@held_by(*BOTH)
def test_a_write_that_nests_without_end_is_refused(make):
    rows = {}
    rows["again"] = rows
    for schema in (None, STEP):
        with pytest.raises(rb.SchemaError):
            make(schema=schema).store(rows)
