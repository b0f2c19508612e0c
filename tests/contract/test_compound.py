"""Tuples, tables and empty writes. They are taken apart before any storage sees them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict

import raybuffer as rb
from tests.contract.holders import BOTH, held_by
from tests.contract.rows import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def stored(*writes, schema=None):
    buffer = rb.Buffer(rb.Spec(64, schema))
    for rows in writes:
        buffer.store(rows)
    return buffer.get(buffer.ids())


def hands(environments):
    """Blackjack's observation, as a vector environment gives it."""
    index = np.arange(environments)
    return 11 + index, 1 + index, index // 2


@held_by(*BOTH)
@pytest.mark.parametrize(
    ("path", "environments"),
    [("add", 1), ("add", 2), ("add", 3), ("extend", 2), ("extend", 3), ("store", 2), ("store", 4)],
)
@pytest.mark.parametrize("kind", [np.array, torch.tensor, np.ndarray.tolist])
def test_a_tuple_from_several_environments_is_split_into_its_parts(make, environments, path, kind):
    buffer, parts, reward = make(), hands(environments), np.zeros(environments)
    with buffer.writer(streams=environments) as writer:
        for _ in range(2):
            if path == "add":
                writer.add({"obs": tuple(map(kind, parts))})
            elif path == "extend":
                writer.extend({"obs": tuple(kind(p[None]) for p in parts), "reward": reward[None]})
            else:
                buffer.store({"obs": tuple(map(kind, parts)), "reward": reward})
    batch = buffer.get(buffer.ids())
    assert [batch[f"obs/{i}"].tolist() for i in range(3)] == [p.tolist() * 2 for p in parts]


def test_a_tuples_parts_may_differ_in_shape_and_kind_and_may_nest():
    obs = np.ones((2, 3)), (np.arange(2), {"eye": np.ones((2, 4, 4))}), ("go", "stop")
    batch = stored({"obs": obs})
    assert (batch["obs/0"].shape, batch["obs/1/1/eye"].shape) == ((2, 3), (2, 4, 4))
    assert (batch["obs/1/0"].tolist(), batch["obs/2"]) == ([0, 1], ["go", "stop"])
    assert rb.schema_of({"obs": (np.ones(3), 1, "go")}) == {
        "obs": {"0": rb.Field(3, "float64"), "1": rb.Field((), int), "2": rb.Field((), str)}
    }


def test_a_tuple_that_is_one_array_stays_one():
    assert rb.schema_of({"obs": (11, 1, 0)}) == {"obs": rb.Field((3,), int)}
    assert rb.schema_of({"obs": (np.ones(2),) * 3}) == {"obs": rb.Field((3, 2), "float64")}
    assert stored({"obs": [(11, 1), (12, 2)]})["obs"].tolist() == [[11, 1], [12, 2]]


def test_a_square_tuple_in_a_store_is_parts_with_a_warning_whose_remedies_work():
    obs, reward = hands(3), np.zeros(3)
    with pytest.warns(UserWarning, match="read as the parts of a Tuple observation"):
        assert stored({"obs": obs, "reward": reward})["obs/0"].tolist() == [11, 12, 13]
    assert stored({"obs": dict(zip("012", obs, strict=True))})["obs/0"].tolist() == [11, 12, 13]
    assert stored({"obs": list(obs)})["obs"][0].tolist() == [11, 12, 13]


@pytest.mark.parametrize(
    "obs", [({"a": np.ones(2)},) * 2, ({"a": np.ones(3)},) * 2, ((np.ones(2), 5),) * 2]
)
def test_zipped_groups_are_refused_and_the_remedy_works(obs):
    with pytest.raises(rb.SchemaError, match="Pass rows as a list"):
        stored({"obs": obs, "reward": (0.0, 1.0)})
    assert len(stored({"obs": list(obs), "reward": (0.0, 1.0)})) == 2


@held_by(*BOTH)
def test_a_field_that_holds_nothing_may_be_left_out(make):
    buffer = make(schema={"note": {"a": rb.Field((0, 2), "int8")}, "x": rb.Field((), int)})
    buffer.store({"x": [0, 1]})
    with buffer.writer() as writer:
        writer.add({"x": 2})
        writer.add({"x": 3})
    batch = buffer.get(buffer.ids())
    assert (batch["x"].tolist(), batch["note/a"].shape) == ([0, 1, 2, 3], (4, 0, 2))


def zipped(rows, width):
    obs, reward = zip(*((np.arange(width) + 10 * row, 1.0) for row in range(rows)), strict=True)
    return {"obs": obs, "reward": reward}


def test_a_tuple_with_one_entry_a_row_is_still_rows():
    assert stored(zipped(2, 3))["obs"].tolist() == [[0, 1, 2], [10, 11, 12]]


@pytest.mark.parametrize(
    ("rows", "schema"),
    [
        (zipped(2, 2), None),
        ({"obs": zipped(2, 3)["obs"]}, None),
        ({"obs": zipped(2, 2)["obs"]}, {"obs": rb.Field((2,), int)}),
        ({"obs": ((11, 1), (12, 2)), "reward": np.zeros(2)}, None),
    ],
    ids=["square", "alone", "declared", "of tuples"],
)
def test_a_tuple_that_could_be_either_is_rows_with_a_warning_whose_remedies_work(rows, schema):
    expected = np.array(rows["obs"]).tolist()
    with pytest.warns(UserWarning, match='"obs": a tuple of 2 arrays was read as 2 rows'):
        assert stored(rows, schema=schema)["obs"].tolist() == expected
    assert stored(rows | {"obs": list(rows["obs"])}, schema=schema)["obs"].tolist() == expected
    group = {"obs": dict.fromkeys("01", rb.Field((), int))}
    assert stored({"obs": rows["obs"]}, schema=group)["obs/1"].tolist() == expected[1]


@pytest.mark.parametrize("kind", [list, pd.Series, pa.array])
def test_a_list_of_groups_is_a_group_of_lists(kind):
    batch = stored({"info": kind([{"lives": 3, "at": [0, 1]}, {"at": [2, 3], "lives": 2}])})
    assert (batch["info/lives"].tolist(), batch["info/at"].tolist()) == ([3, 2], [[0, 1], [2, 3]])


def test_a_list_of_tuple_observations_is_split_too():
    batch = stored({"obs": [(np.ones(2), 5), (np.ones(2), 6)]})
    assert (batch["obs/0"].shape, batch["obs/1"].tolist()) == ((2, 2), [5, 6])


def test_groups_with_different_fields_are_refused():
    with pytest.raises(rb.SchemaError, match=r"\"info\": only some of its rows have 'won'"):
        stored({"info": [{"lives": 3}, {"lives": 2, "won": True}]})


EMPTY = {
    "list": {"obs": []},
    "tuple": {"obs": ()},
    "array": {"obs": np.array([])},
    "shaped": {"obs": np.empty((0, 7))},
    "nested": {"obs": {"arm": []}, "reward": torch.empty(0)},
    "tensordict": TensorDict({"obs": torch.empty(0)}, [0]),
    "pandas": pd.DataFrame({"obs": []}),
    "arrow": pa.table({"obs": []}),
}


@held_by(*BOTH, "shards")
@pytest.mark.parametrize("rows", EMPTY.values(), ids=EMPTY)
def test_a_write_of_no_rows_does_nothing(make, rows):
    buffer = make()
    for size, schema in enumerate([None, {"obs": rb.Field((3,), "int8")}]):
        ids = buffer.store(rows)
        for streams in (None, 2):
            with buffer.writer(streams=streams) as writer:
                writer.extend(rows)
        assert (ids.dtype, ids.shape, buffer.spec.schema) == (torch.int64, (0,), schema)
        assert (len(buffer), buffer.stats().rejected_writes) == (size, 0)
        buffer.store({"obs": np.ones((1, 3), np.int8)})


def test_one_empty_field_beside_a_full_one_is_refused():
    with pytest.raises(rb.SchemaError, match="rows"):
        stored({"obs": [], "reward": [1.0]})


GRID = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
FLAT, FLOATS = GRID.reshape(3, 4), pa.list_(pa.float32())
COLUMNS = {
    "series of arrays": (pd.Series(list(GRID), index=[9, 4, 7]), GRID),
    "series of lists": (pd.Series(GRID.tolist()), GRID),
    "series of tensors": (pd.Series(list(torch.tensor(FLAT)), dtype=object), FLAT),
    "objects": (pd.Series(list(GRID)).to_numpy(), GRID),
    "nullable": (pd.Series([1, 2**60 + 1], dtype="Int64"), np.array([1, 2**60 + 1])),
    "nullable flags": (pd.Series([True, False], dtype="boolean"), np.array([True, False])),
    "frame": (pd.DataFrame(FLAT), FLAT),
    "arrow in pandas": (pd.Series(list(FLAT), dtype=pd.ArrowDtype(FLOATS)), FLAT),
    "lists": (pa.array(GRID.tolist(), pa.list_(FLOATS)), GRID),
    "sliced": (pa.array(list(FLAT))[1:], FLAT[1:]),
    "fixed lists": (pa.array(list(FLAT), pa.list_(pa.float32(), 4))[1:], FLAT[1:]),
    "chunks": (pa.chunked_array([list(FLAT[:1]), list(FLAT[1:])]), FLAT),
    "tensors": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID)[1:], GRID[1:]),
    "masked": (np.ma.array(FLAT), FLAT),
}


@pytest.mark.parametrize(("column", "values"), COLUMNS.values(), ids=COLUMNS)
def test_a_tables_column_is_stored_as_its_array_would_be(column, values):
    assert_same(stored({"x": column}, {"x": column})["x"], np.concatenate([values] * 2))


@pytest.mark.parametrize("kind", [pd.Series, pa.array])
def test_a_column_may_vary_in_size_if_that_is_declared(kind):
    rows = {"tokens": kind([[1, 2], [], [3]])}
    batch = stored(rows, schema={"tokens": rb.Field((None,), "int32")})
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[1, 2], [], [3]]
    with pytest.raises(rb.SchemaError, match="declare that with None"):
        stored(rows)


@held_by(*BOTH)
@pytest.mark.parametrize("kind", [pd.DataFrame, pa.table, pa.RecordBatch.from_pydict])
def test_a_whole_table_is_rows(make, kind):
    buffer, table = make(), kind({"obs": list(FLAT), "task": [*"abc"], "done": [False] * 3})
    buffer.store(table)
    with buffer.writer() as writer:
        writer.extend(table)
    batch = buffer.get(buffer.ids())
    assert_same(batch["obs"], np.tile(FLAT, (2, 1)))
    assert batch["task"] == [*"abcabc"]


def test_a_structured_array_is_rows():
    batch = stored(np.array([(1, [2, 3])], [("a", "i1"), ("b", "f4", 2)]))
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([1], [[2, 3]])


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(rb.SchemaError, match="two columns are named 'x'"):
        stored(pd.DataFrame([[1, 2]], columns=["x", "x"]))


GAPS = {
    "none": [1.0, None],
    "NA": [1.0, pd.NA],
    "no vector": [np.ones(2), None],
    "nullable ints": pd.Series([1, None], dtype="Int64"),
    "nullable floats": pd.array([1.0, None], dtype="Float64"),
    "nullable flags": pd.Series([True, None], dtype="boolean"),
    "categories": pd.Series([1, None], dtype="category"),
    "vectors": pd.Series([np.ones(2), np.nan]),
    "inside a vector": pd.Series([[1.0, 2.0], [3.0, None]]),
    "frame": pd.DataFrame({"a": [1, 2], "b": pd.array([1, None], dtype="Int64")}),
    "arrow in pandas": pd.Series([[1.0], [None]], dtype=pd.ArrowDtype(FLOATS)),
    "arrow": pa.array([1, None]),
    "chunks": pa.chunked_array([[1.0], [None]], pa.float32()),
    "arrow lists": pa.array([[1.0], None]),
    "inside an arrow list": pa.array([[1.0], [None]]),
    "arrow struct": pa.array([{"a": 1}, None]),
    "masked": np.ma.array([1.0, 2.0], mask=[False, True]),
    "list of masked": [np.ma.array([1.0]), np.ma.array([2.0], mask=True)],
}


@pytest.mark.parametrize("column", GAPS.values(), ids=GAPS)
def test_a_missing_value_is_refused(column):
    buffer = rb.Buffer(rb.Spec(8))
    with pytest.raises(rb.SchemaError, match=r'field "x(/a)?": a value is missing'):
        buffer.store({"x": column})
    assert buffer.spec.schema is None


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (pa.array([[1, None]], pa.list_view(pa.int64())), "Cast it to a list"),
        (pa.array([{"a": 1}], pa.map_(pa.string(), pa.int64())), "Cast it to a list"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), "expected numbers, but got datetime64"),
        ([1, "a"], "expected numbers, but got 'a'"),
    ],
)
def test_a_column_that_cannot_be_stored_is_told_why(column, cause):
    with pytest.raises(rb.SchemaError, match=cause):
        stored({"x": column})


def test_lists_that_nest_without_end_are_refused_at_once():
    values = []
    values += [values, values]
    with pytest.raises(rb.SchemaError, match="nest deeper"):
        stored({"x": values})


def test_a_missing_priority_or_flag_is_refused():
    buffer, gap = rb.Buffer(rb.Spec(8, sampler=rb.Prioritized())), GAPS["nullable flags"]
    ids = buffer.store({"done": [False, False]})
    with pytest.raises(rb.SchemaError, match="priorities: a value is missing"):
        buffer.update_priorities(ids, gap)
    with buffer.writer(streams=2) as writer, pytest.raises(rb.SchemaError, match="missing"):
        writer.add({"done": [False, False]})
        writer.add({"done": gap})
    assert len(buffer) == 4


def test_nan_in_a_pandas_column_of_floats_is_stored_with_a_warning():
    column = pd.Series([1.0, None], name="reward")
    with pytest.warns(UserWarning, match="'reward' holds NaN"):
        assert stored({"x": column})["x"].isnan().tolist() == [False, True]
    assert len(stored({"x": column.to_numpy()})) == 2
    with pytest.warns(UserWarning, match="'a' holds NaN"):
        stored(pa.table({"a": [[1, 2], [3, None]]}).to_pandas())
