"""Rollouts whose values and scores all follow from their number, and a record of their way."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

import raybuffer as rb
from tests.simulation.history import NEVER_STALE, UNKNOWN

MOST_OPEN = 3  # prompts that are being written at once
MOST_TOKENS = 100
SCORES = {"score": "reward", "reference": "logprobs"}  # the field that each consumer fills


def schema(scores=("reward",), prompt="int64"):
    fields = {
        "serial": rb.Field((), "int64"),
        "prompt": rb.Field((), prompt),
        "tokens": rb.Field((None,), "int64"),
        "version": rb.Field((), "int64", role="version"),
        "terminated": rb.Field((), "bool"),
    }
    mutable = {
        "reward": rb.Field((), "int64", mutable=True),
        "logprobs": rb.Field((None,), "int64", mutable=True),
    }
    return fields | {name: mutable[name] for name in scores}


def rollout(serial, prompt, version=0, terminated=False):
    tokens = [serial + 1] * (1 + serial * 37 % MOST_TOKENS if serial % 3 else 1)
    values = serial, prompt, tokens, version, terminated
    return dict(zip(schema(()), values, strict=True))


def scores_of(tokens):
    return {"reward": sum(tokens), "logprobs": [-token for token in tokens]}


def columns(rows):
    return {name: [_value(row[name]) for row in rows] for name in rows[0]}


def _value(value):
    return np.array(value, np.int64) if isinstance(value, list) else value


def samples_in(batch):
    """Each is a list of rows, without padding. A row has its id too."""
    values = {name: _listed(batch[name]) for name in schema(SCORES.values()) if name in batch}
    if batch.row_ids is None:
        values = {name: [[each] for each in column] for name, column in values.items()}
        row_ids = batch.ids[:, None]
    else:
        row_ids = batch.row_ids
        assert batch.mask is None or batch.mask.equal(row_ids >= 0), "A mask is not its rows'."
    assert row_ids[:, 0].equal(batch.ids), "A sample's id is not its first row's."
    return [
        [
            {n: values[n][b][t] for n in values} | {"id": id_}
            for t, id_ in enumerate(own)
            if id_ >= 0
        ]
        for b, own in enumerate(row_ids.tolist())
    ]


def _listed(values):
    if isinstance(values, list):
        return list(map(_listed, values))
    return values if isinstance(values, str) else values.tolist()


@dataclass(eq=False)
class Delivery:
    """A batch that a caller was given, and what it did with it."""

    consumer: str
    program: Any
    samples: list
    asked_at: float  # for an iterator, when that was made
    got_at: float
    version: float  # that its handle had set
    closed_at: float = math.inf  # when its caller began to close its iterator
    is_acked: bool = False  # whether a call of `ack` returned
    acks: int = 0  # the calls that were begun
    confirmed_at: float = math.inf  # when the caller had the first result of one
    counts: tuple = ()  # the results


class Record:
    """What the programs did, and the prompts that they have yet to finish."""

    def __init__(self, world, spec, filters, batch_sizes):
        self._world, self._spec, self._filters = world, spec, filters
        self.batch_sizes = batch_sizes  # that each consumer's readers choose among
        self.size = size_of(spec.view)
        self.rows, self.prompts = [], []  # by serial: each row's values, and its prompt's number
        self.writes, self.seen = {}, []
        self.version = 0
        self._numbers, self._counted, self._landed = itertools.count(), 0, Counter()
        self._on_its_way = {}  # each row's write, by its serial
        self._open = {}  # when each prompt may have its last row

    def is_filtered(self, serial):
        return self._filters and self.prompts[serial] % 5 == 3

    def wanted(self, landings):
        """A prompt for each row that is lacking. A dead generator's rows are made again."""
        for landing in landings[self._counted :]:
            prompt = self.prompts[landing.serial]
            self._on_its_way.pop(landing.serial, None)
            self._landed[prompt] += 1
            self._open.setdefault(prompt, 0)  # it may have been given up for lost
        self._counted = len(landings)
        coming = Counter(self.prompts[s] for s, w in self._on_its_way.items() if self._may_land(w))
        for prompt in list(self._open):
            if self._landed[prompt] and not (coming[prompt] or self._landed[prompt] % self.size):
                del self._open[prompt]
        while len(self._open) < MOST_OPEN:
            straggling = self._world.rng.choices([0, 1, 8], [20, 2, 1])[0]
            self._open[next(self._numbers)] = self._world.now + straggling
        wanted = []
        for prompt, due in self._open.items():
            made = self._landed[prompt] + coming[prompt]
            lacking = -made % self.size if made else self.size
            wanted += [prompt] * (lacking - (self._world.now < due))
        return wanted

    def new_prompt(self):
        return next(self._numbers)

    def generate(self, prompts, write, program):
        """Some prompts never expire, so that a group that is lost cannot pass for a stale one."""
        self.writes[write], first = program, len(self.rows)
        for serial, prompt in enumerate(prompts, first):
            name = f"prompt {prompt}" if self._spec.schema["prompt"].dtype == "str" else prompt
            version = NEVER_STALE if prompt % 2 else self.version - (serial % 11 == 0)
            self.rows.append(rollout(serial, name, version, serial == first + len(prompts) - 1))
            self.prompts.append(prompt)
            self._on_its_way[serial] = write
            write.serials.append(serial)
        return columns(self.rows[first:])

    def give_up_on(self, write):
        """It was interrupted, so its rows may never come."""
        for serial in write.serials:
            self._on_its_way.pop(serial, None)

    def _may_land(self, write):
        return write.outcome == UNKNOWN and self.writes[write].process.is_alive


def size_of(view):
    """The rows that the generators put in a sample."""
    match view:
        case rb.Group():
            return view.size
        case rb.Window():
            return view.length
    return 3 if isinstance(view, rb.Episodes) else 1
