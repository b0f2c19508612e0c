"""A trainer whose steps take a minute keeps its queue full. That must break no group or lease."""

import contextlib

import pytest

import raybuffer as rb
from tests.simulation.cluster import served
from tests.simulation.pipeline.rollouts import columns, rollout, samples_in, schema

SIZE, PROMPTS, STEP = 4, 20, 60
WHOLE = [[prompt] * SIZE for prompt in range(PROMPTS)]
any_shards = pytest.mark.parametrize("shards", [1, 3])


def queue_of(capacity, shards=1, wait=None, **options):
    view, queue = rb.Group(SIZE, "prompt", wait), rb.Queue({"train": None}, **options)
    return served(rb.Spec(capacity, schema(()), view, queue), shards, most_seconds=9000)


def rows_for(prompts):
    return columns([rollout(0, prompt) for prompt in prompts])


def start(cluster, work, *arguments):
    program = cluster.program()
    program.start(work, program.handle, *arguments)


def train(cluster, handle, trained, prefetch=None):
    """Adds each group's prompts to `trained`, until none comes."""
    batches = handle.batches(1, consumer="train", prefetch=prefetch, timeout=4 * STEP)
    with batches, contextlib.suppress(rb.NotReady):
        for batch in batches:
            trained += [[row["prompt"] for row in rows] for rows in samples_in(batch)]
            cluster.world.sleep(STEP)
            handle.ack(batch)
    return sorted(trained)


def shards_logs(cluster):
    return [line for shard in cluster.shards for line in shard.server.process.log]


@any_shards
def test_generators_that_share_each_group_finish_it_though_the_queue_is_full(shards):
    def generate(handle, pace):
        for prompt in range(PROMPTS):
            cluster.world.sleep(pace)
            cluster.get(handle.store(rows_for([prompt])))

    with queue_of(24, shards, wait=STEP / 2) as cluster:
        for member in range(SIZE):
            start(cluster, generate, 1 + member / 10)
        assert train(cluster, cluster.program().handle, []) == WHOLE
        assert shards_logs(cluster) == []


@pytest.mark.parametrize("rows_at_once", [1, 3, 7, SIZE * PROMPTS])
def test_a_writers_groups_stay_whole_however_its_rows_are_cut(rows_at_once):
    def generate(handle):
        prompts = [prompt for group in WHOLE for prompt in group]
        with handle.writer() as writer:
            for first in range(0, len(prompts), rows_at_once):
                writer.extend(rows_for(prompts[first : first + rows_at_once]))
                cluster.world.sleep(0.1)

    with queue_of(26, wait=STEP / 2) as cluster:
        start(cluster, generate)
        assert train(cluster, cluster.program().handle, []) == WHOLE


def test_a_group_that_is_given_short_while_its_rows_are_held_back_is_logged_once():
    with queue_of(8, wait=STEP / 2) as cluster:
        handle = cluster.program().handle
        for prompts in ([0, 0, 0, 0], [1, 1, 2, 2], [3, 1, 1, 2, 2]):
            handle.store(rows_for(prompts))
        assert [1, 1] in train(cluster, cluster.program().handle, [])
        (line,) = shards_logs(cluster)
        assert "given short while the full queue held writers back" in line


def test_a_straggler_in_a_queue_with_room_is_given_short_without_a_word():
    with queue_of(8, wait=STEP / 2) as cluster:
        handle = cluster.program().handle
        handle.store(rows_for([0, 0, 0, 0, 1]))
        assert (train(cluster, handle, []), shards_logs(cluster)) == ([WHOLE[0], [1]], [])


@any_shards
def test_ranks_that_prefetch_get_disjoint_batches_if_the_lease_outlasts_one_step(shards):
    def rank(handle, delay):
        cluster.world.sleep(delay)
        train(cluster, handle, trained, prefetch=1)

    with queue_of(400, shards, lease=1.25 * STEP, attempts=1) as cluster:
        handle, trained = cluster.program().handle, []
        cluster.get(handle.store(rows_for([prompt for group in WHOLE for prompt in group])))
        for delay in (0, STEP / 3):
            start(cluster, rank, delay)
        cluster.world.sleep(PROMPTS * STEP)
        counts = cluster.get(handle.stats()).consumers["train"]
        assert (sorted(trained), counts.acknowledged, counts.dropped) == (WHOLE, PROMPTS, 0)


def test_a_writer_is_told_when_only_its_groups_shard_is_full():
    with queue_of(64, shards=4) as cluster:
        handle = cluster.program().handle
        for _ in range(8):
            cluster.get(handle.store(rows_for(WHOLE[0])))
        with pytest.raises(rb.NotReady, match=r"32 rows of 64\. But shard \d holds 2\.0 times"):
            cluster.get(handle.store(rows_for(WHOLE[0]), timeout=1))


def test_a_store_is_too_large_only_by_what_each_shard_would_get():
    with queue_of(256, shards=8) as cluster:
        handle = cluster.program().handle
        with pytest.raises(rb.SchemaError, match=r"65 rows can never fit.*shard takes at most 64"):
            handle.store(rows_for([0] * 65))
        assert len(cluster.get(handle.store(rows_for(list(range(32)) * SIZE)))) == 128
