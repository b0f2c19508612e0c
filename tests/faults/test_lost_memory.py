"""When rows are lost, each handle hears of it once, and then works on."""

import copy

import pytest

import raybuffer as rb
from tests.faults.kills import (
    eventually,
    files_of,
    inside,
    keeper_of,
    kill,
    process_of,
    restarts,
    shard_of,
    with_memory,
)
from tests.faults.rows import get, held, numbers, rows, schema


def test_a_keeper_may_die_and_later_its_shard(serve):
    replay = serve(rb.Spec(100))
    get(replay.store(rows(range(50))))
    before, keeper = held(replay), keeper_of(replay)
    files = files_of(keeper)

    kill(keeper)
    assert held(replay) == before
    eventually(lambda: keeper_of(replay) != keeper)
    assert files and files_of(keeper_of(replay)) == files
    kill(process_of(shard_of(replay)))

    assert held(replay) == before
    assert restarts(replay) == [1]


def test_each_loss_is_raised_once_for_each_handle_even_one_that_only_writes(serve):
    replay = serve(rb.Spec(100, schema()))
    reading, issued = copy.copy(replay), get(replay.store(rows(range(10)))).tolist()
    for _ in range(2):
        kill(*with_memory(replay, 0))

        with pytest.raises(rb.DataLost, match=r"Shard 0 .* no checkpoint"):
            len(reading)
        assert len(reading) == 0
        ids = get(replay.store(rows(range(10, 20)))).tolist()
        with pytest.raises(rb.DataLost, match="Shard 0"):
            eventually(lambda: replay.store(rows([])) is None)
        assert held(replay) == dict(zip(ids, range(10, 20), strict=True))
        assert not set(ids) & set(issued)
        issued += ids

    kill(process_of(shard_of(replay)))  # which loses nothing, and must not bring old news back
    assert len(replay) == len(reading) == 10
    assert restarts(replay) == [3]


def test_calls_in_flight_end_though_those_before_them_are_forgotten(serve):
    replay = serve(rb.Spec(10, schema(), sampler=rb.Queue()))
    doomed = with_memory(replay, 0)
    doomed[0].suspend()  # so that each call is sent while those before it are unanswered
    stored, held_back = replay.store(rows(range(10))), replay.store(rows([10, 11]))
    doomed[0].resume()
    get(stored)

    kill(*doomed)

    ids = get(held_back).tolist()
    with pytest.raises(rb.DataLost):
        eventually(lambda: len(replay) is None)
    assert held(replay) == dict(zip(ids, [10, 11], strict=True))


def test_a_waiting_sample_hears_of_the_loss(serve):
    replay = serve(rb.Spec(100, schema(), limit=rb.Limit(min_size=50)))
    doomed = with_memory(replay, 0)
    doomed[0].suspend()  # so that the sample is sent while the store is unanswered
    store, waiting = replay.store(rows(range(10))), replay.sample(4)
    doomed[0].resume()
    get(store)

    kill(*doomed)

    with pytest.raises(rb.DataLost):
        get(waiting)


def test_shards_lost_together_are_all_named_and_go_back_to_the_newest_checkpoint(serve, tmp_path):
    replay = serve(rb.Spec(200, sampler=rb.Prioritized(alpha=1, eps=0)), rb.Placement(2))
    for start, name in ((1, "older"), (41, "newer")):
        replay.store(rows(range(start, start + 40)), priorities=list(range(start, start + 40)))
        get(replay.save(tmp_path / name))
    saved, unsaved = held(replay), get(replay.store(rows(range(100, 140)))).tolist()

    kill(*with_memory(replay, 0, 1))
    for index in range(2):
        inside(shard_of(replay, index), lambda _: None)

    news = []
    for _ in range(3):
        try:
            len(replay)
        except rb.DataLost as loss:
            news.append(str(loss))
    assert [" ".join(news).count(f"Shard {index} ") for index in range(2)] == [1, 1]
    assert all(str(tmp_path / "newer") in each for each in news)
    assert held(replay) == saved
    batch = get(replay.sample(100))
    assert batch.probabilities.tolist() == pytest.approx([n / 3240 for n in numbers(batch)])
    assert not set(get(replay.store(rows(range(200, 240)))).tolist()) & {*saved, *unsaved}
    with pytest.raises(KeyError):
        get(replay.get(unsaved[:1]))


def test_rows_on_a_device_go_with_their_shard_and_come_back_from_a_checkpoint(serve, tmp_path):
    replay = serve(rb.Spec(100, schema(), storage="torch:cpu"))  # the code of CUDA storage
    replay.store(rows(range(10)))
    get(replay.save(tmp_path))
    saved, unsaved = held(replay), get(replay.store(rows(range(10, 20)))).tolist()

    kill(process_of(shard_of(replay)))

    with pytest.raises(rb.DataLost, match=r"Shard 0 .* restored"):
        len(replay)
    assert held(replay) == saved
    assert not set(get(replay.store(rows(range(20, 30)))).tolist()) & {*saved, *unsaved}
