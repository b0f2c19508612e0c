"""A round of language-model RL, through three actors in turn. Every contestant gets the same rows.

The first actor writes sequences of int64 tokens, eight at a time, and waits until each write is
acknowledged. The second reads the tokens 64 rows at a time, and adds a float32 for each token and a
reward for each row. The third reads 64 complete rows at a time, and clears them. A stage ends when
all that it changed is acknowledged. What the third read is then checked, off the clock.

A contestant gives a client, which each actor builds. See `contestants/consumers.py`.
"""

import dataclasses
from contextlib import contextmanager

import numpy as np
import ray
import torch
from workloads import Operation

GROUP, READ = 8, 64  # rows
VOCABULARY = 150_000


@dataclasses.dataclass(frozen=True)
class Round:
    groups: int = 32
    shortest: int = 200  # tokens
    longest: int = 4000
    scattered: bool = False  # every group's first row is written before any group's second

    @property
    def rows(self):
        return self.groups * GROUP

    @property
    def reads(self):
        return self.rows // READ

    def scaled(self, scale):
        """The same with about that many times the groups, in whole reads."""
        return dataclasses.replace(self, groups=max(1, round(self.reads * scale)) * READ // GROUP)

    def sequences(self):
        """Every row's tokens, group by group. `stamp` completes them."""
        rng = np.random.default_rng(0)
        lengths = rng.integers(self.shortest, self.longest + 1, self.rows)
        return [rng.integers(VOCABULARY, size=length) for length in lengths]

    def stamp(self, sequences, number):
        """A row's first token counts the rows before it, so that none passes for another."""
        for serial, tokens in enumerate(sequences, number * self.rows):
            tokens[0] = serial

    def writes(self, sequences):
        """Lists of rows, in the order in which they are written."""
        if self.scattered:
            sequences = [tokens for member in range(GROUP) for tokens in sequences[member::GROUP]]
        return [sequences[start : start + GROUP] for start in range(0, self.rows, GROUP)]


def scores(sequences):
    """Each row's log-probabilities and reward. They cost little, and show whose they are."""
    rewards = np.array([tokens[0] for tokens in sequences], np.float32)
    return [tokens.astype(np.float32) for tokens in sequences], rewards


def check(sequences, delivered):
    """Each row must have come once, in its group and with its own scores, as CPU tensors.

    `delivered` has the tokens, the log-probabilities and the reward of each.
    """
    groups = [delivered[start : start + GROUP] for start in range(0, len(delivered), GROUP)]
    groups = [sorted(group, key=lambda row: int(row[0][0])) for group in groups]
    rows = [row for group in sorted(groups, key=lambda group: int(group[0][0][0])) for row in group]
    if len(rows) != len(sequences):
        raise RuntimeError(f"{len(rows)} rows were delivered, of {len(sequences)} written.")
    for got, *wanted in zip(rows, sequences, *scores(sequences), strict=True):
        for name, ours, right in zip(("tokens", "logprobs", "reward"), got, wanted, strict=True):
            right = torch.as_tensor(right)
            if not (torch.is_tensor(ours) and ours.dtype == right.dtype and ours.equal(right)):
                raise RuntimeError(f"Row {wanted[0][0]} came with the wrong {name}: {ours!r}")


class Stage:
    """Takes part in several cases, since an actor takes seconds to start."""

    def __init__(self):
        self._clients, self._sequences, self._writes, self._read = {}, {}, {}, None

    def open(self, case, make_client):
        self._clients[case], self._sequences[case] = make_client(), case.sequences()

    def prepare(self, case, number):
        client, sequences = self._clients[case], self._sequences[case]
        case.stamp(sequences, number)
        self._writes[case] = [client.pack(rows) for rows in case.writes(sequences)]

    def generate(self, case):
        self._clients[case].generate(self._writes[case])

    def score(self, case):
        self._clients[case].score(case.reads)

    def train(self, case):
        self._read = self._clients[case].train(case.reads)

    def check(self, case, number):
        client, batches, self._read = self._clients[case], self._read, None
        case.stamp(self._sequences[case], number)
        check(self._sequences[case], [row for batch in batches for row in client.unpack(batch)])
        if held := client.held():
            raise RuntimeError(f"{held} rows are still held after the round.")

    def close(self, case):
        del self._sequences[case]
        self._writes.pop(case, None)
        self._clients.pop(case).close()


def start_actors():
    return [ray.remote(Stage).options(num_cpus=0).remote() for _ in range(3)]


@contextmanager
def rounds(contestant, actors, case, make_client):
    """An operation that is one round."""
    generator, scorer, trainer = actors
    number = 0

    def run():
        for stage in (generator.generate, scorer.score, trainer.train):
            ray.get(stage.remote(case))

    def check_and_prepare():
        nonlocal number
        ray.get([trainer.check.remote(case, number), generator.prepare.remote(case, number + 1)])
        number += 1

    ray.get([actor.open.remote(case, make_client) for actor in actors])
    ray.get(generator.prepare.remote(case, number))
    yield Operation(contestant, run, after_each=check_and_prepare)
    ray.get([actor.close.remote(case) for actor in actors])
