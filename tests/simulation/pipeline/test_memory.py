"""A straggler at the tail of a queue does not make its memory grow, however much passes it."""

import gc
import os
import tracemalloc

import numpy as np
import pytest

import raybuffer as rb
from tests.simulation.cluster import served
from tests.simulation.pipeline.rollouts import schema

MIB = 1 << 20
SIZE, GROUPS, ROUNDS = 4, 4, 200  # rows in a group, and groups in a round
QUEUE = rb.Queue(consumers={"score": ["tokens"], "train": None})
FIELDS = {name: schema(["logprobs"])[name] for name in ("prompt", "tokens", "logprobs")}


class Pipeline:
    """Its rollouts vary a hundredfold in size."""

    def __init__(self, cluster):
        self.cluster, self.get, self.handle = cluster, cluster.get, cluster.program().handle
        self._rng = np.random.default_rng(0)
        self.passed = 0  # the bytes of their tokens and scores

    def generate(self, prompts):
        sizes = (400 * 100 ** self._rng.random(len(prompts))).astype(int)
        tokens = [np.full(size, prompt) for size, prompt in zip(sizes, prompts, strict=True)]
        self.get(self.handle.store({"prompt": prompts, "tokens": tokens}, timeout=1))
        self.passed += 2 * sum(each.nbytes for each in tokens)

    def take(self, n, consumer):
        return self.get(self.handle.sample(n, consumer=consumer, timeout=1))

    def score(self, n, keep=None):
        batch = self.take(n, "score")
        keep = np.ones(n, bool) if keep is None else keep
        ids = np.where(keep[:, None], batch.row_ids.numpy(), -1).ravel()
        self.handle.update(ids, {"logprobs": [-row for own in batch["tokens"] for row in own]})
        self.get(self.handle.ack(batch, keep))

    def finish(self, batch):
        for prompts, tokens, scores in zip(*(batch[name] for name in FIELDS), strict=True):
            assert all((row == prompts[0]).all() for row in tokens)
            assert all(row.equal(-score) for row, score in zip(tokens, scores, strict=True))
        assert self.get(self.handle.ack(batch)) == len(batch.ids)

    def round(self, number):
        """One of its groups is filtered out."""
        self.generate([number * GROUPS + row % GROUPS for row in range(GROUPS * SIZE)])
        self.score(GROUPS, np.arange(GROUPS) != 1)
        self.finish(self.take(GROUPS - 1, "train"))

    def mapped(self):
        """The pages that the shards' rows and bookkeeping have ever touched."""
        kept = [shard.server.host.shard.durable.files for shard in self.cluster.shards]
        files = [file for own in kept for name, file in own.items() if "journal" not in name]
        return sum(os.fstat(file.fileno()).st_blocks * 512 for file in files)


def straggle(pipeline, how):
    """Leaves the first group waiting. Gives a function that sees it through."""
    pipeline.generate([-1] * (SIZE - (how == "incomplete")))
    if how == "incomplete":
        return lambda: (pipeline.generate([-1]), pipeline.score(1), pipeline.take(1, "train"))[-1]
    if how == "on lease":
        pipeline.score(1)
        batch = pipeline.take(1, "train")
        return lambda: batch
    batch = pipeline.take(1, "score")
    pipeline.get(pipeline.handle.ack(batch))

    def fill():
        pipeline.handle.update(batch.row_ids[0], {"logprobs": [-x for x in batch["tokens"][0]]})
        return pipeline.take(1, "train")

    return fill


@pytest.mark.parametrize(
    ("how", "shards", "bounds"),
    [
        ("incomplete", 1, {"capacity": 32}),
        ("incomplete", 2, {"capacity": 10_000, "max_bytes": 16 * MIB}),
        ("on lease", 1, {"capacity": 10_000}),
        ("unfilled", 1, {"capacity": 10_000, "max_bytes": 8 * MIB}),
    ],
)
def test_memory_is_flat_while_the_oldest_group_waits(how, shards, bounds):
    spec = rb.Spec(schema=FIELDS, view=rb.Group(SIZE, "prompt"), sampler=QUEUE, **bounds)
    with served(spec, shards) as cluster:
        pipeline, marks = Pipeline(cluster), []
        see_through = straggle(pipeline, how)
        alone = cluster.get(pipeline.handle.stats()).bytes
        for number in range(1, ROUNDS + 1):
            pipeline.round(number)
            if number % (ROUNDS // 2) == 0:
                marks.append((pipeline.mapped(), pipeline.passed))
                assert cluster.get(pipeline.handle.stats()).bytes == alone
        # It is a high-water mark, which a round that is larger than any before still raises.
        grown, passed = np.subtract(marks[1], marks[0])
        assert grown < passed / 50, f"Memory grew by {grown:,} while {passed:,} bytes passed."
        pipeline.finish(batch := see_through())
        assert batch["prompt"].tolist() == [[-1] * SIZE]
        assert cluster.get(pipeline.handle.stats()).bytes == 0


def heap():
    """What the package's own lines have allocated, and still hold."""
    gc.collect()
    own = tracemalloc.Filter(True, f"{os.path.dirname(rb.__file__)}/*")
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([own]).traces)


def test_the_heap_is_flat_while_the_oldest_group_waits(request):
    spec = rb.Spec(32, FIELDS, view=rb.Group(SIZE, "prompt"), sampler=QUEUE)
    request.addfinalizer(tracemalloc.stop)
    with served(spec) as cluster:
        pipeline, marks = Pipeline(cluster), []
        straggle(pipeline, "incomplete")
        pipeline.round(0)
        tracemalloc.start()
        for number in range(1, ROUNDS + 1):
            pipeline.round(number)
            if number % (ROUNDS // 2) == 0:
                cluster.world.sleep(5)  # until the last replies are let go
                marks.append(heap())
    # Less than one small array for each group. Bounded caches are still filling.
    assert marks[1] - marks[0] < 50 * GROUPS * ROUNDS // 2
