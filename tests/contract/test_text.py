"""Text and bytes stay what they were, through every way in and out."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from tensordict import NonTensorData, TensorDict

import raybuffer as rb
from tests.contract.holders import BOTH, IN_HOST_MEMORY, held_by
from tests.contract.rows import both_reads, held, steps

TEXTS = [
    "",
    "lift the cup",
    "007",
    "nan",
    "None",
    " a\r\n",
    "nul\0\0",
    "名🙂",
    "\udcff",
    "x" * 70_000,
]
BYTES = [b"", b"\0", b"\xff\xfe\0\0", *(text.encode() for text in TEXTS[:7])]
ROWS = {"step": list(range(10)), "task": TEXTS, "info": {"raw": BYTES}}
SCHEMA = {
    "step": rb.Field((), int),
    "task": rb.Field((), str),
    "info": {"raw": rb.Field((), bytes)},
}


def row(step):
    return {"step": step, "task": TEXTS[step], "info": {"raw": BYTES[step]}}


def assert_as_written(batch):
    numbers = batch["step"].tolist()
    assert batch["task"] == [TEXTS[step] for step in numbers]
    assert batch["info/raw"] == [BYTES[step] for step in numbers]


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["inferred", "declared"])
@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized(), rb.Queue()], ids=repr)
def test_text_and_bytes_read_back_whatever_they_contain(make, schema, sampler):
    buffer = make(256, schema, sampler=sampler)
    buffer.store(ROWS)
    with buffer.writer() as writer:
        writer.extend(ROWS)
        for step in range(10):
            writer.add(row(step))
    assert buffer.spec.schema == SCHEMA
    assert sorted(held(buffer, "step")) == sorted(ROWS["step"] * 3)
    for batch in (buffer.get(buffer.ids()), *buffer.epoch_batches(7), *both_reads(buffer, 15)):
        assert_as_written(batch)
        assert_as_written(pickle.loads(pickle.dumps(batch)).to("cpu"))


def test_text_survives_eviction_and_a_checkpoint(make, tmp_path):
    buffer = make(8)
    for step in [*range(10)] * 3:
        buffer.store({"step": [step], "task": [TEXTS[step]], "info": {"raw": [BYTES[step]]}})
    buffer.save(tmp_path)
    restored = make.restore(tmp_path, buffer.spec)
    assert len(restored) == 8
    assert_as_written(restored.get(restored.ids()))


@held_by(*IN_HOST_MEMORY)
def test_text_may_be_compressed(make):
    buffer = make(schema=SCHEMA | {"task": rb.Field((), "str", compress="lz4")})
    assert_as_written(buffer.get(buffer.store(ROWS)))
    assert buffer.stats().bytes < 5_000


def test_a_window_gives_a_list_for_each_sample_and_pads_with_empty_text(make):
    buffer = make(view=rb.Window(2, pad=True))
    buffer.store({"task": ["a", "b", "c"], "done": [False, True, True]})
    (batch,) = buffer.epoch_batches(9)
    assert batch["task"] == [["a", "b"], ["b", ""], ["c", ""]]


def test_an_n_step_sample_takes_the_last_steps_text_where_it_is_told_to(make):
    buffer = make(view=rb.NStep(2, 1.0, lasts=("next_task",)))
    buffer.store(steps([0, 1, 2], terminated=[2]) | {"task": [*"abc"], "next_task": [*"bcd"]})
    (batch,) = buffer.epoch_batches(9)
    assert (batch["task"], batch["next_task"]) == ([*"abc"], [*"cdd"])


@held_by(*BOTH)
def test_each_stream_keeps_its_text(make):
    buffer = make(view=rb.Window(3))
    with buffer.writer(streams=2) as writer:
        writer.add({"task": ("a0", "b0")})
        writer.extend({"task": [["a1", "b1"], ["a2", "b2"]]})
        writer.add({"task": ["left out", "b3"]}, mask=[False, True])
    (batch,) = buffer.epoch_batches(9)
    assert sorted(map("".join, batch["task"])) == ["a0a1a2", "b0b1b2", "b1b2b3"]


WORDS = ["10", "né"]
CONTAINERS = {
    "tuple": tuple(WORDS),
    "numpy": np.array(WORDS),
    "objects": np.array(WORDS, object),
    "series": pd.Series(WORDS, index=[5, 3]),
    "strings": pd.Series(WORDS, dtype="string"),
    "categories": pd.Series(WORDS, dtype="category"),
    "arrow": pa.array(WORDS),
    "chunks": pa.chunked_array([WORDS[:1], WORDS[1:]], pa.large_string()),
    "dictionary": pa.array(WORDS).dictionary_encode(),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_container_of_text_does_not_matter(container):
    buffer = rb.Buffer(rb.Spec(8))
    task = buffer.get(buffer.store({"task": CONTAINERS[container]}))["task"]
    assert task == WORDS and {type(text) for text in task} == {str}


def test_a_tensordicts_text_is_stored():
    buffer, one = rb.Buffer(rb.Spec(8)), [TensorDict({"x": 0, "task": w}, []) for w in WORDS]
    buffer.store(TensorDict({"x": [1, 2], "task": NonTensorData("both", batch_size=[2])}, [2]))
    buffer.store(torch.stack(one))
    with buffer.writer() as writer:
        writer.add(one[1])
    assert buffer.get(buffer.ids())["task"] == ["both", "both", *WORDS, WORDS[1]]


@held_by(*BOTH)
@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("ab", "a list with one str a row"),
        (["a", None], "missing"),
        (["a", 7], "but got 7"),
        (["a", b"b"], "but got b'b'"),
        (["a", float("nan")], "but got nan"),
        (pd.Series(["a", None]), "missing"),
        (pa.array(["a", None]), "missing"),
        ([["a"], ["b"]], "one str a row"),
    ],
)
def test_what_is_not_text_is_not_made_into_text(make, task, cause):
    for schema in (None, {"x": rb.Field((), int), "task": rb.Field((), str)}):
        buffer = make(schema=schema)
        with pytest.raises(rb.SchemaError, match=f'"task": .*{cause}'):
            buffer.store({"x": [1, 2], "task": task})
        assert len(buffer) == 0 and buffer.spec.schema == schema
