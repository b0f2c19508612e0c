"""raybuffer's side of the pipeline round: a served queue of groups, with two consumers.

Each stage opens its own iterator, so that it reads nothing ahead during the stage before it.
"""

from contextlib import contextmanager
from functools import partial
from itertools import chain, islice

import numpy as np
import pipeline
import ray
from pipeline import GROUP, READ

import raybuffer as rb
from contestants import served

SCHEMA = {
    "prompt": rb.Field((), "int64"),
    "tokens": rb.Field((None,), "int64"),
    "logprobs": rb.Field((None,), "float32", mutable=True),
    "reward": rb.Field((), "float32", mutable=True),
}


@contextmanager
def rounds(actors, case):
    queue = rb.Queue(consumers={"score": ["tokens"], "train": None})
    spec = rb.Spec(2 * case.rows, SCHEMA, view=rb.Group(GROUP, by="prompt"), sampler=queue)
    with (
        served.serve(spec) as replay,
        pipeline.rounds("raybuffer", actors, case, partial(Client, replay)) as operation,
    ):
        yield operation


class Client:
    def __init__(self, replay):
        self._replay = replay

    def pack(self, sequences):
        prompts = np.array([tokens[0] // GROUP for tokens in sequences])
        return {"prompt": prompts, "tokens": sequences}

    def generate(self, writes):
        with self._replay.writer() as writer:
            for rows in writes:
                writer.extend(rows)
                writer.flush()

    def score(self, reads):
        changes = []
        with self._replay.batches(READ // GROUP, consumer="score", prefetch=1) as batches:
            for batch in islice(batches, reads):
                sequences = [tokens.numpy() for tokens in chain(*batch["tokens"])]
                logprobs, rewards = pipeline.scores(sequences)
                scores = {"logprobs": logprobs, "reward": rewards}
                changes.append(self._replay.update(batch.row_ids.flatten(), scores))
                changes.append(self._replay.ack(batch))
        ray.get(changes)

    def train(self, reads):
        read, acks = [], []
        with self._replay.batches(READ // GROUP, consumer="train", prefetch=1) as batches:
            for batch in islice(batches, reads):
                read.append(batch)
                acks.append(self._replay.ack(batch))
        ray.get(acks)
        return read

    def unpack(self, batch):
        columns = chain(*batch["tokens"]), chain(*batch["logprobs"]), batch["reward"].flatten()
        return zip(*columns, strict=True)

    def held(self):
        return len(self._replay)

    def close(self):
        pass
