"""What is exported comes back the same."""

import tracemalloc

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.offline import _export, _flat, _parquet, export_dataset
from tests.integrations.datasets import field, load

SCHEMA = {
    "obs": {"stack": rb.Field((2, 3), "uint8", frames=2, compress="lz4")},
    "next_obs": {"stack": rb.Field((2, 3), "uint8", next_of="obs/stack")},
    "a/b": rb.Field((), "uint64"),
    "a": {"b": rb.Field((1,), "uint16"), "": rb.Field((), "float16"), ".": rb.Field((0,), "bool")},
    "raybuffer": {"stream": rb.Field((2,), "bfloat16")},
    "wave": rb.Field((None,), "complex64"),
    "phase": rb.Field((), "complex128"),
    "grid": rb.Field((None, 2, None), "int8", pad="edge"),
    "soft": rb.Field((None,), "bfloat16", compress="lz4"),
    "task": rb.Field((), "str"),
    "jpeg": rb.Field((), "bytes"),
    "fell": rb.Field((), "bool", role="terminated"),
}


def row(n):
    stack = np.arange(n, n + 3).repeat(3).reshape(3, 3)
    return {
        "obs": {"stack": stack[:2]},
        "next_obs": {"stack": stack[1:]},
        "a/b": np.uint64(2**64 - 1 - n),
        "a": {"b": [60_000 + n], "": n / 4, ".": np.empty(0, bool)},
        "raybuffer": {"stream": [n, -1.5]},
        "wave": np.full(n % 3, 1 + 2j),
        "phase": n * 1j,
        "grid": np.full((n % 2 + 1, 2, n % 3), n),
        "soft": [0.5] * n,
        "task": ["", "é\0", "\0a\0", "BCJNG12"][n % 4],
        "jpeg": b"\0" * n,
        "fell": n == 4,
    }


@pytest.fixture(params=["npz", "h5", "parquet"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(_export, "PIECE_BYTES", 300)
    monkeypatch.setattr(_flat, "PIECE_BYTES", 600)
    return tmp_path / f"rows.{request.param}"


def export(source, path):
    return export_dataset(source, path, progress=False)


def plain(values):
    return (
        [plain(each) for each in values]
        if isinstance(values, list)
        else (values.tolist() if isinstance(values, torch.Tensor) else values)
    )


def everything(buffer):
    batch = buffer.get(buffer.ids())
    return {key: plain(values) for key, values in batch._fields.items()}, plain(
        batch.lengths["grid"]
    )


def interleaved(buffer):
    """Three streams, with an episode's end and cuts. `x` is 100 * stream + step."""
    with buffer.writer(streams=3) as writer:
        for step in range(12):
            x = 100 * np.arange(3) + step
            writer.add({"x": x, "reward": x / 2, "terminated": x == 4})
            writer.cut((x == 106) | (x == 201))
    return buffer


def samples(buffer, name):
    return sorted(x for batch in buffer.epochs(99) for x in resolve(batch)[name].tolist())


def test_any_schema_comes_back_with_its_values(path):
    buffer = rb.Buffer(rb.Spec(7, SCHEMA))
    with buffer.writer() as writer:
        for n in range(9):
            writer.add(row(n))
    assert export(buffer, path) == 7
    again = load(path)
    assert again.spec == buffer.spec
    assert everything(again) == everything(buffer)


@pytest.mark.parametrize(
    "view", [rb.Window(3), rb.Window(3, cross_episodes=True), rb.NStep(3, 0.5, lasts=())], ids=str
)
def test_interleaved_streams_give_the_same_samples(path, view, tmp_path):
    buffer = interleaved(rb.Buffer(rb.Spec(30, view=view)))
    buffer.save(tmp_path / "saved")
    export(tmp_path / "saved", path)
    assert samples(load(path), "reward") == samples(buffer, "reward")
    twice = load(path, load(path, rb.Spec(60, view=view)))
    assert samples(twice, "reward") == sorted(2 * samples(buffer, "reward"))


def test_a_served_buffer_s_shards_go_out_and_come_back_in(pooled, tmp_path, monkeypatch):
    monkeypatch.setattr(_export, "PIECE_BYTES", 300)
    spec = rb.Spec(200, view=rb.Window(3), sampler=rb.Prioritized())
    served = interleaved(pooled(spec, shards=2))
    expected = samples(served, "x")
    assert export(served, tmp_path / "rows.h5") == 36
    assert samples(load(tmp_path / "rows.h5"), "x") == expected
    resolve(served.clear())
    assert samples(load(tmp_path / "rows.h5", served), "x") == expected


def test_priorities_come_back(path):
    buffer = rb.Buffer(rb.Spec(9, sampler=rb.Prioritized(), seed=0))
    buffer.store({"x": np.arange(9)}, priorities=np.arange(9) ** 2)
    export(buffer, path)
    ours, theirs = load(path).sample(50), buffer.sample(50)
    assert ours["x"].tolist() == theirs["x"].tolist()
    assert ours.weights.tolist() == theirs.weights.tolist()
    with pytest.warns(UserWarning, match="Priorities have no effect"):
        load(path, rb.Spec(9))


def test_a_queue_gives_what_it_still_held(path):
    queue = interleaved(rb.Buffer(rb.Spec(40, view=rb.Window(3), sampler=rb.Queue())))
    queue.sample(2)
    export(queue, path)
    assert samples(load(path), "x") == samples(queue, "x") != []


def test_no_trajectory_runs_across_rows_evicted_during_an_export(path, monkeypatch):
    buffer = rb.Buffer(rb.Spec(40, view=rb.Window(2)))
    buffer.store({"x": np.arange(40)}, stream=0)
    scan, calls = buffer._scan, iter(range(99))

    def scan_while_a_writer_evicts(*arguments):
        if next(calls) == 2:
            buffer.store({"x": np.arange(40, 70)}, stream=0)
        return scan(*arguments)

    monkeypatch.setattr(buffer, "_scan", scan_while_a_writer_evicts)
    with pytest.warns(UserWarning, match="of the 40 rows left the buffer"):
        export(buffer, path)
    windows = samples(load(path), "x")
    assert windows[0] == [0, 1] and windows[-1] == [38, 39] and [29, 30] not in windows
    assert all(second == first + 1 for first, second in windows)


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["no schema", "a schema"])
def test_an_empty_buffer_comes_back_empty(path, schema):
    assert export(rb.Buffer(rb.Spec(5, schema)), path) == 0
    assert load(path).spec == rb.Spec(5, schema)


def test_other_tools_read_the_file(path):
    buffer = rb.Buffer(rb.Spec(2))
    buffer.store({"obs": {"arm": np.arange(12).reshape(2, 2, 3)}, "task": ["é", "up"]})
    export(buffer, path)
    if path.suffix == ".parquet":
        arrays = pq.read_table(path).to_pydict()
        tasks = arrays["task"]
    else:
        with np.load(path) if path.suffix == ".npz" else h5py.File(path) as file:
            arrays = {name: file[name][:] for name in ("obs/arm", "task/values", "task/shapes")}
        parts = np.split(arrays["task/values"], arrays["task/shapes"].cumsum()[:-1])
        tasks = [part.tobytes().decode() for part in parts]
    assert np.array(arrays["obs/arm"]).tolist() == field(buffer, "obs/arm")
    assert tasks == ["é", "up"]


def test_an_export_that_fails_leaves_the_earlier_file(path, tmp_path):
    interleaved(rb.Buffer(rb.Spec(40))).save(tmp_path / "saved")
    export(tmp_path / "saved", path)
    before = path.read_bytes()
    next((tmp_path / "saved").rglob("*rows*")).write_bytes(b"damage")
    with pytest.raises(rb.CheckpointError, match="truncated"):
        export(tmp_path / "saved", path)
    assert path.read_bytes() == before
    assert {each.name for each in tmp_path.iterdir()} == {"saved", path.name}


def test_a_field_can_be_skipped_on_the_way_back_unless_it_ends_episodes(path):
    export(interleaved(rb.Buffer(rb.Spec(40))), path)
    assert list(load(path, skip=["reward"]).spec.schema) == ["x", "terminated"]
    with pytest.raises(rb.SchemaError, match="ends its episodes"):
        load(path, skip=["terminated"])


def test_text_that_parquet_cannot_hold_goes_to_another_format(tmp_path):
    buffer = rb.Buffer(rb.Spec(1))
    buffer.store({"name": ["\udc80"]})
    with pytest.raises(rb.SchemaError, match=r'"name".*Export to .npz'):
        export(buffer, tmp_path / "rows.parquet")
    export(buffer, tmp_path / "rows.npz")
    assert field(load(tmp_path / "rows.npz"), "name") == ["\udc80"]


def test_compressed_rows_are_never_expanded_all_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(_export, "PIECE_BYTES", 2**18)
    images = np.zeros((400, 50_000), np.uint8)
    buffer = rb.Buffer(rb.Spec(400, {"image": rb.Field((50_000,), "uint8", compress="lz4")}))
    buffer.store({"image": images})
    buffer.save(tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "rows.npz")  # so that compiling is not counted
    tracemalloc.start()
    try:
        export(tmp_path / "saved", tmp_path / "rows.npz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < images.nbytes / 4


def test_a_wide_parquet_column_is_never_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(_flat, "PIECE_BYTES", 2**18)
    monkeypatch.setattr(_parquet, "_BATCH_BYTES", 2**16)
    images = np.zeros((160, 50_000), np.uint8)
    buffer = rb.Buffer(rb.Spec(160))
    buffer.store({"image": images})
    export(buffer, tmp_path / "rows.parquet")
    before, held, write = pa.total_allocated_bytes(), [], buffer._write

    def write_and_weigh(*arguments, **options):
        held.append(pa.total_allocated_bytes() - before)
        return write(*arguments, **options)

    monkeypatch.setattr(buffer, "_write", write_and_weigh)
    load(tmp_path / "rows.parquet", buffer)
    assert max(held) < 2 * images.nbytes  # Arrow takes many times a value's size to decode it
