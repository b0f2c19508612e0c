"""`kill -9` of each kind of process in a language-model pipeline, while the others work on."""

import contextlib
import itertools
import json
import time

import numpy as np
import ray

import raybuffer as rb
from tests.faults.kills import eventually, kill, process_of, restarts, shard_of
from tests.faults.rows import get

SIZE = 4
SCHEMA = {
    "number": rb.Field((), "int64"),
    "prompt": rb.Field((), "str"),
    "tokens": rb.Field((None,), "int64"),
    "reward": rb.Field((), "int64", mutable=True),
}
QUEUE = rb.Queue(consumers={"score": ["number", "tokens"], "train": None})
SPEC = rb.Spec(128, SCHEMA, rb.Group(SIZE, "prompt", wait=5), QUEUE)


def tokens_of(number):
    return np.full(1 + number * 37 % 2000, number + 1)


def prompt_of(number):
    return f"prompt {number // SIZE}"


def is_kept(number):
    return number // SIZE % 7 != 3


@ray.remote(num_cpus=0, max_concurrency=2)
class Worker:
    """It notes its work in a file, which outlives it."""

    def __init__(self, replay, path):
        self.replay, self.path = replay, path
        self.is_doomed = self.is_holding = False

    def hold(self):
        """Returns when it stands still with work in its hands."""
        self.is_doomed = True
        eventually(lambda: self.is_holding)

    def generate(self, start):
        """The second half of each group comes two prompts late."""
        for first in itertools.count(start, SIZE):
            late = [first - 2 * SIZE + 3, first - 2 * SIZE + 2] if first >= start + 2 * SIZE else []
            numbers = [first, *late, first + 1]
            prompts, tokens = [*map(prompt_of, numbers)], [*map(tokens_of, numbers)]
            ray.get(self.replay.store({"number": numbers, "prompt": prompts, "tokens": tokens}))
            self._note(numbers)
            self._work()

    def score(self):
        for batch in self._batches("score"):
            keep = is_kept(batch["number"][:, 0].numpy())
            rewards = np.zeros(batch.row_ids.shape, np.int64)
            for place in map(tuple, batch.mask.nonzero().tolist()):
                rewards[place] = batch["tokens"][place[0]][place[1]].sum()
            ids = np.where(keep[:, None], batch.row_ids.numpy(), -1)
            self.replay.update(ids, {"reward": rewards})
            self.replay.ack(batch, keep)

    def train(self):
        for batch in self._batches("train"):
            for index, rows in enumerate(batch.mask.sum(1).tolist()):
                numbers, rewards = (batch[x][index, :rows].tolist() for x in ("number", "reward"))
                sums = [each.sum().item() for each in batch["tokens"][index][:rows]]
                self._note([numbers, batch["prompt"][index][:rows], sums, rewards])
            self.replay.ack(batch)

    def _batches(self, consumer):
        with self.replay.batches(1, consumer=consumer, prefetch=2) as batches:
            for batch in batches:
                self._work()
                yield batch

    def _work(self):
        time.sleep(0.01)
        while self.is_doomed:
            self.is_holding = True
            time.sleep(1)

    def _note(self, entry):
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


def test_every_acknowledged_rollout_reaches_the_trainer_with_its_own_score(serve, tmp_path):
    replay, numbers, running = serve(SPEC, rb.Placement(2)), itertools.count(), {}

    def start(job, *arguments):
        worker = Worker.remote(replay, tmp_path / f"{job}-{next(numbers)}")
        running[worker] = getattr(worker, job).remote(*arguments)
        return worker

    def end(workers, shards=()):
        check_workers()
        kill(*map(process_of, [*workers, *(shard_of(replay, index) for index in shards)]))
        for worker in workers:
            del running[worker]

    def check_workers():
        get(ray.wait(list(running.values()), timeout=0)[0])  # only an error ends one

    def noted(job):
        """A line that a kill cut short has no end."""
        texts = [path.read_text() for path in tmp_path.glob(f"{job}-*")]
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def train_on():
        due = len(noted("train")) + 50
        eventually(lambda: check_workers() or len(noted("train")) >= due)

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [ray.kill(worker) for worker in running])
        first, second = ([start("generate", n), start("score"), start("train")] for n in (0, 10**6))
        train_on()

        for worker in first:  # one at a time, each with work in its hands
            get(worker.hold.remote())
            end([worker])
            train_on()
        end([], shards=[0])
        train_on()

        start("score"), start("train")
        end(second, shards=[1])  # all at once, at whatever they are doing
        eventually(lambda: check_workers() or get(replay.stats()).size == 0)

    trained = {}
    for group, prompts, sums, rewards in noted("train"):
        assert prompts == [prompt_of(group[0])] * len(group) == [*map(prompt_of, group)]
        assert sums == rewards == [tokens_of(number).sum() for number in group]
        assert all(trained.setdefault(number, group) == group for number in group)
    acknowledged = {*itertools.chain(*noted("generate"))}
    assert {*filter(is_kept, acknowledged)} <= trained.keys()
    assert all(map(is_kept, trained))
    assert len(trained.keys() - acknowledged) <= SIZE  # of the store that a kill left in doubt
    groups, stats = {*map(tuple, trained.values())}, get(replay.stats())
    assert {len(group) for group in groups} >= {2, SIZE}  # the dead generators' last were short
    score, train = stats.consumers["score"], stats.consumers["train"]
    assert train.acknowledged == len(groups) == score.acknowledged - score.filtered
    assert min(score.redelivered, train.redelivered, score.filtered) > 0
    assert (score.dropped, train.dropped, restarts(replay)) == (0, 0, [1, 1])
