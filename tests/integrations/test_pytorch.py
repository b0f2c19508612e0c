import re
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.pytorch import BatchDataset, EpochDataset

EXAMPLE = Path(__file__).parents[2] / "scripts/examples/data_parallel.py"


def filled(make, rows=21, **options):
    buffer = make(rb.Spec(100, seed=0, **options))
    resolve(buffer.store({"x": np.arange(rows)}))
    return buffer


def values(dataset):
    return [batch["x"].tolist() for batch in DataLoader(dataset, batch_size=None)]


def test_ranks_share_an_epoch_in_equally_many_batches(make):
    buffer = filled(make)
    ranks = [EpochDataset(buffer, 5, rank=rank, world_size=2) for rank in range(2)]
    first, second = map(values, ranks)
    assert len(first) == len(second) == len(ranks[0]) == len(ranks[1]) == 3
    assert sorted(x for batch in first + second for x in batch) == list(range(21))


def test_an_epoch_has_each_sample_of_a_view_of_episodes_once(make):
    rows = {
        "x": np.arange(1, 7),
        "goal": np.zeros(6, int),
        "done": np.array([0, 1, 0, 0, 1, 0], bool),
    }
    episodes, goals = (
        make(rb.Spec(9, view=view))
        for view in (rb.Episodes(), rb.Hindsight("x", "goal", 1, "final"))
    )
    for buffer in episodes, goals:
        resolve(buffer.store(rows, stream="unfinished"))

    assert values(EpochDataset(episodes, 2, shuffle=False)) == [[[1, 2, 0], [3, 4, 5]]]
    (batch,) = DataLoader(EpochDataset(goals, 9, shuffle=False), batch_size=None)
    assert batch["goal"].tolist() == [2, 2, 5, 5, 5] and batch.relabelled.all()
    (batch,) = DataLoader(BatchDataset(episodes, 50, 1), batch_size=None)
    assert torch.equal(batch.mask, batch["x"] > 0)


def test_each_pass_is_shuffled_anew_unless_its_number_is_set(make):
    dataset = EpochDataset(filled(make), 21)
    first, second = values(dataset), values(dataset)
    dataset.set_epoch(0)
    assert values(dataset) == first != second


def test_an_epoch_leaves_out_rows_written_after_the_dataset_was_made(make):
    buffer = filled(make, rows=5)
    dataset = EpochDataset(buffer, 2, shuffle=False, drop_last=True)
    resolve(buffer.store({"x": np.arange(5, 9)}))
    assert values(dataset) == [[0, 1], [2, 3]]


def test_drawn_batches_keep_their_ids_and_weights(make):
    buffer = filled(make, sampler=rb.Prioritized())
    loader = DataLoader(BatchDataset(buffer, 8, n_batches=3), batch_size=None)
    batches = list(loader)
    assert len(batches) == len(loader) == 3
    for batch in batches:
        assert torch.equal(resolve(buffer.get(batch.ids))["x"], batch["x"])
        assert batch.weights.shape == (8,)


@pytest.mark.parametrize("kind", [partial(BatchDataset, n_batches=2), EpochDataset])
def test_text_and_varying_fields_pass_through_a_loader(make, kind):
    schema = rb.schema_of({"x": 0, "task": {"words": "", "raw": b""}})
    buffer = make(rb.Spec(10, schema | {"seen": rb.Field((None,), "int64")}))
    words = ["", "7", "lift the cup", "ключ\0"]
    task = {"words": words, "raw": [each.encode() for each in words]}
    resolve(
        buffer.store({"x": np.arange(4), "task": task, "seen": [np.arange(x) for x in range(4)]})
    )
    batches = list(DataLoader(kind(buffer, 2, device="cpu"), batch_size=None))
    assert len(batches) == 2
    for batch in batches:
        drawn = batch["x"].tolist()
        assert batch["task"] == {name: [task[name][x] for x in drawn] for name in task}
        assert [each.tolist() for each in batch["seen"]] == [list(range(x)) for x in drawn]


def test_a_dataset_without_a_count_is_endless():
    dataset = BatchDataset(filled(rb.Buffer), 8)
    assert len(list(islice(dataset, 200))) == 200
    with pytest.raises(TypeError, match="endless"):
        len(dataset)


def test_ranks_with_copies_of_one_buffer_take_turns_at_its_draws():
    whole = values(BatchDataset(filled(rb.Buffer), 8, 6))
    for rank in range(2):
        dataset = BatchDataset(filled(rb.Buffer), 8, 3, rank=rank, world_size=2)
        assert values(dataset) == whole[rank::2]


def test_a_rank_skips_no_row_of_a_queue(make):
    queue = filled(make, sampler=rb.Queue())
    assert values(BatchDataset(queue, 2, 2, rank=1, world_size=2)) == [[0, 1], [2, 3]]
    assert len(queue) == 17


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("kind", [BatchDataset, EpochDataset])
def test_worker_processes_are_refused(kind):
    dataset = kind(filled(rb.Buffer), 4)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(rb.ConfigError, match="num_workers=0"):
        next(iter(loader))


@pytest.mark.parametrize("place", [{"rank": 0}, {"rank": 2, "world_size": 2}])
def test_a_rank_without_a_place_in_the_world_is_refused(place):
    with pytest.raises(rb.ConfigError, match="rank"):
        EpochDataset(filled(rb.Buffer), 4, **place)


def test_two_data_parallel_learners_split_the_rows_and_learn_one_policy():
    run = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    accuracies = re.findall(r"1000 rows an epoch, accuracy (\S+)", run.stdout)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 0.9
    assert "rows read by both: 0\nsame weights: True" in run.stdout
