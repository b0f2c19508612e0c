import numpy as np
import pyarrow as pa
import pytest
import ray.data
import torch

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations import ray_data
from raybuffer.integrations.ray_data import from_dataset, to_dataset
from tests.integrations.envs import contents

pytestmark = pytest.mark.usefixtures("ray_session")


def windows(buffer, name):
    (batch,) = map(resolve, buffer.epochs(1000))
    return batch[name].tolist()


def test_rows_come_back_from_parquet_in_order_with_their_shapes_and_dtypes(pooled, tmp_path):
    random = np.random.default_rng(0)
    image = random.integers(255, size=(100, 4, 4), dtype=np.uint8)
    buffer = pooled(rb.Spec(100))
    buffer.store(
        {"obs": {"image": image, "arm": random.random((100, 1))}, "done": image[:, 0, 0] > 9}
    )
    dataset = to_dataset(buffer)
    assert dataset.columns() == ["obs/image", "obs/arm", "done"]
    dataset.write_parquet(str(tmp_path))
    loaded = from_dataset(ray.data.read_parquet(sorted(map(str, tmp_path.iterdir()))))
    assert loaded.spec.schema == buffer.spec.schema
    assert (contents(loaded) == contents(buffer)).all()


def test_varying_fields_are_exported_without_their_padding():
    schema = {
        "padded": rb.Field((None, 2), "float32", pad="zero"),
        "listed": rb.Field((None,), "bfloat16"),
    }
    buffer = rb.Buffer(rb.Spec(3, schema))
    rows = {"padded": [np.ones((n, 2)) for n in (1, 3, 2)], "listed": [[1.5], [2.5, 3.5], [4.5]]}
    buffer.store(rows)
    loaded = from_dataset(to_dataset(buffer), rb.Spec(3, schema))
    batch = loaded.get(loaded.ids())
    assert batch.lengths["padded"].tolist() == [1, 3, 2]
    assert [row.tolist() for row in batch["listed"]] == rows["listed"]


def test_rows_evicted_during_an_export_are_left_out(monkeypatch):
    buffer = rb.Buffer(rb.Spec(100))
    buffer.store({"x": np.arange(100), "y": np.zeros(100)})
    convert = ray_data._table

    def convert_while_a_writer_evicts(*arguments):
        buffer.store({"x": np.arange(100, 180), "y": np.zeros(80)})
        return convert(*arguments)

    monkeypatch.setattr(ray_data, "_table", convert_while_a_writer_evicts)
    with pytest.warns(UserWarning, match="16 rows were evicted"):
        dataset = to_dataset(buffer, ["x"])
    assert dataset.take_all() == [{"x": x} for x in [*range(64), *range(80, 100)]]
    with pytest.raises(KeyError, match="z"):
        to_dataset(buffer, ["z"])


def test_plain_lists_and_structs_become_fields():
    table = pa.table({"obs": [{"grid": [[1, 2], [3, 4]], "on": True}] * 2, "reward": [0.5, 1.5]})
    data = contents(from_dataset(ray.data.from_arrow(table)))
    assert data["obs", "grid"].tolist() == [[[1, 2], [3, 4]]] * 2
    assert data["obs", "on"].dtype == torch.bool
    assert data["reward"].tolist() == [0.5, 1.5]


def test_trajectories_continue_over_blocks_and_end_at_a_jump(make):
    blocks = [pa.table({"obs": obs, "next_obs": np.add(obs, 1)}) for obs in ([0, 1], [2, 10, 11])]
    buffer = from_dataset(ray.data.from_arrow(blocks), make(rb.Spec(5, view=rb.Window(2))))
    assert windows(buffer, "obs") == [[0, 1], [1, 2], [10, 11]]


def test_without_next_obs_windows_need_a_trajectory_column():
    dataset = ray.data.from_arrow(pa.table({"x": [0, 1, 2, 3], "episode": list("aabb")}))
    spec = rb.Spec(4, view=rb.Window(2))
    assert windows(from_dataset(dataset, spec, trajectory="episode"), "x") == [[0, 1], [2, 3]]
    with pytest.raises(rb.ConfigError, match="which rows follow each other"):
        from_dataset(ray.data.from_arrow(pa.table({"x": [0, 1]})), spec)


def test_text_and_bytes_come_back_as_they_were():
    rows = {"task": ["lift\0", "", "12", "é"], "jpeg": [b"\xff\0", b"", b"a", b"\0"]}
    buffer = rb.Buffer(rb.Spec(4))
    buffer.store(rows)
    loaded = from_dataset(to_dataset(buffer))
    assert loaded.spec.schema == buffer.spec.schema
    assert {name: loaded.get(loaded.ids())[name] for name in rows} == rows


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"odd": [1, None]}, "missing"),
        ({"odd": ["a", None]}, "missing"),
        ({"odd": [[1.5], [None]]}, "missing"),
        ({"odd": [{"part": 1}, None]}, "missing"),
        ({"odd": [[1], [2, 3]]}, "None"),
        ({"odd": [{"part": 1}] * 2, "odd/part": [2, 3]}, "another column"),
    ],
)
def test_a_column_that_is_no_field_is_refused_by_name(columns, cause):
    with pytest.raises(rb.SchemaError, match=f'"odd.*{cause}'):
        from_dataset(ray.data.from_arrow(pa.table({"x": [0, 1], **columns})))


def test_a_missing_value_in_a_later_block_stores_nothing():
    blocks = [pa.table({"x": [0, 1], "episode": episodes}) for episodes in ([0, 0], [1, None])]
    buffer = rb.Buffer(rb.Spec(4))
    with pytest.raises(rb.SchemaError, match=r'"episode".*missing'):
        from_dataset(ray.data.from_arrow(blocks), buffer, trajectory="episode")
    assert len(buffer) == 0


def test_an_empty_buffer_is_an_empty_dataset():
    assert len(from_dataset(to_dataset(rb.Buffer(rb.Spec(5))))) == 0
